"""`verify A --inputs X --expect Y`: finds what in A the recording belongs to, and replays it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cudnn_convert.checkpoint.buffers import shape_flags
from cudnn_convert.checkpoint.checkpoint import Buffer, Checkpoint
from cudnn_convert.checkpoint.facts import Facts, OpenFact
from cudnn_convert.checkpoint.report import StackReport
from cudnn_convert.checkpoint.settings import Setting, value_text
from cudnn_convert.checks.verify import candidate_stacks
from cudnn_convert.checks.verify.diagnosis.from_recording import blame_open_facts, diagnose
from cudnn_convert.checks.verify.diagnosis.time_limit import TimeLimit
from cudnn_convert.checks.verify.network import Cells, stack_names
from cudnn_convert.checks.verify.open_facts import (
    facts_of_stacks,
    open_lines,
    other_values,
    read_again,
)
from cudnn_convert.checks.verify.recordings.recording import Recording, load_recording
from cudnn_convert.checks.verify.recordings.replay import Replay, replays
from cudnn_convert.checks.verify.recordings.whole_model import compare_model
from cudnn_convert.checks.verify.report import Identified, VerifyReport
from cudnn_convert.checks.verify.request import Request, chosen_stacks
from cudnn_convert.checks.verify.verdict import raise_on_mismatch, run_in_library
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.rnn.compare import rows_of
from cudnn_convert.rnn.packed import describe
from cudnn_convert.rnn.stack import Stack


def against_recording(request: Request, a: Checkpoint, report: VerifyReport) -> None:
    has_model = not FORMATS[a.format].is_state_dict
    if request.runtime and has_model and not request.stacks:
        if request.lengths is not None or request.batch_first:
            message = "a whole model takes its arrays as they are; name a --stack to reshape them"
            report.notes.append(Note("unused", "", f"--batch-first and --lengths: {message}"))
        report.comparisons = compare_model(a, request.inputs, request.expect, request.tolerance)
        report.checked += ["outputs", "runtime"]
        raise_on_mismatch(report, request.announce)
        return
    if len(request.inputs) > 1 or len(request.expect) > 1:
        raise UsageError("a stack has one input and one output; a whole model takes --runtime")
    (x,), (y,) = request.inputs, request.expect
    recording = load_recording(x, y, request.lengths, request.batch_first)
    replayer = _Replayer(request, a, recording)
    tried = replayer.closest_first()
    report.comparisons = [tried[0].result]
    report.checked.append("outputs")
    if tried[0].result.ok:
        _record_agreement(replayer, tried[0], report)
    else:
        _explain_mismatch(replayer, tried, report)
    if request.runtime:
        run_in_library(report, a)


@dataclass(frozen=True)
class _Replayer:
    """Replays the recording on cells of one checkpoint."""

    request: Request
    checkpoint: Checkpoint
    recording: Recording

    def closest_first(self) -> list[Replay]:
        """A run of everything in the checkpoint that could have given the recording."""
        candidates = _candidates(self.request, self.checkpoint, self.recording)
        tried = [replay for cells in candidates for replay in self._replays(cells, self.recording)]
        tried.sort(key=lambda r: math.inf if r.result.difference is None else r.result.difference)
        agreeing = [replay.cells[0][0].stack for replay in tried if replay.result.ok]
        shapes = dict.fromkeys(_described(s) for s in agreeing if s.name == agreeing[0].name)
        if len(shapes) > 1:
            which = listed(list(shapes))
            raise Refused(f"the recording cannot tell these apart: {which}. Record more steps")
        return tried

    def open_facts(self, cells: Cells) -> list[OpenFact]:
        return facts_of_stacks(self.checkpoint, stack_names(cells))

    def agrees_with(self, cells: Cells, settings: Sequence[Setting]) -> bool:
        """Whether these cells reproduce the recording once their file is read with `settings`."""
        reread = read_again(self.request.a, cells, settings)
        if reread is None:
            return False
        parts = [self.recording]
        if self.recording.states is None:
            # Most values are wrong, and a little of the recording shows that.
            is_forward = not any(cell.backwards for layer in reread for cell in layer)
            steps = 4 if is_forward and self.recording.y.ndim == 3 else None
            parts.insert(0, self.recording.part(np.arange(1), steps))
        try:
            return all(any(r.result.ok for r in self._replays(reread, part)) for part in parts)
        except Refused:  # a value that the forward pass does not know
            return False

    def _replays(self, cells: Cells, recording: Recording) -> Iterator[Replay]:
        may_be_flipped = FORMATS[self.checkpoint.format].reverses_backward_output
        return replays(cells, recording, self.request.tolerance, may_be_flipped)


def _record_agreement(replayer: _Replayer, replay: Replay, report: VerifyReport) -> None:
    cells = replay.cells
    if replay.flipped:
        message = (
            "the recording is in the order of processing, as Keras leaves a go_backwards layer's; "
            "in an export, output t belongs to input t"
        )
        report.notes.append(Note("surroundings", replay.result.label, message))
    _record_shape(replayer.checkpoint, cells[0][0].stack, report)
    for fact in replayer.open_facts(cells):
        others = [[fact.setting(value)] for value in fact.choices[1:]]
        if not any(replayer.agrees_with(cells, settings) for settings in others):
            replayer.checkpoint.facts.about(fact.where).dismiss(fact.key)
            _record_inferred(fact, replayer.checkpoint, report)
    report.open_facts = replayer.checkpoint.facts.open


def _record_inferred(fact: OpenFact, checkpoint: Checkpoint, report: VerifyReport) -> None:
    value = f"{fact.key}={value_text(fact.choices[0])}"
    message = f"{value}, from the recording: no other usual value reproduces it"
    report.notes.append(Note("inferred", fact.where, message, certain=True))
    for index, stack in enumerate(checkpoint.stacks):
        if stack.name == fact.where:
            entry = report.stacks[index]
            known = replace(stack, origins={**entry.origins, fact.key: "inferred"})
            report.stacks[index] = StackReport.of(known, entry.shares_weights_with)


def _explain_mismatch(replayer: _Replayer, tried: Sequence[Replay], report: VerifyReport) -> None:
    checkpoint = replayer.checkpoint
    ending: list[str] = []

    def find_causes(time_limit: TimeLimit) -> None:
        for replay in tried:
            for settings in other_values(replayer.open_facts(replay.cells)):
                if replayer.agrees_with(replay.cells, settings):
                    report.comparisons = [replay.result]
                    blame_open_facts(replay, settings)
                    return
        for replay in tried:
            diagnose(replay, time_limit)
            if replay.result.diagnoses:
                report.comparisons = [replay.result]
                _record_shape(checkpoint, replay.cells[0][0].stack, report)
                break
        else:
            replay = tried[0]
            if (stack := replay.cells[0][0].stack) not in checkpoint.stacks:
                replay.result.remark = f"no shape that fits does better than {_described(stack)}"
        ending.extend(open_lines(replayer.open_facts(replay.cells), str(checkpoint.path)))

    raise_on_mismatch(report, replayer.request.announce, find_causes, ending)


def _record_shape(checkpoint: Checkpoint, stack: Stack, report: VerifyReport) -> None:
    """If the stack was made from an undescribed buffer."""
    if stack in checkpoint.stacks or not (shape := stack.buffer_shape):
        return
    flags = shape_flags(checkpoint, stack.name, shape)
    if shape.keeps_unused_matrices:
        flags += f" {Setting(stack.name, 'skip_input_bias', bool(stack.layers[0][0].bw))}"
    report.stacks.append(StackReport.of(stack, None))
    report.identified.append(Identified(stack.name, describe(shape), flags))


def _described(stack: Stack) -> str:
    return describe(stack.buffer_shape or stack.shape)


def _buffer_stacks(request: Request, buffer: Buffer, recording: Recording) -> Iterator[Stack]:
    facts = Facts(request.a.settings, assume_defaults=request.a.assume_defaults)
    for outputs in recording.output_sizes:
        for shape in candidate_stacks.buffer_shapes(buffer, facts, recording.x.shape[2], outputs):
            yield candidate_stacks.buffer_stack(buffer, shape, facts)
            if shape.keeps_unused_matrices and not facts.find(buffer.name, "skip_input_bias"):
                no_bias = Setting(buffer.name, "skip_input_bias", False)
                yield candidate_stacks.buffer_stack(
                    buffer, shape, Facts([*request.a.settings, no_bias])
                )


def _candidates(request: Request, a: Checkpoint, recording: Recording) -> list[Cells]:
    """Whatever in the checkpoint could have given the recording, judging by the widths."""
    inputs, outputs = recording.x.shape[2], recording.y.shape[-1]
    stacks = chosen_stacks(a, request.stacks)
    buffers = [b for b in a.buffers if not request.stacks or b.name in request.stacks]
    if buffers and len(request.stacks) > 1:
        raise Refused(buffers[0].problem)
    if request.stacks and not buffers:
        runs = candidate_stacks.named_chains(stacks, inputs)
    else:
        runs = list(candidate_stacks.chains(stacks, inputs))
    fitting = [c for c in runs if candidate_stacks.output_size(c) in recording.output_sizes]
    for buffer in buffers:
        fitting += map(rows_of, _buffer_stacks(request, buffer, recording))
    if fitting or runs:
        return fitting or runs
    if buffers:
        lines = [f"no shape of a buffer takes {inputs} values a step and gives {outputs}"]
        raise Refused("\n".join([*lines, *(buffer.problem for buffer in buffers)]))
    if not stacks:
        raise Refused("\n".join([f"{a.path} has no recurrent stack to run", *a.refusals]))
    problem = candidate_stacks.wrong_width(stacks, inputs)
    raise UsageError(
        f"{problem}. Record the stack's own input, or pass --runtime to run the whole model"
    )
