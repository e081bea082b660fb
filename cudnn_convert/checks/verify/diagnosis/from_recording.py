"""Why stacks do not reproduce a recording. Only the other side's last output is known."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.checkpoint.settings import Setting, value_text
from cudnn_convert.checks.verify.diagnosis.bias_fit import fit_biases
from cudnn_convert.checks.verify.diagnosis.experiment import Experiment
from cudnn_convert.checks.verify.diagnosis.search import (
    REVERSALS,
    Cause,
    Trial,
    diagnoses,
    rounds,
    search,
)
from cudnn_convert.checks.verify.diagnosis.time_limit import TimeLimit
from cudnn_convert.checks.verify.mistakes.biases import forget_bias_starts, with_twin_bias
from cudnn_convert.checks.verify.network import (
    all_cells,
    all_positions,
    error_of,
    location_of,
    run_network,
    with_one_direction,
)
from cudnn_convert.checks.verify.open_facts import flags
from cudnn_convert.checks.verify.recordings.replay import Replay
from cudnn_convert.core.arrays import FLOAT16, Array, dtype_named
from cudnn_convert.rnn.compare import tolerance_for

_CHECKPOINT, _RECORDING = "the checkpoint", "the recorded model"
_SEARCH_ROWS, _FIT_ROWS, _SEARCH_STEPS, _FIT_VALUES = 2, 8, 8, 8192
"""A search runs on the worst part of a recording; its result is then checked against all of it."""
_KIND_OF_FACT = {
    "cell": "activation",
    "activation": "activation",
    "recurrent_activation": "hard_sigmoid",
    "forget_bias": "forget_bias",
    "reset_after": "reset_before",
    "go_backwards": "direction_reversed",
}
"""The kind of mistake that a wrong placeholder of each open fact is."""


def diagnose(replay: Replay, time_limit: TimeLimit) -> None:
    """Fills in the diagnoses of a mismatch, or what is known without one."""
    result, network = replay.result, replay.network
    if not np.isfinite(replay.output).all():
        result.remark = "the checkpoint's output is NaN or infinite"
    elif causes := next(_explanations(replay, time_limit), None):
        found = ((c, location_of(network, *position)) for c in causes for position in c.positions)
        result.diagnoses = diagnoses(found)
        result.starts = min((d.places[0] for d in result.diagnoses), key=lambda at: at.layer)
    else:
        result.remark = _shape_remark(replay) if result.difference is None else _remark(replay)
        # A recording shows only the last layer, so the start is known for one layer or one half.
        wrong = _wrong_directions(replay)
        if wrong and (len(network) == 1 or len(wrong) < len(network[-1])):
            result.starts = location_of(network, len(network) - 1, wrong[0])


def blame_open_facts(replay: Replay, settings: Sequence[Setting]) -> None:
    """Fills in the diagnosis that the file agrees once it is read with these values."""
    values = " ".join(dict.fromkeys(f"{s.key}={value_text(s.value)}" for s in settings))
    text = f"the recording needs {values}, which the file does not show"
    cause = Cause(_KIND_OF_FACT.get(settings[0].key, "open_fact"), text, fix=flags(settings))
    replay.result.diagnoses = diagnoses(
        (cause, location_of(replay.network, layer, way))
        for layer, way in all_positions(replay.network)
        if any(s.stack in (None, replay.cells[layer][way].stack.name) for s in settings)
    )
    replay.result.starts = replay.result.diagnoses[0].places[0]


def _explanations(replay: Replay, time_limit: TimeLimit) -> Iterator[Sequence[Cause]]:
    """The simplest first. Each one reproduces the whole recording."""
    recording, limit = replay.recording, replay.limit

    def confirmed(trial: Trial | None) -> Iterator[Sequence[Cause]]:
        if trial and replay.error_with(trial.network()) <= limit:
            yield trial.causes

    yield from ([cause] for cause in _direction_causes(replay))
    if replay.result.difference is None:
        return
    yield from ([cause] for cause in _recording_causes(replay))
    experiment = _experiment(replay, _SEARCH_ROWS, may_shorten=True)
    by_depth = rounds([experiment], limit, time_limit)
    yield from confirmed(next(by_depth))
    if len(experiment.x) < len(recording.x):  # a reversal needs the sequence's end
        whole = replace(_experiment(replay, 1), kinds=REVERSALS)
        yield from confirmed(search([whole], limit, time_limit, depth=2))
    rows = min(_FIT_ROWS, 1 + _FIT_VALUES * recording.x.shape[1] // recording.y.size)
    fit = fit_biases(_experiment(replay, rows), limit, time_limit)
    fitted = fit[0] if fit and replay.error_with(fit[1]) <= limit else []
    # A fit explains any two mistakes in the biases as one that has no name, so that comes last.
    if fitted and all(cause.kind != "bias" for cause in fitted):
        yield fitted
    for trial in by_depth:
        yield from confirmed(trial)
    if fitted:
        yield fitted


def _recording_causes(replay: Replay) -> Iterator[Cause]:
    """The recorded model took the arrays in another way than the flags say."""
    recording, network = replay.recording, replay.network
    if recording.lengths is None:
        y = recording.y.swapaxes(0, 1) if recording.y.ndim == 3 else recording.y
        swapped = replace(recording, x=recording.x.swapaxes(0, 1), y=y)
        if replay.error_with(network, swapped) <= replay.limit:
            text = (
                f"time and batch are swapped: {_RECORDING} ran along the other axis, as a "
                "port without batch_first=True does, or --batch-first is missing or wrong"
            )
            yield Cause("batch_first", text, ((0, 0),))
    elif replay.error(run_network(network, recording.x)[-1]) <= replay.limit:
        text = f"{_RECORDING} ignored the lengths and ran over the padding"
        yield Cause("padding", text, ((0, len(network[0]) - 1),))


def _direction_causes(replay: Replay) -> Iterator[Cause]:
    """One side lacks a direction, or merges the two."""
    network, y, last = replay.network, replay.recording.y, len(replay.network) - 1
    found = replay.view(replay.output)

    def close(ours: Array, theirs: Array) -> bool:
        return error_of(ours, theirs) <= replay.limit

    if len(network[last]) == 1:
        way = int(network[last][0].backwards)
        if y.shape[-1] == 2 * found.shape[-1] and close(found, np.split(y, 2, -1)[way]):
            text = f"{_CHECKPOINT} has no {'forward' if way else 'backward'} half"
            yield Cause.missing_direction(text, ((last, 1),))
        return
    halves = np.split(found, 2, -1)
    bidirectional = [index for index, layer in enumerate(network) if len(layer) == 2]
    for kept, lost, name in ((0, 1, "backward"), (1, 0, "forward")):
        if y.shape == halves[0].shape:
            for layers in ([last], bidirectional):
                reduced = with_one_direction(network, dict.fromkeys(layers, kept))
                if replay.error_with(reduced) <= replay.limit:
                    positions = tuple((layer, lost) for layer in layers)
                    yield Cause.missing_direction(f"{_RECORDING} has no {name} half", positions)
        matrix = network[last][lost].arrays["r"]
        is_stand_in = not matrix.any() or np.array_equal(matrix, network[last][kept].arrays["r"])
        if is_stand_in and y.shape == found.shape:
            theirs = np.split(y, 2, -1)
            if close(halves[kept], theirs[kept]) and not close(halves[lost], theirs[lost]):
                what = "a copy of the other one" if matrix.any() else "zeros"
                text = f"{_CHECKPOINT} has {what} in its place"
                yield Cause.missing_direction(text, ((last, lost),))
    total = halves[0] + halves[1]
    for verb, merged in (("sums", total), ("averages", total / 2)):
        if close(merged, y):
            text = f"{_RECORDING} {verb} the two directions; a stack's output joins them"
            yield Cause("merge", text, ((last, 0), (last, 1)))


def _experiment(replay: Replay, rows: int, may_shorten: bool = False) -> Experiment:
    """On the rows of the batch that differ most."""
    network = replay.network
    gaps = np.abs(replay.view(replay.output) - replay.recording.y)
    worst = np.argsort(-gaps.max(axis=(0, 2) if gaps.ndim == 3 else 1), kind="stable")[:rows]
    # Only a forward run can be cut short, and only if it has gone wrong by then.
    is_forward = not any(cell.backwards for cell in all_cells(network))
    is_early = gaps.ndim == 3 and gaps[:_SEARCH_STEPS, worst].max() > gaps.max() / 4
    steps = _SEARCH_STEPS if may_shorten and is_forward and is_early else None
    part = replay.recording.part(worst, steps)
    # If one direction of the last layer is right, so is all below it.
    wrong = _wrong_directions(replay)
    is_one_half = len(wrong) == 1 and len(network[-1]) == 2
    return Experiment(
        _CHECKPOINT,
        _RECORDING,
        True,
        network,
        part.x,
        part.y,
        part.lengths,
        lambda output: replay.view(output, part),
        suspected=((len(network) - 1, wrong[0]),) if is_one_half else (),
    )


def _wrong_directions(replay: Replay) -> list[int]:
    """Those of the last layer whose output is off at all."""
    found, y, count = replay.view(replay.output), replay.recording.y, len(replay.network[-1])
    if found.shape != y.shape:
        return []
    errors = list(map(error_of, np.split(found, count, -1), np.split(y, count, -1)))
    return [way for way, error in enumerate(errors) if error > min(replay.limit, max(errors) / 30)]


def _shape_remark(replay: Replay) -> str:
    recording, cells = replay.recording, all_cells(replay.network)
    if recording.states is not None and np.isfinite(recording.states).all():
        shape = len(cells), recording.x.shape[1], replay.network[-1][0].output_size
        return f"the checkpoint's h_n has the shape {shape}, not {recording.states.shape}"
    widths = replay.output.shape[2], recording.y.shape[-1]
    text = f"the checkpoint gives {widths[0]} values a step, the recording {widths[1]}"
    return f"{text}: one may lack a direction" if max(widths) == 2 * min(widths) else text


def _remark(replay: Replay) -> str | None:
    """A likely cause that cannot be proved."""
    difference = replay.result.difference or 0.0
    if _lacks_a_twin_bias(replay, difference):
        return (
            f"a dropped bias is likely: one of {_CHECKPOINT}'s is all zeros, and a copy of the "
            "other in its place comes ten times closer. Fix: copy both biases from the source"
        )
    matrices = [cell.arrays[part] for cell in all_cells(replay.network) for part in ("w", "r")]
    for dtype in (dtype_named("bfloat16"), FLOAT16):
        is_small = difference <= tolerance_for(dtype)
        if is_small and all(np.array_equal(matrix.astype(dtype), matrix) for matrix in matrices):
            return (
                f"precision loss is likely: the weights are all {dtype.name} values, and such "
                "rounding causes differences of this size. Only the original weights can tell"
            )
    if difference <= tolerance_for(FLOAT16):
        return "arithmetic in float16 or TF32, as on a GPU, causes differences of this size"
    return None


def _lacks_a_twin_bias(replay: Replay, difference: float) -> bool:
    is_lstm = all(cell.kind == "lstm" for cell in all_cells(replay.network))
    for part, start in itertools.product(("br", "bw"), forget_bias_starts(is_lstm)):
        restored = tuple(
            tuple(with_twin_bias(part, start, cell) or cell for cell in layer)
            for layer in replay.network
        )
        if restored != replay.network and replay.error_with(restored) < difference / 10:
            return True
    return False
