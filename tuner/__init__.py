"""The search: its budget, its strategies and its cost model."""
