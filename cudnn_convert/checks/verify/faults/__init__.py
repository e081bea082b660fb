"""The faults that ports have, in the order in which to try them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from cudnn_convert.checks.verify.faults.arrangement import (
    gate_order_faults,
    reshape_faults,
    swapped_matrices,
)
from cudnn_convert.checks.verify.faults.biases import bias_faults, forget_bias_fault
from cudnn_convert.checks.verify.faults.directions import ROW_FAULTS, direction_faults
from cudnn_convert.checks.verify.faults.equations import equation_faults
from cudnn_convert.checks.verify.faults.fault import FIXES, Change, Fault, total_bias
from cudnn_convert.checks.verify.faults.precision import rounding_faults, roundings_to
from cudnn_convert.checks.verify.network import Unit
from cudnn_convert.rnn.stack import GATES, Cell

__all__ = ["FIXES", "ROW_FAULTS", "Change", "faults_between", "faults_of"]


@functools.cache
def faults_of(cell: Cell) -> tuple[Fault, ...]:
    """The commonest first."""
    gates = GATES[cell]
    return (
        *equation_faults(gates),
        *bias_faults(gates),
        *(forget_bias_fault(value) for value in (1, -1, 2, -2) if cell == "lstm"),
        *gate_order_faults(gates),
        swapped_matrices(),
        *reshape_faults(gates),
        *direction_faults(),
        *rounding_faults(),
    )


def faults_between(unit: Unit, other: Unit) -> Iterator[Fault]:
    """Faults whose size is read off the unit on the other side."""
    ours, theirs = ({part: a.shape for part, a in u.arrays.items()} for u in (unit, other))
    if ours != theirs:
        return
    if unit.cell == "lstm":
        excess = np.split(total_bias(other) - total_bias(unit), 4)[1]
        if np.isfinite(excess).all() and abs(value := float(np.median(excess))) > 1e-3:
            yield forget_bias_fault(value, guessed=True)
    yield from roundings_to(other)
