"""Bounds a search by an estimate of its seconds, so that the result is the same everywhere."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cudnn_convert.checks.verify.network import Unit
from cudnn_convert.core.arrays import Array

_BLIND_SECONDS, _BLIND_SECONDS_PER_WEIGHT = 2.0, 2e-6


@dataclass
class Budget:
    left: float = 40.0
    blind: float = 0.0
    """Spent on candidates while nothing resembled the expected output."""

    @property
    def spent(self) -> bool:
        return self.left <= 0

    def charge(self, units: Iterable[Unit], x: Array) -> None:
        self.left -= seconds_for(units, x)

    def charge_change(self, units: Iterable[tuple[Unit, Unit]]) -> None:
        """For the arrays that each unit has anew after a change."""
        for old, new in units:
            made = (array for part, array in new.arrays.items() if array is not old.arrays[part])
            self.left -= sum(array.size for array in made) * 3e-9

    def is_hopeless(self, weights: int) -> bool:
        return self.blind > max(_BLIND_SECONDS, weights * _BLIND_SECONDS_PER_WEIGHT)


def seconds_for(units: Iterable[Unit], x: Array) -> float:
    """To run these units."""
    steps, batch, _ = x.shape
    return sum(
        steps * (6e-5 + batch * len(u.arrays["w"]) * 2e-8)
        + u.size * x.itemsize / 8 * (1e-9 + steps * (batch + 2) * 1e-10)
        for u in units
    )
