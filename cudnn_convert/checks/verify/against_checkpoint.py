"""`verify A B`: pairs the stacks and the other weights, and compares each pair."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from cudnn_convert.checkpoint.buffers import shape_flags
from cudnn_convert.checkpoint.checkpoint import Buffer, Checkpoint
from cudnn_convert.checkpoint.report import FileReport, Report, StackReport
from cudnn_convert.checks.verify import choices
from cudnn_convert.checks.verify.between import compare, diagnose, lone_departures
from cudnn_convert.checks.verify.budget import Budget
from cudnn_convert.checks.verify.folding import folded_for
from cudnn_convert.checks.verify.pairing import Match, pair
from cudnn_convert.checks.verify.report import VerifyReport, WeightComparison
from cudnn_convert.checks.verify.request import Request, Side, chosen
from cudnn_convert.checks.verify.swaps import EqualPair, Slot, spelling, swaps
from cudnn_convert.checks.verify.undecided import (
    OpenSide,
    can_agree,
    note_needed_facts,
    refuse_undecided,
)
from cudnn_convert.checks.verify.verdict import judge, run_in_library
from cudnn_convert.checks.verify.weight_pairing import WeightSide, pair_weights
from cudnn_convert.checks.verify.weights import weights_of
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.rnn.compare import StackCell, cells_of
from cudnn_convert.rnn.packed import describe
from cudnn_convert.rnn.stack import Stack


def against_checkpoint(request: Request, a: Checkpoint, side: Side, report: VerifyReport) -> None:
    b = _load_b(side, a, report)
    for buffer in a.buffers:
        a.stacks.append(_with_partners_shape(buffer, a, b, report.notes))
        report.stacks.append(StackReport.of(a.stacks[-1], None))
    report.open_facts = [*a.facts.open, *(replace(f, where=_in_b(f.where)) for f in b.facts.open)]
    matches = _compare(request, a, b, report)
    refusals = [f"{n}: {why}" for n, c in (("A", a), ("B", b)) for why in c.refusals]
    if not (report.checked or report.unpaired):
        raise Refused("\n".join(["neither has a recurrent stack to compare", *refusals]))
    sides = OpenSide("A", request.a, a), OpenSide("B", side, b)
    results = list(zip(matches, report.comparisons, strict=True))
    for match, result in results:
        note_needed_facts(*sides, match, result.ok)
    mismatches = [(match, result) for match, result in results if not result.ok]

    def agrees(match: Match) -> bool:
        return compare(match, request.tolerance).ok

    def find_causes(budget: Budget) -> None:
        for match, result in mismatches:
            diagnose(match, result, budget)

    rest_agrees = not report.unpaired and all(weight.ok for weight in report.weights)
    if rest_agrees and all(can_agree(*sides, match, agrees) for match, _ in mismatches):
        refuse_undecided(sides)
    judge(report, request.announce, find_causes, [*refusals, *sides[0].lines(), *sides[1].lines()])
    if refusals and not request.stacks:
        lines = ["the stacks agree, but not all that is recurrent could be compared", *refusals]
        raise Refused("\n".join([*lines, "--stack NAME limits the comparison"]))
    if request.runtime:
        run_in_library(report, b, a)


def _compare(request: Request, a: Checkpoint, b: Checkpoint, report: VerifyReport) -> list[Match]:
    """Fills in the report, and returns the match of each of its comparisons."""
    ours, theirs = folded_for(chosen(a, request.stacks), b), folded_for(b.stacks, a)
    pairing = pair(ours.stacks, theirs.stacks)
    names_b = {stack.name for stack in theirs.stacks}
    for match in pairing.matches:
        report.comparisons.append(compare(match, request.tolerance))
        if report.comparisons[-1].ok:
            report.notes += _cautions(match, names_b)
    report.weights = _swapped_stacks(pairing.matches, report, a, b)
    # A layer that is called twice is two stacks in ONNX and one in Keras, whatever the source had.
    calls_differ = any(FORMATS[side.format].regroups_calls for side in (a, b))
    lonely = [*_lonely(pairing.lonely_a, ours.stacks, calls_differ), *ours.missing]
    report.unpaired = [f"A: {what}" for what in lonely]
    if not request.stacks:
        lonely = [*_lonely(pairing.lonely_b, theirs.stacks, calls_differ), *theirs.missing]
        report.unpaired += [f"B: {what}" for what in lonely]
        others = pair_weights(
            WeightSide(weights_of(a, theirs.kernels), a.has_graph),
            WeightSide(weights_of(b, ours.kernels), b.has_graph),
            request.tolerance,
        )
        report.weights += others.comparisons
        report.unpaired_weights = [f"A: {weight.name}" for weight in others.lonely_a]
        report.unpaired_weights += [f"B: {weight.name}" for weight in others.lonely_b]
    elif a.tensors or b.tensors:
        report.notes.append(Note("surroundings", "", "--stack leaves the other weights out"))
    report.checked += ["outputs"] * bool(report.comparisons) + ["weights"] * bool(report.weights)
    return pairing.matches


def _swapped_stacks(
    matches: list[Match], report: VerifyReport, a: Checkpoint, b: Checkpoint
) -> list[WeightComparison]:
    """Of the stacks that agree one to one, and share their weights with no other."""
    slots = {
        stack: Slot(spelling(stack.name), stack.name, index if side.has_graph else None)
        for side in (a, b)
        for index, stack in enumerate(side.stacks)
    }
    uses = Counter(stack.layers for stack in slots)
    pairs = []
    for match, result in zip(matches, report.comparisons, strict=True):
        both = first, second = match.a[0][0].stack, match.b[0][0].stack
        is_whole = first.shape == second.shape and len(match.a) == len(first.layers)
        if result.ok and is_whole and all(s in slots and uses[s.layers] == 1 for s in both):
            pairs.append(EqualPair(slots[first], slots[second], (first.shape, first.go_backwards)))
    return swaps(pairs)


def _load_b(side: Side, a: Checkpoint, report: VerifyReport) -> Checkpoint:
    described = Report(FileReport(str(side.path)))
    report.target = described.source
    try:
        b = side.load()
        b.stacks += [_with_partners_shape(buffer, b, a, b.notes) for buffer in b.buffers]
    except (UsageError, Refused) as error:
        raise type(error)(_for_b(str(error))) from error
    described.describe(b)
    report.stacks_b = described.stacks
    report.notes += [replace(n, where=_in_b(n.where), message=_for_b(n.message)) for n in b.notes]
    return b


def _in_b(where: str) -> str:
    return f"B: {where}" if where else "B"


def _for_b(message: str) -> str:
    return message.replace("--set ", "--set-b ")


def _with_partners_shape(
    buffer: Buffer, own: Checkpoint, other: Checkpoint, notes: list[Note]
) -> Stack:
    """Reads an undescribed buffer with a shape that the other checkpoint has."""
    shapes = choices.shapes_like(buffer, own.facts, other.stacks)
    if not shapes:
        raise Refused(buffer.problem)
    shape, about = shapes[0], own.facts.about(buffer.name)
    if any(replace(one, cell=shape.cell) != shape for one in shapes):
        lines = "".join(f"\n  {shape_flags(own, buffer.name, one)}" for one in shapes)
        raise Refused(f"{buffer.name} does not say which of these it is; pass one:{lines}")
    if len(shapes) > 1:  # the same weights run as tanh and as ReLU, so no partner can tell
        found_in = "the mode or nonlinearity that the layer was built with"
        shape = replace(shape, cell=about.plain_cell("rnn_tanh", found_in, has_default=False))
    stack = choices.buffer_stack(buffer, shape, own.facts)
    stack = replace(stack, origins={**stack.origins, **about.origins})
    what = describe(shape).replace(shape.cell, stack.known_cell)
    message = f"inferred {what}: the other checkpoint has one, and it fits"
    notes.append(Note("inferred", buffer.name, message))
    return stack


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
    if has := lone_departures(match):
        messages.append(f"agrees within --tolerance, although only one side has {has}")
    return [Note("caution", a.name, message) for message in messages]
