"""The recurrent stacks of two checkpoints: which belong together, and whether they agree."""
