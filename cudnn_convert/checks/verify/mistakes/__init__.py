"""The mistakes that ports have, in the order in which to try them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from cudnn_convert.checks.verify.mistakes.arrangement import (
    flatten_order_mistakes,
    gate_order_mistakes,
    reshape_mistakes,
    swapped_matrices,
)
from cudnn_convert.checks.verify.mistakes.biases import bias_mistakes, forget_bias_mistake
from cudnn_convert.checks.verify.mistakes.directions import direction_mistakes
from cudnn_convert.checks.verify.mistakes.equations import equation_mistakes
from cudnn_convert.checks.verify.mistakes.mistake import Mistake
from cudnn_convert.checks.verify.mistakes.precision import rounding_mistakes, roundings_to
from cudnn_convert.checks.verify.network import LoadedCell
from cudnn_convert.rnn.stack import GATES, Cell


@functools.cache
def mistakes_of(cell: Cell) -> tuple[Mistake, ...]:
    """The commonest first."""
    gates = GATES[cell]
    return (
        *equation_mistakes(gates),
        *bias_mistakes(gates),
        *(forget_bias_mistake(value) for value in (1, -1, 2, -2) if cell == "lstm"),
        *gate_order_mistakes(gates),
        swapped_matrices(),
        *reshape_mistakes(gates),
        *direction_mistakes(),
        *rounding_mistakes(),
    )


def mistakes_between(cell: LoadedCell, other: LoadedCell) -> Iterator[Mistake]:
    """Mistakes whose size is read off the cell on the other side."""
    ours, theirs = ({part: a.shape for part, a in u.arrays.items()} for u in (cell, other))
    if ours != theirs:
        return
    if cell.kind == "lstm":
        excess = np.split(other.total_bias - cell.total_bias, 4)[1]
        if np.isfinite(excess).all() and abs(value := float(np.median(excess))) > 1e-3:
            yield forget_bias_mistake(value, measured=True)
    yield from flatten_order_mistakes(cell, other)
    yield from roundings_to(other)
