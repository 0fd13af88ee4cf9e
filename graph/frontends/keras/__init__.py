"""Keras models, from `.h5` and `.keras` files. Nothing in a file is ever run."""
