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
from cudnn_convert.checks.verify import choices, readings
from cudnn_convert.checks.verify.budget import Budget
from cudnn_convert.checks.verify.network import Cells
from cudnn_convert.checks.verify.recording import Recording, load_recording
from cudnn_convert.checks.verify.replay import Replay, runs_only_backwards
from cudnn_convert.checks.verify.report import Identified, VerifyReport
from cudnn_convert.checks.verify.request import Request, chosen
from cudnn_convert.checks.verify.verdict import judge, run_in_library
from cudnn_convert.checks.verify.whole_model import compare_model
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
        judge(report, request.announce)
        return
    if len(request.inputs) > 1 or len(request.expect) > 1:
        raise UsageError("a stack has one input and one output; a whole model takes --runtime")
    (x,), (y,) = request.inputs, request.expect
    runs = _Runs(request, a, load_recording(x, y, request.lengths, request.batch_first))
    tried = _closest_first(runs)
    cells, replay = tried[0]
    report.comparisons = [replay.result]
    report.checked.append("outputs")
    if replay.result.ok:
        _record_agreement(runs, cells, replay, report)
    else:
        _explain_mismatch(runs, tried, report)
    if request.runtime:
        run_in_library(report, a)


@dataclass(frozen=True)
class _Runs:
    """Replays the recording on cells of one checkpoint."""

    request: Request
    checkpoint: Checkpoint
    recording: Recording

    def replays(self, cells: Cells) -> Iterator[Replay]:
        yield Replay(cells, self.recording, self.request.tolerance)
        may_be_flipped = FORMATS[self.checkpoint.format].reverses_backward_output
        if may_be_flipped and any(map(runs_only_backwards, cells)):
            yield Replay(cells, self.recording, self.request.tolerance, flipped=True)

    def open_facts(self, cells: Cells) -> list[OpenFact]:
        return readings.facts_of_stacks(self.checkpoint, readings.stack_names(cells))

    def agrees_with(self, cells: Cells, settings: Sequence[Setting]) -> bool:
        """Whether these cells reproduce the recording once their file is read with `settings`."""
        reread = readings.same_cells(cells, readings.read_with(self.request.a, settings))
        if reread is None:
            return False
        forward = not any(cell.backwards for row in reread for cell in row)
        steps = 4 if forward and self.recording.y.ndim == 3 else None
        # Most values are wrong, and a little of the recording shows that.
        few = replace(self.recording.part(np.arange(1), steps), states=None)
        stages = (
            [self] if self.recording.states is not None else [replace(self, recording=few), self]
        )
        try:
            return all(any(r.result.ok for r in runs.replays(reread)) for runs in stages)
        except Refused:  # a value that the forward pass does not know
            return False


def _closest_first(runs: _Runs) -> list[tuple[Cells, Replay]]:
    options = _options(runs.request, runs.checkpoint, runs.recording)
    tried = [(cells, replay) for cells in options for replay in runs.replays(cells)]
    tried.sort(key=lambda t: math.inf if t[1].result.difference is None else t[1].result.difference)
    agreeing = [cells[0][0].stack for cells, replay in tried if replay.result.ok]
    rivals = dict.fromkeys(
        _described(stack) for stack in agreeing if stack.name == agreeing[0].name
    )
    if len(rivals) > 1:
        shapes = listed(list(rivals))
        raise Refused(f"the recording cannot tell these apart: {shapes}. Record more steps")
    return tried


def _record_agreement(runs: _Runs, cells: Cells, replay: Replay, report: VerifyReport) -> None:
    if replay.flipped:
        message = (
            "the recording is in the order of processing, as Keras leaves a go_backwards layer's; "
            "in an export, output t belongs to input t"
        )
        report.notes.append(Note("surroundings", replay.result.label, message))
    _record_shape(runs.checkpoint, cells[0][0].stack, report)
    for fact in runs.open_facts(cells):
        others = [[fact.setting(value)] for value in fact.choices[1:]]
        if not any(runs.agrees_with(cells, settings) for settings in others):
            runs.checkpoint.facts.about(fact.where).dismiss(fact.key)
            _record_inferred(fact, runs.checkpoint, report)
    report.open_facts = runs.checkpoint.facts.open


