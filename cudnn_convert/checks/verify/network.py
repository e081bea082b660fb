"""Loaded cells that can be altered and run again: what a diagnosis experiments on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.report import Place
from cudnn_convert.core.arrays import FLOAT64, Array, DType
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.compare import StackCell, output_error, tolerance_for
from cudnn_convert.rnn.forward import can_run, run_cell
from cudnn_convert.rnn.stack import Cell, Variant


@dataclass(frozen=True, eq=False)
class Unit:
    """One direction of one layer. Both biases are present, and the activation is spelled out."""

    cell: Cell
    variant: Variant
    arrays: Mapping[str, Array]
    backwards: bool
    joined_input: bool = False
    """Whether its input is the two halves of a bidirectional layer."""
    flipped: bool = False
    """Whether its output is reversed in time, as Keras leaves that of a backward layer."""

    @staticmethod
    def of(source: StackCell, joined_input: bool) -> Unit:
        stack = source.stack
        if not can_run(stack.variant):
            raise Refused(f"{stack.name} cannot be run: it has {' and '.join(stack.departures())}")
        arrays = {part: tensor.load() for part, tensor in source.weights.tensors().items()}
        for part in ("bw", "br"):
            arrays[part] = arrays.get(part, np.zeros(stack.shape.gate_rows)).astype(FLOAT64)
        own = "relu" if stack.cell == "rnn_relu" else "tanh"
        variant = replace(stack.variant, activation=stack.variant.activation or own)
        return Unit(stack.cell, variant, arrays, source.backwards, joined_input)

    @property
    def input_size(self) -> int:
        return int(self.arrays["w"].shape[1])

    @property
    def output_size(self) -> int:
        return int(self.arrays["r"].shape[1])

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays.values())

    def changed(self, **arrays: Array) -> Unit:
        return replace(self, arrays={**self.arrays, **arrays})

    def run(self, x: Array, lengths: Array | None = None) -> Array:
        """Computes in the type of `x`."""
        y = run_cell(self.cell, self.variant, self.arrays, x, self.backwards, lengths)
        if not self.flipped:
            return y
        steps = np.arange(len(y))[:, None]
        ends = len(y) if lengths is None else lengths
        order = np.where(steps < ends, ends - 1 - steps, steps)
        return np.take_along_axis(y, order[:, :, None], axis=0)


Row: TypeAlias = tuple[Unit, ...]
"""A layer: its units take one input, and their outputs are joined in this order."""
Network: TypeAlias = tuple[Row, ...]
Cells: TypeAlias = Sequence[Sequence[StackCell]]
"""A network that is not loaded yet."""


def load_network(cells: Cells) -> Network:
    return tuple(
        tuple(Unit.of(cell, index > 0 and len(cells[index - 1]) == 2) for cell in row)
        for index, row in enumerate(cells)
    )


def run_row(row: Row, x: Array, lengths: Array | None = None) -> Array:
    """A row that does not take this input gives an output of no width, which nothing equals."""
    if any(unit.input_size != x.shape[2] for unit in row):
        return x[:, :, :0]
    return np.concatenate([unit.run(x, lengths) for unit in row], axis=2)


def run_network(network: Iterable[Row], x: Array, lengths: Array | None = None) -> list[Array]:
    """The output of each layer."""
    outputs = []
    for row in network:
        x = run_row(row, x, lengths)
        outputs.append(x)
    return outputs


def one_way(network: Network, kept: Mapping[int, int]) -> Network:
    """With only one direction, by its position, left in some layers; the next takes that half."""
    rows = []
    for index, row in enumerate(network):
        if index - 1 in kept and row[0].input_size == 2 * network[index - 1][0].output_size:
            half = kept[index - 1]
            row = tuple(
                replace(u.changed(w=np.hsplit(u.arrays["w"], 2)[half]), joined_input=False)
                for u in row
            )
        rows.append((row[kept[index]],) if index in kept else row)
    return tuple(rows)


def place_of(network: Network, layer: int, position: int) -> Place:
    """In a row of one unit, position 1 is the direction that it lacks."""
    row = network[layer]
    backward = bool(position) != (len(row) == 1 and row[0].backwards)
    return Place(layer, "backward" if backward else "forward")


def error_of(found: Array, expected: Array) -> float:
    """Like `output_error`, except that a NaN agrees with nothing, not even another."""
    return output_error(found, expected) if np.isfinite(expected).all() else float("inf")


def coarsest_tolerance(dtypes: Iterable[DType]) -> float:
    """That of the coarsest type."""
    return max(map(tolerance_for, dtypes))
