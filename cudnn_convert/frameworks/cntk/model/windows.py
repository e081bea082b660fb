"""Convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import replace

from cudnn_convert.frameworks.cntk.model.dynamic_axes import CntkValue
from cudnn_convert.frameworks.cntk.read.graph import CntkNode
from cudnn_convert.frameworks.cntk.read.slides import Slide, per_axis, slides_of
from cudnn_convert.graph import functional, shaping, windows
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Conv, ConvTranspose, Pool
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value


def _plain_pads(x: Value, slides: list[Slide]) -> list[tuple[int, int]] | None:
    """Those that a node can take as an attribute."""
    pads = [slide.pads(length) for slide, length in zip(slides, x.shape[2:], strict=True)]
    plain = [pair for pair in pads if pair and min(pair) >= 0]
    return plain if len(plain) == len(pads) else None


def _padded(x: Value, slides: list[Slide], fill: float) -> Value:
    """For padding that crops, or that depends on the size of a free axis."""
    lower: list[shaping.Size] = [0, 0]
    upper: list[shaping.Size] = [0, 0]
    dims = list(x.dims[:2])
    for slide, length, size in zip(slides, x.shape[2:], shaping.sizes(x)[2:], strict=True):
        pair = slide.pads(length)
        before, after = pair or slide.pads(1) or (0, 0)
        if pair is None and isinstance(size, shaping.Free):
            shift = (size.value - 1).op("Mod", slide.stride) / 2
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
    channels, *slides = slides_of(node, weight.shape[1:])
    groups, transposed = attributes.get("groups", 1), attributes.get("transpose")
    depth = channels.size if transposed or groups > 1 else x.shape[0] or channels.size
    if depth != channels.size or channels.count(depth) != 1 or (channels.pads(depth) or [1])[0]:
        raise Unsupported("its kernel also slides along the channels")

    def convolve(batch: Value) -> Value:
        if transposed:
            wanted = per_axis(attributes.get("outputShape") or [0], len(slides))
            pads = [_crop(*axis) for axis in zip(slides, batch.shape[2:], wanted, strict=True)]
        elif not (pads := _plain_pads(batch, slides) or []):
            batch = _padded(batch, slides, 0)
        if layer:  # the input's size is known by now, and with it the padding
            return apply(replace(layer, pads=pads, unknown=frozenset()), batch)
        function = windows.transposed_convolution if transposed else windows.convolution
        strides, dilations = [s.stride for s in slides], [s.dilation for s in slides]
        return function(
            batch, weight, strides=strides, pads=pads, dilations=dilations, groups=groups
        )

    return x.per_sample(convolve)


def _crop(slide: Slide, length: int | None, wanted: int) -> tuple[int, int]:
    """What a transposed convolution cuts off its full result: the forward one's padding."""
    if wanted <= 0:
        return slide.pads(1) or (0, 0)
    if length is None or slide.count(wanted) != length:
        raise ShapeError(f"an input of {length} does not give its output size {wanted}")
    lower = (slide.pads(wanted) or (0, 0))[0]
    return lower, (length - 1) * slide.stride + slide.span - lower - wanted


def pooling(node: CntkNode, x: CntkValue) -> CntkValue:
    attributes = node.attributes
    window, maximum = list(attributes["poolingWindowShape"][::-1]), attributes["poolingType"] == 0
    if min(window) < 0:  # global, over axes whose size is open
        count = x.rank - 1 if window == [-2] else len(window)
        axes = range(-count, 0)
        return x.holding(functional.reduce(x.value, "Max" if maximum else "Mean", axes, keep=True))
    slides = slides_of(node, window)
    while len(slides) > 1 and slides[0].size == slides[0].stride == 1:
        del slides[0]
    if len(slides) > min(3, x.rank):
        raise Unsupported(f"a window of {len(slides)} axes on {x.value}")
    ceil, count_pads = bool(attributes.get("ceilOutDim")), bool(attributes.get("includePad"))
    if ceil and any(
        s.automatic or s.stride > s.size or (count_pads and not maximum) for s in slides
    ):
        raise Unsupported("ceil_out_dim with padding, or with windows that start outside the input")

    def pool(batch: Value, pads: list[tuple[int, int]] | None = None) -> Value:
        layer = Pool(
            "max" if maximum else "average",
            [slide.size for slide in slides],
            strides=[slide.stride for slide in slides],
            pads=pads or (),
            ceil=ceil,
            count_pads=count_pads,
        )
        return apply(layer, batch)

    def pool_channels(sample: Value) -> Value:
        outer = sample.rank - len(slides)
        batch = sample if outer == 2 else shaping.regroup(sample, 1, outer)
        if pads := _plain_pads(batch, slides):
            y = pool(batch, pads)
        else:
            y = pool(_padded(batch, slides, -math.inf if maximum else 0))
            if not maximum and not count_pads:
                ones = shaping.expand(batch.like(1), [1, 1, *shaping.sizes(batch)[2:]])
                y /= pool(_padded(ones, slides, 0))
        sizes = [*shaping.sizes(sample)[:outer], *shaping.sizes(y)[2:]]
        return y if outer == 2 else shaping.reshape(y, sizes)

    return x.per_sample(pool_channels)
