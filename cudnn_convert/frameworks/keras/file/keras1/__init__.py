"""Keras 1's configs and weights, translated to Keras 2.0's as they are read."""
