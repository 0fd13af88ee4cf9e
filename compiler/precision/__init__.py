"""Chooses each kernel's number format under an error budget."""
