"""Finds the faults whose undoing makes a network give the expected output."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.checks.verify.budget import Budget
from cudnn_convert.checks.verify.faults import FIXES, ROW_FAULTS, Change, faults_between, faults_of
from cudnn_convert.checks.verify.network import Network, Row, Unit, error_of, run_network
from cudnn_convert.checks.verify.report import Diagnosis, Place
from cudnn_convert.checks.verify.subject import Scope, Subject
from cudnn_convert.core.arrays import FLOAT64, Array

_BEAM = 3
REVERSALS = ("direction_reversed", "output_reversed")
"""The faults that only whole sequences show."""
_Edit: TypeAlias = Callable[[Network], Network]


@dataclass(frozen=True)
class Step:
    kind: str
    message: str
    scope: Scope
    hides: str = ""
    fix: str = ""
    """Empty for the usual one of its kind."""


@dataclass(frozen=True, eq=False)
class Trial:
    """A subject after some changes. It holds no weights, because a search keeps many trials."""

    subject: Subject
    edits: tuple[_Edit, ...]
    steps: tuple[Step, ...]
    outputs: list[Array]
    error: float
    spread: float
    """The mean difference, which shows progress better than the largest."""
    resemblance: float
    only: str = ""
    """The one kind of fault to try next, if the search is narrowed."""

    @property
    def resembles(self) -> bool:
        return self.resemblance > 1 or not self.subject.can_tell_resemblance

    def network(self) -> Network:
        return functools.reduce(lambda rows, edit: edit(rows), self.edits, self.subject.network)


def search(
    subjects: Sequence[Subject], limit: float, budget: Budget, depth: int = 3
) -> Trial | None:
    """The fewest changes, up to `depth`, that bring some subject within `limit`."""
    return next(filter(None, itertools.islice(rounds(subjects, limit, budget), depth)), None)


def rounds(subjects: Sequence[Subject], limit: float, budget: Budget) -> Iterator[Trial | None]:
    """The best trial of one change that comes within `limit`, if any; then of two, and of three."""
    if limit > 1e-5:
        subjects = [subject.in_own_precision() for subject in subjects]
    beam = [_measure(s, (), (), run_network(s.network, s.x, s.lengths)) for s in subjects]
    origin, start = beam[0], beam[0].error
    for count in (1, 2, 3):
        # Among thousands of tries some come a little closer by luck.
        enough = min(limit, start / (4 if count == 1 else 8))
        best: Trial | None = None
        closest: dict[tuple[str, str], Trial] = {}
        likest: list[Trial] = []
        hunches = []
        for trial in _trials(beam, budget):
            if trial.error <= enough and (best is None or trial.spread < 0.7 * best.spread):
                best = trial
            if trial.error <= min(enough / 10, start / 1000):
                best = trial
                break
            last = trial.steps[-1]
            key = trial.subject.name, last.kind
            if count == 1 and _is_hunch(last, trial.subject):
                hunches.append(replace(trial, only=last.hides))
            if trial.resembles:
                closest[key] = min(closest.get(key, trial), trial, key=lambda one: one.spread)
                likest = [max([*likest, trial], key=lambda one: one.resemblance)]
        yield best
        beam = sorted(closest.values(), key=lambda trial: trial.spread)[: _BEAM if count < 2 else 2]
        # A wrong bias keeps the right arrangement far off, but does not hide the resemblance.
        beam = list(dict.fromkeys([*likest, *beam, *hunches]))
        if count == 2 and origin.subject.can_tell_resemblance:
            beam = [trial for trial in beam if _is_progress(trial, origin)]
        if not beam:
            return


def diagnoses(found: Iterable[tuple[Step, Place]]) -> list[Diagnosis]:
    """One for each fault, with all its places."""
    places: dict[tuple[str, str], dict[Place, None]] = {}
    for step, place in found:
        message = f"{step.message}. Fix: {step.fix or FIXES[step.kind]}"
        places.setdefault((step.kind, message), {})[place] = None
    return [
        Diagnosis(kind, message, first.layer, first.direction, [first, *others])
        for (kind, message), (first, *others) in places.items()
    ]


def _is_progress(trial: Trial, origin: Trial) -> bool:
    return trial.spread < 0.8 * origin.spread or trial.resemblance > 1.2 * origin.resemblance


def _is_hunch(step: Step, subject: Subject) -> bool:
    """Whether to follow a change up although it does not help on its own."""
    return bool(step.hides) and len(step.scope) == len(subject.units)


def _trials(beam: Sequence[Trial], budget: Budget) -> Iterator[Trial]:
    """Common faults before rare ones, the whole stack before its parts, the suspect first."""
    first = beam[0].subject
    scopes = [first.suspected] if first.suspected else _scopes(first.network)
    has_lead = any(parent.resembles for parent in beam)
    for rare, scope, blame_suspect, parent in itertools.product(
        (False, True), scopes, (True, False), beam
    ):
        if parent.steps and scope not in (scopes[0], parent.steps[-1].scope):
            continue
        network = parent.network()
        for step, edit in _changes(parent, network, scope, blame_suspect, rare):
            if budget.spent or (not has_lead and budget.is_hopeless(first.size)):
                return
            before = budget.left
            if trial := _attempt(parent, network, step, edit, budget):
                has_lead |= trial.resembles
                yield trial
            budget.blind += 0 if has_lead else before - budget.left
        del network  # before the next one is built


def _attempt(parent: Trial, old: Network, step: Step, edit: _Edit, budget: Budget) -> Trial | None:
    """None for a change that does not apply, or that a quick look rules out."""
    subject, new = parent.subject, edit(old)
    changed = tuple((i, way) for i, way in step.scope if new[i][way] is not old[i][way])
    if not changed:
        return None
    budget.charge_change((old[i][way], new[i][way]) for i, way in changed)
    step = replace(step, scope=changed)
    if parent.steps or not _is_hunch(step, subject):
        if not _promising(subject.other, old[0][0], new[0][0]):
            return None
        if subject.can_tell_resemblance and step.kind not in REVERSALS:
            glimpse = subject.glimpse()
            budget.charge(glimpse.units, glimpse.x)
            if not glimpse.resembles(run_network(new, glimpse.x, glimpse.lengths)[-1]):
                return None
    outputs = _rerun(parent, old, new, changed[0][0], budget)
    return _measure(subject, (*parent.edits, edit), (*parent.steps, step), outputs)


def _promising(other: Unit | None, old: Unit, new: Unit) -> bool:
    """Where the other side's matrices are at hand, a change to ours must bring them closer."""
    moved = [part for part in ("w", "r") if new.arrays[part] is not old.arrays[part]]
    if not other or not moved or any(old.arrays[p].shape != other.arrays[p].shape for p in moved):
        return True

    def gap(unit: Unit) -> float:
        pairs = ((unit.arrays[part], other.arrays[part]) for part in moved)
        return sum(np.abs(a[:, :8].astype(FLOAT64) - b[:, :8]).sum() for a, b in pairs)

    return gap(new) <= 0.9 * gap(old)


