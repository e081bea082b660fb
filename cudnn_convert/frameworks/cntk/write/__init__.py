"""Stacks, or a Graph, to a file."""
