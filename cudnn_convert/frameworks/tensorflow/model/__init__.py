"""A TensorFlow graph as a whole model, translated backwards from its outputs."""
