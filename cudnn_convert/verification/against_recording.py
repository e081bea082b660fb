"""`verify A --inputs X --expect Y`: finds what in A the recording belongs to, and replays it."""

from __future__ import annotations

import math

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.dialects.flat import shape_flags
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.facts import Facts
from cudnn_convert.formats import FORMATS, TORCH_FAMILY
from cudnn_convert.notes import Note, listed
from cudnn_convert.report import StackReport
from cudnn_convert.rnn.compare import rows_of
from cudnn_convert.rnn.packed import describe
from cudnn_convert.verification import choices
from cudnn_convert.verification.network import Cells
from cudnn_convert.verification.recording import Recording, load_recording
from cudnn_convert.verification.replay import Replay, runs_only_backwards
from cudnn_convert.verification.report import Identified, VerifyReport
from cudnn_convert.verification.request import Request, chosen
from cudnn_convert.verification.search import Budget
from cudnn_convert.verification.verdict import judge, run_in_library
from cudnn_convert.verification.whole_model import compare_model

_HOLD_KERAS_LAYERS = ("keras", "keras-h5", "tensorflow")


def against_recording(request: Request, a: Checkpoint, report: VerifyReport) -> None:
    has_model = FORMATS[a.format].family != TORCH_FAMILY
    if request.runtime and has_model and not request.stacks:
        if request.lengths is not None or request.batch_first:
            message = "a whole model takes its arrays as they are; name a --stack to reshape them"
            report.notes.append(Note("unused", "", f"--batch-first and --lengths: {message}"))
        report.comparisons = compare_model(a, request.inputs, request.expect, request.tolerance)
        report.checked.append("runtime")
        judge(report, Budget())
        return
    if len(request.inputs) > 1 or len(request.expect) > 1:
        raise UsageError("a stack has one input and one output; a whole model takes --runtime")
    (x,), (y,) = request.inputs, request.expect
    recording = load_recording(x, y, request.lengths, request.batch_first)
    budget = Budget()
    cells, replay = _best_replay(_replays(request, a, recording), budget)
    report.comparisons.append(replay.result)
    stack = cells[0][0].stack
    if replay.flipped and replay.result.ok:
        message = (
            "the recording is in the order of processing, as Keras leaves a go_backwards layer's; "
            "in an export, output t belongs to input t"
        )
        report.notes.append(Note("surroundings", replay.result.label, message))
    if stack not in a.stacks and (replay.result.ok or replay.result.diagnoses):
        flags = shape_flags(a, stack.name, stack.shape)
        report.stacks.append(StackReport.of(stack, None))
        report.identified.append(Identified(stack.name, describe(stack.shape), flags))
    elif stack not in a.stacks:
        replay.result.remark = f"no shape that fits does better than {describe(stack.shape)}"
    judge(report, budget)
    if request.runtime:
        run_in_library(report, a)


def _options(request: Request, a: Checkpoint, recording: Recording) -> list[Cells]:
    """Whatever in the checkpoint could have given the recording, judging by the widths."""
    inputs, outputs = recording.x.shape[2], recording.y.shape[-1]
    stacks, facts = chosen(a, request.stacks), Facts(request.a.settings)
    buffers = [b for b in a.buffers if not request.stacks or b.name in request.stacks]
    if buffers and len(request.stacks) > 1:
        raise Refused(buffers[0].problem)
    if request.stacks and not buffers:
        runs = choices.named_chains(stacks, inputs)
    else:
        runs = [cells for _, cells in choices.chains(stacks, inputs)]
    options: list[Cells] = [cells for cells in runs if choices.output_size(cells) == outputs]
    for buffer in buffers:
        shapes = choices.buffer_shapes(buffer, facts, inputs, outputs)
        options += [rows_of(choices.buffer_stack(buffer, s, facts)) for s in shapes]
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


def _replays(request: Request, a: Checkpoint, recording: Recording) -> list[tuple[Cells, Replay]]:
    tried = []
    for cells in _options(request, a, recording):
        tried.append((cells, Replay(cells, recording, request.tolerance)))
        if a.format in _HOLD_KERAS_LAYERS and any(map(runs_only_backwards, cells)):
            tried.append((cells, Replay(cells, recording, request.tolerance, flipped=True)))
    return tried


def _best_replay(tried: list[tuple[Cells, Replay]], budget: Budget) -> tuple[Cells, Replay]:
    """The option that reproduces the recording; else one with a diagnosis; else the closest."""
    tried.sort(key=lambda t: math.inf if t[1].result.difference is None else t[1].result.difference)
    agreeing = [cells[0][0].stack for cells, replay in tried if replay.result.ok]
    rivals = [stack for stack in agreeing if stack.name == agreeing[0].name]
    if len({stack.shape for stack in rivals}) > 1:
        shapes = listed([describe(stack.shape) for stack in rivals])
        raise Refused(f"the recording cannot tell these apart: {shapes}. Record more steps")
    for cells, replay in () if agreeing else tried:
        replay.diagnose(budget)
        if replay.result.diagnoses:
            return cells, replay
    return tried[0]
