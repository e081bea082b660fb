"""Recurrent cells with their weights in memory, so that they can be run, changed and run again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.report import Location
from cudnn_convert.core.arrays import FLOAT64, Array
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.compare import StackCell, output_error
from cudnn_convert.rnn.forward import can_run, run_cell
from cudnn_convert.rnn.stack import Cell, Variant

_LARGE = 100_000
"""The number of weights above which a copy of them in float64 is worth avoiding."""


@dataclass(frozen=True, eq=False)
class LoadedCell:
    """One direction of one layer. Both biases are present, and the activation is spelled out."""

    kind: Cell
    variant: Variant
    arrays: Mapping[str, Array]
    """By their names in `CellWeights`."""
    backwards: bool
    joined_input: bool = False
    """Whether its input is the two halves of a bidirectional layer."""
    flipped: bool = False
    """Whether its output is reversed in time, as Keras leaves that of a backward layer."""

    @staticmethod
    def of(source: StackCell, joined_input: bool) -> LoadedCell:
        stack = source.stack
        if not can_run(stack.variant):
            raise Refused(f"{stack.name} cannot be run: it has {' and '.join(stack.departures())}")
        arrays = {part: tensor.load() for part, tensor in source.weights.tensors().items()}
        for part in ("bw", "br"):
            arrays[part] = arrays.get(part, np.zeros(stack.shape.gate_rows)).astype(FLOAT64)
        variant = replace(stack.variant, activation=stack.activation)
        return LoadedCell(stack.cell, variant, arrays, source.backwards, joined_input)

    @property
    def input_size(self) -> int:
        return int(self.arrays["w"].shape[1])

    @property
    def output_size(self) -> int:
        return int(self.arrays["r"].shape[1])

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays.values())

    @property
    def total_bias(self) -> Array:
        total: Array = self.arrays["bw"] + self.arrays["br"]
        return total

    @property
    def keeps_biases_apart(self) -> bool:
        """In cuDNN's GRU the reset gate scales one of the candidate's two biases."""
        return self.kind == "gru" and not self.variant.reset_before

    def changed(self, **arrays: Array) -> LoadedCell:
        return replace(self, arrays={**self.arrays, **arrays})

    def run(self, x: Array, lengths: Array | None = None) -> Array:
        """Computes in the type of `x`."""
        y = run_cell(self.kind, self.variant, self.arrays, x, self.backwards, lengths)
        if not self.flipped:
            return y
        steps = np.arange(len(y))[:, None]
        ends = len(y) if lengths is None else lengths
        order = np.where(steps < ends, ends - 1 - steps, steps)
        return np.take_along_axis(y, order[:, :, None], axis=0)


LoadedLayer: TypeAlias = tuple[LoadedCell, ...]
"""Its cells take one input, and their outputs are joined in this order."""
Network: TypeAlias = tuple[LoadedLayer, ...]
Cells: TypeAlias = Sequence[Sequence[StackCell]]
"""A network that is not loaded yet."""
Positions: TypeAlias = tuple[tuple[int, int], ...]
"""Cells of a network, each as its layer and its index in that layer."""


def load_network(cells: Cells) -> Network:
    return tuple(
        tuple(LoadedCell.of(cell, index > 0 and len(cells[index - 1]) == 2) for cell in layer)
        for index, layer in enumerate(cells)
    )


def stack_names(cells: Cells) -> list[str]:
    return list(dict.fromkeys(cell.stack.name for layer in cells for cell in layer))


def all_cells(network: Network) -> list[LoadedCell]:
    return [cell for layer in network for cell in layer]


def all_positions(network: Network) -> Positions:
    return tuple((index, way) for index, layer in enumerate(network) for way in range(len(layer)))


def with_cells(network: Network, new: Mapping[tuple[int, int], LoadedCell | None]) -> Network:
    """With other cells in these positions. None leaves a cell as it is."""
    return tuple(
        tuple(new.get((index, way)) or cell for way, cell in enumerate(layer))
        for index, layer in enumerate(network)
    )


def prefers_float32(network: Network, tolerance: float) -> bool:
    """Whether float32 is exact enough, and saves a large copy of the weights."""
    cells = all_cells(network)
    is_narrow = all(cell.arrays["r"].itemsize <= 4 for cell in cells)
    return is_narrow and tolerance > 1e-5 and sum(cell.size for cell in cells) > _LARGE


def is_narrow_miss(error: float, tolerance: float) -> bool:
    """Whether our own arithmetic in float32 could be what failed a port."""
    return tolerance < error < 1e-2


def run_layer(layer: LoadedLayer, x: Array, lengths: Array | None = None) -> Array:
    """A layer that does not take this input gives an output of no width, which nothing equals."""
    if any(cell.input_size != x.shape[2] for cell in layer):
        return x[:, :, :0]
    return np.concatenate([cell.run(x, lengths) for cell in layer], axis=2)


def run_network(
    network: Iterable[LoadedLayer], x: Array, lengths: Array | None = None
) -> list[Array]:
    """The output of each layer."""
    outputs = []
    for layer in network:
        x = run_layer(layer, x, lengths)
        outputs.append(x)
    return outputs


def with_one_direction(network: Network, kept: Mapping[int, int]) -> Network:
    """`kept` gives the one cell that stays in some layers. The next layer takes only that half."""
    layers = []
    for index, layer in enumerate(network):
        if index - 1 in kept and layer[0].input_size == 2 * network[index - 1][0].output_size:
            half = kept[index - 1]
            layer = tuple(
                replace(cell.changed(w=np.hsplit(cell.arrays["w"], 2)[half]), joined_input=False)
                for cell in layer
            )
        layers.append((layer[kept[index]],) if index in kept else layer)
    return tuple(layers)


def location_of(network: Network, layer: int, way: int) -> Location:
    """In a layer of one cell, way 1 is the direction that it lacks."""
    only_backwards = len(network[layer]) == 1 and network[layer][0].backwards
    return Location(layer, "backward" if bool(way) != only_backwards else "forward")


def error_of(found: Array, expected: Array) -> float:
    """Like `output_error`, except that a NaN agrees with nothing, not even another."""
    return output_error(found, expected) if np.isfinite(expected).all() else float("inf")
