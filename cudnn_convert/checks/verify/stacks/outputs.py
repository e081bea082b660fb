"""Runs the paired stacks of two checkpoints on the same seeded input."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from cudnn_convert.checks.verify.network import (
    LoadedCell,
    LoadedLayer,
    Network,
    error_of,
    is_narrow_miss,
    load_network,
    prefers_float32,
    run_network,
    stack_names,
)
from cudnn_convert.checks.verify.report import Comparison
from cudnn_convert.checks.verify.stacks.pairing import Match
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, epsilon
from cudnn_convert.core.notes import listed
from cudnn_convert.rnn.compare import seeded_input, tolerance_for

_STEPS, _BATCH = 12, 3


def compare(match: Match, tolerance: float | None) -> Comparison:
    a, b, x = load_match(match, tolerance)
    limit = default_tolerance(match, a, x) if tolerance is None else tolerance
    error = largest_error(a, b, x)
    if x.dtype == match.dtype == FLOAT32 and is_narrow_miss(error, limit):
        error = largest_error(a, b, x.astype(FLOAT64))
    result = Comparison.of(stack_names(match.a), stack_names(match.b), error, limit)
    if result.ok and tolerance is None and (has := differing_equations(match)):
        result.ok = False
        result.remark = f"only one side has {has}, which other inputs than the seeded one can show"
    return result


def load_match(match: Match, tolerance: float | None) -> tuple[Network, Network, Array]:
    """Both sides, and their input in the type to compute in."""
    a, b = load_network(match.a), load_network(match.b)
    limit = tolerance_for(match.dtype) if tolerance is None else tolerance
    in_float32 = match.dtype.itemsize == 2 or prefers_float32(a + b, limit)
    x = seeded_input(_STEPS, _BATCH, a[0][0].input_size, FLOAT32 if in_float32 else FLOAT64)
    return a, b, x


def differing_equations(match: Match) -> str:
    """What only one side's equations have, such as a clip; empty if they are the same."""
    found = {
        phrase
        for a, b in match.stack_pairs()
        if a.cell == b.cell and a.variant != b.variant
        for phrase in {*a.departures()} ^ {*b.departures()}
    }
    return listed(sorted(found))


def default_tolerance(match: Match, a: Network, x: Array) -> float:
    """That of a 16-bit type could hide a lost bias, so it is cut to what rounding causes here."""
    if match.dtype.itemsize > 2:
        return tolerance_for(match.dtype)
    step = epsilon(match.dtype)
    nudged = (tuple(_nudged(cell, step) for cell in layer) for layer in a)
    return min(tolerance_for(match.dtype), 2 * max(largest_error(a, nudged, x), step))


def largest_error(a: Network, b: Iterable[LoadedLayer], x: Array) -> float:
    """Of any layer, because later ones can damp a difference."""
    expected = run_network(a, x)
    return max(map(error_of, run_network(b, x), expected)) if expected[-1].size else np.inf


def _nudged(cell: LoadedCell, share: float) -> LoadedCell:
    """With each value off by this share, up or down. It goes row by row to need no more memory."""
    dice = np.random.default_rng(1)
    arrays = {part: array.astype(FLOAT32) for part, array in cell.arrays.items()}
    for row in (row for array in arrays.values() for row in np.atleast_2d(array)):
        row *= 1 + share * (2 * dice.integers(2, size=len(row)) - 1)
    return cell.changed(**arrays)
