"""The runner for this machine, and its worker processes."""
