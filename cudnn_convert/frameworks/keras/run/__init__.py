"""A file in its real library."""
