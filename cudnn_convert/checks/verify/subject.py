"""What a search works on, and a quick look at whether a candidate can be right at all."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.network import Network, Unit
from cudnn_convert.core.arrays import FLOAT32, Array

Scope: TypeAlias = tuple[tuple[int, int], ...]
"""Units, by layer and position in the row."""

_NARROWEST_OUTPUT = 32
"""Fewer values resemble others by chance, and such a stack is quick to run anyway."""
_LARGE = 100_000
_GLIMPSE_ROWS, _EXACT_STEPS, _ROUGH_STEPS = 2, 3, 8


@dataclass(frozen=True)
class Subject:
    """A network to alter, and the output that it should then give."""

    name: str
    other_name: str
    suspect: bool
    """Whether this side is blamed for a fault that could be either's."""
    network: Network
    x: Array
    expected: Array
    lengths: Array | None = None
    view: Callable[[Array], Array] = lambda output: output
    """The part of an output that `expected` stands for."""
    other: Unit | None = None
    """The unit that gave `expected`, if it is at hand."""
    kinds: Collection[str] = ()
    """The only kinds of fault to try, if not all."""
    suspected: Scope = ()
    """The only units that can be at fault, where that is known."""

    @property
    def units(self) -> list[Unit]:
        return [unit for row in self.network for unit in row]

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)

    def in_own_precision(self) -> Subject:
        """A large network runs in float32 if its weights are no wider: that needs no copy."""
        is_narrow = all(unit.arrays["r"].itemsize <= 4 for unit in self.units)
        return replace(self, x=self.x.astype(FLOAT32)) if is_narrow and self.size > _LARGE else self

    def glimpse(self) -> Subject:
        """A few steps of a few rows. A backward direction then starts late, and is only close."""
        if self.expected.ndim < 3 or any(unit.flipped for unit in self.units):
            return self
        backwards = [unit.backwards for unit in self.units]
        steps = _ROUGH_STEPS if any(backwards) else _EXACT_STEPS
        time = np.s_[-steps:] if all(backwards) and self.lengths is None else np.s_[:steps]
        return replace(
            self,
            x=self.x[time, :_GLIMPSE_ROWS],
            expected=self.expected[time, :_GLIMPSE_ROWS],
            lengths=None if self.lengths is None else self.lengths[:_GLIMPSE_ROWS].clip(max=steps),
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
        # With enough steps, take out each unit's mean: a wrong bias moves mostly that.
        axis, count = (0, expected[1:].size) if len(expected) > 3 else (None, expected.shape[1])
        found, expected = found - found.mean(axis), expected - expected.mean(axis)
        chance = max(0.2, 3 / count**0.5) * np.linalg.norm(found) * np.linalg.norm(expected)
        return float(np.vdot(found, expected) / (chance or 1.0)) if expected.any() else np.inf
