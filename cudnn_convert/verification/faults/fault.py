"""A fault, as a change that plants it and, if one exists, its undoing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cudnn_convert.arrays import Array
from cudnn_convert.verification.network import Row, Unit

Change: TypeAlias = Callable[[Unit], Unit | None]
"""Gives None for a unit that it does not apply to."""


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


@dataclass(frozen=True)
class RowFault:
    """A fault in how the two directions of a layer are put together."""

    kind: str
    text: str
    change: Callable[[Row], Row]
    mutual: bool = True
    """Whether the change undoes itself; otherwise it only plants."""


def on_parts(parts: tuple[str, ...], function: Callable[[Array], Array], *optional: str) -> Change:
    def change(unit: Unit) -> Unit | None:
        if not unit.arrays.keys() >= set(parts):
            return None
        present = [part for part in (*parts, *optional) if part in unit.arrays]
        return unit.changed(**{part: function(unit.arrays[part]) for part in present})

    return change


def by_gate(array: Array, values: tuple[float, ...]) -> Array:
    return np.repeat(values, len(array) // len(values))


def total_bias(unit: Unit) -> Array:
    total: Array = unit.arrays["bw"] + unit.arrays["br"]
    return total
