"""Layers that join several inputs.

Keras 2 intersects their masks, 3.0 to 3.3 drop them, and later releases unite them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cudnn_convert.core.arrays import is_float
from cudnn_convert.frameworks.keras.masks.flow import UNITES_MASKS
from cudnn_convert.frameworks.keras.model.calls import KerasCall, KerasTensor, LayerFunction
from cudnn_convert.frameworks.keras.model.masks import all_along, any_along, zeroed
from cudnn_convert.frameworks.keras.model.normalisation import unit_norm
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import ShapeError, Value


def in_one_type(at: KerasCall, values: Sequence[Value]) -> list[Value]:
    """Integers of one type stay integers. Any other mixture becomes floating-point."""
    if len({value.dtype for value in values}) == 1 and not is_float(values[0].dtype):
        return list(values)
    return [value.cast(at.builder.dtype) for value in values]


def _fold(kind: str, values: Sequence[Value]) -> Value:
    return functools.reduce(lambda left, right: left.op(kind, right), values)


def _require_same_steps(
    at: KerasCall, values: Sequence[Value], except_axis: int | None = None
) -> None:
    """An axis that is merged with a fixed one cannot be freed."""
    for axis in range(1, values[0].rank):
        if axis != except_axis and any((value.shape[axis] or 0) > 1 for value in values):
            for value in values:
                at.require_sizes(value, axis)


def _arithmetic(kind: str, at: KerasCall) -> KerasTensor:
    rank = max(tensor.value.rank for tensor in at.inputs)
    values = [
        shaping.unsqueeze(x, *range(1, 1 + rank - x.rank))
        for x in in_one_type(at, [tensor.value for tensor in at.inputs])
    ]
    _require_same_steps(at, values)
    masks = [tensor.mask for tensor in at.inputs]
    present = [mask for mask in masks if mask]
    if at.release < UNITES_MASKS:
        mask = _fold("And", present) if present and at.release < (3,) else None
    else:
        mask = _fold("Or", present) if all(masks) else None
        if present and kind in ("Mul", "Max", "Min"):
            if any(tensor.value.rank != rank for tensor in at.inputs if tensor.mask):
                raise ShapeError("an input with a mask has fewer axes than the others")
            return KerasTensor(_skipping_masked(kind, values, masks, mask), mask)
    if kind == "Mean":
        return KerasTensor(_fold("Add", values).cast(at.builder.dtype) / len(values), mask)
    return KerasTensor(_fold(kind, values), mask)


def _skipping_masked(
    kind: str, values: Sequence[Value], masks: Sequence[Value | None], united: Value | None
) -> Value:
    """Where an operand is masked, the others make the result."""
    wide = [mask and shaping.unsqueeze(mask, -1) for mask in masks]
    if kind == "Mul":
        pairs = zip(values, wide, strict=True)
        y = _fold("Mul", [mask.op("Where", x, x.like(1)) if mask else x for x, mask in pairs])
        return zeroed(y, shaping.unsqueeze(united, -1)) if united else y
    y, seen = values[0], wide[0]
    for x, mask in zip(values[1:], wide[1:], strict=True):
        other = mask.op("Where", x, y) if mask else x
        y = (seen.op("Where", y, other) if seen else y).op(kind, other)
        seen = seen and mask and seen.op("Or", mask)
    return y


def _concatenate(at: KerasCall) -> KerasTensor:
    values = in_one_type(at, [tensor.value for tensor in at.inputs])
    axis = shaping.axis_of(values[0], at.option("axis", -1))
    y = shaping.concat(values, axis)
    _require_same_steps(at, values, axis)
    if not any(tensor.mask for tensor in at.inputs) or (3,) <= at.release < UNITES_MASKS:
        return KerasTensor(y)
    parts = []
    for tensor in at.inputs:
        x, mask = tensor.value, tensor.mask
        full = shaping.sizes(x)
        if mask and mask.rank == x.rank:
            parts.append(mask)
        else:
            narrow = shaping.unsqueeze(mask, -1) if mask else at.builder.literal(True)
            parts.append(shaping.expand(narrow, [*full[:-1], 1]))
    if axis != y.rank - 1:
        parts = [_along_features(at, part, keep=True) for part in parts]
    return KerasTensor(y, _along_features(at, shaping.concat(parts, axis)))


def _along_features(at: KerasCall, mask: Value, keep: bool = False) -> Value:
    return (all_along if at.release < UNITES_MASKS else any_along)(mask, [-1], keep)


def _dot(at: KerasCall) -> Value:
    left, right = (tensor.value.cast(at.builder.dtype) for tensor in at.inputs)
    axes = at.option("axes")
    axes = axes if isinstance(axes, list) else [axes, axes]
    first, second = map(shaping.axis_of, (left, right), axes)
    if not first or not second or max(left.rank, right.rank) > 3:
        raise ShapeError(
            f"it takes inputs of 2 or 3 axes, and no axis 0 in `axes`, not {left} and {right}"
        )
    if left.shape[first] or right.shape[second]:
        at.require_sizes(left, first)
        at.require_sizes(right, second)
    if at.option("normalize"):
        least = 1e-14 if at.release >= (3,) else 1e-12
        left, right = unit_norm(left, [first], least), unit_norm(right, [second], least)
    rows = shaping.move(left, first, -1) if left.rank == 3 else shaping.unsqueeze(left, 1)
    columns = shaping.move(right, second, 1) if right.rank == 3 else shaping.unsqueeze(right, 2)
    y = rows.op("MatMul", columns)
    if left.rank == 2:
        return shaping.squeeze(y, 1)
    return shaping.squeeze(y, 2) if right.rank == 2 else y


_ARITHMETIC = {
    "Add": "Add",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Average": "Mean",
    "Maximum": "Max",
    "Minimum": "Min",
}

LAYERS: dict[str, LayerFunction] = {
    **{name: functools.partial(_arithmetic, kind) for name, kind in _ARITHMETIC.items()},
    "Concatenate": _concatenate,
    "Dot": _dot,
}
