"""Why the stacks of two checkpoints differ. Both sides' weights are known, cell by cell."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cudnn_convert.checks.verify.diagnosis.experiment import Experiment
from cudnn_convert.checks.verify.diagnosis.search import Cause, diagnoses, search
from cudnn_convert.checks.verify.diagnosis.time_limit import TimeLimit
from cudnn_convert.checks.verify.mistakes.directions import SWAPPED_WEIGHTS
from cudnn_convert.checks.verify.network import (
    LoadedCell,
    LoadedLayer,
    Network,
    all_cells,
    error_of,
    location_of,
    run_layer,
    with_one_direction,
)
from cudnn_convert.checks.verify.report import Comparison, Location
from cudnn_convert.checks.verify.similarity import fingerprint, related
from cudnn_convert.checks.verify.stacks.outputs import default_tolerance, largest_error, load_match
from cudnn_convert.checks.verify.stacks.pairing import Match
from cudnn_convert.core.arrays import Array

_KINDS_THAT_CHANGE_VALUES = ("update_gate", "direction_missing")
"""The only mistakes that can explain matrices which hold other values."""
_Found = list[tuple[Cause, Location]]
_FixedLayer = tuple[list[tuple[Cause, int]], LoadedLayer, LoadedLayer]
"""Each cause with its cell's index in the layer, and the layer of A and of B without them."""


def diagnose(match: Match, result: Comparison, time_limit: TimeLimit) -> None:
    """Fills in the diagnoses of a mismatch, or what is known without one."""

    def in_stack(location: Location) -> Location:
        return replace(location, layer=location.layer + match.first_layer)

    a, b, x = load_match(match, result.tolerance)
    limit = min(result.tolerance, default_tolerance(match, a, x))
    start = _first_difference(a, b, x, limit)
    result.starts = start and in_stack(start)
    for name, network in (("A", a), ("B", b)):
        if not all(np.isfinite(v).all() for c in all_cells(network) for v in c.arrays.values()):
            result.remark = f"{name} has weights that are NaN or infinite"
            return
    # Small differences may add up to a large one, so look closer if the plain ones do not explain.
    for cell_limit in (limit, limit / 30):
        if found := _LayerFixer(cell_limit, limit, time_limit).run(a, b, x):
            result.diagnoses = diagnoses((cause, in_stack(location)) for cause, location in found)
            result.starts = result.diagnoses[0].places[0]
            return
    if start and not _related(a[start.layer], b[start.layer]):
        result.remark = "the matrices there hold other values, not the same ones rearranged"


@dataclass
class _LayerFixer:
    """Fixes layer after layer, each on A's own input to it, and then runs the whole again."""

    cell_limit: float
    limit: float
    time_limit: TimeLimit

    def run(self, a: Network, b: Network, x: Array) -> _Found | None:
        missing_in_a, only_shared_b = _without_extra_directions(b, a, "A")
        missing_in_b, only_shared_a = _without_extra_directions(a, b, "B")
        found = missing_in_b + missing_in_a
        fixed_a, fixed_b, fed = [], [], x
        for index, (layer_a, layer_b) in enumerate(zip(only_shared_a, only_shared_b, strict=True)):
            if not layer_a[0].input_size == layer_b[0].input_size == fed.shape[2]:
                return None
            fixed = self._fix_layer(layer_a, layer_b, fed)
            if fixed is None:
                return None
            causes, new_a, new_b = fixed
            found += [(cause, location_of(only_shared_a, index, way)) for cause, way in causes]
            fixed_a.append(new_a)
            fixed_b.append(new_b)
            fed = run_layer(layer_a, fed)
        found.sort(key=lambda entry: (entry[1].layer, entry[1].direction == "backward"))
        return found if largest_error(tuple(fixed_a), fixed_b, x) <= self.limit else None

    def _fix_layer(self, a: LoadedLayer, b: LoadedLayer, x: Array) -> _FixedLayer | None:
        for causes, new_a, new_b in _pairings_of_directions(a, b):
            pairs = []
            for way, (cell_a, cell_b) in enumerate(zip(new_a, new_b, strict=True)):
                if (fixed := self._fix_cell(cell_a, cell_b, x)) is None:
                    break
                causes += [(cause, way) for cause in fixed[0]]
                pairs.append(fixed[1:])
            else:
                return causes, tuple(cell for cell, _ in pairs), tuple(cell for _, cell in pairs)
        return None

    def _fix_cell(
        self, a: LoadedCell, b: LoadedCell, x: Array
    ) -> tuple[tuple[Cause, ...], LoadedCell, LoadedCell] | None:
        y_a, y_b = a.run(x), b.run(x)
        error = error_of(y_b, y_a)
        if error <= self.cell_limit:
            return (), a, b
        is_related = _related((a,), (b,))
        may_be_scaled = any(cell.variant.recurrent_activation == "hard_sigmoid" for cell in (a, b))
        kinds = () if is_related or may_be_scaled else _KINDS_THAT_CHANGE_VALUES
        experiments = [
            Experiment("A", "B", False, ((a,),), x, y_b, other=b, kinds=kinds),
            Experiment("B", "A", True, ((b,),), x, y_a, other=a, kinds=kinds),
        ]
        depth = 3 if error > self.limit and is_related else 1
        if trial := search(experiments, self.limit, self.time_limit, depth):
            new = trial.network()[0][0]
            return (trial.causes, a, new) if trial.experiment.is_suspect else (trial.causes, new, b)
        return ((), a, b) if error <= self.limit else None


