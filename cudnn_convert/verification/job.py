"""`verify` from its options to its verdict."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.dialects.flat import shape_flags
from cudnn_convert.errors import CheckFailed, ConvertError, Refused, UsageError
from cudnn_convert.facts import Facts, Setting
from cudnn_convert.formats import FORMATS, TORCH_FAMILY
from cudnn_convert.loading import load_checkpoint
from cudnn_convert.notes import Note, counted, listed
from cudnn_convert.report import FileReport, Report, StackReport
from cudnn_convert.rnn.compare import StackCell, cells_of
from cudnn_convert.rnn.packed import describe
from cudnn_convert.rnn.stack import Stack
from cudnn_convert.runtime import NotRunnable, check_file
from cudnn_convert.verification import choices
from cudnn_convert.verification.between import compare
from cudnn_convert.verification.folding import folded_for
from cudnn_convert.verification.network import Cells
from cudnn_convert.verification.pairing import Match, pair
from cudnn_convert.verification.recorded import Replay
from cudnn_convert.verification.recording import Recorded, Recording, load_recording
from cudnn_convert.verification.report import Identified, VerifyReport
from cudnn_convert.verification.search import Budget
from cudnn_convert.verification.whole_model import compare_model


@dataclass(frozen=True)
class Side:
    """A checkpoint, and what the user says about it."""

    path: Path
    format: str | None = None
    settings: Sequence[Setting] = ()
    architecture: Path | None = None

    def load(self) -> Checkpoint:
        return load_checkpoint(self.path, self.format, self.settings, self.architecture)


@dataclass(frozen=True)
class Request:
    """Each field after the sides is the command's flag of the same name."""

    a: Side
    b: Side | None = None
    inputs: Sequence[Recorded] = ()
    expect: Sequence[Recorded] = ()
    stacks: Sequence[str] = ()
    batch_first: bool = False
    lengths: Path | Sequence[int] | None = None
    tolerance: float | None = None
    runtime: bool = False


@np.errstate(all="ignore")  # damaged weights and wrong guesses overflow; the verdict says so
def verify(request: Request) -> VerifyReport:
    """Raises a `ConvertError` that carries the report; on a mismatch, `CheckFailed`."""
    report = VerifyReport(FileReport(str(request.a.path)))
    try:
        _check_usage(request)
        a = request.a.load()
        report.describe(a)
        if request.b:
            _against_checkpoint(request, a, request.b, report)
        elif request.inputs:
            _against_recording(request, a, report)
        else:
            report.notes += check_file(a)
            report.checked.append("runtime")
    except ConvertError as fault:
        report.fail(fault)
        raise
    return report


def _check_usage(request: Request) -> None:
    if bool(request.inputs) != bool(request.expect):
        raise UsageError("--inputs and --expect go together")
    if request.b and request.inputs:
        raise UsageError("give a second checkpoint or --inputs and --expect, not both")
    if not (request.b or request.inputs or request.runtime):
        raise UsageError("give a second checkpoint, --inputs and --expect, or --runtime")
    if not request.inputs and (request.batch_first or request.lengths is not None):
        raise UsageError("--batch-first and --lengths describe --inputs and --expect")
    if not (request.b or request.inputs) and (request.stacks or request.tolerance is not None):
        raise UsageError("--stack and --tolerance need a second checkpoint or a recording")
    if request.tolerance is not None and not 0 <= request.tolerance < math.inf:
        raise UsageError("--tolerance must be a finite number, and not negative")


