"""The model graph: operators, importers, rewrites and the NumPy reference."""
