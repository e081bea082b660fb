"""A parsed file to a Checkpoint."""
