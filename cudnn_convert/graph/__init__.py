"""A whole model: typed layers over primitives, which have the meaning of ONNX's operators."""
