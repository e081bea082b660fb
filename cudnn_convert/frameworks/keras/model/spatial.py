"""Convolution, pooling, padding, cropping and upsampling in one to three dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

from cudnn_convert.frameworks.keras.model.elementwise import activate
from cudnn_convert.frameworks.keras.model.masks import zeroed
from cudnn_convert.frameworks.keras.model.site import LayerFunction, Site
from cudnn_convert.graph import functional, shaping, windows
from cudnn_convert.graph.layers import Pads
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value

Spatial = Callable[[Site, Value, int], Value]
"""Takes and gives (batch, channels, *space); the number is that of the axes of space."""


def _layer(function: Spatial, dimensions: int, at: Site) -> Value:
    x, order = at.x, at.option("data_format") or "channels_last"
    if x.rank != dimensions + 2 or order not in ("channels_first", "channels_last"):
        raise ShapeError(f"it takes {dimensions + 2} axes, {order}, not {x}")
    channels = 1 if order == "channels_first" else -1
    at.require_sizes(x, channels)
    y = shaping.move(function(at, shaping.move(x, channels, 1), dimensions), 1, channels)
    return activate(at, y)


def _sizes(at: Site, key: str, dimensions: int, default: int | list[int] = 1) -> list[int]:
    given = at.option(key) or default
    return list(given) if isinstance(given, list) else [given] * dimensions


def _pads(at: Site, spans: list[int]) -> Pads:
    padding = at.option("padding", "valid")
    if padding == "causal":
        return [(span - 1, 0) for span in spans]
    if padding not in ("valid", "same"):
        raise Unsupported(f"the padding {padding}")
    uneven = any(span % 2 == 0 for span in spans) or max(_sizes(at, "strides", 1, spans)) > 1
    if padding == "same" and uneven and at.context.document.backend in ("theano", "cntk"):
        raise Unsupported(f"same padding as the {at.context.document.backend} backend placed it")
    return "same" if padding == "same" else ()


def _window(at: Site, dimensions: int) -> tuple[list[int], list[int], list[int]]:
    """Strides, dilations, and how far the dilated kernel reaches."""
    at.ignore("filters", "depth_multiplier", "rank")
    kernel, dilations = (_sizes(at, key, dimensions) for key in ("kernel_size", "dilation_rate"))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    return _sizes(at, "strides", dimensions), dilations, spans


def _kernel(at: Site, role: str, dimensions: int) -> Value:
    """Keras's last two axes, swapped, come first."""
    tensor = at.weight(role)
    if tensor.ndim != dimensions + 2:
        raise ShapeError(f"its {role} has the shape {tensor.shape}")
    return at.builder.weight(tensor.transpose(dimensions + 1, dimensions, *range(dimensions)), role)


def _convolution(at: Site, x: Value, dimensions: int) -> Value:
    strides, dilations, spans = _window(at, dimensions)
    return windows.convolution(
        x,
        _kernel(at, "kernel", dimensions),
        at.optional("bias", "use_bias"),
        strides=strides,
        pads=_pads(at, spans),
        dilations=dilations,
        groups=at.option("groups", 1),
    )


def _depthwise(at: Site, x: Value, dimensions: int) -> Value:
    """Also the separable convolution, which adds a pointwise one."""
    strides, dilations, spans = _window(at, dimensions)
    at.ignore("groups")
    kernel, bias = _kernel(at, "depthwise_kernel", dimensions), at.optional("bias", "use_bias")
    separable = "pointwise_kernel" in at.layer.tensors
    y = windows.convolution(
        x,
        shaping.regroup(shaping.swap(kernel, 0, 1), 0, 2, [-1, 1]),
        None if separable else bias,
        strides=strides,
        pads=_pads(at, spans),
        dilations=dilations,
        groups=kernel.shape[1] or 0,
    )
    if separable:
        return windows.convolution(y, _kernel(at, "pointwise_kernel", dimensions), bias)
    return y


def _transposed(at: Site, x: Value, dimensions: int) -> Value:
    strides, dilations, spans = _window(at, dimensions)
    if at.option("groups", 1) != 1:
        raise Unsupported("groups in a transposed convolution")
    same = _pads(at, spans) == "same"
    overlaps = [max(span - stride, 0) * same for span, stride in zip(spans, strides, strict=True)]
    return windows.transposed_convolution(
        x,
        _kernel(at, "kernel", dimensions),
        at.optional("bias", "use_bias"),
        strides=strides,
        pads=[(overlap // 2, overlap - overlap // 2) for overlap in overlaps],
        dilations=dilations,
        extra=[max(stride - span, 0) for span, stride in zip(spans, strides, strict=True)],
    )


def _pool(kind: Literal["max", "average"], at: Site, x: Value, dimensions: int) -> Value:
    window = _sizes(at, "pool_size", dimensions, 2)
    strides = _sizes(at, "strides", dimensions, window)
    return windows.pool(x, kind, window, strides=strides, pads=_pads(at, window))


def _global_pool(kind: str, dimensions: int, at: Site) -> Value:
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


def _margins(at: Site, key: str, dimensions: int) -> list[tuple[int, int]]:
    given = at.option(key, 1)
    by_axis = given if isinstance(given, list) and dimensions > 1 else [given] * dimensions
    return [(m[0], m[1]) if isinstance(m, list) else (m, m) for m in by_axis]


def _zero_padding(at: Site, x: Value, dimensions: int) -> Value:
    return shaping.pad(x, _margins(at, "padding", dimensions))


def _cropping(at: Site, x: Value, dimensions: int) -> Value:
    for axis, (before, after) in enumerate(_margins(at, "cropping", dimensions), 2):
        x = shaping.cut(x, axis, before or None, -after or None)
    return x


def _upsampling(at: Site, x: Value, dimensions: int) -> Value:
    if (method := at.option("interpolation", "nearest")) != "nearest":
        raise Unsupported(f"{method} interpolation")
    for axis, factor in enumerate(_sizes(at, "size", dimensions, 2), 2):
        shape = shaping.sizes(x)
        shape.insert(axis + 1, factor)
        x = shaping.regroup(shaping.expand(shaping.unsqueeze(x, axis + 1), shape), axis, axis + 2)
    return x


_SPATIAL: dict[str, Spatial] = {
    "Conv{}D": _convolution,
    "Conv{}DTranspose": _transposed,
    "DepthwiseConv{}D": _depthwise,
    "SeparableConv{}D": _depthwise,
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
