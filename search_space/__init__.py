"""The kernel templates, and the knobs that a search varies."""
