"""Predicts the speed of a schedule from its features."""
