"""What a search works on, and a quick test of whether a candidate can be right at all."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from cudnn_convert.checks.verify.network import LoadedCell, Network, Positions, all_cells
from cudnn_convert.core.arrays import Array

_NARROWEST_OUTPUT = 32
"""Fewer values resemble others by chance, and such a stack is quick to run anyway."""
_FEW_ROWS, _FEW_STEPS, _FEW_BACKWARD_STEPS = 2, 3, 8


@dataclass(frozen=True)
class Experiment:
    """A network to change, and the output that it should then give."""

    name: str
    other_name: str
    is_suspect: bool
    """Whether this side is blamed for a mistake that could be either's."""
    network: Network
    x: Array
    expected: Array
    lengths: Array | None = None
    view: Callable[[Array], Array] = lambda output: output
    """The part of an output that `expected` stands for."""
    other: LoadedCell | None = None
    """The cell that gave `expected`, if its weights are known."""
    kinds: Collection[str] = ()
    """The only kinds of mistake to try, if not all."""
    suspected: Positions = ()
    """The only cells that can be wrong, where that is known."""

    @property
    def cells(self) -> list[LoadedCell]:
        return all_cells(self.network)

    def shortened(self) -> Experiment:
        """A few steps of a few rows. A backward direction then starts late, and is only close."""
        if self.expected.ndim < 3 or any(cell.flipped for cell in self.cells):
            return self
        backwards = [cell.backwards for cell in self.cells]
        steps = _FEW_BACKWARD_STEPS if any(backwards) else _FEW_STEPS
        time = np.s_[-steps:] if all(backwards) and self.lengths is None else np.s_[:steps]
        return replace(
            self,
            x=self.x[time, :_FEW_ROWS],
            expected=self.expected[time, :_FEW_ROWS],
            lengths=None if self.lengths is None else self.lengths[:_FEW_ROWS].clip(max=steps),
            view=lambda output: output,
        )

    @property
    def can_tell_resemblance(self) -> bool:
        return bool(self.expected.shape[-1] >= _NARROWEST_OUTPUT)

    def resembles(self, output: Array) -> bool:
        return not self.can_tell_resemblance or self.resemblance(output) > 1

    def resemblance(self, output: Array) -> float:
        """Its correlation with the expected output, where 1 is as much as chance can give."""
        found, expected = (a.reshape(-1, a.shape[-1]) for a in (self.view(output), self.expected))
        # With enough steps, take out each feature's mean: a wrong bias moves mostly that.
        axis, count = (0, expected[1:].size) if len(expected) > 3 else (None, expected.shape[1])
        found, expected = found - found.mean(axis), expected - expected.mean(axis)
        chance = max(0.2, 3 / count**0.5) * np.linalg.norm(found) * np.linalg.norm(expected)
        return float(np.vdot(found, expected) / (chance or 1.0)) if expected.any() else np.inf
