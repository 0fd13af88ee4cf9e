"""Chooses winners by races: for each task, and then inside each whole model."""
