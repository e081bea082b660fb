"""Pairs the cells of two checkpoints, however their stacks are grouped, ordered or named.

Cells with the same values pair first, in whatever arrangement the values are. The rest pair by
size, name and order, so that their difference can be shown.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cudnn_convert.checks.verify.network import Cells
from cudnn_convert.checks.verify.similarity import IDENTICAL, ROUNDED, SCALED, fingerprint, related
from cudnn_convert.core.arrays import FLOAT64, DType
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.rnn.compare import StackCell, cells_of, rows_of, tolerance_for
from cudnn_convert.rnn.stack import CellWeights, Stack


@dataclass(frozen=True)
class Match:
    """Consecutive layers of both sides. A layer of one side may lack a direction."""

    a: Cells
    b: Cells
    first_layer: int
    """Where they start in the stack that holds them all."""

    @property
    def dtype(self) -> DType:
        """The coarsest of either side."""
        dtypes = (cell.stack.dtype for layer in (*self.a, *self.b) for cell in layer)
        return max(dtypes, key=tolerance_for)

    def stack_pairs(self) -> list[tuple[Stack, Stack]]:
        """Each stack of A with each stack of B that holds a partner of its cells."""
        cells = (
            pair for both in zip(self.a, self.b, strict=True) for pair in zip(*both, strict=False)
        )
        return list(dict.fromkeys((first.stack, second.stack) for first, second in cells))


@dataclass(frozen=True)
class Pairing:
    matches: list[Match]
    unpaired_a: list[StackCell]
    unpaired_b: list[StackCell]


def pair(a: Sequence[Stack], b: Sequence[Stack]) -> Pairing:
    partners = _partners(cells_of(a), cells_of(b))
    in_a = {stack: index for index, stack in enumerate(a)}
    matches = []
    for group in _groups(a, partners):
        # The side that says more about the wiring lays out the run.
        sides = [s for s in group if s in in_a], [s for s in group if s not in in_a]
        leading = min(sides, key=lambda side: (-_bidirectional_layers(side), len(side)))
        for stack in leading:
            for own, other in _runs(stack, partners):
                first, second = (own, other) if stack in in_a else (other, own)
                matches.append(Match(first, second, own[0][0].layer))
    matches.sort(key=lambda match: (in_a[match.a[0][0].stack], match.a[0][0].layer))
    covered = {cell for match in matches for row in (*match.a, *match.b) for cell in row}
    unpaired_a, unpaired_b = ([c for c in cells_of(side) if c not in covered] for side in (a, b))
    return Pairing(matches, unpaired_a, unpaired_b)


def has_related_weights(match: Match) -> bool:
    """Whether both sides' recurrent matrices hold the same values, perhaps scaled or rearranged."""
    first, second = (
        fingerprint(cell.weights.r.load() for row in cells for cell in row)
        for cells in (match.a, match.b)
    )
    return related(first, second, SCALED)


def _partners(a: list[StackCell], b: list[StackCell]) -> dict[StackCell, StackCell]:
    """Each paired cell of either side, with its partner."""
    prints = {
        weights: fingerprint([weights.w.load(), weights.r.load()])
        for weights in dict.fromkeys(cell.weights for cell in (*a, *b))
    }
    biases = {w: sum(_total(bias) for bias in (w.bw, w.br) if bias) for w in prints}
    alike: dict[tuple[int, ...], list[StackCell]] = defaultdict(list)
    for cell in b:
        alike[_sizes(cell)].append(cell)
    tables = {key: np.array([prints[c.weights] for c in cells]) for key, cells in alike.items()}
    partners: dict[StackCell, StackCell] = {}
    linked: set[tuple[Stack, Stack]] = set()
    for distance in (IDENTICAL, ROUNDED, np.inf):
        for cell in a:
            if cell in partners or (key := _sizes(cell)) not in alike:
                continue
            near = np.abs(tables[key] - prints[cell.weights]).max(axis=1) <= distance
            free = (alike[key][i] for i in np.flatnonzero(near) if alike[key][i] not in partners)
            for other in sorted(free, key=functools.partial(_differences, biases, cell)):
                pairs = _overlap(cell, other)
                # Two stacks overlap in one way only: else layers out of order would pass.
                is_new = (cell.stack, other.stack) not in linked
                if is_new and pairs and not any(c in partners for both in pairs for c in both):
                    linked.add((cell.stack, other.stack))
                    partners.update(pairs)
                    partners.update((second, first) for first, second in pairs)
                    break
    return partners


def _sizes(cell: StackCell) -> tuple[int, ...]:
    return (*cell.weights.w.shape, cell.weights.r.shape[1])


def _total(tensor: Tensor) -> float:
    with np.errstate(all="ignore"):
        return float(tensor.load().astype(FLOAT64).sum())


def _differences(
    biases: Mapping[CellWeights, float], cell: StackCell, other: StackCell
) -> tuple[bool, ...]:
    """A sort key for cells with the same matrices, the most telling difference first."""
    return (
        not abs(biases[cell.weights] - biases[other.weights]) < 1e-4,
        cell.stack.cell != other.stack.cell,
        cell.stack.name != other.stack.name,
        cell.backwards != other.backwards,
        cell.stack.shape != other.stack.shape,
        cell.layer != other.layer,
    )


def _overlap(cell: StackCell, other: StackCell) -> list[tuple[StackCell, StackCell]]:
    """All the pairs that follow from this one, because the cells are wired to their neighbours."""
    first, second = cell.stack, other.stack
    shift = other.layer - cell.layer
    layers = range(max(0, -shift), min(len(first.layers), len(second.layers) - shift))
    both = first.shape.bidirectional and second.shape.bidirectional
    ways = [(0, 0), (1, 1)] if both else [(cell.direction, other.direction)]
    return [
        (StackCell(first, layer, way), StackCell(second, layer + shift, other_way))
        for layer in layers
        for way, other_way in ways
    ]


def _groups(a: Sequence[Stack], partners: dict[StackCell, StackCell]) -> Iterator[list[Stack]]:
    """The stacks of both sides that pairs connect."""
    seen: set[Stack] = set()
    for start in a:
        if start in seen:
            continue
        seen.add(start)
        group = [start]
        for stack in group:
            for cell in cells_of([stack]):
                if cell in partners and (linked := partners[cell].stack) not in seen:
                    seen.add(linked)
                    group.append(linked)
        yield group


def _bidirectional_layers(stacks: Sequence[Stack]) -> int:
    return sum(len(stack.layers) for stack in stacks if stack.shape.bidirectional)


def _runs(stack: Stack, partners: dict[StackCell, StackCell]) -> Iterator[tuple[Cells, Cells]]:
    """Each stretch of the stack's layers that has partners, and those partners row by row."""
    rows = rows_of(stack)
    for paired, stretch in itertools.groupby(rows, lambda row: any(c in partners for c in row)):
        if paired:
            own = list(stretch)
            others = ([partners[cell] for cell in row if cell in partners] for row in own)
            # In the order of its own directions. With go_backwards, the backward one is first.
            yield (
                own,
                [sorted(row, key=lambda c: c.backwards != stack.go_backwards) for row in others],
            )
