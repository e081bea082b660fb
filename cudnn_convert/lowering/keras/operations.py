"""Operations on tensors, such as `x[:, -1]` or `x * 2`, which a functional model records as layers.

Keras 3 records a class of keras.ops, and Keras 2 the name of a TensorFlow function.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np

from cudnn_convert.arrays import is_float
from cudnn_convert.formats.keras.code_layers import TENSORFLOW_CALLS
from cudnn_convert.formats.keras.model import KerasLayer
from cudnn_convert.formats.onnx import shaping
from cudnn_convert.formats.onnx.graph import BOOL, Unsupported, Value
from cudnn_convert.lowering import layers
from cudnn_convert.lowering.keras.elementwise import constant
from cudnn_convert.lowering.keras.masks import all_along, any_along
from cudnn_convert.lowering.keras.merges import alike
from cudnn_convert.lowering.keras.site import Flow, LayerFunction, Site

_SYNONYMS = {
    **dict.fromkeys(("x1", "a", "input", "input_tensor", "tensor", "values", "xs"), "x"),
    **dict.fromkeys(("features", "logits", "t"), "x"),
    **dict.fromkeys(("x2", "b"), "y"),
    **dict.fromkeys(("newshape", "perm", "axes", "slice_spec", "key"), "shape"),
}


def function_for(layer: KerasLayer) -> LayerFunction | None:
    if layer.class_name in TENSORFLOW_CALLS:
        name = str(layer.config.get("function")).rpartition(".")[2].removeprefix("reduce_")
    elif layer.is_operation:
        name = layer.class_name
    else:
        return None
    return functools.partial(_call, name)


def _call(name: str, at: Site) -> Value:
    at.ignore("function")
    settings = {key: at.keyword(key) for key in at.kwargs if key != "name"}
    if at.layer.class_name not in TENSORFLOW_CALLS:
        typed = name in ("Cast", "ConvertToTensor", "ZerosLike", "OnesLike")
        settings |= {key: at.option(key) for key in at.layer.config if typed or key != "dtype"}
    return apply_operation(at, name, at.args, settings)


def apply_operation(at: Site, name: str, args: list[Any], settings: dict[str, Any]) -> Value:
    function = _OPERATIONS.get(name.lower().replace("_", ""))
    if function is None:
        raise Unsupported(f"the operation {name}")
    given = {
        _SYNONYMS.get(key, key): _plain(value)
        for key, value in settings.items()
        if value is not None and value is not False
    }
    try:
        bound = inspect.signature(function).bind(at, *_plain(args), **given)
    except TypeError as fault:
        raise Unsupported(f"this form of {name} ({fault})") from None
    return function(*bound.args, **bound.kwargs)


def _plain(argument: Any) -> Any:
    """With values for tensors, and with Python's own slices."""
    if isinstance(argument, Flow):
        return argument.value
    if isinstance(argument, list):
        return [_plain(item) for item in argument]
    if not isinstance(argument, dict):
        return argument
    kind, config = argument.get("class_name"), argument.get("config", argument)
    if kind == "__ellipsis__":
        return ...
    if kind == "__tuple__":
        return _plain(argument.get("items", config))
    if isinstance(config, dict) and config.keys() == {"start", "stop", "step"}:
        return slice(*(_plain(config[key]) for key in ("start", "stop", "step")))
    return argument


def _integers(given: Any) -> list[int]:
    numbers = given if isinstance(given, list) else [given]
    if not all(type(number) is int for number in numbers):
        raise Unsupported("sizes, axes or indices that are not plain integers")
    return numbers


def _operands(at: Site, *operands: Any) -> list[Value]:
    """Python's integers take the type of the tensors beside them."""
    values = alike(at, [x for x in operands if isinstance(x, Value)] or [at.builder.literal(0.0)])
    whole = all(isinstance(x, Value | int) for x in operands)
    dtype = values[0].dtype if whole else at.builder.dtype
    return [
        x.cast(dtype) if isinstance(x, Value) else values[0].like(x) if whole else constant(at, x)
        for x in operands
    ]


def _binary(kind: str) -> Callable[..., Value]:
    def apply(at: Site, x: Any, y: Any) -> Value:
        left, right = _operands(at, x, y)
        if kind in ("Div", "Pow", "MatMul"):
            left, right = left.cast(at.builder.dtype), right.cast(at.builder.dtype)
        elif kind in ("And", "Or"):
            left, right = left.cast(BOOL), right.cast(BOOL)
        elif "Equal" in kind and left.dtype.kind in "iu":
            left, right = left.cast(np.dtype(np.int64)), right.cast(np.dtype(np.int64))
        return left.op("Equal", right).op("Not") if kind == "NotEqual" else left.op(kind, right)

    return apply


