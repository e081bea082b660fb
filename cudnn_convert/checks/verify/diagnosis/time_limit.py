"""Limits a search by an estimate of its seconds, so that every machine gives the same result."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cudnn_convert.checks.verify.network import LoadedCell
from cudnn_convert.core.arrays import Array

_SECONDS_WITHOUT_LEAD, _SECONDS_WITHOUT_LEAD_PER_WEIGHT = 2.0, 2e-6
_MOST_SECONDS_FOR_PAIRS_WITHOUT_LEAD = 10.0


@dataclass
class TimeLimit:
    seconds_left: float = 40.0
    seconds_without_lead: float = 0.0
    """Spent on candidates while nothing resembled the expected output."""

    @property
    def is_reached(self) -> bool:
        return self.seconds_left <= 0

    def count_run(self, cells: Iterable[LoadedCell], x: Array) -> None:
        self.seconds_left -= seconds_to_run(cells, x)

    def count_change(self, old: LoadedCell, new: LoadedCell) -> None:
        made = (array for part, array in new.arrays.items() if array is not old.arrays[part])
        self.seconds_left -= sum(array.size for array in made) * 3e-9

    def is_hopeless(self, weight_count: int, tries_pairs: bool) -> bool:
        """Every single mistake is tried. Pairs are many, and each copies the weights twice."""
        allowed = max(_SECONDS_WITHOUT_LEAD, weight_count * _SECONDS_WITHOUT_LEAD_PER_WEIGHT)
        if tries_pairs:
            allowed = min(allowed, _MOST_SECONDS_FOR_PAIRS_WITHOUT_LEAD)
        return self.seconds_without_lead > allowed


def seconds_to_run(cells: Iterable[LoadedCell], x: Array) -> float:
    steps, batch, _ = x.shape
    return sum(
        steps * (6e-5 + batch * len(cell.arrays["w"]) * 2e-8)
        + cell.size * x.itemsize / 8 * (1e-9 + steps * (batch + 2) * 1e-10)
        for cell in cells
    )
