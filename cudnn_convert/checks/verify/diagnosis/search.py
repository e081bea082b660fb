"""A beam search for the mistakes whose correction makes a network give the expected output."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.diagnosis.experiment import Experiment
from cudnn_convert.checks.verify.diagnosis.time_limit import TimeLimit
from cudnn_convert.checks.verify.mistakes import mistakes_between, mistakes_of
from cudnn_convert.checks.verify.mistakes.directions import LAYER_MISTAKES
from cudnn_convert.checks.verify.mistakes.mistake import FIXES, Change, LayerMistake
from cudnn_convert.checks.verify.network import (
    LoadedCell,
    Network,
    Positions,
    all_cells,
    all_positions,
    error_of,
    prefers_float32,
    run_network,
    with_cells,
)
from cudnn_convert.checks.verify.report import Diagnosis, Location
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array

REVERSALS = ("direction_reversed", "output_reversed")
"""The mistakes that only whole sequences show."""
_SAMPLE = np.s_[:, :8]
"""Enough of a matrix to tell whether it has come closer to another."""
_Edit: TypeAlias = Callable[[Network], Network]


@dataclass(frozen=True)
class Cause:
    """A mistake in particular cells."""

    kind: str
    message: str
    positions: Positions = ()
    often_with: str = ""
    fix: str = ""
    """Empty for the usual one of its kind."""

    @staticmethod
    def missing_direction(text: str, positions: Positions = ()) -> Cause:
        return Cause("direction_missing", f"a direction is missing: {text}", positions)


@dataclass(frozen=True, eq=False)
class Trial:
    """An experiment after some edits. It holds no weights, because a search keeps many trials."""

    experiment: Experiment
    edits: tuple[_Edit, ...]
    causes: tuple[Cause, ...]
    outputs: list[Array]
    error: float
    mean_error: float
    """Shows progress better than the largest one."""
    resemblance: float
    next_kind: str = ""
    """The one kind of mistake to try next, if the search is narrowed."""

    @property
    def resembles(self) -> bool:
        return self.resemblance > 1 or not self.experiment.can_tell_resemblance

    def network(self) -> Network:
        network = self.experiment.network
        for edit in self.edits:
            network = edit(network)
        return network


def search(
    experiments: Sequence[Experiment], limit: float, time_limit: TimeLimit, depth: int
) -> Trial | None:
    """The fewest edits, up to `depth`, that bring some experiment within `limit`."""
    return next(filter(None, itertools.islice(rounds(experiments, limit, time_limit), depth)), None)


def rounds(
    experiments: Sequence[Experiment], limit: float, time_limit: TimeLimit
) -> Iterator[Trial | None]:
    """The best trial of one edit that comes within `limit`, if any; then of two, and of three."""
    beam = [_unchanged(experiment, limit) for experiment in experiments]
    origin = beam[0]
    for depth in (1, 2, 3):
        # Among thousands of tries some come a little closer by luck.
        enough = min(limit, origin.error / (4 if depth == 1 else 8))
        best: Trial | None = None
        closest: dict[tuple[str, str], Trial] = {}
        most_similar: list[Trial] = []
        follow_ups = []
        for trial in _trials(beam, time_limit):
            if trial.error <= min(enough / 10, origin.error / 1000):
                best = trial
                break
            if trial.error <= enough and (not best or trial.mean_error < 0.7 * best.mean_error):
                best = trial
            last = trial.causes[-1]
            if depth == 1 and _needs_follow_up(last, trial.experiment):
                follow_ups.append(replace(trial, next_kind=last.often_with))
            if trial.resembles:
                key = trial.experiment.name, last.kind
                closest[key] = min(closest.get(key, trial), trial, key=lambda t: t.mean_error)
                most_similar = [max([*most_similar, trial], key=lambda t: t.resemblance)]
        yield best
        beam_width = 3 if depth == 1 else 2
        beam = sorted(closest.values(), key=lambda trial: trial.mean_error)[:beam_width]
        # A wrong bias keeps the right arrangement far off, but does not hide the resemblance.
        beam = list(dict.fromkeys([*most_similar, *beam, *follow_ups]))
        if depth == 2 and origin.experiment.can_tell_resemblance:
            beam = [trial for trial in beam if _is_progress(trial, origin)]
        if not beam:
            return


def diagnoses(found: Iterable[tuple[Cause, Location]]) -> list[Diagnosis]:
    """One for each mistake, with all its locations."""
    locations: dict[tuple[str, str], dict[Location, None]] = {}
    for cause, location in found:
        message = f"{cause.message}. Fix: {cause.fix or FIXES[cause.kind]}"
        locations.setdefault((cause.kind, message), {})[location] = None
    return [
        Diagnosis(kind, message, first.layer, first.direction, [first, *others])
        for (kind, message), (first, *others) in locations.items()
    ]


def _unchanged(experiment: Experiment, limit: float) -> Trial:
    if prefers_float32(experiment.network, limit):
        experiment = replace(experiment, x=experiment.x.astype(FLOAT32))
    outputs = run_network(experiment.network, experiment.x, experiment.lengths)
    return _measure(experiment, (), (), outputs)


def _is_progress(trial: Trial, origin: Trial) -> bool:
    is_closer = trial.mean_error < 0.8 * origin.mean_error
    return is_closer or trial.resemblance > 1.2 * origin.resemblance


def _needs_follow_up(cause: Cause, experiment: Experiment) -> bool:
    """Whether to go on from a first edit although it does not help on its own."""
    return bool(cause.often_with) and len(cause.positions) == len(experiment.cells)


def _trials(beam: Sequence[Trial], time_limit: TimeLimit) -> Iterator[Trial]:
    """Common mistakes before rare ones, the whole stack before its parts, the suspect first."""
    first = beam[0].experiment
    groups = [first.suspected] if first.suspected else _groups_of_cells(first.network)
    weight_count = sum(cell.size for cell in first.cells)
    has_lead = any(parent.resembles for parent in beam)
    for rare, positions, blame_suspect, parent in itertools.product(
        (False, True), groups, (True, False), beam
    ):
        if parent.causes and positions not in (groups[0], parent.causes[-1].positions):
            continue
        network = parent.network()
        for cause, edit in _candidates(parent, network, positions, blame_suspect, rare):
            is_hopeless = time_limit.is_hopeless(weight_count, tries_pairs=bool(parent.causes))
            if time_limit.is_reached or (is_hopeless and not has_lead):
                return
            before = time_limit.seconds_left
            if trial := _attempt(parent, network, cause, edit, time_limit):
                has_lead |= trial.resembles
                yield trial
            if not has_lead:
                time_limit.seconds_without_lead += before - time_limit.seconds_left
        del network  # before the next one is built


def _attempt(
    parent: Trial, old: Network, cause: Cause, edit: _Edit, time_limit: TimeLimit
) -> Trial | None:
    """None for an edit that does not apply, or that a quick test rules out."""
    experiment, new = parent.experiment, edit(old)
    changed = tuple((i, way) for i, way in cause.positions if new[i][way] is not old[i][way])
    if not changed:
        return None
    for layer, way in changed:
        time_limit.count_change(old[layer][way], new[layer][way])
    cause = replace(cause, positions=changed)
    if parent.causes or not _needs_follow_up(cause, experiment):
        if experiment.other and not _comes_closer(experiment.other, old[0][0], new[0][0]):
            return None
        if experiment.can_tell_resemblance and cause.kind not in REVERSALS:
            short = experiment.shortened()
            time_limit.count_run(short.cells, short.x)
            if not short.resembles(run_network(new, short.x, short.lengths)[-1]):
                return None
    outputs = _rerun(parent, old, new, changed[0][0], time_limit)
    return _measure(experiment, (*parent.edits, edit), (*parent.causes, cause), outputs)


def _comes_closer(other: LoadedCell, old: LoadedCell, new: LoadedCell) -> bool:
    """False if an edit changes the matrices without bringing them closer to the other side's."""
    moved = [part for part in ("w", "r") if new.arrays[part] is not old.arrays[part]]
    if not moved or any(old.arrays[part].shape != other.arrays[part].shape for part in moved):
        return True

    def distance(cell: LoadedCell) -> float:
        pairs = ((cell.arrays[part][_SAMPLE], other.arrays[part][_SAMPLE]) for part in moved)
        return sum(np.abs(ours.astype(FLOAT64) - theirs).sum() for ours, theirs in pairs)

    return distance(new) <= 0.9 * distance(old)


