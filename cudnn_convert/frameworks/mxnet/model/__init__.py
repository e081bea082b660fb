"""A Checkpoint to a Graph."""
