"""A parsed file to a Checkpoint. `reader` calls the `*_stacks` modules, one for each kind."""
