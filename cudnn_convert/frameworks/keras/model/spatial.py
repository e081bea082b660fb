"""Convolution, pooling, padding, cropping and upsampling in one to three dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

from cudnn_convert.frameworks.keras.file.backends import has_cntk_padding
from cudnn_convert.frameworks.keras.model.calls import KerasCall, LayerFunction
from cudnn_convert.frameworks.keras.model.elementwise import activate
from cudnn_convert.frameworks.keras.model.masks import zeroed
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Conv, ConvTranspose, Pool
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value

Spatial = Callable[[KerasCall, Value, int], Value]
"""Takes and gives (batch, channels, *space); the number is that of the axes of space."""
_IN_THE_RECORD = (
    *("filters", "depth_multiplier", "rank", "kernel_size", "use_bias", "groups", "strides"),
    *("dilation_rate", "padding", "output_padding"),
)


def _layer(function: Spatial, dimensions: int, at: KerasCall) -> Value:
    x, order = at.x, at.option("data_format") or "channels_last"
    if x.rank != dimensions + 2 or order not in ("channels_first", "channels_last"):
        raise ShapeError(f"it takes {dimensions + 2} axes, {order}, not {x}")
    if at.context.document.backend == "cntk" and has_cntk_padding(at.layer):
        raise Unsupported("same padding as the cntk backend placed it")
    channels = 1 if order == "channels_first" else -1
    at.require_sizes(x, channels)
    y = shaping.move(function(at, shaping.move(x, channels, 1), dimensions), 1, channels)
    return activate(at, y)


def _sizes(at: KerasCall, key: str, dimensions: int, default: int | list[int] = 1) -> list[int]:
    given = at.option(key) or default
    return list(given) if isinstance(given, list) else [given] * dimensions


def _convolution(at: KerasCall, x: Value, dimensions: int) -> Value:
    """Of any kind. A separable one has two records."""
    records = at.take_records(*_IN_THE_RECORD)
    first = records[0]
    assert isinstance(first, Conv | ConvTranspose)
    if isinstance(first, ConvTranspose) and at.layer.config.get("groups", 1) != 1:
        raise Unsupported("groups in a transposed convolution")
    if "pads" in first.unknown:
        padding, extra = at.option("padding"), at.option("output_padding")
        raise Unsupported(f"the padding {padding}" + (" with output_padding" if extra else ""))
    for record in records:
        x = apply(record, x)
    return x


def _pool(kind: Literal["max", "average"], at: KerasCall, x: Value, dimensions: int) -> Value:
    window, padding = _sizes(at, "pool_size", dimensions, 2), at.option("padding", "valid")
    strides = _sizes(at, "strides", dimensions, window)
    if padding not in ("valid", "same"):
        raise Unsupported(f"the padding {padding}")
    return apply(Pool(kind, window, strides, "same" if padding == "same" else ()), x)


def _global_pool(kind: str, dimensions: int, at: KerasCall) -> Value:
    x, keep = at.x, bool(at.option("keepdims"))
    first = 2 if at.option("data_format") == "channels_first" else 1
    axes = range(first, first + dimensions)
    if x.rank != dimensions + 2:
        raise ShapeError(f"it takes {dimensions + 2} axes, not {x}")
    if (kind, dimensions) == ("Mean", 1) and (mask := at.mask):
        mask = shaping.unsqueeze(mask, 3 - first)
        count = functional.reduce(mask.cast(x.dtype), "Sum", axes, keep)
        return functional.reduce(zeroed(x, mask), "Sum", axes, keep) / count
    return functional.reduce(x, kind, axes, keep)


def _margins(at: KerasCall, key: str, dimensions: int) -> list[tuple[int, int]]:
    given = at.option(key, 1)
    by_axis = given if isinstance(given, list) and dimensions > 1 else [given] * dimensions
    return [(m[0], m[1]) if isinstance(m, list) else (m, m) for m in by_axis]


def _zero_padding(at: KerasCall, x: Value, dimensions: int) -> Value:
    return shaping.pad(x, _margins(at, "padding", dimensions))


def _cropping(at: KerasCall, x: Value, dimensions: int) -> Value:
    for axis, (before, after) in enumerate(_margins(at, "cropping", dimensions), 2):
        x = shaping.cut(x, axis, before or None, -after or None)
    return x


def _upsampling(at: KerasCall, x: Value, dimensions: int) -> Value:
    if (method := at.option("interpolation", "nearest")) != "nearest":
        raise Unsupported(f"{method} interpolation")
    for axis, factor in enumerate(_sizes(at, "size", dimensions, 2), 2):
        shape = shaping.sizes(x)
        shape.insert(axis + 1, factor)
        x = shaping.regroup(shaping.expand(shaping.unsqueeze(x, axis + 1), shape), axis, axis + 2)
    return x


_SPATIAL: dict[str, Spatial] = {
    **dict.fromkeys(("Conv{}D", "Conv{}DTranspose"), _convolution),
    **dict.fromkeys(("DepthwiseConv{}D", "SeparableConv{}D"), _convolution),
    "MaxPooling{}D": functools.partial(_pool, "max"),
    "AveragePooling{}D": functools.partial(_pool, "average"),
    "ZeroPadding{}D": _zero_padding,
    "Cropping{}D": _cropping,
    "UpSampling{}D": _upsampling,
}

LAYERS: dict[str, LayerFunction] = {
    **{
        pattern.format(dimensions): functools.partial(_layer, function, dimensions)
        for pattern, function in _SPATIAL.items()
        for dimensions in (1, 2, 3)
    },
    **{
        f"Global{name}Pooling{dimensions}D": functools.partial(_global_pool, kind, dimensions)
        for name, kind in (("Max", "Max"), ("Average", "Mean"))
        for dimensions in (1, 2, 3)
    },
}
