"""Recovers biases from a recording, where a port has lost them and no change can bring them back.

The recording must hold far more values than there are biases, so a fit that agrees is no accident.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cudnn_convert.checks.verify.diagnosis.experiment import Experiment
from cudnn_convert.checks.verify.diagnosis.search import Cause
from cudnn_convert.checks.verify.diagnosis.time_limit import TimeLimit, seconds_to_run
from cudnn_convert.checks.verify.network import (
    LoadedCell,
    Network,
    Positions,
    all_positions,
    error_of,
    run_network,
    with_cells,
)
from cudnn_convert.core.arrays import FLOAT64, Array

_MOST_BIASES = 2048
_ROUNDS = 40
_AT_ONCE = 64
_NUDGE = 1e-6


def fit_biases(
    experiment: Experiment, limit: float, time_limit: TimeLimit
) -> tuple[list[Cause], Network] | None:
    """What is wrong with the biases, and the network with right ones, if they are all that is."""
    network = experiment.network
    if not experiment.resembles(run_network(network, experiment.x, experiment.lengths)[-1]):
        return None
    positions = all_positions(network)
    shifts = _fit(experiment, positions, limit, time_limit)
    if shifts is None:
        return None
    largest = max(np.abs(shift).max() for shift in shifts)
    wrong = tuple(
        c for c, s in zip(positions, shifts, strict=True) if np.abs(s).max() > largest / 20
    )
    if wrong != positions and (fewer := _fit(experiment, wrong, limit, time_limit)):
        positions, shifts = wrong, fewer
    causes = [
        Cause(*_kind_and_message(network[layer][way], shift, experiment.name), ((layer, way),))
        for (layer, way), shift in zip(positions, shifts, strict=True)
    ]
    return causes, _shifted(network, positions, shifts)


def _fit(
    experiment: Experiment, positions: Positions, limit: float, time_limit: TimeLimit
) -> list[Array] | None:
    """Levenberg-Marquardt, with many nudged copies of the batch in one run."""
    sizes = [_bias_count(experiment.network[layer][way]) for layer, way in positions]
    count, batch, cuts = sum(sizes), experiment.x.shape[1], np.cumsum(sizes)[:-1]
    if count > _MOST_BIASES or np.count_nonzero(experiment.expected) < 1.5 * count + 16:
        return None
    experiment = replace(experiment, x=experiment.x.astype(FLOAT64))  # a nudge is below float32
    # A sample of the recorded values determines the biases too, and needs far less memory.
    sample = np.random.default_rng(0).permutation(np.flatnonzero(experiment.expected))
    sample = sample[: max(3 * count, 4096)]

    def outputs(shifts: Array) -> Array:
        copies = len(shifts)
        by_cell = np.split(shifts.repeat(batch, axis=0), cuts, axis=1)
        network, x = (
            _shifted(experiment.network, positions, by_cell),
            np.tile(experiment.x, (1, copies, 1)),
        )
        lengths = None if experiment.lengths is None else np.tile(experiment.lengths, copies)
        time_limit.count_run(experiment.cells, x)
        y = run_network(network, x, lengths)[-1]
        return np.stack([experiment.view(part).ravel()[sample] for part in np.split(y, copies, 1)])

    expected, shift, damping = experiment.expected.ravel()[sample], np.zeros(count), 1e-2
    found = outputs(shift[None])[0]
    enough = min(limit, error_of(found, expected) / 50)
    one_round = (
        count / _AT_ONCE * seconds_to_run(experiment.cells, np.tile(experiment.x, (1, _AT_ONCE, 1)))
    )
    for _ in range(_ROUNDS):
        if time_limit.seconds_left < one_round or not np.isfinite(found).all():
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


def _bias_count(cell: LoadedCell) -> int:
    """The sum of the two biases for each gate, then a GRU candidate's recurrent bias."""
    rows = len(cell.arrays["w"])
    return rows + rows // 3 if cell.keeps_biases_apart else rows


def _shifted(network: Network, positions: Positions, shifts: list[Array]) -> Network:
    cells = {}
    for (layer, way), shift in zip(positions, shifts, strict=True):
        cell = network[layer][way]
        first, candidate = np.split(shift, [len(cell.arrays["w"])], axis=-1)
        second = np.zeros_like(first)
        second[..., first.shape[-1] - candidate.shape[-1] :] = candidate
        bw, br = cell.arrays["bw"] + first, cell.arrays["br"] + second
        cells[layer, way] = cell.changed(bw=bw, br=br)
    return with_cells(network, cells)


def _kind_and_message(cell: LoadedCell, shift: Array, side: str) -> tuple[str, str]:
    bw, br = cell.arrays["bw"], cell.arrays["br"]

    def small(values: Array) -> bool:
        return bool(np.abs(values).max() < np.abs(shift).max() / 20)

    if cell.kind == "lstm":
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
