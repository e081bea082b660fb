"""Convolution and pooling in one to three dimensions, on (batch, channels, *space)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudnn_convert.graph import shaping
from cudnn_convert.graph.functional import Weight, named
from cudnn_convert.graph.layers import Pads, Pool
from cudnn_convert.graph.nodes import ShapeError, Value


def convolution(
    x: Value,
    weight: Weight,
    bias: Weight | None = None,
    *,
    strides: Sequence[int] = (),
    pads: Pads = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
) -> Value:
    """`weight` is (outputs, inputs / groups, *kernel)."""
    kernel = named(x, weight, "kernel")
    outputs, inputs, *window = (size or 0 for size in kernel.shape)
    _require_channels(x, len(window), inputs * groups)
    if groups < 1 or outputs % groups or (bias and bias.shape != (outputs,)):
        raise ShapeError(f"a kernel of shape {kernel} does not fit its bias or {groups} groups")
    strides, dilations = _per_axis(strides, window), _per_axis(dilations, window)
    spans = spans_of(window, dilations)
    pairs = padding_pairs(x, pads, spans, strides)
    if pairs is None:
        x, pairs = _padded_at_run_time(x, spans, strides, 0), [(0, 0)] * len(window)
    settings = _settings(x, window, spans, strides, pairs) | {"dilations": dilations}
    return x.op("Conv", kernel, bias and named(x, bias, "bias"), group=groups, **settings)


def transposed_convolution(
    x: Value,
    weight: Weight,
    bias: Weight | None = None,
    *,
    strides: Sequence[int] = (),
    pads: Sequence[int | tuple[int, int]] = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
    extra: Sequence[int] = (),
) -> Value:
    """`weight` is (inputs, outputs / groups, *kernel). `pads` crop; `extra` lengthens the end."""
    kernel = named(x, weight, "kernel")
    inputs, _, *window = (size or 0 for size in kernel.shape)
    _require_channels(x, len(window), inputs)
    settings = {"strides": _per_axis(strides, window), "dilations": _per_axis(dilations, window)}
    y = x.op("ConvTranspose", kernel, group=groups, **settings)
    ends = zip(padding_pairs(x, pads, window, ()) or (), extra or [0] * len(window), strict=True)
    y = shaping.pad(y, [(-before, more - after) for (before, after), more in ends])
    return y + shaping.unsqueeze(named(x, bias, "bias"), *range(1, x.rank - 1)) if bias else y


def pool(x: Value, layer: Pool) -> Value:
    kind, window = layer.kind, layer.window
    _require_channels(x, len(window), None)
    window, strides = _per_axis(window, window), _per_axis(layer.strides, window)
    operator = "MaxPool" if kind == "max" else "AveragePool"
    pairs = padding_pairs(x, layer.pads, window, strides)
    if pairs is None:
        padded = _padded_at_run_time(x, window, strides, float("-inf") if kind == "max" else 0)
        y = pool(padded, Pool(kind, window, strides))
        if kind == "max" or layer.count_pads:
            return y
        ones = shaping.expand(x.like(1), [1, 1, *shaping.sizes(x)[2:]])
        return y / pool(ones, Pool(kind, window, strides, layer.pads, count_pads=True))
    if any(max(pair) >= size for pair, size in zip(pairs, window, strict=True)):
        raise ShapeError(f"its padding {pairs} is not smaller than its window {window}")
    # onnx and onnxruntime disagree on ceil_mode, so the overhang is written as padding.
    more = [0] * len(window)
    if layer.ceil:
        more = [
            max(0, min(step - 1, size - 1 - after))
            for (_, after), size, step in zip(pairs, window, strides, strict=True)
        ]
    if kind == "average" and layer.count_pads:
        x, pairs = shaping.pad(x, pairs), [(0, 0)] * len(window)
    pairs = [(before, after + extra) for (before, after), extra in zip(pairs, more, strict=True)]
    return x.op(operator, **_settings(x, window, window, strides, pairs))


def _require_channels(x: Value, dimensions: int, channels: int | None) -> None:
    if x.rank != dimensions + 2 or (channels is not None and x.shape[1] not in (None, channels)):
        depth = "" if channels is None else f" and {channels} channels"
        raise ShapeError(f"it takes {dimensions + 2} axes{depth}, not {x} (channels first)")


def _per_axis(values: Sequence[int], window: Sequence[int]) -> list[int]:
    result = [int(value) for value in values] or [1] * len(window)
    if len(result) != len(window) or min(result, default=0) < 1:
        raise ShapeError(f"{result} are no sizes or steps for a window of {len(window)} axes")
    return result


def spans_of(window: Sequence[int], dilations: Sequence[int]) -> list[int]:
    """How many positions a dilated window covers on each axis."""
    steps = _per_axis(dilations, window)
    return [(size - 1) * step + 1 for size, step in zip(window, steps, strict=True)]


def padding_pairs(
    x: Value, pads: Pads, spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]] | None:
    """(before, after) by axis; None where that depends on the size of a free axis."""
    if not isinstance(pads, str):
        return [p if isinstance(p, tuple) else (p, p) for p in pads] or [(0, 0)] * len(spans)
    pairs = []
    for size, span, stride in zip(x.shape[2:], spans, _per_axis(strides, spans), strict=True):
        if size is None and stride > 1 and span > 1:
            return None
        total = max(span - 1 - ((size or 1) - 1) % stride, 0)
        pairs.append((total // 2, total - total // 2))
    return pairs


def _padded_at_run_time(
    x: Value, spans: Sequence[int], strides: Sequence[int], fill: float
) -> Value:
    """The "same" rule in nodes: auto_pad fails with dilation, or a stride above the window."""
    graph = x.graph
    steps = graph.literal([1, 1, *strides])
    overlap = graph.literal([0, 0, *(span - 1 for span in spans)])
    total = (overlap - (x.op("Shape") - 1).op("Mod", steps)).op("Max", 0)
    pads = shaping.concat([total / 2, total - total / 2], 0)
    dims = [
        size and size + max(span - 1 - (size - 1) % stride, 0)
        for size, span, stride in zip(x.shape[2:], spans, strides, strict=True)
    ]
    return x.op("Pad", pads, x.like(fill), dims=[*x.dims[:2], *dims])


def _settings(
    x: Value,
    window: Sequence[int],
    spans: Sequence[int],
    strides: Sequence[int],
    pairs: Sequence[tuple[int, int]],
) -> dict[str, Any]:
    """The attributes that convolution and pooling share."""
    for size, span, pair in zip(x.shape[2:], spans, pairs, strict=True):
        if size is not None and size + sum(pair) < span:
            raise ShapeError(f"its input {x} is smaller than its window {list(spans)}")
    before, after = zip(*pairs, strict=True)
    return {"kernel_shape": list(window), "strides": list(strides), "pads": [*before, *after]}
