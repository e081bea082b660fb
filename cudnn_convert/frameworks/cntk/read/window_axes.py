"""How the window of a convolution or pooling moves, with CNTK's own rule of padding."""

from __future__ import annotations

from dataclasses import dataclass

from cudnn_convert.frameworks.cntk.read.graph import CntkNode
from cudnn_convert.graph.nodes import ShapeError


@dataclass(frozen=True)
class WindowAxis:
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    automatic: bool
    """Whether CNTK chooses the padding. If not, `lower` and `upper` give it."""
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

    def breaks_groups(self, length: int | None) -> bool:
        """Whether it may pad more after the input than before it.

        CNTK then turns to code that gives every group of a convolution the first group's channels.
        """
        if not self.automatic or self.span % 2:
            return False
        return length is None or (self.stride < length and (length - 1) % self.stride % 2 == 0)

    def count(self, length: int) -> int:
        return (length + sum(self.pads(length) or ()) - self.span) // self.stride + 1


def window_axes(node: CntkNode, window: tuple[int | None, ...] | list[int]) -> list[WindowAxis]:
    defaults = {"strides": 1, "dilation": 1, "autoPadding": 0, "lowerPad": 0, "upperPad": 0}
    settings = (per_axis(node.attributes.get(k) or [v], len(window)) for k, v in defaults.items())
    axes = [
        WindowAxis(size or 0, stride, dilation, bool(automatic), lower, upper)
        for size, stride, dilation, automatic, lower, upper in zip(window, *settings, strict=True)
    ]
    if any(min(axis.size, axis.stride, axis.dilation) < 1 for axis in axes):
        raise ShapeError("its window has a size or a stride that is not stated")
    return axes


def per_axis(values: list[int] | tuple[int, ...], rank: int) -> list[int]:
    """A window's setting for its last axes in NumPy's order. The file's last value repeats."""
    return [values[min(axis, len(values) - 1)] for axis in reversed(range(rank))]
