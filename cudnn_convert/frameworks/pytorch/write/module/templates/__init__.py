"""Files that are copied or run, and never imported."""
