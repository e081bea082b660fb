"""Two checkpoints on the same seeded input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from cudnn_convert.checks.verify.budget import Budget
from cudnn_convert.checks.verify.faults import ROW_FAULTS
from cudnn_convert.checks.verify.network import (
    Network,
    Row,
    Unit,
    error_of,
    load_network,
    one_way,
    place_of,
    run_network,
    run_row,
)
from cudnn_convert.checks.verify.pairing import Match, fingerprint, related
from cudnn_convert.checks.verify.readings import stack_names
from cudnn_convert.checks.verify.report import Comparison, Place
from cudnn_convert.checks.verify.search import Step, diagnoses, search
from cudnn_convert.checks.verify.subject import Subject
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, DType, epsilon
from cudnn_convert.core.notes import listed
from cudnn_convert.rnn.compare import seeded_input, tolerance_for

_STEPS, _BATCH = 12, 3
_CHANGE_THE_VALUES = ("update_gate", "direction_missing")
"""The only faults that can explain matrices which hold other values."""
_Found = list[tuple[Step, Place]]


def compare(match: Match, tolerance: float | None) -> Comparison:
    a, b, x = _loaded(match)
    limit = _tolerance(match, a, x) if tolerance is None else tolerance
    result = Comparison.of(stack_names(match.a), stack_names(match.b), _error(a, b, x), limit)
    if result.ok and tolerance is None and (has := lone_departures(match)):
        result.ok = False
        result.remark = f"only one side has {has}, which other inputs than the seeded one can show"
    return result


def lone_departures(match: Match) -> str:
    """How the equations of the two sides differ, such as by a clip; empty if they do not."""
    found = {
        phrase
        for rows in zip(match.a, match.b, strict=True)
        for a, b in zip(*rows, strict=False)
        if a.stack.cell == b.stack.cell and a.stack.variant != b.stack.variant
        for phrase in {*a.stack.departures()} ^ {*b.stack.departures()}
    }
    return listed(sorted(found))


def diagnose(match: Match, result: Comparison, budget: Budget) -> None:
    """Fills in the diagnoses of a mismatch, or what is known without one."""

    def moved(place: Place) -> Place:
        return replace(place, layer=place.layer + match.first_layer)

    a, b, x = _loaded(match)
    limit = min(result.tolerance, _tolerance(match, a, x))
    result.starts = (start := _first_difference(a, b, x, limit)) and moved(start)
    for name, network in (("A", a), ("B", b)):
        if not all(np.isfinite(v).all() for row in network for u in row for v in u.arrays.values()):
            result.remark = f"{name} has weights that are NaN or infinite"
            return
    # Small differences may add up to a large one, so look closer if the plain ones do not explain.
    for cell_limit in (limit, limit / 30):
        if found := _Diagnosis(cell_limit, limit, budget).run(a, b, x):
            result.diagnoses = diagnoses((step, moved(place)) for step, place in found)
            result.starts = result.diagnoses[0].places[0]
            return
    if start and not _related(a[start.layer], b[start.layer]):
        result.remark = "the matrices there hold other values, not the same ones rearranged"


def _loaded(match: Match) -> tuple[Network, Network, Array]:
    """Both sides and their input. Beside 16-bit weights float32 is exact enough, and smaller."""
    a, b = load_network(match.a), load_network(match.b)
    dtype = FLOAT64 if _coarsest(match).itemsize > 2 else FLOAT32
    return a, b, seeded_input(_STEPS, _BATCH, a[0][0].input_size, dtype)


def _coarsest(match: Match) -> DType:
    return max((c.stack.dtype for row in (*match.a, *match.b) for c in row), key=tolerance_for)


def _tolerance(match: Match, a: Network, x: Array) -> float:
    """The coarsest type's. That of a 16-bit type could hide a lost bias, so it is cut to fit."""
    dtype = _coarsest(match)
    if dtype.itemsize > 2:
        return tolerance_for(dtype)
    step = epsilon(dtype)
    shaken = (tuple(_nudged(unit, step) for unit in row) for row in a)
    return min(tolerance_for(dtype), 2 * max(_error(a, shaken, x), step))


def _nudged(unit: Unit, share: float) -> Unit:
    """With each value off by this share, up or down. It goes row by row to need no more memory."""
    dice = np.random.default_rng(1)
    arrays = {part: array.astype(FLOAT32) for part, array in unit.arrays.items()}
    for row in (row for array in arrays.values() for row in np.atleast_2d(array)):
        row *= 1 + share * (2 * dice.integers(2, size=len(row)) - 1)
    return unit.changed(**arrays)


