"""Bytes to a parsed file, and back."""
