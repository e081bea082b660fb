"""Pairs the weights outside the stacks, whatever each side calls them, and compares each pair.

Equal values pair first, so that other names and another numbering do no harm. What is left pairs
by name, and then by role, shape and order, so that its difference is shown.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cudnn_convert.checks.verify.report import WeightComparison
from cudnn_convert.checks.verify.similarity import is_number, related
from cudnn_convert.checks.verify.swapped_layers import EqualPair
from cudnn_convert.checks.verify.weights.batch_norm import with_norms_folded
from cudnn_convert.checks.verify.weights.values import (
    NamedWeight,
    by_layer,
    how_they_differ,
    reordered_for_flatten,
    same_values,
)

_NEAREST = 8
"""How many weights with a similar fingerprint are compared in full."""
_LOOK_AHEAD = 64
"""How far out of order a partner is looked for, so that pairing takes linear time."""


@dataclass(frozen=True)
class WeightPairing:
    comparisons: list[WeightComparison]
    unpaired_a: list[NamedWeight]
    unpaired_b: list[NamedWeight]
    equal: list[EqualPair]
    """Those whose values identify their layer."""
    flattened: set[str]
    """The names of those that differ only as a Flatten over other axes would require."""


def pair_weights(
    a: list[NamedWeight], b: list[NamedWeight], tolerance: float | None
) -> WeightPairing:
    pairs = _Pairs(a, b, tolerance)
    free_a, free_b = pairs.free(a), pairs.free(b)
    folded = with_norms_folded(a, free_a, free_b), with_norms_folded(b, free_b, free_a)
    if folded != (a, b):
        a, b = folded
        pairs = _Pairs(a, b, tolerance)
    pairs.by_name(only_equal=False)
    pairs.by_order()
    comparisons, equal, flattened = [], [], set()
    for weight in (weight for weight in a if weight in pairs.partner):
        other = pairs.partner[weight]
        is_equal = pairs.same(weight, other)
        remark = None if is_equal else how_they_differ(weight, other, tolerance)
        comparisons.append(WeightComparison(weight.name, other.name, is_equal, remark))
        if not is_equal and reordered_for_flatten(weight, other):
            flattened.add(weight.name)
        if is_equal and (weight.role or weight.tensor.size > 1) and not weight.is_constant:
            shape = weight.role, weight.tensor.shape, other.tensor.shape
            equal.append(EqualPair(weight.slot, other.slot, shape))
    comparisons += pairs.dropped_biases()
    return WeightPairing(comparisons, pairs.free(a), pairs.free(b), equal, flattened)


class _Pairs:
    """Starts with the weights that are equal."""

    def __init__(
        self, a: Sequence[NamedWeight], b: Sequence[NamedWeight], tolerance: float | None
    ) -> None:
        self.partner: dict[NamedWeight, NamedWeight] = {}
        """For the paired weights of both sides."""
        self._a, self._b, self._tolerance = a, b, tolerance
        self._layers_a, self._layers_b = by_layer(a), by_layer(b)
        by_name, by_key = {w.name: w for w in b}, {w.key: w for w in b}
        namesakes = ((w, by_name.get(w.name) or by_key.get(w.key)) for w in a)
        self._namesake = {weight: other for weight, other in namesakes if other}
        self._equal: dict[tuple[NamedWeight, NamedWeight], bool] = {}
        self.by_name(only_equal=True)
        self._by_value()

    def free(self, weights: Iterable[NamedWeight]) -> list[NamedWeight]:
        return [weight for weight in weights if weight not in self.partner]

    def dropped_biases(self) -> Iterator[WeightComparison]:
        """A layer that both sides have computes something else if only one has its bias."""
        for side, layers in (("B", self._layers_a), ("A", self._layers_b)):
            for layer in layers.values():
                weight, bias = layer.get("weight"), layer.get("bias")
                if not weight or not bias or weight not in self.partner or bias in self.partner:
                    continue
                other = self.partner[weight]
                is_same_layer = other.role == "weight" and self.same(weight, other)
                if is_same_layer and bias.tensor.load().any():
                    remark = f"{side}'s layer has no such bias. Fix: copy it too"
                    yield WeightComparison(bias.name, other.layer, False, remark)

    def by_name(self, only_equal: bool) -> None:
        """With `only_equal`, whole layers only: a bias of zeros does not show that names match."""
        for weight, other in self._namesake.items():
            if weight in self.partner or other in self.partner:
                continue
            if not only_equal or (self.same(weight, other) and self._layers_agree(weight, other)):
                self._join(weight, other)

    def _by_value(self) -> None:
        """Within one shape, then where axes were joined or split."""
        theirs = _by_sizes(w for w in self._b if is_number(w.tensor.dtype))
        ours = _by_sizes(w for w in self._a if is_number(w.tensor.dtype))
        for sizes, own in ours.items():
            self._by_value_among(own, theirs.get(sizes, []))
        for sizes, own in ours.items():
            shapes = (
                s for s in theirs if len(s) != len(sizes) and math.prod(s) == math.prod(sizes)
            )
            self._by_value_among(own, [other for shape in shapes for other in theirs[shape]])

    def by_order(self) -> None:
        alike = _by_sizes(self.free(self._b))
        for sizes, own in _by_sizes(self.free(self._a)).items():
            for rule in (_has_same_values_somewhere, _has_same_role, _may_be_partners):
                waiting = deque(self.free(alike.get(sizes, ())))
                for weight in (weight for weight in own if weight not in self.partner):
                    while waiting and waiting[0] in self.partner:
                        waiting.popleft()
                    nearest = self.free(itertools.islice(waiting, _LOOK_AHEAD))
                    if found := next((other for other in nearest if rule(weight, other)), None):
                        self._join(weight, found)

    def _by_value_among(self, own: list[NamedWeight], others: list[NamedWeight]) -> None:
        own, others = self.free(own), self.free(others)
        if not own or not others:
            return
        table = np.array([other.fingerprint for other in others])
        index = {other: row for row, other in enumerate(others)}
        # Zeros and ones wait for the rest of their layer, unless that has nothing else.
        for weight in sorted(own, key=lambda weight: weight.is_constant):
            if weight in self.partner or self._has_telling_sibling(weight):
                continue
            order = np.argsort(np.abs(table - weight.fingerprint).max(axis=1), kind="stable")
            near = (others[row] for row in order if others[row] not in self.partner)
            if found := self._equal_among(weight, near):
                self._join(weight, found)
                table[index[found]] = np.inf  # to the end of every later order

    def _equal_among(
        self, weight: NamedWeight, others: Iterable[NamedWeight]
    ) -> NamedWeight | None:
        """Of tied weights, the one whose whole layer agrees."""
        fitting = (other for other in others if not _roles_conflict(weight, other))
        nearest = itertools.islice(fitting, _NEAREST)
        equal = [
            other
            for other in nearest
            if _has_same_values_somewhere(weight, other) and self.same(weight, other)
        ]
        return min(equal, key=lambda other: not self._layers_agree(weight, other), default=None)

    def _has_telling_sibling(self, weight: NamedWeight) -> bool:
        siblings = self._layers_a[weight.layer].values() if weight.role else ()
        return weight.is_constant and any(not s.is_constant for s in self.free(siblings))

    def _siblings(
        self, weight: NamedWeight, other: NamedWeight
    ) -> list[tuple[NamedWeight, NamedWeight]]:
        """The free weights of their layers, by role."""
        if not (weight.role and other.role):
            return []
        own, theirs = self._layers_a[weight.layer], self._layers_b[other.layer]
        pairs = ((own[role], theirs[role]) for role in own if role in theirs)
        return [(a, b) for a, b in pairs if a.sizes == b.sizes and len(self.free((a, b))) == 2]

    def _layers_agree(self, weight: NamedWeight, other: NamedWeight) -> bool:
        return all(self.same(*pair) for pair in self._siblings(weight, other))

    def _join(self, weight: NamedWeight, other: NamedWeight) -> None:
        self.partner |= {weight: other, other: weight}
        for first, second in self._siblings(weight, other):
            self.partner |= {first: second, second: first}

    def same(self, weight: NamedWeight, other: NamedWeight) -> bool:
        if (weight, other) not in self._equal:
            self._equal[weight, other] = same_values(weight, other, self._tolerance)
        return self._equal[weight, other]


def _by_sizes(weights: Iterable[NamedWeight]) -> dict[tuple[int, ...], list[NamedWeight]]:
    """Matrices before vectors, because a matrix identifies its layer best."""
    groups: dict[tuple[int, ...], list[NamedWeight]] = defaultdict(list)
    for weight in sorted(weights, key=lambda weight: -len(weight.sizes)):
        groups[weight.sizes].append(weight)
    return groups


def _roles_conflict(a: NamedWeight, b: NamedWeight) -> bool:
    return a.in_torch_shape and b.in_torch_shape and a.role != b.role


def _has_same_values_somewhere(a: NamedWeight, b: NamedWeight) -> bool:
    if not (is_number(a.tensor.dtype) and is_number(b.tensor.dtype)) or _roles_conflict(a, b):
        return False
    return related(a.fingerprint, b.fingerprint) and (a.tensor.size > 1 or same_values(a, b, None))


def _has_same_role(a: NamedWeight, b: NamedWeight) -> bool:
    return bool(a.role) and a.role == b.role


def _may_be_partners(a: NamedWeight, b: NamedWeight) -> bool:
    """A graph's constants, folded or not, often have the length of some vector by chance."""
    if (a.role and b.role) or not (is_number(a.tensor.dtype) and is_number(b.tensor.dtype)):
        return False
    is_weight = len(a.sizes) > 1 or (bool(a.sizes) and bool(a.role or b.role))
    # Zeros are more likely an initial state, unless they are in a layer's matrix.
    return is_weight and not any(w.is_constant and not (w.role and w.sizes[1:]) for w in (a, b))
