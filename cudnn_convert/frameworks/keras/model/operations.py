"""Operations on tensors, such as `x[:, -1]` or `x * 2`, which a functional model records as layers.

A function's parameters are all the arguments that it understands.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import methodcaller
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import is_float
from cudnn_convert.frameworks.keras.file.model import leaves
from cudnn_convert.frameworks.keras.model.calls import KerasCall
from cudnn_convert.frameworks.keras.model.elementwise import constant, softmax_over
from cudnn_convert.frameworks.keras.model.masks import all_along, any_along
from cudnn_convert.frameworks.keras.model.merges import in_one_type
from cudnn_convert.frameworks.keras.model.normalisation import unit_norm
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import BOOL, INT64, ShapeError, Unsupported, Value

Operation = Callable[..., Value | list[Value]]


def _integers(given: Any) -> list[int]:
    numbers = given if isinstance(given, list) else [given]
    if not all(type(number) is int for number in numbers):
        raise Unsupported("sizes, axes or indices that are not plain integers")
    return numbers


def _axes(x: Value, axis: Any) -> Sequence[int]:
    return range(x.rank) if axis is None else _integers(axis)


def _number(given: Any) -> float:
    if type(given) not in (int, float):
        raise Unsupported("a setting that is no plain number")
    return float(given)


def _tensor(at: KerasCall, x: Any) -> Value:
    """TensorFlow stacks a list of tensors that stands where one is expected."""
    if isinstance(x, Value):
        return x
    holds_tensor = any(isinstance(leaf, Value) for leaf in leaves(x))
    return _stack(at, x) if holds_tensor else constant(at, x)


def _floats(at: KerasCall, x: Any) -> Value:
    return _tensor(at, x).cast(at.builder.dtype)


def _operands(at: KerasCall, *operands: Any) -> list[Value]:
    """Python's integers take the type of the tensors beside them."""
    given = [_tensor(at, x) for x in operands if not isinstance(x, int)]
    tensors = in_one_type(at, given or [at.builder.literal(0.0)])
    first, rest = tensors[0], iter(tensors)
    return [first.like(x) if isinstance(x, int) else next(rest) for x in operands]


def _binary(kind: str) -> Operation:
    def apply(at: KerasCall, x: Any, y: Any) -> Value:
        left, right = _operands(at, x, y)
        if kind in ("Div", "Pow"):
            left, right = left.cast(at.builder.dtype), right.cast(at.builder.dtype)
        elif kind in ("And", "Or"):
            left, right = left.cast(BOOL), right.cast(BOOL)
        elif "Equal" in kind and left.dtype.kind in "iu":
            left, right = left.cast(INT64), right.cast(INT64)
        return left.op("Equal", right).op("Not") if kind == "NotEqual" else left.op(kind, right)

    return apply


