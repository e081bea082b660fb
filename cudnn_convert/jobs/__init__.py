"""`convert`, `inspect` and `verify`, from their options to their reports."""