def _record_inferred(fact: OpenFact, checkpoint: Checkpoint, report: VerifyReport) -> None:
    value = f"{fact.key}={value_text(fact.choices[0])}"
    message = f"{value}, from the recording: no other usual value reproduces it"
    report.notes.append(Note("inferred", fact.where, message, certain=True))
    for index, stack in enumerate(checkpoint.stacks):
        if stack.name == fact.where:
            entry = report.stacks[index]
            known = replace(stack, origins={**entry.origins, fact.key: "inferred"})
            report.stacks[index] = StackReport.of(known, entry.shares_weights_with)


def _explain_mismatch(
    runs: _Runs, tried: Sequence[tuple[Cells, Replay]], report: VerifyReport
) -> None:
    ending: list[str] = []

    def find_causes(budget: Budget) -> None:
        for cells, replay in tried:
            for settings in readings.other_values(runs.open_facts(cells)):
                if runs.agrees_with(cells, settings):
                    report.comparisons = [replay.result]
                    replay.blame_open_facts(settings)
                    return
        cells, replay = tried[0]
        for candidate in tried:
            candidate[1].diagnose(budget)
            if candidate[1].result.diagnoses:
                cells, replay = candidate
                break
        report.comparisons = [replay.result]
        stack = cells[0][0].stack
        if replay.result.diagnoses:
            _record_shape(runs.checkpoint, stack, report)
        elif stack not in runs.checkpoint.stacks:
            replay.result.remark = f"no shape that fits does better than {_described(stack)}"
        ending.extend(readings.open_lines(runs.open_facts(cells), str(runs.checkpoint.path)))

    judge(report, runs.request.announce, find_causes, ending)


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
        for shape in choices.buffer_shapes(buffer, facts, recording.x.shape[2], outputs):
            yield choices.buffer_stack(buffer, shape, facts)
            if shape.keeps_unused_matrices and not facts.find(buffer.name, "skip_input_bias"):
                no_bias = Setting(buffer.name, "skip_input_bias", False)
                yield choices.buffer_stack(buffer, shape, Facts([*request.a.settings, no_bias]))


def _options(request: Request, a: Checkpoint, recording: Recording) -> list[Cells]:
    """Whatever in the checkpoint could have given the recording, judging by the widths."""
    inputs, outputs = recording.x.shape[2], recording.y.shape[-1]
    stacks = chosen(a, request.stacks)
    buffers = [b for b in a.buffers if not request.stacks or b.name in request.stacks]
    if buffers and len(request.stacks) > 1:
        raise Refused(buffers[0].problem)
    if request.stacks and not buffers:
        runs = choices.named_chains(stacks, inputs)
    else:
        runs = [cells for _, cells in choices.chains(stacks, inputs)]
    options: list[Cells] = [c for c in runs if choices.output_size(c) in recording.output_sizes]
    for buffer in buffers:
        options += map(rows_of, _buffer_stacks(request, buffer, recording))
    if options or runs:
        return options or runs
    if buffers:
        lines = [f"no shape of a buffer takes {inputs} values a step and gives {outputs}"]
        raise Refused("\n".join([*lines, *(buffer.problem for buffer in buffers)]))
    if not stacks:
        raise Refused("\n".join([f"{a.path} has no recurrent stack to run", *a.refusals]))
    takes = listed([f"{stack.name} takes {stack.shape.input_size}" for stack in stacks])
    raise UsageError(
        f"--inputs has {inputs} features a step, but {takes}. Record the stack's own input, or "
        "pass --runtime to run the whole model"
    )
