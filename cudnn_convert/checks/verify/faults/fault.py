"""A fault, as a change that plants it and, if one exists, its undoing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.network import Row, Unit
from cudnn_convert.core.arrays import Array

Change: TypeAlias = Callable[[Unit], Unit | None]
"""Gives None for a unit that it does not apply to."""


FIXES = {
    "gate_order": "move the gates' blocks of rows into the expected order",
    "reshaped": "transpose the source's matrix where the port reshapes it",
    "matrices_swapped": "the input matrix goes into weight_ih, the recurrent one into weight_hh",
    "bias_dropped": "copy both biases from the source",
    "bias_doubled": "copy each bias once; a single bias goes into bias_ih, and zeros into bias_hh",
    "bias_summed": "copy the input bias and the recurrent bias unchanged, each to its own place",
    "bias": "copy the biases from the source again",
    "forget_bias": "add the forget bias to the forget gate's part of one bias, exactly once",
    "reset_before": "run the weights in the kind of GRU that they were trained in",
    "update_gate": "negate the update gate's weights and biases",
    "hard_sigmoid": "give both the same recurrent_activation, and the same slope",
    "activation": "give both the same activation (nonlinearity= in torch.nn)",
    "directions_swapped": "put the forward half first",
    "direction_missing": "make both bidirectional, with the weights of both directions",
    "direction_reversed": "flip the input of the forward one along time, and its output back",
    "output_reversed": "flip that output along time",
    "precision": "copy the weights at their full precision, or pass a larger --tolerance",
    "batch_first": "if the arrays are (batch, time, features), build the port with "
    "batch_first=True and pass --batch-first; if they are (time, batch, features), do neither",
    "padding": "pack or mask the sequences in the recorded model, or leave out --lengths",
    "merge": "merge the two halves of the output in the same way after the stack",
}
"""The usual fix for each kind of fault."""


@dataclass(frozen=True)
class Fault:
    kind: str
    text: str
    """With {bad} for the side that has the fault and {good} for the other."""
    plant: Change | None
    undo: Change | None = None
    mutual: bool = False
    """Whether its undoing is a fault of the list too, so that either side could be blamed."""
    hides: str = ""
    """A kind of fault that often comes with this one, and keeps its undoing from helping."""
    rare: bool = False
    """Tried only after the common faults have been tried everywhere."""
    fix: str = ""
    """Like `text`; empty for the one that `FIXES` has for its kind."""
    moves_matrices: bool = False
    """Then it is not worth trying once they are the same on both sides."""


@dataclass(frozen=True)
class RowFault:
    """A fault in how the two directions of a layer are put together."""

    kind: str
    text: str
    change: Callable[[Row], Row]
    """It undoes itself."""
    fix: str


def on_parts(parts: tuple[str, ...], function: Callable[[Array], Array], *optional: str) -> Change:
    def change(unit: Unit) -> Unit | None:
        if not unit.arrays.keys() >= set(parts):
            return None
        present = [part for part in (*parts, *optional) if part in unit.arrays]
        return unit.changed(**{part: function(unit.arrays[part]) for part in present})

    return change


def by_gate(array: Array, values: tuple[float, ...]) -> Array:
    return np.repeat(values, len(array) // len(values)).astype(array.dtype)


def total_bias(unit: Unit) -> Array:
    total: Array = unit.arrays["bw"] + unit.arrays["br"]
    return total
