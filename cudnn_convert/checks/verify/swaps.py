"""Layers whose values are all there, but in each other's places."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from cudnn_convert.checks.verify.report import WeightComparison


@dataclass(frozen=True)
class Slot:
    name: str
    """In one spelling for all formats."""
    label: str
    """As the report calls it."""
    position: int | None
    """In the flow of data, where a graph gives that."""


@dataclass(frozen=True)
class EqualPair:
    """Something of A, and where B has its values."""

    a: Slot
    b: Slot
    form: Hashable
    """Only pairs of one form can have changed places."""


def swaps(pairs: Sequence[EqualPair]) -> list[WeightComparison]:
    """A mismatch for each layer of A whose values are in the wrong place of B."""
    groups: dict[Hashable, list[EqualPair]] = defaultdict(list)
    for pair in pairs:
        if pair.a.name != pair.b.name:
            groups[pair.form].append(pair)
    found = {
        pair: expected
        for group in groups.values()
        for pair, expected in (*_by_number(group), *_by_name(group))
        if expected != pair.b
    }
    fix = "Fix: swap the layers back, or rename them if the other order is meant"
    return [
        WeightComparison(
            pair.a.label, place.label, False, f"its values are in {pair.b.label}. {fix}"
        )
        for pair, place in found.items()
    ]


def spelling(name: str) -> str:
    return re.sub(r"[./]+", ".", name.removesuffix(":0")).strip(".")


def _by_name(pairs: Sequence[EqualPair]) -> Iterator[tuple[EqualPair, Slot]]:
    """Those that have each other's names. A mere renumbering makes no such circle."""
    named = {pair.b.name: pair for pair in pairs}
    for start in pairs:
        circle, pair = [], start
        while following := named.pop(pair.a.name, None):
            circle.append((pair, following.b))
            pair = following
        if pair is start:
            yield from circle


def _by_number(pairs: Sequence[EqualPair]) -> Iterator[tuple[EqualPair, Slot]]:
    """Those that are numbered, as fc1 and fc2 are, against the other side's order."""
    sides = [pair.a for pair in pairs], [pair.b for pair in pairs]
    series = [_in_numbered_order(slots) for slots in sides]
    # Numbers and flow may disagree within one file, and then either order is right.
    known = (filter(None, (own, _in_flow_order(s))) for own, s in zip(series, sides, strict=True))
    orders = [dict(zip(*both, strict=True)) for both in itertools.product(*known)]
    if any(series) and orders and {pair.a: pair.b for pair in pairs} not in orders:
        yield from ((pair, orders[0][pair.a]) for pair in pairs)


def _in_flow_order(slots: Sequence[Slot]) -> list[Slot]:
    """Empty where that is unknown."""
    if any(slot.position is None for slot in slots):
        return []
    return sorted(slots, key=lambda slot: slot.position or 0)


def _in_numbered_order(slots: Sequence[Slot]) -> list[Slot]:
    """Empty unless the names differ only in their numbers. Keras leaves out the first."""
    if len({re.sub(r"_?\d+", "", slot.name) for slot in slots}) > 1:
        return []
    return sorted(slots, key=lambda slot: list(map(int, re.findall(r"\d{1,9}", slot.name))))
