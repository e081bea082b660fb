"""What the reader and the writer both know of how ONNX holds weights."""

from __future__ import annotations

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.rnn.layout import Layout

LAYOUT = Layout(lstm_gates="iofg", gru_gates="zrn", biases="joined")
PEEPHOLE_ORDER = [0, 2, 1]
"""ONNX has input, output, forget. The permutation is its own inverse."""

ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "sigmoid": ("Sigmoid", ()),
    "tanh": ("Tanh", ()),
    "relu": ("Relu", ()),
    "softsign": ("Softsign", ()),
    "softplus": ("Softplus", ()),
    "elu": ("Elu", (1.0,)),
    "linear": ("Affine", (1.0, 0.0)),
    "hard_sigmoid": ("HardSigmoid", (0.2, 0.5)),
}
"""By the names in `Variant`: ONNX's name, then its alpha and beta as far as it takes them."""


def is_weight(tensor: Tensor) -> bool:
    """Short lists of integers are sizes and axes."""
    return tensor.dtype not in ("int32", "int64") or tensor.ndim > 1 or tensor.size > 32
