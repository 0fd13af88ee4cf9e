"""Races, the machine-wide timing lock, cold caches, and the detection of other load."""
