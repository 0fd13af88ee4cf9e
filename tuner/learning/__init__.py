"""The cost model: what it sees of a schedule, what it starts from, and how it learns."""
