"""Builds, checks and times candidates in worker processes."""
