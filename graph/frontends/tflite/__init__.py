"""Reads TFLite files into the graph."""