def _groups_of_cells(network: Network) -> list[Positions]:
    """Where one mistake may be: everywhere, in a layer, a direction, the upper layers or a cell."""
    every = all_positions(network)
    groups = [
        every,
        *([cell for cell in every if cell[0] == layer] for layer in range(len(network))),
        *([cell for cell in every if cell[1] == way] for way in (1, 0)),
        [cell for cell in every if cell[0] > 0],
        *([cell] for cell in every),
    ]
    return list(dict.fromkeys(tuple(group) for group in groups if group))


def _candidates(
    parent: Trial, network: Network, positions: Positions, blame_suspect: bool, rare: bool
) -> Iterator[tuple[Cause, _Edit]]:
    """Undoing a mistake shows that this side has it; making it shows that the other side does."""
    experiment, other = parent.experiment, parent.experiment.other
    undoing = experiment.is_suspect == blame_suspect
    names = experiment.name, experiment.other_name
    bad, good = names if undoing else names[::-1]
    first = network[positions[0][0]][positions[0][1]]
    matrices_agree = other is not None and all(
        np.array_equal(first.arrays[part][_SAMPLE], other.arrays[part][_SAMPLE])
        for part in ("w", "r")
    )
    for mistake in (*mistakes_of(first.kind), *(mistakes_between(first, other) if other else ())):
        change = mistake.undo if undoing else mistake.make
        if not change or mistake.rare != rare or parent.next_kind not in ("", mistake.kind):
            continue
        if experiment.kinds and mistake.kind not in experiment.kinds:
            continue
        if (mistake.moves_matrices and matrices_agree) or (mistake.symmetric and not blame_suspect):
            continue
        text = mistake.text.format(bad=bad, good=good)
        cause = Cause(mistake.kind, text, positions, mistake.often_with, mistake.fix)
        yield cause, functools.partial(_edit_cells, positions, change, first.kind)
    layers = [layer for layer, way in positions if way and (layer, 0) in positions]
    if layers and undoing and blame_suspect and not rare:
        both = tuple(cell for cell in positions if cell[0] in layers)
        for swap in LAYER_MISTAKES:
            cause = Cause("directions_swapped", swap.text.format(bad=bad), both, fix=swap.fix)
            yield cause, functools.partial(_edit_layers, layers, swap)


