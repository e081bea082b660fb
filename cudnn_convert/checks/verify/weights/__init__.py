"""The weights outside the stacks: which belong together, and whether they are equal."""
