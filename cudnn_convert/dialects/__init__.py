"""Named tensors to stacks and back, whatever file holds them."""
