"""`verify A B`: pairs the stacks, compares each pair, and lists those without a partner."""

from __future__ import annotations

from collections import defaultdict

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.dialects.flat import shape_flags
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.facts import Facts
from cudnn_convert.notes import Note, counted, listed
from cudnn_convert.report import FileReport, Report, StackReport
from cudnn_convert.rnn.compare import StackCell, cells_of
from cudnn_convert.rnn.packed import describe
from cudnn_convert.rnn.stack import Stack
from cudnn_convert.verification import choices
from cudnn_convert.verification.between import compare
from cudnn_convert.verification.folding import folded_for
from cudnn_convert.verification.pairing import Match, pair
from cudnn_convert.verification.report import VerifyReport
from cudnn_convert.verification.request import Request, Side, chosen
from cudnn_convert.verification.search import Budget
from cudnn_convert.verification.verdict import judge, run_in_library


def against_checkpoint(request: Request, a: Checkpoint, side: Side, report: VerifyReport) -> None:
    b = _load_b(side, a, report)
    for stack in _adopt_shapes(a, b, request.a, report.notes):
        a.stacks.append(stack)
        report.stacks.append(StackReport.of(stack, None))
    stacks_a, lacking_a = folded_for(chosen(a, request.stacks), b)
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
    # A layer that is called twice is two stacks in ONNX and one in Keras, whatever the source had.
    calls_differ = bool({a.format, b.format} & {"onnx", "keras", "keras-h5"})
    report.unpaired = [
        f"A: {what}" for what in (*_lonely(pairing.lonely_a, stacks_a, calls_differ), *lacking_a)
    ]
    if not request.stacks:
        report.unpaired += [
            f"B: {what}"
            for what in (*_lonely(pairing.lonely_b, stacks_b, calls_differ), *lacking_b)
        ]
    if a.tensors or b.tensors:
        counts = f"A has {counted(len(a.tensors), 'other tensor')} and B has {len(b.tensors):,}"
        report.notes.append(Note("surroundings", "", f"only stacks are compared; {counts}"))
    judge(report, budget, refusals)
    if refusals and not request.stacks:
        lines = ["the stacks agree, but not all that is recurrent could be compared", *refusals]
        raise Refused("\n".join([*lines, "--stack NAME limits the comparison"]))
    if request.runtime:
        run_in_library(report, b, a)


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


def _lonely(cells: list[StackCell], stacks: list[Stack], calls_differ: bool) -> list[str]:
    def job(cell: StackCell) -> object:
        return cell.weights, cell.backwards, cell.stack.cell, cell.stack.variant

    if calls_differ:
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
