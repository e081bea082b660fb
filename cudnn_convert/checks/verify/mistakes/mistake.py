"""A mistake in a port, as the change that makes it and, if there is one, the change back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.network import LoadedCell, LoadedLayer
from cudnn_convert.core.arrays import Array

Change: TypeAlias = Callable[[LoadedCell], LoadedCell | None]
"""Gives None for a cell that it does not apply to."""


FIXES = {
    "flatten_order": "put the columns back, unless the port's Flatten or Reshape has that order "
    "too, which only a recording of the whole model can show",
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
"""The usual fix for each kind of mistake."""


@dataclass(frozen=True)
class Mistake:
    kind: str
    text: str
    """With {bad} for the side that has the mistake and {good} for the other."""
    make: Change | None
    undo: Change | None = None
    symmetric: bool = False
    """Whether the change back is a listed mistake too, so that either side could be blamed."""
    often_with: str = ""
    """A kind of mistake that often comes with this one, and hides the effect of undoing it."""
    rare: bool = False
    """Tried only after the common mistakes have been tried everywhere."""
    fix: str = ""
    """Empty for the one that `FIXES` has for its kind."""
    moves_matrices: bool = False
    """Then it is not worth trying once they are the same on both sides."""


@dataclass(frozen=True)
class LayerMistake:
    """A mistake in how the two directions of a layer are put together."""

    text: str
    change: Callable[[LoadedLayer], LoadedLayer]
    """It undoes itself."""
    fix: str


def on_parts(parts: tuple[str, ...], function: Callable[[Array], Array], *optional: str) -> Change:
    """Applies a function to these arrays of a cell, and to the optional ones that it has."""

    def change(cell: LoadedCell) -> LoadedCell | None:
        if not cell.arrays.keys() >= set(parts):
            return None
        present = [part for part in (*parts, *optional) if part in cell.arrays]
        return cell.changed(**{part: function(cell.arrays[part]) for part in present})

    return change


def by_gate(array: Array, values: tuple[float, ...]) -> Array:
    """A vector for the rows of the array, with one value for each gate."""
    return np.repeat(values, len(array) // len(values)).astype(array.dtype)
