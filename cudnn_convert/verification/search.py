"""Finds the faults whose undoing makes a network give the expected output."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.arrays import FLOAT64, Array
from cudnn_convert.verification.faults import ROW_FAULTS, Change, faults_between, faults_of
from cudnn_convert.verification.network import Network, Unit, error_of, run_network
from cudnn_convert.verification.report import Diagnosis, Place

Scope: TypeAlias = tuple[tuple[int, int], ...]
"""Units, by layer and position in the row."""

_BEAM = 3


class Budget:
    """Bounds a search by an estimate of its seconds, so that the result is the same everywhere."""

    def __init__(self, seconds: float = 40.0) -> None:
        self.left = seconds

    @property
    def spent(self) -> bool:
        return self.left <= 0

    def charge(self, units: Iterable[Unit], x: Array) -> None:
        steps, batch, _ = x.shape
        self.left -= sum(
            steps * (6e-5 + batch * len(u.arrays["w"]) * 2e-8)
            + u.size * (4e-9 + steps * (batch + 2) * 1e-10)
            for u in units
        )


@dataclass(frozen=True)
class Subject:
    """A network to alter, and the output that it should then give."""

    name: str
    other_name: str
    suspect: bool
    """Whether this side is blamed for a fault that could be either's."""
    network: Network
    x: Array
    expected: Array
    lengths: Array | None = None
    view: Callable[[Array], Array] = lambda output: output
    """The part of an output that `expected` stands for."""
    other: Unit | None = None
    """The unit that gave `expected`, if it is at hand."""
    kinds: Collection[str] = ()
    """The only kinds of fault to try, if not all."""
    suspected: Scope = ()
    """The only units that can be at fault, where that is known."""


@dataclass(frozen=True)
class Step:
    kind: str
    message: str
    scope: Scope
    hides: str = ""


@dataclass(frozen=True)
class Trial:
    """A subject after some changes."""

    subject: Subject
    network: Network
    steps: tuple[Step, ...]
    outputs: list[Array]
    error: float
    spread: float
    """The mean difference, which shows progress better than the largest."""
    only: str = ""
    """The one kind of fault to try next, if the search is narrowed."""


def search(
    subjects: Sequence[Subject], limit: float, budget: Budget, depth: int = 3
) -> Trial | None:
    """The fewest changes, up to `depth`, that bring some subject within `limit`."""
    beam = [_measure(s, s.network, (), run_network(s.network, s.x, s.lengths)) for s in subjects]
    start = beam[0].error
    for count in range(1, depth + 1):
        # Among thousands of tries some come a little closer by luck.
        enough = min(limit, start / (4 if count == 1 else 8))
        best: Trial | None = None
        closest: dict[tuple[str, str], Trial] = {}
        hunches = []
        for trial in _trials(beam, budget):
            if trial.error <= min(enough / 10, start / 1000):
                return trial
            if trial.error <= enough and (best is None or trial.spread < 0.7 * best.spread):
                best = trial
            last = trial.steps[-1]
            key = trial.subject.name, last.kind
            if count == 1 and last.hides and len(last.scope) == sum(map(len, trial.network)):
                hunches.append(replace(trial, only=last.hides))
            if key not in closest or trial.spread < closest[key].spread:
                closest[key] = trial
        if best:
            return best
        beam = sorted(closest.values(), key=lambda trial: trial.spread)[: _BEAM if count < 2 else 2]
        beam += hunches
        if not beam:
            break
    return None


def diagnoses(found: Iterable[tuple[Step, Place]]) -> list[Diagnosis]:
    """One for each fault, with all its places."""
    places: dict[tuple[str, str], dict[Place, None]] = {}
    for step, place in found:
        places.setdefault((step.kind, step.message), {})[place] = None
    return [
        Diagnosis(kind, message, first.layer, first.direction, [first, *others])
        for (kind, message), (first, *others) in places.items()
    ]


def _trials(beam: Sequence[Trial], budget: Budget) -> Iterator[Trial]:
    """Common faults before rare ones, the whole stack before its parts, the suspect first."""
    scopes = [beam[0].subject.suspected] if beam[0].subject.suspected else _scopes(beam[0].network)
    for rare, scope, blame_suspect, parent in itertools.product(
        (False, True), scopes, (True, False), beam
    ):
        if parent.steps and scope not in (scopes[0], parent.steps[-1].scope):
            continue
        for step, network in _changes(parent, scope, blame_suspect, rare):
            if budget.spent:
                return
            if step.hides or _promising(parent, network):
                yield _rerun(parent, step, network, budget)


def _promising(parent: Trial, network: Network) -> bool:
    """Where the other side's matrices are at hand, a change to ours must bring them closer."""
    other, old, new = parent.subject.other, parent.network[0][0], network[0][0]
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
    parent: Trial, scope: Scope, blame_suspect: bool, rare: bool
) -> Iterator[tuple[Step, Network]]:
    """Undoing a fault blames the subject; planting it shows that the other side has it."""
    subject, network = parent.subject, parent.network
    undoing = subject.suspect == blame_suspect
    names = (subject.name, subject.other_name)
    bad, good = names if undoing else names[::-1]
    first = network[scope[0][0]][scope[0][1]]
    tailored = faults_between(first, subject.other) if subject.other else ()
    for fault in (*faults_of(first.cell), *tailored):
        change = fault.undo if undoing else fault.plant
        due = fault.rare == rare and parent.only in ("", fault.kind)
        due &= not subject.kinds or fault.kind in subject.kinds
        if change and due and (blame_suspect or not fault.mutual):
            changed, rows = _applied(network, scope, change, first)
            if changed:
                message = fault.text.format(bad=bad, good=good)
                yield Step(fault.kind, message, changed, fault.hides), rows
    layers = [layer for layer, way in scope if way and (layer, 0) in scope]
    for swap in ROW_FAULTS if layers and undoing and blame_suspect and not rare else ():
        rows = tuple(swap.change(row) if i in layers else row for i, row in enumerate(network))
        both = tuple(cell for cell in scope if cell[0] in layers)
        yield Step(swap.kind, swap.text.format(bad=bad, good=good), both), rows


def _applied(network: Network, scope: Scope, change: Change, like: Unit) -> tuple[Scope, Network]:
    rows = [list(row) for row in network]
    changed = []
    for layer, way in scope:
        unit = rows[layer][way]
        if unit.cell == like.cell and (new := change(unit)):
            rows[layer][way] = new
            changed.append((layer, way))
    return tuple(changed), tuple(map(tuple, rows))


def _rerun(parent: Trial, step: Step, network: Network, budget: Budget) -> Trial:
    subject, first = parent.subject, step.scope[0][0]
    outputs = parent.outputs[:first]
    x, row = outputs[-1] if outputs else subject.x, network[first]
    halves = np.split(parent.outputs[first], len(row), axis=2)
    for way, unit in enumerate(row):
        if unit is not parent.network[first][way]:
            halves[way] = unit.run(x, subject.lengths)
            budget.charge([unit], x)
    outputs.append(np.concatenate(halves, axis=2))
    outputs += run_network(network[first + 1 :], outputs[-1], subject.lengths)
    budget.charge((unit for row in network[first + 1 :] for unit in row), x)
    return _measure(subject, network, (*parent.steps, step), outputs)


def _measure(
    subject: Subject, network: Network, steps: tuple[Step, ...], outputs: list[Array]
) -> Trial:
    found = subject.view(outputs[-1])
    trial = Trial(subject, network, steps, outputs, error_of(found, subject.expected), np.inf)
    if trial.error == np.inf:
        return trial
    return replace(trial, spread=float(np.abs(found - subject.expected).mean()))
