"""Convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import replace

from cudnn_convert.frameworks.cntk.model.dynamic_axes import CntkValue
from cudnn_convert.frameworks.cntk.read.graph import CntkNode
from cudnn_convert.frameworks.cntk.read.window_axes import WindowAxis, per_axis, window_axes
from cudnn_convert.graph import functional, shaping, windows
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Conv, ConvTranspose, Pool
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value


def _plain_pads(x: Value, axes: list[WindowAxis]) -> list[tuple[int, int]] | None:
    """Those that a node can take as an attribute."""
    pads = [axis.pads(length) for axis, length in zip(axes, x.shape[2:], strict=True)]
    plain = [pair for pair in pads if pair and min(pair) >= 0]
    return plain if len(plain) == len(pads) else None


def _padded(x: Value, axes: list[WindowAxis], fill: float) -> Value:
    """For padding that crops, or that depends on the size of a free axis."""
    lower: list[shaping.Size] = [0, 0]
    upper: list[shaping.Size] = [0, 0]
    dims = list(x.dims[:2])
    for axis, length, size in zip(axes, x.shape[2:], shaping.sizes(x)[2:], strict=True):
        pair = axis.pads(length)
        before, after = pair or axis.pads(1) or (0, 0)
        if pair is None and isinstance(size, shaping.Free):
            shift = (size.value - 1).op("Mod", axis.stride) / 2
            lower.append(shaping.Free(before - shift))
            upper.append(shaping.Free(shift + after))
        else:
            lower.append(before)
            upper.append(after)
        dims.append(length and length + before + after)
    return x.op("Pad", shaping.vector(x.graph, [*lower, *upper]), x.like(fill), dims=dims)


def convolution(
    node: CntkNode, kernel: CntkValue, x: CntkValue, layer: Conv | ConvTranspose | None = None
) -> CntkValue:
    """`layer` is what the reader made of the node, if its kernel is stored."""
    attributes = node.attributes
    if kernel.dynamic or not all(attributes["sharing"]):
        raise Unsupported("its kernel is not one shared weight")
    if not 2 <= x.rank <= 4 or kernel.rank not in (x.rank, x.rank + 1):
        raise Unsupported(f"a kernel of shape {kernel.value} on {x.value}")
    weight = kernel.widened(x.rank + 1).value
    channels, *axes = window_axes(node, weight.shape[1:])
    groups, transposed = attributes.get("groups", 1), attributes.get("transpose")
    depth = channels.size if transposed or groups > 1 else x.shape[0] or channels.size
    if depth != channels.size or channels.count(depth) != 1 or (channels.pads(depth) or [1])[0]:
        raise Unsupported("its kernel also slides along the channels")
    if groups > 1 and any(map(WindowAxis.breaks_groups, axes, x.shape[1:])):
        raise Unsupported("it pads an even kernel, for which CNTK mixes up the groups")

    def convolve(batch: Value) -> Value:
        if transposed:
            wanted = per_axis(attributes.get("outputShape") or [0], len(axes))
            pads = [_crop(*axis) for axis in zip(axes, batch.shape[2:], wanted, strict=True)]
        elif not (pads := _plain_pads(batch, axes) or []):
            batch = _padded(batch, axes, 0)
        if layer:  # the input's size is known by now, and with it the padding
            return apply(replace(layer, pads=pads, unknown=frozenset()), batch)
        function = windows.transposed_convolution if transposed else windows.convolution
        strides, dilations = [a.stride for a in axes], [a.dilation for a in axes]
        return function(
            batch, weight, strides=strides, pads=pads, dilations=dilations, groups=groups
        )

    return x.per_sample(convolve)


def _crop(axis: WindowAxis, length: int | None, wanted: int) -> tuple[int, int]:
    """What a transposed convolution cuts off its full result: the forward one's padding."""
    if wanted <= 0:
        return axis.pads(1) or (0, 0)
    if length is None or axis.count(wanted) != length:
        raise ShapeError(f"an input of {length} does not give its output size {wanted}")
    lower = (axis.pads(wanted) or (0, 0))[0]
    return lower, (length - 1) * axis.stride + axis.span - lower - wanted


def pooling(node: CntkNode, x: CntkValue) -> CntkValue:
    attributes = node.attributes
    window, maximum = list(attributes["poolingWindowShape"][::-1]), attributes["poolingType"] == 0
    if not window:  # global, over a single number
        return x
    if min(window) < 0:  # global, over axes whose size is open
        count = x.rank - 1 if window == [-2] else len(window)
        kind = "Max" if maximum else "Mean"
        return x.holding(functional.reduce(x.value, kind, range(-count, 0), keep=True))
    axes = window_axes(node, window)
    while len(axes) > 1 and axes[0].size == axes[0].stride == 1:
        del axes[0]
    if len(axes) > min(3, x.rank):
        raise Unsupported(f"a window of {len(axes)} axes on {x.value}")
    ceil, count_pads = bool(attributes.get("ceilOutDim")), bool(attributes.get("includePad"))
    is_irregular = any(axis.automatic or axis.stride > axis.size for axis in axes)
    if ceil and (is_irregular or (count_pads and not maximum)):
        raise Unsupported("ceil_out_dim with padding, or with windows that start outside the input")

    def pool(batch: Value, pads: list[tuple[int, int]] | None = None) -> Value:
        sizes, strides = [axis.size for axis in axes], [axis.stride for axis in axes]
        layer = Pool("max" if maximum else "average", sizes, strides, pads or (), ceil, count_pads)
        return apply(layer, batch)

    def pool_channels(sample: Value) -> Value:
        outer = sample.rank - len(axes)
        batch = sample if outer == 2 else shaping.regroup(sample, 1, outer)
        if pads := _plain_pads(batch, axes):
            y = pool(batch, pads)
        else:
            y = pool(_padded(batch, axes, -math.inf if maximum else 0))
            if not maximum and not count_pads:
                ones = shaping.expand(batch.like(1), [1, 1, *shaping.sizes(batch)[2:]])
                y /= pool(_padded(ones, axes, 0))
        sizes = [*shaping.sizes(sample)[:outer], *shaping.sizes(y)[2:]]
        return y if outer == 2 else shaping.reshape(y, sizes)

    return x.per_sample(pool_channels)