def _pairings_of_directions(a: LoadedLayer, b: LoadedLayer) -> Iterator[_FixedLayer]:
    """The ways in which the directions of two layers may correspond, judging by their values."""
    if len(a) == 2 and not _related(a, b):
        if _related(a, b[::-1]):
            text = SWAPPED_WEIGHTS.text.format(bad="B")
            cause = Cause("directions_swapped", text, fix=SWAPPED_WEIGHTS.fix)
            yield [(cause, 0), (cause, 1)], a, SWAPPED_WEIGHTS.change(b)
            return
        for name, bad, good in (("B", b, a), ("A", a, b)):
            for way in (1, 0):
                if _related(bad[:1], bad[1:]) and _related(bad[:1], (good[1 - way],)):
                    text = f"{name} has a copy of the other one in its place"
                    causes = [(Cause.missing_direction(text), way)]
                    copied = tuple(replace(cell, arrays=good[1 - way].arrays) for cell in good)
                    yield (causes, copied, b) if name == "B" else (causes, a, copied)
    yield [], a, b


def _without_extra_directions(
    network: Network, other: Network, other_name: str
) -> tuple[_Found, Network]:
    """The directions that the other side lacks, and the network without them."""
    found, kept = [], {}
    for index, (layer, theirs) in enumerate(zip(network, other, strict=True)):
        if len(layer) > len(theirs):
            kept[index] = _matching_way(theirs[0], layer)
            lacking = location_of(network, index, 1 - kept[index])
            text = f"{other_name} has no {lacking.direction} half"
            found.append((Cause.missing_direction(text), lacking))
    return found, with_one_direction(network, kept)


def _matching_way(cell: LoadedCell, layer: LoadedLayer) -> int:
    """Which direction of a bidirectional layer a single cell stands for."""
    own, *theirs = (fingerprint([each.arrays["r"]]) for each in (cell, *layer))
    is_first, is_second = (related(own, other) for other in theirs)
    return int(is_second if is_first != is_second else cell.backwards)


def _related(a: LoadedLayer, b: LoadedLayer) -> bool:
    prints = ([fingerprint([c.arrays["w"], c.arrays["r"]]) for c in layer] for layer in (a, b))
    return all(map(related, *prints))


def _first_difference(a: Network, b: Network, x: Array, limit: float) -> Location | None:
    for index, (layer_a, layer_b) in enumerate(zip(a, b, strict=True)):
        if len(layer_a) != len(layer_b):
            short, full = sorted((layer_a, layer_b), key=len)
            return Location(index, "forward" if _matching_way(short[0], full) else "backward")
        for way, (cell_a, cell_b) in enumerate(zip(layer_a, layer_b, strict=True)):
            if error_of(run_layer((cell_b,), x), run_layer((cell_a,), x)) > limit:
                return location_of(a, index, way)
        x = run_layer(layer_a, x)
    return None
