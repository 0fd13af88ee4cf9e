"""Checks and times kernels and models on a GPU."""
