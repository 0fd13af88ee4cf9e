"""Changing a batch that a model's file fixes, so that each sample keeps its own result."""
