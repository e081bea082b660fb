"""Ops that work element by element, reductions, and softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import FLOAT64, is_float
from cudnn_convert.frameworks.tensorflow.model import views
from cudnn_convert.frameworks.tensorflow.model.layer_ops import with_bias
from cudnn_convert.frameworks.tensorflow.model.op_call import (
    Handler,
    Item,
    OpCall,
    checked_axis,
    is_known,
    shape_of,
    sizes_item,
    tidy,
)
from cudnn_convert.frameworks.tensorflow.model.tracer import SIZE_ARITHMETIC, floor_divide
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import BOOL, INT64, Dims, Unsupported, Value

_ACTIVATIONS = ("Relu", "Relu6", "Tanh", "Sigmoid", "Softplus", "Softsign", "Elu", "Selu")
_SAME_NAME = (
    *("Abs", "Neg", "Ceil", "Floor", "Round", "Sign", "Exp", "Log", "Sqrt", "Reciprocal", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
)
_UNARY: dict[str, Callable[[Value], Value]] = {
    **{kind: functools.partial(Value.op, kind=kind) for kind in _SAME_NAME},
    **{kind: functools.partial(functional.activation, name=kind.lower()) for kind in _ACTIVATIONS},
    "Inv": lambda x: x.op("Reciprocal"),
    "Rint": lambda x: x.op("Round"),
    "Rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "Square": lambda x: x * x,
    "Erfc": lambda x: 1 - x.op("Erf"),
    "Log1p": lambda x: (x + 1).op("Log"),
    "Expm1": lambda x: x.op("Exp") - 1,
    "LogicalNot": lambda x: x.op("Not"),
    "IsFinite": lambda x: (x - x).op("Equal", x.like(0)),
    "IsNan": lambda x: x.op("IsNaN"),
    "Softmax": functional.softmax,
    "LogSoftmax": lambda x: functional.softmax(x, log=True),
}
_UNARY_NOW: dict[str, Callable[[Any], Any]] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Square": np.square,
    "LogicalNot": np.logical_not,
}
_BINARY: dict[str, tuple[str, Callable[[Any, Any], Any] | None]] = {
    **dict.fromkeys(("Add", "AddV2"), ("Add", np.add)),
    "Sub": ("Sub", np.subtract),
    "Mul": ("Mul", np.multiply),
    "RealDiv": ("Div", np.divide),
    "Div": ("Div", lambda a, b: a / b if is_float(a.dtype) else np.trunc(a / b).astype(INT64)),
    "FloorDiv": ("FloorDiv", np.floor_divide),
    "FloorMod": ("Mod", np.mod),
    "Pow": ("Pow", np.power),
    "Maximum": ("Max", np.maximum),
    "Minimum": ("Min", np.minimum),
    "Equal": ("Equal", np.equal),
    "NotEqual": ("NotEqual", np.not_equal),
    "Less": ("Less", np.less),
    "LessEqual": ("LessOrEqual", np.less_equal),
    "Greater": ("Greater", np.greater),
    "GreaterEqual": ("GreaterOrEqual", np.greater_equal),
    "LogicalAnd": ("And", np.logical_and),
    "LogicalOr": ("Or", np.logical_or),
    **{kind: (kind, None) for kind in ("SquaredDifference", "DivNoNan", "MulNoNan")},
}
"""Each op's primitive or key of `_COMPOSED`, and its function for constants."""
_COMPOSED: dict[str, Callable[[Value, Value], Value]] = {
    "FloorDiv": floor_divide,
    "Mod": lambda x, y: x.op("Mod", y) if x.dtype == INT64 else x - floor_divide(x, y) * y,
    "NotEqual": lambda x, y: x.op("Equal", y).op("Not"),
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    # Dividing by 1 there keeps the gradient finite.
    "DivNoNan": lambda x, y: _zero_with(y, x / y.op("Equal", y.like(0)).op("Where", y.like(1), y)),
    "MulNoNan": lambda x, y: _zero_with(y, x * y),
}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_REDUCTIONS: dict[str, Any] = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Max": np.max,
    "Min": np.min,
    "All": np.all,
    "Any": np.any,
}


def _zero_with(y: Value, result: Value) -> Value:
    return y.op("Equal", y.like(0)).op("Where", y.like(0), result)


def _unary(at: OpCall) -> Item:
    if is_known(x := at.item(0)) and at.op.kind in _UNARY_NOW:
        return np.asarray(_UNARY_NOW[at.op.kind](x))
    return _UNARY[at.op.kind](at.value(0))


def _binary(at: OpCall) -> Item:
    kind, on_arrays = _BINARY[at.op.kind]
    a, b = at.items()
    if on_arrays and is_known(a) and is_known(b):
        return np.asarray(on_arrays(a, b))
    if kind in SIZE_ARITHMETIC and isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        combine = np.frompyfunc(functools.partial(at.graph.combine, kind), 2, 1)
        return sizes_item(combine(a.astype(object), b.astype(object)))
    if kind == "Add" and (y := with_bias(at, a, b) or with_bias(at, b, a)):
        return y
    x, y = _operands(at, 0, 1)
    # In inference a dropout mask is all ones.
    for kept, other in [(x, y), (y, x)] if kind in ("Add", "Mul") else [(x, y)]:
        pairs = zip(reversed(kept.dims), reversed(other.dims), strict=False)
        fits = other.rank <= kept.rank and all(theirs in (1, ours) for ours, theirs in pairs)
        if kind in _NEUTRAL and fits and at.graph.fill_of(other) == _NEUTRAL[kind]:
            return kept
    return _COMPOSED[kind](x, y) if kind in _COMPOSED else x.op(kind, y)


