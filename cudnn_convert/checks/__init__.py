"""What an output must pass before it is published, and the comparisons of `verify`."""
