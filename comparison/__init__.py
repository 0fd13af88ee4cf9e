"""Compares a library with other engines, which read the model file without our importers."""
