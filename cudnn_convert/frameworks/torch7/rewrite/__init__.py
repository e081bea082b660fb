"""The same model with its cuDNN layers replaced."""