def _matmul(
    at: KerasCall, x: Any, y: Any, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    left, right = _floats(at, x), _floats(at, y)
    left = shaping.swap(left, -1, -2) if transpose_a else left
    right = shaping.swap(right, -1, -2) if transpose_b else right
    if left.shape[-1] or right.shape[-min(2, right.rank)]:
        at.require_sizes(left, -1)
        at.require_sizes(right, -min(2, right.rank))
    return left.op("MatMul", right)


def _unary(function: Callable[[Value], Value]) -> Operation:
    return lambda at, x: function(_floats(at, x))


def _reduction(kind: str) -> Operation:
    def apply(at: KerasCall, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
        values = _tensor(at, x)
        axes = _axes(values, axis)
        if kind in ("Any", "All"):
            return (any_along if kind == "Any" else all_along)(values, axes, keepdims)
        if kind in ("Mean", "Variance", "Deviation") and not is_float(values.dtype):
            raise Unsupported("the mean of integers")
        if kind in ("Variance", "Deviation"):
            variance = functional.variance(values, axes, keepdims)
            return variance if kind == "Variance" else variance.op("Sqrt")
        return functional.reduce(values, kind, axes, keepdims)

    return apply


def _softmax(log: bool, at: KerasCall, x: Any, axis: Any = -1) -> Value:
    """None is the last axis in TensorFlow, and all axes in Keras 3."""
    values = _floats(at, x)
    if isinstance(axis, list) and at.release < (3, 5):
        raise Unsupported("a softmax over a list of axes, before Keras 3.5")
    if axis is None and at.release < (3,):
        axis = -1
    return softmax_over(values, _axes(values, axis), log)


def _l2_normalize(at: KerasCall, x: Any, axis: Any = None, epsilon: Any = 1e-12) -> Value:
    values = _floats(at, x)
    return unit_norm(values, _axes(values, axis), _number(epsilon))


def _normalize(at: KerasCall, x: Any, axis: Any = -1, order: int = 2, epsilon: Any = None) -> Value:
    """Keras 3's, whose epsilon bounds the norm, not its square."""
    least = 1e-7 if epsilon is None else _number(epsilon)
    if order != 2:
        raise Unsupported(f"a norm of order {order}")
    return _l2_normalize(at, x, axis, least**2)


def _gelu(at: KerasCall, x: Any, approximate: bool | None = None) -> Value:
    by_tanh = at.release >= (3,) if approximate is None else approximate
    return functional.activation(_floats(at, x), "gelu_tanh" if by_tanh else "gelu")


def _clip(at: KerasCall, x: Any, x_min: Any, x_max: Any) -> Value:
    values, low, high = _operands(at, x, x_min, x_max)
    return values.op("Min", high).op("Max", low)


def _where(at: KerasCall, condition: Any, x: Any, y: Any) -> Value:
    chosen, other = _operands(at, x, y)
    if chosen.dtype == BOOL:
        raise Unsupported("a choice between booleans")
    return _tensor(at, condition).cast(BOOL).op("Where", chosen, other)


def _index(at: KerasCall, x: Value, shape: Any) -> Value:
    keys = shape if isinstance(shape, list) else [shape]
    axis, left = 0, sum(key is not None and key is not ... for key in keys)
    for key in keys:
        if key is ...:
            axis = x.rank - left
        elif key is None:
            x, axis = shaping.unsqueeze(x, axis), axis + 1
        elif isinstance(key, slice):
            _integers([bound for bound in (key.start, key.stop, key.step) if bound is not None])
            if (key.start, key.stop, key.step or 1) != (None, None, 1):
                x = shaping.cut(x, axis, key.start, key.stop, key.step or 1)
            axis, left = axis + 1, left - 1
        else:
            x, left = shaping.select(x, axis, _integers([key])[0]), left - 1
    return x


def _reshape(at: KerasCall, x: Value, shape: Any) -> Value:
    at.require_sizes(x, *range(1, x.rank))
    sizes = _integers(shape)
    rows = sizes[:1] == [-1] and None not in x.shape[1:]
    if rows and np.prod(sizes[1:]) == np.prod([size or 0 for size in x.shape[1:]]):
        return shaping.regroup(x, 1, x.rank, sizes[1:])
    return shaping.reshape(x, sizes)


def _squeeze(at: KerasCall, x: Value, axis: Any) -> Value:
    at.require_sizes(x, *_integers(axis))
    return shaping.squeeze(x, *_integers(axis))


def _flip(at: KerasCall, x: Value, axis: Any = None) -> Value:
    return functools.reduce(shaping.reverse, _axes(x, axis), x)


def _cast(at: KerasCall, x: Value, dtype: Any = None) -> Value:
    name = str(dtype or x.dtype.name)
    if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(32|64)", name) and name != x.dtype.name:
        raise Unsupported(f"a cast to {name}")
    return x.cast(at.builder.dtype if "float" in name else np.dtype(name))


def _filled(number: int, at: KerasCall, x: Value, dtype: Any = None) -> Value:
    return shaping.expand(_cast(at, x.like(number), dtype), shaping.sizes(x))


def _broadcast(at: KerasCall, x: Value, shape: list[int | None]) -> Value:
    """None keeps an axis, as in the masks that Keras 3 records."""
    ones = [1 if size is None else size for size in shape]
    return x.op("Expand", _integers(ones))


def _stack(at: KerasCall, x: Any, axis: int = 0) -> Value:
    return shaping.concat([shaping.unsqueeze(part, axis) for part in _operands(at, *x)], axis)


def _fixed_size(x: Value, axis: int) -> int:
    if (size := x.shape[shaping.axis_of(x, axis)]) is None:
        raise ShapeError("it needs the size of a free axis")
    return size


def _unstack(at: KerasCall, x: Value, num: int | None = None, axis: int = 0) -> list[Value]:
    return [shaping.select(x, axis, index) for index in range(_fixed_size(x, axis))]


def _split(
    at: KerasCall, x: Value, sections: Any = None, indices: Any = None, axis: int = 0
) -> list[Value]:
    """A number gives equal parts. A list holds sizes in TensorFlow, and places in Keras 3."""
    given, size = indices if sections is None else sections, _fixed_size(x, axis)
    numbers = _integers(given)
    if not isinstance(given, list):
        numbers = list(range(0, size, size // given))[1:]
    elif sections is not None:
        rest = size - 1 - sum(numbers)
        numbers = list(accumulate(rest if part == -1 else part for part in numbers))[:-1]
    return [shaping.cut(x, axis, *bounds) for bounds in pairwise([0, *numbers, size])]


def _tile(at: KerasCall, x: Value, repeats: Any) -> Value:
    counts = _integers(repeats)
    if len(counts) != x.rank:
        raise Unsupported("a tile whose counts are not one for each axis")
    return x.op("Tile", counts)


def _concatenate(at: KerasCall, x: Any, axis: int = 0) -> Value:
    return shaping.concat(_operands(at, *x), *_integers(axis))


def _transpose(at: KerasCall, x: Value, shape: Any = None) -> Value:
    order = range(x.rank)[::-1] if shape is None else _integers(shape)
    return shaping.transpose(x, [shaping.axis_of(x, axis) for axis in order])


_BINARY = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "equal": "Equal",
    "not_equal": "NotEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
}
_REDUCTIONS = {
    **{kind.lower(): kind for kind in ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")},
    "var": "Variance",
    "std": "Deviation",
}
_UNARY = ("Exp", "Log", "Sqrt", "Abs", "Sin", "Cos", "Erf", "Sign")
_ACTIVATIONS = ("tanh", "sigmoid", "relu", "relu6", "softplus", "softsign", "selu", "silu")

OPERATIONS: dict[str, Operation] = {
    **{name: _binary(kind) for name, kind in _BINARY.items()},
    **{name: _reduction(kind) for name, kind in _REDUCTIONS.items()},
    **{kind.lower(): _unary(methodcaller("op", kind)) for kind in _UNARY},
    **{name: _unary(functools.partial(functional.activation, name=name)) for name in _ACTIVATIONS},
    "negative": _unary(lambda x: -x),
    "square": _unary(lambda x: x * x),
    "rsqrt": _unary(lambda x: x.op("Sqrt").op("Reciprocal")),
    "logical_not": lambda at, x: _tensor(at, x).cast(BOOL).op("Not"),
    "elu": lambda at, x, alpha=1: _floats(at, x).op("Elu", alpha=_number(alpha)),
    "leaky_relu": lambda at, x, alpha=0.2: _floats(at, x).op("LeakyRelu", alpha=_number(alpha)),
    "gelu": _gelu,
    "softmax": functools.partial(_softmax, False),
    "log_softmax": functools.partial(_softmax, True),
    "l2_normalize": _l2_normalize,
    "normalize": _normalize,
    "matmul": _matmul,
    "cumsum": lambda at, x, axis=0: x.op("CumSum", _integers(axis)[0]),
    "clip": _clip,
    "where": _where,
    "get_item": _index,
    "reshape": _reshape,
    "transpose": _transpose,
    "swapaxes": lambda at, x, axis1, axis2: shaping.swap(x, axis1, axis2),
    "expand_dims": lambda at, x, axis: shaping.unsqueeze(x, *_integers(axis)),
    "squeeze": _squeeze,
    "flip": _flip,
    "concatenate": _concatenate,
    "stack": _stack,
    "unstack": _unstack,
    "split": _split,
    "tile": _tile,
    "cast": _cast,
    "copy": _tensor,
    "zeros_like": functools.partial(_filled, 0),
    "ones_like": functools.partial(_filled, 1),
    "broadcast_to": _broadcast,
}
"""By the names in `keras.ops`, except for TensorFlow's l2_normalize."""