@dataclass
class _Diagnosis:
    """Mends layer after layer, each on A's own input to it, and then runs the whole again."""

    cell_limit: float
    limit: float
    budget: Budget

    def run(self, a: Network, b: Network, x: Array) -> _Found | None:
        found, rows_a, rows_b = _same_directions(a, b)
        mended_a, mended_b, fed = [], [], x
        for layer, (row_a, row_b) in enumerate(zip(rows_a, rows_b, strict=True)):
            if not row_a[0].input_size == row_b[0].input_size == fed.shape[2]:
                return None
            mended = self._mend_row(row_a, row_b, fed)
            if mended is None:
                return None
            steps, new_a, new_b = mended
            found += [(step, place_of(rows_a, layer, way)) for step, way in steps]
            mended_a.append(new_a)
            mended_b.append(new_b)
            fed = run_row(row_a, fed)
        found.sort(key=lambda entry: (entry[1].layer, entry[1].direction == "backward"))
        return found if _error(tuple(mended_a), tuple(mended_b), x) <= self.limit else None

    def _mend_row(self, a: Row, b: Row, x: Array) -> tuple[list[tuple[Step, int]], Row, Row] | None:
        for steps, new_a, new_b in _arrangements(a, b):
            units = []
            for way, (unit_a, unit_b) in enumerate(zip(new_a, new_b, strict=True)):
                if (mended := self._mend_unit(unit_a, unit_b, x)) is None:
                    break
                steps += [(step, way) for step in mended[0]]
                units.append(mended[1:])
            else:
                return steps, tuple(u for u, _ in units), tuple(u for _, u in units)
        return None

    def _mend_unit(self, a: Unit, b: Unit, x: Array) -> tuple[tuple[Step, ...], Unit, Unit] | None:
        y_a, y_b = a.run(x), b.run(x)
        error = error_of(y_b, y_a)
        if error <= self.cell_limit:
            return (), a, b
        is_related = _related((a,), (b,))
        may_be_scaled = any(unit.variant.recurrent_activation == "hard_sigmoid" for unit in (a, b))
        kinds = () if is_related or may_be_scaled else _CHANGE_THE_VALUES
        subjects = [
            Subject("A", "B", False, ((a,),), x, y_b, other=b, kinds=kinds),
            Subject("B", "A", True, ((b,),), x, y_a, other=a, kinds=kinds),
        ]
        deep = error > self.limit and is_related
        if trial := search(subjects, self.limit, self.budget, depth=3 if deep else 1):
            new = trial.network()[0][0]
            return (trial.steps, a, new) if trial.subject.suspect else (trial.steps, new, b)
        return ((), a, b) if error <= self.limit else None


def _arrangements(a: Row, b: Row) -> Iterator[tuple[list[tuple[Step, int]], Row, Row]]:
    """The ways in which the directions of two rows may correspond, judging by their values."""
    if len(a) == 2 and not _related(a, b):
        if _related(a, b[::-1]):
            fault = ROW_FAULTS[0]
            step = Step(fault.kind, fault.text.format(bad="B"), (), fix=fault.fix)
            yield [(step, 0), (step, 1)], a, fault.change(b)
            return
        for name, bad, good in (("B", b, a), ("A", a, b)):
            for way in (1, 0):
                if _related(bad[:1], bad[1:]) and _related(bad[:1], (good[1 - way],)):
                    text = (
                        f"a direction is missing: {name} has a copy of the other one in its place"
                    )
                    copied = tuple(replace(u, arrays=good[1 - way].arrays) for u in good)
                    steps = [(Step("direction_missing", text, ()), way)]
                    yield (steps, copied, b) if name == "B" else (steps, a, copied)
    yield [], a, b


def _same_directions(a: Network, b: Network) -> tuple[_Found, Network, Network]:
    """Takes from each side the directions that the other lacks."""
    found: _Found = []

    def reduced(full: Network, short: Network, name: str) -> Network:
        kept = {}
        for layer, (row, other) in enumerate(zip(full, short, strict=True)):
            if len(row) > len(other):
                kept[layer] = way = int(_nearer(other[0], row))
                place = place_of(full, layer, 1 - way)
                text = f"a direction is missing: {name} has no {place.direction} half"
                found.append((Step("direction_missing", text, ()), place))
        return one_way(full, kept)

    return found, reduced(a, b, "B"), reduced(b, a, "A")


def _nearer(unit: Unit, row: Row) -> bool:
    """Whether a lone unit stands for the row's second direction."""
    own, *theirs = (fingerprint([u.arrays["r"]]) for u in (unit, *row))
    same = [related(own, other) for other in theirs]
    return same[1] if same[0] != same[1] else unit.backwards


def _related(a: Row, b: Row) -> bool:
    prints = ([fingerprint([u.arrays["w"], u.arrays["r"]]) for u in row] for row in (a, b))
    return all(map(related, *prints))


def _first_difference(a: Network, b: Network, x: Array, limit: float) -> Place | None:
    for layer, rows in enumerate(zip(a, b, strict=True)):
        if len(rows[0]) != len(rows[1]):
            short, full = sorted(rows, key=len)
            return Place(layer, "forward" if _nearer(short[0], full) else "backward")
        for way, units in enumerate(zip(*rows, strict=True)):
            if error_of(run_row(units[1:], x), run_row(units[:1], x)) > limit:
                return place_of(a, layer, way)
        x = run_row(rows[0], x)
    return None


def _error(a: Network, b: Iterable[Row], x: Array) -> float:
    """Of the worst layer: later ones can damp a difference."""
    expected = run_network(a, x)
    return max(map(error_of, run_network(b, x), expected)) if expected[-1].size else np.inf
