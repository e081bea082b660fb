"""One checkpoint against outputs that were recorded elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.checkpoint.settings import Setting, value_text
from cudnn_convert.checks.verify.bias_fit import fit_biases
from cudnn_convert.checks.verify.budget import Budget
from cudnn_convert.checks.verify.faults.biases import FORGET_BIAS_STARTS, with_twin_bias
from cudnn_convert.checks.verify.network import (
    Cells,
    Network,
    coarsest_tolerance,
    error_of,
    load_network,
    one_way,
    place_of,
    run_network,
)
from cudnn_convert.checks.verify.readings import flags
from cudnn_convert.checks.verify.recording import Recording
from cudnn_convert.checks.verify.report import Comparison, Place
from cudnn_convert.checks.verify.search import REVERSALS, Step, Trial, diagnoses, rounds, search
from cudnn_convert.checks.verify.subject import Scope, Subject
from cudnn_convert.core.arrays import FLOAT16, Array, dtype_named
from cudnn_convert.rnn.compare import StackCell, tolerance_for

_CHECKPOINT, _RECORDING = "the checkpoint", "the recorded model"
_SEARCH_ROWS, _FIT_ROWS, _SEARCH_STEPS, _FIT_VALUES = 2, 8, 8, 8192
"""A search runs on the worst part of a recording; its result is then held to all of it."""
_KINDS = {
    "cell": "activation",
    "activation": "activation",
    "recurrent_activation": "hard_sigmoid",
    "forget_bias": "forget_bias",
    "reset_after": "reset_before",
    "go_backwards": "direction_reversed",
}
"""The kind of fault that a wrong placeholder of each open fact is."""


def runs_only_backwards(row: Sequence[StackCell]) -> bool:
    return len(row) == 1 and row[0].backwards


class Replay:
    """A run of some stacks on a recording."""

    def __init__(
        self, cells: Cells, recording: Recording, tolerance: float | None, flipped: bool = False
    ) -> None:
        """`flipped` leaves the output of a lone backward layer in the order of processing."""
        self.flipped = flipped
        self._names = [[cell.stack.name for cell in row] for row in cells]
        stacks = list(dict.fromkeys(cell.stack for row in cells for cell in row))
        usual = coarsest_tolerance([recording.dtype, *(stack.dtype for stack in stacks)])
        tolerance = usual if tolerance is None else tolerance
        self._network = network = tuple(
            (replace(row[0], flipped=True),) if flipped and runs_only_backwards(own) else row
            for row, own in zip(load_network(cells), cells, strict=True)
        )
        self._limit = min(tolerance, usual)
        outputs = run_network(network, recording.x, recording.lengths)
        self._output = outputs[-1]
        readings = recording.readings([len(row) for row in network])
        self._recording = min(readings, key=lambda reading: self._error(self._output, reading))
        error = max(self._error(self._output), self._error_of_states(outputs))
        self.result = Comparison.of([s.name for s in stacks], ["recording"], error, tolerance)

    def diagnose(self, budget: Budget) -> None:
        """Fills in the result's diagnoses, or what is known without one."""
        result = self.result
        if not np.isfinite(self._output).all():
            result.remark = "the checkpoint's output is NaN or infinite"
            return
        steps = next(self._explanations(budget), None)
        if steps is None:
            result.starts, result.remark = self._start(), self._remark()
            return
        found = ((s, place_of(self._network, *cell)) for s in steps for cell in s.scope)
        result.diagnoses = diagnoses(found)
        result.starts = min(
            (found.places[0] for found in result.diagnoses), key=lambda place: place.layer
        )

    def blame_open_facts(self, settings: Sequence[Setting]) -> None:
        """Fills in the diagnosis that the file agrees once it is read with these values."""
        values = " ".join(dict.fromkeys(f"{s.key}={value_text(s.value)}" for s in settings))
        text = f"the recording needs {values}, which the file does not show"
        step = Step(_KINDS.get(settings[0].key, "open_fact"), text, (), fix=flags(settings))
        self.result.diagnoses = diagnoses(
            (step, place_of(self._network, layer, way))
            for layer, names in enumerate(self._names)
            for way, name in enumerate(names)
            if any(setting.stack in (None, name) for setting in settings)
        )
        self.result.starts = self.result.diagnoses[0].places[0]

    def _explanations(self, budget: Budget) -> Iterator[list[Step]]:
        yield from self._missing_directions()
        if self.result.difference is None:
            return
        yield from self._misread_recordings()
        subject = self._subject(_SEARCH_ROWS, cut=True)
        by_count = rounds([subject], self._limit, budget)
        yield from self._confirmed(next(by_count))
        if len(subject.x) < len(self._recording.x):  # these two need the sequence's end
            whole = replace(self._subject(1, cut=False), kinds=REVERSALS)
            yield from self._confirmed(search([whole], self._limit, budget, 2))
        rows = min(
            _FIT_ROWS, 1 + _FIT_VALUES * self._recording.x.shape[1] // self._recording.y.size
        )
        fit = fit_biases(self._subject(rows, cut=False), self._limit, budget)
        # A fit explains any two faults of the biases as one that has no name.
        named = fit and all(step.kind != "bias" for step in fit[0])
        if fit and named and self._agrees(fit[1]):
            yield fit[0]
        for trial in by_count:
            yield from self._confirmed(trial)
        if fit and self._agrees(fit[1]):
            yield fit[0]

    def _confirmed(self, trial: Trial | None) -> Iterator[list[Step]]:
        if trial and self._agrees(trial.network()):
            yield list(trial.steps)

    def _misread_recordings(self) -> Iterator[list[Step]]:
        recording, first = self._recording, ((0, 0),)
        if recording.lengths is None:
            y = recording.y.swapaxes(0, 1) if recording.y.ndim == 3 else recording.y
            if self._agrees(self._network, replace(recording, x=recording.x.swapaxes(0, 1), y=y)):
                text = (
                    f"time and batch are swapped: {_RECORDING} ran along the other axis, as a "
                    "port without batch_first=True does, or --batch-first is missing or wrong"
                )
                yield [Step("batch_first", text, first)]
        else:
            unbounded = run_network(self._network, recording.x)[-1]
            if self._error(unbounded) <= self._limit:
                text = "the recorded model ignored the lengths and ran over the padding"
                yield [Step("padding", text, ((0, len(self._network[0]) - 1),))]

    def _missing_directions(self) -> Iterator[list[Step]]:
        network, y, last = self._network, self._recording.y, len(self._network) - 1
        found = self._view(self._output)
        if len(network[last]) == 1:
            way = int(network[last][0].backwards)
            if y.shape[-1] == 2 * found.shape[-1] and self._close(found, np.split(y, 2, -1)[way]):
                text = f"{_CHECKPOINT} has no {('backward', 'forward')[way]} half"
                yield [_missing(text, ((last, 1),))]
            return
        halves = np.split(found, 2, -1)
        for way, name in enumerate(("backward", "forward")):
            layers = [layer for layer, row in enumerate(network) if len(row) == 2]
            for lacking in ([last], layers) if y.shape == halves[0].shape else ():
                reduced = one_way(network, dict.fromkeys(lacking, way))
                if self._agrees(reduced):
                    scope = tuple((layer, 1 - way) for layer in lacking)
                    yield [_missing(f"{_RECORDING} has no {name} half", scope)]
            kept, lost = network[last][way].arrays["r"], network[last][1 - way].arrays["r"]
            stand_in = not lost.any() or np.array_equal(kept, lost)
            if stand_in and y.shape == found.shape:
                ours, other = halves[way], halves[1 - way]
                theirs = np.split(y, 2, -1)
                if self._close(ours, theirs[way]) and not self._close(other, theirs[1 - way]):
                    what = "a copy of the other one" if lost.any() else "zeros"
                    yield [_missing(f"{_CHECKPOINT} has {what} in its place", ((last, 1 - way),))]
        for verb, merged in (("sums", sum(halves)), ("averages", sum(halves) / 2)):
            if self._close(np.asarray(merged), y):
                text = f"{_RECORDING} {verb} the two directions; a stack's output joins them"
                yield [Step("merge", text, ((last, 0), (last, 1)))]

    def _subject(self, count: int, cut: bool) -> Subject:
        recording = self._recording
        off = np.abs(self._view(self._output) - recording.y)
        worst = np.argsort(-off.max(axis=(0, 2) if off.ndim == 3 else 1), kind="stable")[:count]
        # Only a forward run can be cut short, and only if it has gone wrong by then.
        forward = not any(unit.backwards for row in self._network for unit in row)
        early = off.ndim == 3 and off[:_SEARCH_STEPS, worst].max() > off.max() / 4
        part = recording.part(worst, _SEARCH_STEPS if forward and early and cut else None)
        wrong = self._wrong_halves()
        return Subject(
            _CHECKPOINT,
            _RECORDING,
            True,
            self._network,
            part.x,
            part.y,
            part.lengths,
            lambda output: self._view(output, part),
            suspected=((len(self._network) - 1, wrong[0]),) if self._one_half(wrong) else (),
        )

    def _start(self) -> Place | None:
        """A recording shows only the last layer, so this is known for one layer or one half."""
        last, wrong = len(self._network) - 1, self._wrong_halves()
        known = wrong and (last == 0 or self._one_half(wrong))
        return place_of(self._network, last, wrong[0]) if known else None

    def _wrong_halves(self) -> list[int]:
        """The directions of the last layer whose output is off at all."""
        found, y, count = self._view(self._output), self._recording.y, len(self._network[-1])
        if found.shape != y.shape:
            return []
        errors = list(map(error_of, np.split(found, count, -1), np.split(y, count, -1)))
        return [way for way, e in enumerate(errors) if e > min(self._limit, max(errors) / 30)]

    def _one_half(self, wrong: list[int]) -> bool:
        """If one direction of the last layer is right, so is all below it."""
        return len(wrong) == 1 < len(self._network[-1])

    def _remark(self) -> str | None:
        difference, recording = self.result.difference, self._recording
        if difference is None:
            if recording.states is not None and np.isfinite(recording.states).all():
                count = sum(map(len, self._network))
                shape = count, recording.x.shape[1], self._network[-1][0].output_size
                return f"the checkpoint's h_n has the shape {shape}, not {recording.states.shape}"
            widths = self._output.shape[2], recording.y.shape[-1]
            text = f"the checkpoint gives {widths[0]} values a step, the recording {widths[1]}"
            return f"{text}: one may lack a direction" if max(widths) == 2 * min(widths) else text
        if self._lacks_a_twin_bias(difference):
            return (
                f"a dropped bias is likely: one of {_CHECKPOINT}'s is all zeros, and a copy of the "
                "other in its place comes ten times closer. Fix: copy both biases from the source"
            )
        matrices = [u.arrays[part] for row in self._network for u in row for part in ("w", "r")]
        for dtype in (dtype_named("bfloat16"), FLOAT16):
            small = difference <= tolerance_for(dtype)
            if small and all(np.array_equal(m.astype(dtype), m) for m in matrices):
                return (
                    f"precision loss is likely: the weights are all {dtype.name} values, and such "
                    "rounding causes differences of this size. Only the original weights can tell"
                )
        if difference <= tolerance_for(FLOAT16):
            return "arithmetic in float16 or TF32, as on a GPU, causes differences of this size"
        return None

    def _lacks_a_twin_bias(self, difference: float) -> bool:
        recording = self._recording
        is_lstm = all(unit.cell == "lstm" for row in self._network for unit in row)
        for part, start in itertools.product(
            ("br", "bw"), FORGET_BIAS_STARTS[: 3 if is_lstm else 1]
        ):
            network = tuple(
                tuple(with_twin_bias(part, start, unit) or unit for unit in row)
                for row in self._network
            )
            if network != self._network:
                output = run_network(network, recording.x, recording.lengths)[-1]
                if self._error(output) < difference / 10:
                    return True
        return False

    def _error_of_states(self, outputs: Sequence[Array]) -> float:
        """Of the lower layers, where the recording is the final state of every layer."""
        recording = self._recording
        if recording.states is None or len(recording.states) <= len(self._network[-1]):
            return 0.0
        rows = zip(outputs, self._network, strict=True)
        found = [recording.view(y, [unit.backwards for unit in row]) for y, row in rows]
        return error_of(np.hstack(found), np.hstack(list(recording.states)))

    def _view(self, output: Array, recording: Recording | None = None) -> Array:
        row = self._network[-1]
        whole = output.shape[2] == sum(unit.output_size for unit in row)
        backwards = [unit.backwards for unit in row] if whole else [False]
        return (recording or self._recording).view(output, backwards)

    def _error(self, output: Array, recording: Recording | None = None) -> float:
        recording = recording or self._recording
        return error_of(self._view(output, recording), recording.y)

    def _agrees(self, network: Network, recording: Recording | None = None) -> bool:
        recording = recording or self._recording
        output = run_network(network, recording.x, recording.lengths)[-1]
        return self._error(output, recording) <= self._limit

    def _close(self, found: Array, expected: Array) -> bool:
        return error_of(found, expected) <= self._limit


def _missing(text: str, scope: Scope) -> Step:
    return Step("direction_missing", f"a direction is missing: {text}", scope)
