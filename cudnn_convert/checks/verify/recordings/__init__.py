"""Inputs and outputs that were recorded elsewhere, and runs of a checkpoint on them."""
