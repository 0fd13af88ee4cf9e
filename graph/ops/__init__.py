"""The operators of the graph, each with its NumPy reference."""