def _edit_cells(positions: Positions, change: Change, kind: str, network: Network) -> Network:
    cells = {(layer, way): network[layer][way] for layer, way in positions}
    return with_cells(network, {at: change(c) for at, c in cells.items() if c.kind == kind})


def _edit_layers(indices: Sequence[int], swap: LayerMistake, network: Network) -> Network:
    return tuple(swap.change(layer) if i in indices else layer for i, layer in enumerate(network))


def _rerun(
    parent: Trial, old: Network, new: Network, first: int, time_limit: TimeLimit
) -> list[Array]:
    """Each layer's output, where `first` is the first layer that has changed."""
    lengths, outputs = parent.experiment.lengths, parent.outputs[:first]
    x = outputs[-1] if outputs else parent.experiment.x
    halves = np.split(parent.outputs[first], len(new[first]), axis=2)
    for way, cell in enumerate(new[first]):
        if cell is not old[first][way]:
            halves[way] = cell.run(x, lengths)
            time_limit.count_run([cell], x)
    outputs.append(np.concatenate(halves, axis=2))
    time_limit.count_run(all_cells(new[first + 1 :]), x)
    return outputs + run_network(new[first + 1 :], outputs[-1], lengths)


def _measure(
    experiment: Experiment,
    edits: tuple[_Edit, ...],
    causes: tuple[Cause, ...],
    outputs: list[Array],
) -> Trial:
    found = experiment.view(outputs[-1])
    error = error_of(found, experiment.expected)
    if error == np.inf:
        return Trial(experiment, edits, causes, outputs, error, np.inf, 0.0)
    mean_error = float(np.abs(found - experiment.expected).mean())
    resemblance = experiment.resemblance(outputs[-1])
    return Trial(experiment, edits, causes, outputs, error, mean_error, resemblance)