def _against_checkpoint(request: Request, a: Checkpoint, side: Side, report: VerifyReport) -> None:
    b = _load_b(side, a, report)
    for stack in _adopt_shapes(a, b, request.a, report.notes):
        a.stacks.append(stack)
        report.stacks.append(StackReport.of(stack, None))
    stacks_a, lacking_a = folded_for(_chosen(a, request.stacks), b)
    stacks_b, lacking_b = folded_for(b.stacks, a)
    refusals = [f"{n}: {why}" for n, c in (("A", a), ("B", b)) for why in c.refusals]
    if not stacks_a and not stacks_b:
        raise Refused("\n".join(["neither has a recurrent stack to compare", *refusals]))
    pairing, budget = pair(stacks_a, stacks_b), Budget()
    names_b = {stack.name for stack in stacks_b}
    for match in pairing.matches:
        report.comparisons.append(compare(match, request.tolerance, budget))
        if report.comparisons[-1].ok:
            report.notes += _cautions(match, names_b)
    report.unpaired = [
        f"A: {what}" for what in (*_lonely(pairing.lonely_a, stacks_a, a), *lacking_a)
    ]
    if not request.stacks:
        report.unpaired += [
            f"B: {what}" for what in (*_lonely(pairing.lonely_b, stacks_b, b), *lacking_b)
        ]
    if a.tensors or b.tensors:
        counts = f"A has {counted(len(a.tensors), 'other tensor')} and B has {len(b.tensors):,}"
        report.notes.append(Note("surroundings", "", f"only stacks are compared; {counts}"))
    _judge(report, budget, refusals)
    if refusals and not request.stacks:
        lines = ["the stacks agree, but not all that is recurrent could be compared", *refusals]
        raise Refused("\n".join([*lines, "--stack NAME limits the comparison"]))
    if request.runtime:
        _run_in_library(report, b, a)


def _load_b(side: Side, a: Checkpoint, report: VerifyReport) -> Checkpoint:
    described = Report(FileReport(str(side.path)))
    report.target = described.source
    try:
        b = side.load()
        b.stacks += _adopt_shapes(b, a, side, b.notes)
    except (UsageError, Refused) as fault:
        raise type(fault)(_for_b(str(fault))) from fault
    described.describe(b)
    report.stacks_b = described.stacks
    for note in b.notes:
        where = f"B: {note.where}" if note.where else "B"
        report.notes.append(Note(note.kind, where, _for_b(note.message)))
    return b


def _for_b(message: str) -> str:
    return message.replace("--set ", "--set-b ")


def _adopt_shapes(own: Checkpoint, other: Checkpoint, side: Side, notes: list[Note]) -> list[Stack]:
    """Reads each undescribed buffer with a shape that the other checkpoint has."""
    facts = Facts(side.settings)
    stacks = []
    for buffer in own.buffers:
        shapes = choices.shapes_like(buffer, facts, other.stacks)
        if not shapes:
            raise Refused(buffer.problem)
        if len(shapes) > 1:
            lines = "".join(f"\n  {shape_flags(own, buffer.name, shape)}" for shape in shapes)
            raise Refused(f"{buffer.name} does not say which of these it is; pass one:{lines}")
        stacks.append(choices.buffer_stack(buffer, shapes[0], facts))
        message = f"inferred {describe(shapes[0])}: the other checkpoint has one, and it fits"
        notes.append(Note("inferred", buffer.name, message))
    return stacks


def _chosen(checkpoint: Checkpoint, names: Sequence[str]) -> list[Stack]:
    known = {stack.name: stack for stack in checkpoint.stacks}
    others = [buffer.name for buffer in checkpoint.buffers]
    if unknown := [name for name in names if name not in known and name not in others]:
        has = listed([*dict.fromkeys([*known, *others])], 20) or "no stack"
        raise UsageError(f"--stack {unknown[0]}: {checkpoint.path} has {has}")
    return [known[name] for name in dict.fromkeys(names or known) if name in known]


def _lonely(cells: list[StackCell], stacks: list[Stack], checkpoint: Checkpoint) -> list[str]:
    def job(cell: StackCell) -> object:
        return cell.weights, cell.backwards, cell.stack.cell, cell.stack.variant

    if checkpoint.format == "onnx":  # a layer has a node for each time that it is called
        compared = set(map(job, set(cells_of(stacks)) - set(cells)))
        cells = [cell for cell in cells if job(cell) not in compared]
    by_stack: dict[Stack, list[StackCell]] = defaultdict(list)
    for cell in cells:
        by_stack[cell.stack].append(cell)
    return [
        f"{stack.name} ({describe(stack.shape)})"
        if len(own) == stack.shape.num_layers * stack.shape.directions
        else listed(list(map(str, own)))
        for stack, own in by_stack.items()
    ]


