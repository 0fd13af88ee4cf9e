"""What the importers of all formats share."""
