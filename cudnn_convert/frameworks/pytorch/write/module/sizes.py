"""Arithmetic on shapes, as Python's own integers: `x.shape[1]`, not chains of Shape and Gather."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudnn_convert.core.arrays import Array
from cudnn_convert.frameworks.pytorch.write.module.method_body import MethodBody
from cudnn_convert.frameworks.pytorch.write.syntax import Code, binary, call, unary
from cudnn_convert.graph.nodes import Primitive, Value
from cudnn_convert.graph.shaping import measured_axes

_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "//", "Mod": "%"}
_KEEP_VALUES = ("Unsqueeze", "Squeeze", "Reshape", "Cast")
_LONGEST = 30


def fold_constant(f: MethodBody, node: Primitive) -> bool:
    """Keeps a literal that is only reshaped or retyped a literal."""
    array, y = f.constant(node.inputs[0]), node.outputs[0]
    if array is None or node.kind not in _KEEP_VALUES:
        return False
    shape: Any = [-1 if size is None else size for size in y.shape]
    if shape.count(-1) > 1:
        return False
    f.constants[y] = array.reshape(shape).astype(y.dtype)
    return True


def write_sizes(f: MethodBody, node: Primitive) -> bool:
    """Handles the node if it computes sizes from sizes."""
    y = node.outputs[0]
    if y.rank > 1 or (codes := _sizes(f, node)) is None:
        return False
    f.sizes[y] = [f.assign(code, "size") if len(code.text) > _LONGEST else code for code in codes]
    return True


def _sizes(f: MethodBody, node: Primitive) -> list[Code] | None:
    inputs, y = list(node.used_values()), node.outputs[0]
    if node.kind == "Shape":
        return [f.size(inputs[0], axis) for axis in measured_axes(node)]
    if not all(_is_small(f, value) for value in inputs):
        return None
    first, *others = map(f.integers, inputs)
    settings = [f.constant(value) for value in inputs[1:]]
    if node.kind in _KEEP_VALUES and y.dtype.kind != "b":
        return first
    if y.dtype.kind != "i":
        return None
    if node.kind == "Concat":
        return [code for part in (first, *others) for code in part]
    if node.kind == "Neg":
        return [unary("-", code) for code in first]
    if node.kind in (*_OPERATORS, "Max", "Min"):
        count = max(len(first), len(others[0]))
        pairs = zip(*(side * (count // len(side)) for side in (first, *others)), strict=True)
        if node.kind in _OPERATORS:
            return [binary(a, _OPERATORS[node.kind], b) for a, b in pairs]
        return [call(node.kind.lower(), *pair) for pair in pairs]
    known: list[Array] = [array for array in settings if array is not None]
    if node.kind == "Gather" and known:
        return [first[index] for index in np.ravel(known[0])]
    if node.kind == "Slice" and len(known) == len(settings):
        start, stop, *rest = (int(array[0]) for array in known)
        return first[start : stop : rest[1] if rest[1:] else 1]
    return None


def _is_small(f: MethodBody, value: Value) -> bool:
    known = value in f.sizes or f.constant(value) is not None
    return known and value.rank <= 1 and value.dtype.kind == "i" and (value.shape or [1])[0] != 0
