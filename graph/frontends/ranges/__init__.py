"""Builds the padded graph of a model whose input axes have ranges."""
