"""Recovers biases from a recording, where a port has lost them and no change can bring them back.

The recording must hold far more values than there are biases, so a fit that agrees is no accident.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cudnn_convert.checks.verify.budget import Budget, seconds_for
from cudnn_convert.checks.verify.network import Network, Unit, error_of, run_network
from cudnn_convert.checks.verify.search import Step
from cudnn_convert.checks.verify.subject import Scope, Subject
from cudnn_convert.core.arrays import Array

_MOST_BIASES = 2048
_ROUNDS = 40
_AT_ONCE = 64
_NUDGE = 1e-6


def fit_biases(subject: Subject, limit: float, budget: Budget) -> tuple[list[Step], Network] | None:
    """What is wrong with the biases, and the network with right ones, if they are all that is."""
    network = subject.network
    if not subject.resembles(run_network(network, subject.x, subject.lengths)[-1]):
        return None
    scope = tuple((layer, way) for layer, row in enumerate(network) for way in range(len(row)))
    shifts = _fit(subject, scope, limit, budget)
    if shifts is None:
        return None
    largest = max(np.abs(shift).max() for shift in shifts)
    wrong = tuple(c for c, s in zip(scope, shifts, strict=True) if np.abs(s).max() > largest / 20)
    if wrong != scope and (fewer := _fit(subject, wrong, limit, budget)):
        scope, shifts = wrong, fewer
    steps = [
        Step(*_name(network[layer][way], shift, subject.name), ((layer, way),))
        for (layer, way), shift in zip(scope, shifts, strict=True)
    ]
    return steps, _shifted(network, scope, shifts)


def _fit(subject: Subject, scope: Scope, limit: float, budget: Budget) -> list[Array] | None:
    """Levenberg-Marquardt, with many nudged copies of the batch in one run."""
    sizes = [_count(subject.network[layer][way]) for layer, way in scope]
    count, batch, cuts = sum(sizes), subject.x.shape[1], np.cumsum(sizes)[:-1]
    if count > _MOST_BIASES or np.count_nonzero(subject.expected) < 1.5 * count + 16:
        return None
    # A sample of the recorded values determines the biases too, and needs far less memory.
    sample = np.random.default_rng(0).permutation(np.flatnonzero(subject.expected))
    sample = sample[: max(3 * count, 4096)]

    def outputs(shifts: Array) -> Array:
        copies = len(shifts)
        by_unit = np.split(shifts.repeat(batch, axis=0), cuts, axis=1)
        network, x = _shifted(subject.network, scope, by_unit), np.tile(subject.x, (1, copies, 1))
        lengths = None if subject.lengths is None else np.tile(subject.lengths, copies)
        budget.charge((unit for row in subject.network for unit in row), x)
        y = run_network(network, x, lengths)[-1]
        return np.stack([subject.view(part).ravel()[sample] for part in np.split(y, copies, 1)])

    expected, shift, damping = subject.expected.ravel()[sample], np.zeros(count), 1e-2
    found = outputs(shift[None])[0]
    enough = min(limit, error_of(found, expected) / 50)
    one_round = count / _AT_ONCE * seconds_for(subject.units, np.tile(subject.x, (1, _AT_ONCE, 1)))
    for _ in range(_ROUNDS):
        if budget.left < one_round or not np.isfinite(found).all():
            return None
        nudged = np.array_split(shift + _NUDGE * np.eye(count), -(-count // _AT_ONCE))
        slopes = (np.concatenate([outputs(part) for part in nudged]) - found) / _NUDGE
        curvature, before = slopes @ slopes.T, np.linalg.norm(expected - found)
        while damping < 1e6:
            damped = curvature + np.diag(damping + 1e-12 * curvature.diagonal())
            move = np.linalg.solve(damped, slopes @ (expected - found))
            tried = outputs((shift + move)[None])[0]
            if np.linalg.norm(expected - tried) < before:
                shift, found, damping = shift + move, tried, max(damping / 10, 1e-10)
                break
            damping *= 10
        if np.linalg.norm(expected - found) > 0.995 * before:
            break
    return np.split(shift, cuts) if error_of(found, expected) <= enough else None


def _count(unit: Unit) -> int:
    """The sum of the two biases for each gate, then a GRU candidate's recurrent bias."""
    rows = len(unit.arrays["w"])
    return rows + rows // 3 * (unit.cell == "gru" and not unit.variant.reset_before)


def _shifted(network: Network, scope: Scope, shifts: list[Array]) -> Network:
    rows = [list(row) for row in network]
    for (layer, way), shift in zip(scope, shifts, strict=True):
        unit = rows[layer][way]
        first, candidate = np.split(shift, [len(unit.arrays["w"])], axis=-1)
        second = np.zeros_like(first)
        second[..., first.shape[-1] - candidate.shape[-1] :] = candidate
        biases = {"bw": unit.arrays["bw"] + first, "br": unit.arrays["br"] + second}
        rows[layer][way] = replace(unit, arrays={**unit.arrays, **biases})
    return tuple(map(tuple, rows))


def _name(unit: Unit, shift: Array, side: str) -> tuple[str, str]:
    bw, br = unit.arrays["bw"], unit.arrays["br"]

    def small(values: Array) -> bool:
        return bool(np.abs(values).max() < np.abs(shift).max() / 20)

    if unit.cell == "lstm":
        i, f, g, o = np.split(shift, 4)
        if small(np.concatenate([i, f - (value := float(np.median(f))), g, o])):
            verb = "missing from" if value > 0 else "added in"
            return "forget_bias", f"a forget bias of {abs(value):.2g} is {verb} {side}"
    fitted = "; biases fitted to the recording reproduce it"
    if len(shift) > len(bw):
        r, z, n, apart = np.split(shift, 4)
        if small(np.concatenate([r, z, n + apart])):
            text = f"{side} merges the GRU candidate's two, which the reset gate keeps apart"
            return "bias_summed", f"the biases are wrongly summed: {text}{fitted}"
        if small(np.concatenate([r, z, n])) and not br[-len(n) :].any():
            text = f"{side} lacks the candidate's recurrent bias"
            return "bias_dropped", f"a bias is dropped: {text}{fitted}"
    if not bw.any() or not br.any():
        which = "recurrent bias" if bw.any() else "input bias" if br.any() else "biases"
        return "bias_dropped", f"a bias is dropped: {side} has zeros for its {which}{fitted}"
    if np.array_equal(bw, br):
        return "bias_doubled", f"the bias is doubled: {side} has it in both of its places{fitted}"
    return "bias", f"the matrices of {side} are right, but its biases are not{fitted}"
