"""Loads a compiled library and runs it. Nothing here needs more than NumPy."""
