"""Importers, which turn a model file into a graph."""
