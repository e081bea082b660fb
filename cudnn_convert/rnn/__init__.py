"""The mathematics of recurrent stacks, with no file format in it."""