def _scopes(network: Network) -> list[Scope]:
    every = [(layer, way) for layer, row in enumerate(network) for way in range(len(row))]
    scopes = [
        every,
        *([cell for cell in every if cell[0] == layer] for layer in range(len(network))),
        *([cell for cell in every if cell[1] == way] for way in (1, 0)),
        [cell for cell in every if cell[0] > 0],
        *([cell] for cell in every),
    ]
    return list(dict.fromkeys(tuple(scope) for scope in scopes if scope))


def _changes(
    parent: Trial, network: Network, scope: Scope, blame_suspect: bool, rare: bool
) -> Iterator[tuple[Step, _Edit]]:
    """Undoing a fault blames the subject; planting it shows that the other side has it."""
    subject = parent.subject
    undoing = subject.suspect == blame_suspect
    names = (subject.name, subject.other_name)
    sides = dict(zip(("bad", "good"), names if undoing else names[::-1], strict=True))
    first = network[scope[0][0]][scope[0][1]]
    tailored = faults_between(first, subject.other) if subject.other else ()

    matrices_agree = subject.other is not None and all(
        np.array_equal(first.arrays[part][:, :8], subject.other.arrays[part][:, :8])
        for part in ("w", "r")
    )

    def is_wanted(kind: str) -> bool:
        return parent.only in ("", kind) and (not subject.kinds or kind in subject.kinds)

    for fault in (*faults_of(first.cell), *tailored):
        change = fault.undo if undoing else fault.plant
        is_due = fault.rare == rare and is_wanted(fault.kind)
        is_due &= not (fault.moves_matrices and matrices_agree)
        if change and is_due and (blame_suspect or not fault.mutual):
            text, fix = fault.text.format(**sides), fault.fix.format(**sides)
            edit = functools.partial(_in_units, scope, change, first.cell)
            yield Step(fault.kind, text, scope, fault.hides, fix), edit
    layers = [layer for layer, way in scope if way and (layer, 0) in scope]
    for swap in ROW_FAULTS if layers and undoing and blame_suspect and not rare else ():
        both = tuple(cell for cell in scope if cell[0] in layers)
        step = Step(swap.kind, swap.text.format(**sides), both, fix=swap.fix)
        yield step, functools.partial(_in_rows, layers, swap.change)


def _in_units(scope: Scope, change: Change, cell: str, network: Network) -> Network:
    rows = [list(row) for row in network]
    for layer, way in scope:
        unit = rows[layer][way]
        if unit.cell == cell and (new := change(unit)):
            rows[layer][way] = new
    return tuple(map(tuple, rows))


def _in_rows(layers: Sequence[int], change: Callable[[Row], Row], network: Network) -> Network:
    return tuple(change(row) if layer in layers else row for layer, row in enumerate(network))


def _rerun(parent: Trial, old: Network, new: Network, first: int, budget: Budget) -> list[Array]:
    """Each layer's output, where `first` is the first layer that has changed."""
    subject, outputs = parent.subject, parent.outputs[:first]
    x, row = outputs[-1] if outputs else subject.x, new[first]
    halves = np.split(parent.outputs[first], len(row), axis=2)
    for way, unit in enumerate(row):
        if unit is not old[first][way]:
            halves[way] = unit.run(x, subject.lengths)
            budget.charge([unit], x)
    outputs.append(np.concatenate(halves, axis=2))
    outputs += run_network(new[first + 1 :], outputs[-1], subject.lengths)
    budget.charge((unit for row in new[first + 1 :] for unit in row), x)
    return outputs


def _measure(
    subject: Subject, edits: tuple[_Edit, ...], steps: tuple[Step, ...], outputs: list[Array]
) -> Trial:
    found = subject.view(outputs[-1])
    error = error_of(found, subject.expected)
    if error == np.inf:
        return Trial(subject, edits, steps, outputs, error, np.inf, 0.0)
    spread = float(np.abs(found - subject.expected).mean())
    return Trial(subject, edits, steps, outputs, error, spread, subject.resemblance(outputs[-1]))
