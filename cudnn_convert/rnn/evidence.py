"""What a file's other tensors, and a buffer's name, say about the buffer's shape.

A wrong shape converts without an error, so neighbours decide only where they leave a single
place for the stack. Anything weaker, and the name always, merely orders the candidates.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from cudnn_convert.rnn.stack import BufferShape, Shape

_TABLE_NAME = re.compile(r"emb|lookup|vocab", re.IGNORECASE)
_SMALLEST_BUFFER = 8


@dataclass(frozen=True)
class _Neighbour:
    """A layer, as the widths that it may take and give. An embedding takes none."""

    label: str
    takes: frozenset[int]
    gives: frozenset[int]


class Neighbours:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1}
        vectors: dict[str, set[int]] = defaultdict(set)
        for name, shape in shapes.items():
            if len(shape) == 1:
                vectors[_layer_of(name)].add(shape[0])
        biases = {name: vectors[_layer_of(name)] & set(shape) for name, shape in matrices.items()}
        usual = any(biases.values())
        self._layers = [_neighbour(name, matrices[name], biases[name], usual) for name in matrices]
        self._taken = {width for layer in self._layers for width in layer.takes}
        self._given = {width for layer in self._layers for width in layer.gives}
        self._tables = [layer for layer in self._layers if not layer.takes]
        self._joined = sum(min(table.gives) for table in self._tables)
        axes = {size for shape in matrices.values() for size in shape}
        strays = {size for sizes in vectors.values() for size in sizes} - axes
        self._another_buffer = max(strays, default=0) >= _SMALLEST_BUFFER

    def touches(self, shape: Shape) -> int:
        """How many of the stack's two ends have the width of some neighbour."""
        return (shape.input_size in self._given) + (shape.output_size in self._taken)

    def narrow(
        self, shapes: Sequence[BufferShape], known: Collection[str]
    ) -> tuple[list[BufferShape], str]:
        """The shapes that have a place among the neighbours, and the evidence for the first.

        All of them, and no evidence, unless one fits its place exactly.
        """
        if self._another_buffer:  # a neighbour may as well belong to that one
            return list(shapes), ""
        exact = {shape: why for shape in shapes if (why := self._place(shape, known))}
        if not exact:
            return list(shapes), ""
        rivals = [s for s in shapes if s not in exact and self._place(s, known, loosely=True)]
        return [*exact, *rivals], next(iter(exact.values()))

    def _place(self, shape: Shape, known: Collection[str], loosely: bool = False) -> str:
        """Why the shape fits between the neighbours; empty if it does not."""
        widths = {shape.output_size}
        if loosely:  # the directions may be summed, or poolings of the output joined
            widths |= {shape.state_size, 2 * shape.output_size, 3 * shape.output_size}
        tables = self._tables
        joined = loosely and len(tables) > 1 and shape.input_size == self._joined
        if not (joined or shape.input_size in self._given or widths & self._taken):
            return ""
        heads = [layer for layer in self._layers if layer.takes & widths]
        later = self._downstream(widths) if shape.input_size in self._given else set()
        feeders = [
            layer
            for layer in self._layers
            if shape.input_size in layer.gives and not layer.takes & later
        ]
        feeders = tables if joined else feeders
        lone = len(self._layers) == 1
        if loosely and lone and shape.input_size in self._given:
            return "the only other layer may come first"
        fed = feeders or "input_size" in known or (lone and not tables)
        taken = heads or "hidden_size" in known or len(tables) == len(self._layers)
        if not (fed and taken):
            return ""
        reasons = [f"{layer.label} gives {shape.input_size} values" for layer in feeders[:1]]
        reasons += [f"{layer.label} takes {shape.output_size}" for layer in heads[:1]]
        return " and ".join(reasons)

    def _downstream(self, widths: set[int]) -> set[int]:
        """The widths that can follow from these: a layer that takes one cannot come first."""
        reached = set(widths)
        while new := {w for n in self._layers if n.takes & reached for w in n.gives} - reached:
            reached |= new
        return reached


def ranked(shapes: Sequence[BufferShape], name: str, neighbours: Neighbours) -> list[BufferShape]:
    """Likeliest first."""
    lowered = name.lower()
    named = [word for word in ("lstm", "gru", "relu", "tanh") if word in lowered]
    both = bool(re.search(r"bidir|(^|[^a-z])bi?_?(lstm|gru|rnn)", lowered))

    def oddness(shape: BufferShape) -> float:
        hidden = shape.hidden_size
        return (
            {"lstm": 0.0, "gru": 0.5, "rnn_tanh": 3.0, "rnn_relu": 3.1}[shape.cell]
            + 0.5 * shape.num_layers
            + abs(math.log2(shape.input_size / hidden))
            + 2.0 * (hidden > 16 and bool(hidden % 16 and hidden % 25))
            + 4.0 * ((shape.biases != "both") + shape.skip_input + bool(shape.proj_size))
            - 4.0 * neighbours.touches(shape)
            - 6.0 * any(word in shape.cell for word in named)
            - 4.0 * (both and shape.bidirectional)
        )

    return sorted(shapes, key=oddness)


def _layer_of(name: str) -> str:
    return re.sub(r"[^./_-]*$", "", name)


def _neighbour(name: str, shape: tuple[int, ...], bias: set[int], usual: bool) -> _Neighbour:
    """Frameworks disagree on a matrix's orientation, but its bias has the output's width."""
    label = f"{name} {list(shape)}"
    if len(bias) == 1:
        others = list(shape)
        others.remove(min(bias))
        return _Neighbour(label, frozenset(others), frozenset(bias))
    if len(shape) == 2 and (usual or _TABLE_NAME.search(name)):
        takes = () if _TABLE_NAME.search(name) or shape[0] > shape[1] else shape
        return _Neighbour(label, frozenset(takes), frozenset(shape[1:]))
    return _Neighbour(label, frozenset(shape), frozenset(shape))
