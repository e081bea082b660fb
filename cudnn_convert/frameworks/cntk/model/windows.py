"""Convolution and pooling, with CNTK's own rule of padding."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cudnn_convert.frameworks.cntk.model.dynamic_axes import Item
from cudnn_convert.frameworks.cntk.read.graph import Node
from cudnn_convert.frameworks.cntk.read.weights import per_axis
from cudnn_convert.graph import functional, shaping, windows
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value


@dataclass(frozen=True)
class _Slide:
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    automatic: bool
    lower: int
    upper: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def pads(self, length: int | None) -> tuple[int, int] | None:
        """CNTK centres the windows in the input, which may crop it. None: known at run time."""
        if not self.automatic:
            return self.lower, self.upper
        if length is None and self.stride > 2:
            return None
        lower = (self.span - 1) // 2 - ((length or 1) - 1) % self.stride // 2
        return lower, self.span - 1 - lower

    def count(self, length: int) -> int:
        return (length + sum(self.pads(length) or ()) - self.span) // self.stride + 1


def _slides(node: Node, window: tuple[int | None, ...] | list[int]) -> list[_Slide]:
    defaults = {"strides": 1, "dilation": 1, "autoPadding": 0, "lowerPad": 0, "upperPad": 0}
    settings = (per_axis(node.attributes.get(k) or [v], len(window)) for k, v in defaults.items())
    slides = [
        _Slide(size or 0, stride, dilation, bool(automatic), lower, upper)
        for size, stride, dilation, automatic, lower, upper in zip(window, *settings, strict=True)
    ]
    if any(min(slide.size, slide.stride, slide.dilation) < 1 for slide in slides):
        raise ShapeError("its window has a size or a stride that is not stated")
    return slides


def _plain_pads(x: Value, slides: list[_Slide]) -> list[tuple[int, int]] | None:
    """Those that a node can take as an attribute."""
    pads = [slide.pads(length) for slide, length in zip(slides, x.shape[2:], strict=True)]
    plain = [pair for pair in pads if pair and min(pair) >= 0]
    return plain if len(plain) == len(pads) else None


def _padded(x: Value, slides: list[_Slide], fill: float) -> Value:
    graph = x.graph
    fixed = [(0, 0), (0, 0), *(slide.pads(1) or (0, 0) for slide in slides)]
    strides = graph.literal([1, 1, *(slide.stride if slide.automatic else 1 for slide in slides)])
    shift = (x.op("Shape") - 1).op("Mod", strides) / 2
    lower, upper = (graph.literal(side) for side in zip(*fixed, strict=True))
    dims = [size and size + sum(pair) for size, pair in zip(x.shape, fixed, strict=True)]
    pads = shaping.concat([lower - shift, upper + shift], 0)
    return x.op("Pad", pads, x.like(fill), dims=[*x.dims[:2], *dims[2:]])


def convolution(node: Node, kernel: Item, x: Item) -> Item:
    attributes = node.attributes
    if kernel.dynamic or not all(attributes["sharing"]):
        raise Unsupported("its kernel is not one shared weight")
    if not 2 <= x.rank <= 4 or kernel.rank not in (x.rank, x.rank + 1):
        raise Unsupported(f"a kernel of shape {kernel.value} on {x.value}")
    weight = kernel.widened(x.rank + 1).value
    channels, *slides = _slides(node, weight.shape[1:])
    groups, transposed = attributes.get("groups", 1), attributes.get("transpose")
    depth = channels.size if transposed or groups > 1 else x.shape[0] or channels.size
    if depth != channels.size or channels.count(depth) != 1 or (channels.pads(depth) or [1])[0]:
        raise Unsupported("its kernel also slides along the channels")
    strides, dilations = [s.stride for s in slides], [s.dilation for s in slides]

    def convolve(batch: Value) -> Value:
        pads = _plain_pads(batch, slides)
        batch = batch if pads else _padded(batch, slides, 0)
        return windows.convolution(
            batch, weight, strides=strides, pads=pads or (), dilations=dilations, groups=groups
        )

    def convolve_transposed(batch: Value) -> Value:
        wanted = per_axis(attributes.get("outputShape") or [0], len(slides))
        crops = [_crop(*axis) for axis in zip(slides, batch.shape[2:], wanted, strict=True)]
        return windows.transposed_convolution(
            batch, weight, strides=strides, pads=crops, dilations=dilations, groups=groups
        )

    return x.per_sample(convolve_transposed if transposed else convolve)


def _crop(slide: _Slide, length: int | None, wanted: int) -> tuple[int, int]:
    """What a transposed convolution cuts off its full result: the forward one's padding."""
    if wanted <= 0:
        return slide.pads(1) or (0, 0)
    if length is None or slide.count(wanted) != length:
        raise ShapeError(f"an input of {length} does not give its output size {wanted}")
    lower = (slide.pads(wanted) or (0, 0))[0]
    return lower, (length - 1) * slide.stride + slide.span - lower - wanted


def pooling(node: Node, x: Item) -> Item:
    attributes = node.attributes
    window, maximum = list(attributes["poolingWindowShape"][::-1]), attributes["poolingType"] == 0
    if min(window) < 0:  # global, over axes whose size is open
        count = x.rank - 1 if window == [-2] else len(window)
        axes = range(-count, 0)
        return x.holding(functional.reduce(x.value, "Max" if maximum else "Mean", axes, keep=True))
    slides = _slides(node, window)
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
        return windows.pool(
            batch,
            "max" if maximum else "average",
            [slide.size for slide in slides],
            strides=[slide.stride for slide in slides],
            pads=pads or (),
            ceil=ceil,
            count_pads=count_pads,
        )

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
