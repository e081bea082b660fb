"""Finds the faults whose undoing makes a network give the expected output."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from cudnn_convert.arrays import Array
from cudnn_convert.verification.faults import ROW_FAULTS, Change, faults_between, faults_of
from cudnn_convert.verification.network import Network, Row, Unit, error_of, run_network, run_row
from cudnn_convert.verification.report import Diagnosis, Place

Scope: TypeAlias = tuple[tuple[int, int], ...]
"""Units, by layer and position in the row."""

_BEAM = 4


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
            steps * 6e-5 + u.size * (4e-9 + steps * (batch + 2) * 1e-10) for u in units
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


@dataclass(frozen=True)
class Step:
    kind: str
    message: str
    scope: Scope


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
        closest: dict[tuple[str, str, str], Trial] = {}
        for trial in _trials(beam, budget):
            if trial.error <= min(enough / 10, start / 1000):
                return trial
            if trial.error <= enough and (best is None or trial.spread < 0.7 * best.spread):
                best = trial
            last = trial.steps[-1]
            key = trial.subject.name, last.kind, last.message * (last.kind == "reshaped")
            if key not in closest or trial.spread < closest[key].spread:
                closest[key] = trial
        if best:
            return best
        beam = sorted(closest.values(), key=lambda trial: trial.spread)[: _BEAM if count < 2 else 2]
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
    """Faults of the whole stack come first, and among them those of the suspect."""
    scopes = _scopes(beam[0].network)
    for scope in scopes:
        for blame_suspect in (True, False):
            for parent in beam:
                if parent.steps and scope not in (scopes[0], parent.steps[-1].scope):
                    continue
                for step, network in _changes(parent, scope, blame_suspect):
                    if budget.spent:
                        return
                    yield _rerun(parent, step, network, budget)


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


def _changes(parent: Trial, scope: Scope, blame_suspect: bool) -> Iterator[tuple[Step, Network]]:
    """Undoing a fault blames the subject; planting it shows that the other side has it."""
    subject, network = parent.subject, parent.network
    undoing = subject.suspect == blame_suspect
    names = (subject.name, subject.other_name)
    bad, good = names if undoing else names[::-1]
    first = network[scope[0][0]][scope[0][1]]
    tailored = faults_between(first, subject.other) if subject.other else ()
    for fault in (*faults_of(first.cell), *tailored):
        change = fault.undo if undoing else fault.plant
        if change and (blame_suspect or not fault.mutual):
            changed, rows = _applied(network, scope, change, first)
            if changed:
                yield Step(fault.kind, fault.text.format(bad=bad, good=good), changed), rows
    layers = [layer for layer, way in scope if way and (layer, 0) in scope]
    for swap in ROW_FAULTS if layers and undoing and blame_suspect else ():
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
    rows: Sequence[Row] = network[first:]
    for row in rows:
        outputs.append(run_row(row, outputs[-1] if outputs else subject.x, subject.lengths))
        budget.charge(row, subject.x)
    return _measure(subject, network, (*parent.steps, step), outputs)


def _measure(
    subject: Subject, network: Network, steps: tuple[Step, ...], outputs: list[Array]
) -> Trial:
    found = subject.view(outputs[-1])
    trial = Trial(subject, network, steps, outputs, error_of(found, subject.expected), np.inf)
    if trial.error == np.inf:
        return trial
    return replace(trial, spread=float(np.abs(found - subject.expected).mean()))
