"""Layers whose values are all there, but in each other's places.

Only layers of one shape can change places. Their names, their numbers or a graph may show it.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from cudnn_convert.checks.verify.report import WeightComparison


@dataclass(frozen=True)
class LayerSlot:
    name: str
    """Of the layer, in one spelling for all formats."""
    label: str
    """As the report calls the stack or the weight."""
    position: int | None
    """In the flow of data, where a graph gives that."""


@dataclass(frozen=True)
class EqualPair:
    """Something of A, and where B has its values."""

    a: LayerSlot
    b: LayerSlot
    shape: Hashable


@dataclass
class LayerOrder:
    swapped: list[WeightComparison] = field(default_factory=list)
    """A mismatch for each layer of A whose values are in the wrong place of B."""
    unknown: list[EqualPair] = field(default_factory=list)
    """No name says where these belong, and another layer has the same shape."""
    against_flow: list[EqualPair] = field(default_factory=list)
    """Those of them that the two graphs have in different orders, as parallel branches may be."""


def layer_order(pairs: Iterable[EqualPair]) -> LayerOrder:
    order = LayerOrder()
    renamed = (pair for pair in pairs if pair.a.name != pair.b.name)
    for group in _grouped(renamed, lambda pair: pair.shape):
        expected = dict(itertools.chain(_by_number(group), _by_name(group)))
        order.swapped += [_swap(pair, slot) for pair, slot in expected.items() if slot != pair.b]
        unknown = [pair for pair in group if pair not in expected]
        if len(unknown) > 1:
            order.unknown += unknown
            flows = _in_flow_order([p.a for p in unknown]), _in_flow_order([p.b for p in unknown])
            by_flow = dict(zip(*flows, strict=False))
            order.against_flow += [p for p in unknown if by_flow.get(p.a, p.b) != p.b]
    return order


def listed_pairs(pairs: Iterable[EqualPair]) -> list[str]:
    return list(dict.fromkeys(f"{pair.a.name} = {pair.b.name}" for pair in pairs))


def spelling(name: str) -> str:
    return re.sub(r"[./]+", ".", name.removesuffix(":0")).strip(".")


def _swap(pair: EqualPair, expected: LayerSlot) -> WeightComparison:
    fix = "Fix: swap the layers back, or rename them if the other order is meant"
    remark = f"its values are in {pair.b.label}. {fix}"
    return WeightComparison(pair.a.label, expected.label, False, remark)


def _grouped(
    pairs: Iterable[EqualPair], key: Callable[[EqualPair], Hashable]
) -> list[list[EqualPair]]:
    groups: dict[Hashable, list[EqualPair]] = defaultdict(list)
    for pair in pairs:
        groups[key(pair)].append(pair)
    return [group for group in groups.values() if len(group) > 1]


def _by_name(pairs: Sequence[EqualPair]) -> Iterator[tuple[EqualPair, LayerSlot]]:
    """Those that have their own or each other's names. A mere renumbering makes no such circle."""
    in_a = _by_own_word(pairs, lambda pair: pair.a)
    in_b = _by_own_word(pairs, lambda pair: pair.b)
    namesakes = {pair: in_b[word] for word, pair in in_a.items() if word in in_b}
    for start in pairs:
        circle, pair = [], start
        while following := namesakes.pop(pair, None):
            circle.append((pair, following.b))
            pair = following
        if pair is start:
            yield from circle


def _by_own_word(
    pairs: Sequence[EqualPair], side: Callable[[EqualPair], LayerSlot]
) -> dict[str, EqualPair]:
    """By each word that only one name of this side has, such as `encoder`, and by whole names."""
    owners: dict[str, list[EqualPair]] = defaultdict(list)
    for pair in pairs:
        name = side(pair).name
        for word in dict.fromkeys([*re.findall(r"[A-Z]?[a-z]{2,}", name), name]):
            owners[word.lower()].append(pair)
    return {word: found[0] for word, found in owners.items() if len(set(found)) == 1}


def _by_number(pairs: Sequence[EqualPair]) -> Iterator[tuple[EqualPair, LayerSlot]]:
    """Those that one side numbers, as fc1 and fc2, against the other side's order."""
    for group in (
        *_grouped(pairs, lambda pair: _stem(pair.a)),
        *_grouped(pairs, lambda pair: _stem(pair.b)),
    ):
        # Numbers and flow may disagree within one file, and then either order is right.
        known = (
            filter(None, (_in_numbered_order(slots), _in_flow_order(slots)))
            for slots in ([pair.a for pair in group], [pair.b for pair in group])
        )
        orders = [dict(zip(*both, strict=True)) for both in itertools.product(*known)]
        found = {pair.a: pair.b for pair in group}
        if orders:
            expected = found if found in orders else orders[0]
            yield from ((pair, expected[pair.a]) for pair in group)


def _stem(slot: LayerSlot) -> str:
    """Keras leaves out the first layer's number."""
    return re.sub(r"_?\d+", "", slot.name)


def _in_flow_order(slots: Sequence[LayerSlot]) -> list[LayerSlot]:
    """Empty where that is unknown."""
    if any(slot.position is None for slot in slots):
        return []
    return sorted(slots, key=lambda slot: slot.position or 0)


def _in_numbered_order(slots: Sequence[LayerSlot]) -> list[LayerSlot]:
    """Empty unless the names differ only in their numbers."""
    if len(set(map(_stem, slots))) > 1:
        return []
    return sorted(slots, key=lambda slot: list(map(int, re.findall(r"\d{1,9}", slot.name))))