def _unary(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda at, x: function(x.cast(at.builder.dtype))


def _reduction(kind: str) -> Callable[..., Value]:
    def apply(at: Site, x: Value, axis: Any = None, keepdims: bool = False) -> Value:
        axes = range(x.rank) if axis is None else _integers(axis)
        if kind in ("Any", "All"):
            return (any_along if kind == "Any" else all_along)(x, axes, keepdims)
        if kind == "Mean" and not is_float(x.dtype):
            raise Unsupported("the mean of integers")
        return layers.reduce(x, kind, axes, keepdims)

    return apply


def _index(at: Site, x: Value, shape: Any) -> Value:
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


def _reshape(at: Site, x: Value, shape: Any) -> Value:
    at.require_sizes(x, *range(1, x.rank))
    sizes = _integers(shape)
    rows = sizes[:1] == [-1] and None not in x.shape[1:]
    if rows and np.prod(sizes[1:]) == np.prod([size or 0 for size in x.shape[1:]]):
        return shaping.regroup(x, 1, x.rank, sizes[1:])
    return shaping.reshape(x, sizes)


def _squeeze(at: Site, x: Value, axis: Any) -> Value:
    at.require_sizes(x, *_integers(axis))
    return shaping.squeeze(x, *_integers(axis))


def _flip(at: Site, x: Value, axis: Any) -> Value:
    return functools.reduce(shaping.reverse, _integers(axis), x)


def _cast(at: Site, x: Value, dtype: Any = None) -> Value:
    name = str(dtype or x.dtype.name)
    if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(32|64)", name) and name != x.dtype.name:
        raise Unsupported(f"a cast to {name}")
    return x.cast(at.builder.dtype if "float" in name else np.dtype(name))


def _filled(number: int) -> Callable[..., Value]:
    return lambda at, x, dtype=None: shaping.expand(
        _cast(at, x.like(number), dtype), shaping.sizes(x)
    )


def _broadcast(at: Site, x: Value, shape: list[int | None]) -> Value:
    """None keeps an axis, as in the masks that Keras 3 records."""
    ones = [1 if size is None else size for size in shape]
    return x.op("Expand", _integers(ones))


def _stack(at: Site, x: list[Value], axis: int = 0) -> Value:
    return shaping.concat([shaping.unsqueeze(part, axis) for part in _operands(at, *x)], axis)


_BINARY = {
    "Add": ("add", "addv2"),
    "Sub": ("subtract",),
    "Mul": ("multiply",),
    "Div": ("divide", "truediv", "truedivide"),
    "Pow": ("pow", "power"),
    "Max": ("maximum",),
    "Min": ("minimum",),
    "MatMul": ("matmul",),
    "Equal": ("equal", "eq"),
    "NotEqual": ("notequal", "ne"),
    "Greater": ("greater",),
    "Less": ("less",),
    "And": ("logicaland",),
    "Or": ("logicalor",),
}
_UNARY = {"exp": "Exp", "log": "Log", "sqrt": "Sqrt", "abs": "Abs", "absolute": "Abs"}
_ACTIVATIONS = ("tanh", "sigmoid", "relu", "relu6", "softplus", "softsign", "selu", "silu")

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: _binary(kind) for kind, names in _BINARY.items() for name in names},
    **{name: _unary(methodcaller("op", kind)) for name, kind in _UNARY.items()},
    **{name: _unary(layers.ACTIVATIONS[name]) for name in _ACTIVATIONS},
    **{kind.lower(): _reduction(kind) for kind in ("Sum", "Mean", "Max", "Min", "Any", "All")},
    "negative": _unary(lambda x: -x),
    "square": _unary(lambda x: x * x),
    "softmax": lambda at, x, axis=-1: layers.softmax(x, _integers([axis])[0]),
    "logsoftmax": lambda at, x, axis=-1: layers.softmax(x, _integers([axis])[0], log=True),
    "getitem": _index,
    "reshape": _reshape,
    "transpose": lambda at, x, shape=None: shaping.transpose(x, shape or range(x.rank)[::-1]),
    "expanddims": lambda at, x, axis: shaping.unsqueeze(x, *_integers(axis)),
    "squeeze": _squeeze,
    "flip": _flip,
    "reverse": _flip,
    "concat": lambda at, x, axis: shaping.concat(_operands(at, *x), axis),
    "concatenate": lambda at, x, axis: shaping.concat(_operands(at, *x), axis),
    "stack": _stack,
    "cast": _cast,
    "converttotensor": _cast,
    "identity": lambda at, x: x,
    "copy": lambda at, x: x,
    "zeroslike": _filled(0),
    "oneslike": _filled(1),
    "broadcastto": _broadcast,
}
"""By name, in lower case and without underscores."""