def _cautions(match: Match, names_b: set[str]) -> list[Note]:
    """What is odd about stacks that agree."""
    a, b = match.a[0][0].stack, match.b[0][0].stack
    messages = []
    if a.name in names_b and all(c.stack.name != a.name for row in match.b for c in row):
        messages.append(f"agrees with B's {b.name}, not with the stack of its own name")
    if a.variant != b.variant and a.cell == b.cell:
        has = listed(sorted({*a.departures()} ^ {*b.departures()}))
        messages.append(f"agrees within the tolerance, although only one side has {has}")
    return [Note("caution", a.name, message) for message in messages]


def _against_recording(request: Request, a: Checkpoint, report: VerifyReport) -> None:
    has_model = FORMATS[a.format].family != TORCH_FAMILY
    if request.runtime and has_model and not request.stacks:
        if request.lengths is not None or request.batch_first:
            message = "a whole model takes its arrays as they are; name a --stack to reshape them"
            report.notes.append(Note("unused", "", f"--batch-first and --lengths: {message}"))
        report.comparisons = compare_model(a, request.inputs, request.expect, request.tolerance)
        report.checked.append("runtime")
        _judge(report, Budget())
        return
    if len(request.inputs) > 1 or len(request.expect) > 1:
        raise UsageError("a stack has one input and one output; a whole model takes --runtime")
    (x,), (y,) = request.inputs, request.expect
    recording = load_recording(x, y, request.lengths, request.batch_first)
    budget = Budget()
    cells, replay = _best_replay(_options(request, a, recording), recording, request, budget)
    report.comparisons.append(replay.result)
    stack = cells[0][0].stack
    if stack not in a.stacks and (replay.result.ok or replay.result.diagnoses):
        flags = shape_flags(a, stack.name, stack.shape)
        report.stacks.append(StackReport.of(stack, None))
        report.identified.append(Identified(stack.name, describe(stack.shape), flags))
    elif stack not in a.stacks:
        replay.result.remark = f"no shape that fits does better than {describe(stack.shape)}"
    _judge(report, budget)
    if request.runtime:
        _run_in_library(report, a)


def _options(request: Request, a: Checkpoint, recording: Recording) -> list[Cells]:
    """Whatever in the checkpoint could have given the recording, judging by the widths."""
    inputs, outputs = recording.x.shape[2], recording.y.shape[-1]
    stacks, facts = _chosen(a, request.stacks), Facts(request.a.settings)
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
        options += [choices.rows_of(choices.buffer_stack(buffer, s, facts)) for s in shapes]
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


def _best_replay(
    options: list[Cells], recording: Recording, request: Request, budget: Budget
) -> tuple[Cells, Replay]:
    """The option that reproduces the recording; else one with a diagnosis; else the closest."""
    tried = [(cells, Replay(cells, recording, request.tolerance)) for cells in options]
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


def _judge(report: VerifyReport, budget: Budget, context: Sequence[str] = ()) -> None:
    if report.comparisons:
        report.checked.insert(0, "outputs")
    lines = []
    for result in report.comparisons:
        if not result.ok:
            by = "" if result.difference is None else f" by {result.difference:.2g}"
            head = f"{result.label} differs from {' + '.join(result.partners)}{by}"
            lines += [f"{head} (tolerance {result.tolerance:.2g})"]
            lines += [f"  {finding}" for finding in result.findings()]
    if budget.spent and any(not (c.ok or c.diagnoses) for c in report.comparisons):
        lines.append("the search for a cause was cut short; a smaller recording lets it go further")
    lines += [f"no partner for {what}" for what in report.unpaired]
    if lines:
        raise CheckFailed("\n".join([*lines, *context]))


def _run_in_library(report: VerifyReport, *checkpoints: Checkpoint) -> None:
    """Runs the first that can be run. The comparison so far carries over to the other side."""
    for checkpoint in checkpoints:
        try:
            report.notes += check_file(checkpoint)
        except NotRunnable as reason:
            report.notes.append(Note("caution", str(checkpoint.path), str(reason)))
        else:
            report.checked.append("runtime")
            return
