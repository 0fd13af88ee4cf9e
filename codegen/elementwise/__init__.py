"""The elementwise functions of the graph, written in the kernel IR."""
