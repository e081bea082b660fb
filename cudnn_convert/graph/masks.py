"""The expansions of `PackSteps` and `UnpackSteps`. A mask is a boolean (batch, time)."""

from __future__ import annotations

from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.layers import UnpackSteps
from cudnn_convert.graph.nodes import INT64, Value


def pack(x: Value, mask: Value) -> list[Value]:
    _, seen, total = _counts(mask)
    steps = shaping.expand(functional.positions(mask, 1), shaping.sizes(mask))
    places = mask.op("Where", seen - 1, total + steps - seen)
    packed = _steps_at(x, steps.op("ScatterElements", places, steps, axis=1))
    return [packed, shaping.squeeze(total, 1)]


def unpack(layer: UnpackSteps, y: Value, mask: Value, before: Value | None) -> Value:
    ones, seen, total = _counts(mask)
    index = seen - ones if layer.backwards else seen - 1
    started = index.op("Less", total) if layer.backwards else index.op("Greater", -1)
    y = _steps_at(y, started.op("Where", index, index.like(0)))
    keep = shaping.unsqueeze(started if layer.repeat else mask, 2)
    return keep.op("Where", y, shaping.unsqueeze(before, 1) if before else y.like(0))


def _counts(mask: Value) -> tuple[Value, Value, Value]:
    """The mask as numbers, the unmasked steps so far, and those of the whole row."""
    ones = mask.cast(INT64)
    return ones, ones.op("CumSum", 1), functional.reduce(ones, "Sum", [1], keep=True)


def _steps_at(x: Value, index: Value) -> Value:
    return x.op("GatherND", shaping.unsqueeze(index, 2), batch_dims=1, dims=x.dims)