def _operands(at: OpCall, *indices: int) -> list[Value]:
    """In one type: an input of floating-point ids may be wider than the graph."""
    values = [at.value(index) for index in indices]
    widest = max((x.dtype for x in values), key=lambda dtype: dtype.itemsize)
    return [x.cast(widest) for x in values]


def _bias_add(at: OpCall) -> Item:
    x, bias = at.value(0), at.item(1)
    if at.attribute("data_format") in ("NHWC", None):
        return with_bias(at, x, bias) or x + at.value(1)
    return with_bias(at, x, bias, axis=1) or x + functional.along(x, at.value(1), 1)


def where(condition: Value, chosen: Value, other: Value, dims: Dims | None = None) -> Value:
    if chosen.dtype == BOOL:  # onnxruntime has no Where for these
        return condition.op("And", chosen).op("Or", condition.op("Not").op("And", other))
    return condition.op("Where", chosen, other, dims=dims)


def _select(at: OpCall) -> Item:
    condition, *branches = at.items()
    by_rows = at.op.kind == "Select" and len(shape_of(condition)) == 1
    rank = len(shape_of(branches[0]))
    if is_known(condition) and all(isinstance(branch, np.ndarray) for branch in branches):
        mask = condition.reshape(-1, *[1] * (rank - 1)) if by_rows else condition
        return tidy(np.asarray(np.where(mask, *branches)))
    is_one_flag = is_known(condition) and not condition.ndim
    if is_one_flag and shape_of(branches[0]) == shape_of(branches[1]):
        return branches[0] if condition else branches[1]
    test, (chosen, other) = at.value(0), _operands(at, 1, 2)
    if by_rows:
        test = shaping.unsqueeze(test, *range(1, rank))
    # Keras repeats a step's mask for every unit, which broadcasting does too.
    tile = at.graph.made_by(test, "Tile")
    if tile and at.graph.numbers(tile.inputs[1]) == [*[1] * (test.rank - 1), *chosen.dims[-1:]]:
        column = views.first_input(tile)
        test = column if column.dims[-1] == 1 else test
    return where(test, chosen, other, chosen.dims if at.op.kind == "Select" else None)


def _cast(at: OpCall) -> Item:
    """All floats have the graph's type, so mixed precision is computed in one."""
    x, old, new = at.item(0), at.dtype("SrcT"), at.dtype("DstT")
    is_wide_integer = new.kind == "i" and new.itemsize >= 4
    if is_known(x):
        return tidy(x.astype(FLOAT64 if is_float(old) and is_float(new) else new))
    if (is_float(old) and is_float(new)) or (old.kind in "iu" and is_wide_integer):
        return x
    y = at.value(0)
    if is_float(new):
        return y.cast(at.graph.dtype)
    return y.cast(BOOL) if new == BOOL else (y if is_wide_integer else y.cast(new)).cast(INT64)


def _reduce(at: OpCall) -> Item:
    kind, x = at.op.kind, at.item(0)
    axes = sorted(set(at.axes(1, len(shape_of(x)))))
    keep = bool(at.attribute("keep_dims"))
    if not axes:
        return x
    if is_known(x) and kind in _REDUCTIONS:
        return np.asarray(_REDUCTIONS[kind](x, tuple(axes), keepdims=keep))
    if isinstance(x, np.ndarray) and x.ndim == 1 and kind == "Prod":
        total = at.graph.quotient(x.tolist(), [])
        return sizes_item([total] if keep else total)
    y = at.value(0)
    if kind in ("All", "Any"):
        counted = (y if kind == "Any" else y.op("Not")).cast(INT64)
        count = functional.reduce(counted, "Sum", axes, keep)
        return count.op("Greater" if kind == "Any" else "Equal", 0)
    if kind == "Mean" and y.dtype == INT64:
        raise Unsupported("a mean of integers")
    return functional.reduce(y, kind, axes, keep)


def _position(at: OpCall) -> Item:
    x = at.value(0)
    (axis,) = at.axes(1, x.rank)
    return (x.cast(INT64) if x.dtype == BOOL else x).op(at.op.kind, axis=axis, keepdims=0)


def _cumulative_sum(at: OpCall) -> Item:
    x = at.value(0)
    flags = {name: int(at.attribute(name)) for name in ("exclusive", "reverse")}
    return x.op("CumSum", checked_axis(at.constant(1), x.rank), **flags)


def _top_k(at: OpCall) -> Item:
    at.ignore("sorted")  # unsorted results may come in any order
    return at.graph.multi("TopK", 2, at.value(0), [at.constant(1)])[at.port]


def _one_hot(at: OpCall) -> Item:
    """By comparison, so that a negative id gives no "on" value."""
    ids, depth = at.value(0), at.constant(1)
    classes = at.graph.op("Range", 0, depth, 1, dims=[depth])
    y = where(views.unsqueeze(ids, -1).op("Equal", classes), at.value(2), at.value(3))
    return shaping.move(y, -1, at.attribute("axis"))


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys((*_REDUCTIONS, "Mean"), _reduce),
    **dict.fromkeys(("Select", "SelectV2"), _select),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
    **dict.fromkeys(("BiasAdd", "BiasAddV1"), _bias_add),
    "AddN": lambda at: functools.reduce(Value.__add__, _operands(at, *range(len(at.op.inputs)))),
    "LeakyRelu": lambda at: at.value(0).op("LeakyRelu", alpha=at.attribute("alpha")),
    "ClipByValue": lambda at: at.value(0).op("Min", at.value(2)).op("Max", at.value(1)),
    "Cast": _cast,
    "Cumsum": _cumulative_sum,
    "TopKV2": _top_k,
    "OneHot": _one_hot,
}
