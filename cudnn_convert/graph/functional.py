"""Common computations in primitives. Weights come in torch.nn's shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from cudnn_convert.core.arrays import FLOAT32
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph import shaping
from cudnn_convert.graph.layers import Activation
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value

Weight = Tensor | Value
Activations = Mapping[str, Callable[[Value], Value]]


def dense(x: Value, weight: Tensor, bias: Weight | None = None) -> Value:
    """Along the last axis. `weight` is (outputs, inputs)."""
    y = x.op("MatMul", x.graph.weight(weight.transpose()))
    return y + named(x, bias, "bias") if bias else y


def embedding(ids: Value, weight: Weight) -> Value:
    """`weight` is (ids, features). Ids start at 0, and floating-point ones are truncated."""
    return named(ids, weight, "embeddings").op("Gather", ids.cast(INT64))


def named(x: Value, weight: Weight, label: str) -> Value:
    return x.graph.weight(weight, label) if isinstance(weight, Tensor) else weight


def along(x: Value, weight: Weight, axis: int, label: str = "weight") -> Value:
    """A vector that broadcasts along one axis of `x`."""
    return shaping.unsqueeze(named(x, weight, label), *range(1, x.rank - shaping.axis_of(x, axis)))


def standardise(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Layer normalisation without its scale and offset. Squares would overflow float16."""
    wide = x.cast(FLOAT32)
    centred = wide - reduce(wide, "Mean", axes, keep=True)
    spread = reduce(centred * centred, "Mean", axes, keep=True)
    return (centred / (spread + epsilon).op("Sqrt")).cast(x.dtype)


def variance(x: Value, axes: Sequence[int], keep: bool = False) -> Value:
    centred = x - reduce(x, "Mean", axes, keep=True)
    return reduce(centred * centred, "Mean", axes, keep)


def reduce(x: Value, kind: str, axes: Sequence[int], keep: bool = False) -> Value:
    """`kind` is Sum, Mean, Max, Min, Prod, L2, SumSquare or LogSumExp."""
    axes = [shaping.axis_of(x, axis) for axis in axes]
    if not axes:
        raise ShapeError(f"its input {x} has no axis to reduce")
    if kind == "Sum":
        return x.op("ReduceSum", axes, keepdims=int(keep))
    return x.op(f"Reduce{kind}", axes=axes, keepdims=int(keep))


def norm(x: Value, p: float, epsilon: float = 0) -> Value:
    """The p-norm along the last axis, which stays. `epsilon` is added under the root."""
    if p == math.inf:
        return reduce(x.op("Abs"), "Max", [-1], keep=True) + epsilon
    total = reduce(x.op("Abs").op("Pow", x.like(p)), "Sum", [-1], keep=True)
    return (total + epsilon).op("Pow", x.like(1 / p))


def clip(x: Value, low: float | None, high: float | None) -> Value:
    return x.op("Clip", *(None if bound is None else x.like(bound) for bound in (low, high)))


def softmax(x: Value, axis: int = -1, log: bool = False) -> Value:
    return x.op("LogSoftmax" if log else "Softmax", axis=shaping.axis_of(x, axis))


def positions(x: Value, axis: int, rank: int | None = None) -> Value:
    """0, 1, 2... as int64 along an axis of `x`, to broadcast against a value of this rank."""
    axis = shaping.axis_of(x, axis)
    count = shaping.squeeze(x.op("Shape", start=axis, end=axis + 1), 0)
    steps = x.graph.op("Range", 0, count, 1, dims=[x.dims[axis]])
    return shaping.unsqueeze(steps, *range(1, (rank or x.rank) - axis))


def per_step(x: Value, function: Callable[[Value], Value]) -> Value:
    """Applies a layer that takes a batch to a value with two leading axes."""
    if x.rank < 2:
        raise ShapeError(f"its input {x} is no batch of sequences")
    y = function(shaping.regroup(x, 0, 2))
    return shaping.reshape(y, [*shaping.sizes(x)[:2], *shaping.sizes(y)[1:]])


def _gelu_tanh(x: Value) -> Value:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.op("Tanh") + 1)


ACTIVATIONS: Activations = {
    "linear": lambda x: x,
    "stop_gradient": lambda x: x,
    "relu": lambda x: x.op("Relu"),
    "relu6": lambda x: clip(x, 0, 6),
    "tanh": lambda x: x.op("Tanh"),
    "sigmoid": lambda x: x.op("Sigmoid"),
    "log_sigmoid": lambda x: -(-x).op("Softplus"),
    "softplus": lambda x: x.op("Softplus"),
    "softsign": lambda x: x.op("Softsign"),
    "elu": lambda x: x.op("Elu"),
    "selu": lambda x: x.op("Selu"),
    "exponential": lambda x: x.op("Exp"),
    "silu": lambda x: x * x.op("Sigmoid"),
    "swish": lambda x: x * x.op("Sigmoid"),
    "mish": lambda x: x * x.op("Softplus").op("Tanh"),
    "gelu": lambda x: x * 0.5 * ((x / math.sqrt(2)).op("Erf") + 1),
    "gelu_tanh": _gelu_tanh,
    "hard_tanh": lambda x: clip(x, -1, 1),
    "tanh_shrink": lambda x: x - x.op("Tanh"),
    "softmax": softmax,
    "log_softmax": lambda x: softmax(x, log=True),
    "leaky_relu": lambda x: x.op("LeakyRelu", alpha=0.2),
    "hard_silu": lambda x: x.op("HardSwish"),
    "hard_swish": lambda x: x.op("HardSwish"),
    "celu": lambda x: x.op("Elu"),
    "hard_shrink": lambda x: x.op("Shrink", lambd=0.5, bias=0.0),
    "soft_shrink": lambda x: x.op("Shrink", lambd=0.5, bias=0.5),
    "squareplus": lambda x: (x + (x * x + 4).op("Sqrt")) / 2,
}
"""By their names in Keras, and with its constants: leaky_relu has a slope of 0.2."""


def activation(x: Value, name: str) -> Value:
    if name not in ACTIVATIONS:
        raise Unsupported(f"the activation {name}")
    return x.graph.call(Activation(name), [x], lambda: [ACTIVATIONS[name](x)])[0]
