"""Alembic revisions of the log. A released revision never changes."""
