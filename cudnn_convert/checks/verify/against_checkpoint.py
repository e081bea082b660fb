"""`verify A B`: pairs the stacks and the other weights, and compares each pair."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from cudnn_convert.checkpoint.buffers import shape_flags
from cudnn_convert.checkpoint.checkpoint import Buffer, Checkpoint
from cudnn_convert.checkpoint.report import FileReport, Report, StackReport
from cudnn_convert.checks.verify import candidate_stacks
from cudnn_convert.checks.verify.diagnosis.from_checkpoints import diagnose
from cudnn_convert.checks.verify.diagnosis.time_limit import TimeLimit
from cudnn_convert.checks.verify.report import Comparison, VerifyReport
from cudnn_convert.checks.verify.request import Request, Side, chosen_stacks
from cudnn_convert.checks.verify.stacks.needed_facts import (
    SideFacts,
    can_agree,
    note_needed_facts,
    refuse_needed_facts,
)
from cudnn_convert.checks.verify.stacks.outputs import compare, differing_equations
from cudnn_convert.checks.verify.stacks.pairing import Match, pair
from cudnn_convert.checks.verify.stacks.projections import folded_for
from cudnn_convert.checks.verify.swapped_layers import (
    EqualPair,
    LayerOrder,
    LayerSlot,
    layer_order,
    listed_pairs,
    spelling,
)
from cudnn_convert.checks.verify.verdict import raise_on_mismatch, run_in_library
from cudnn_convert.checks.verify.weights.pairing import pair_weights
from cudnn_convert.checks.verify.weights.values import weights_of
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import ConvertError, Refused, UsageError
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
    matches, order, flattened = _compare(request, a, b, report)
    refusals = [f"{n}: {why}" for n, c in (("A", a), ("B", b)) for why in c.refusals]
    if not (report.checked or report.unpaired):
        raise Refused("\n".join(["neither has a recurrent stack to compare", *refusals]))
    sides = SideFacts("A", request.a, a), SideFacts("B", side, b)
    results = list(zip(matches, report.comparisons, strict=True))
    for match, result in results:
        note_needed_facts(*sides, match, result.ok)
    mismatches = [(match, result) for match, result in results if not result.ok]

    def agrees(match: Match) -> bool:
        return compare(match, request.tolerance).ok

    def find_causes(time_limit: TimeLimit) -> None:
        for match, result in mismatches:
            diagnose(match, result, time_limit)

    rest_agrees = not report.unpaired and all(weight.ok for weight in report.weights)
    if rest_agrees and all(can_agree(*sides, match, agrees) for match, _ in mismatches):
        refuse_needed_facts(sides)
    differing = {weight.name for weight in report.weights if not weight.ok}
    # Names and numbers only suggest that layers were swapped. Two whole models show it.
    differing -= flattened | {weight.name for weight in order.swapped}
    models_agree = False
    # Likewise for a direction: one graph may reverse time far from the stack that runs backwards.
    has_graphs = a.has_graph and b.has_graph
    stacks_fit = all(has_graphs and agrees(_turned_round(match)) for match, _ in mismatches)
    if stacks_fit and not (request.stacks or differing):
        models_agree = _check_wiring(a, b, order, request.tolerance, report)
    for match, result in mismatches if models_agree else ():
        place = report.comparisons.index(result)
        report.comparisons[place] = compare(_turned_round(match), request.tolerance)
    # An unrolled layer may be ordinary ops in the other model, and so no stack.
    if not (models_agree or _lacks_only_unread_partners(a, b, report)):
        context = [*refusals, *sides[0].lines(), *sides[1].lines()]
        raise_on_mismatch(report, request.announce, find_causes, context)
    if report.unpaired or (refusals and not request.stacks):
        lines = ["no difference was found, but not all that is recurrent could be compared"]
        lines += [*(f"no partner for {what}" for what in report.unpaired), *refusals]
        raise Refused("\n".join([*lines, "--stack NAME limits the comparison"]))
    if request.runtime:
        run_in_library(report, b, a)


def _turned_round(match: Match) -> Match:
    """With B's stacks running the other way."""
    stacks = {cell.stack for layer in match.b for cell in layer}
    turned = {stack: replace(stack, go_backwards=not stack.go_backwards) for stack in stacks}
    layers = [[replace(cell, stack=turned[cell.stack]) for cell in layer] for layer in match.b]
    return replace(match, b=layers)


def _lacks_only_unread_partners(a: Checkpoint, b: Checkpoint, report: VerifyReport) -> bool:
    """Whether all else agrees, and each missing partner may be a recurrence that makes no stack."""
    may_have_partner = {"A": b.refusals, "B": a.refusals}
    sides = {what.partition(":")[0] for what in report.unpaired}
    return replace(report, unpaired=[]).agrees and all(map(may_have_partner.get, sides))


def _compare(
    request: Request, a: Checkpoint, b: Checkpoint, report: VerifyReport
) -> tuple[list[Match], LayerOrder, set[str]]:
    """Fills in the report.

    Returns the match of each comparison, the order of the layers, and the names of the weights
    that differ only as a Flatten over other axes would require.
    """
    ours, theirs = folded_for(chosen_stacks(a, request.stacks), b), folded_for(b.stacks, a)
    pairing = pair(ours.stacks, theirs.stacks)
    names_b = {stack.name for stack in theirs.stacks}
    agreeing = []
    for match in pairing.matches:
        report.comparisons.append(compare(match, request.tolerance))
        if report.comparisons[-1].ok:
            agreeing.append(match)
            report.notes += _cautions(match, names_b)
    equal, flattened = _equal_stacks(agreeing, a, b), set()
    # A layer that is called twice is two stacks in ONNX and one in Keras, whatever the source had.
    calls_differ = any(FORMATS[side.format].regroups_calls for side in (a, b))
    unpaired = [*_unpaired(pairing.unpaired_a, ours.stacks, calls_differ), *ours.missing]
    report.unpaired = [f"A: {what}" for what in unpaired]
    if not request.stacks:
        unpaired = [*_unpaired(pairing.unpaired_b, theirs.stacks, calls_differ), *theirs.missing]
        report.unpaired += [f"B: {what}" for what in unpaired]
        others = pair_weights(
            weights_of(a, theirs.kernels), weights_of(b, ours.kernels), request.tolerance
        )
        report.weights, flattened = others.comparisons, others.flattened
        report.unpaired_weights = [f"A: {weight.name}" for weight in others.unpaired_a]
        report.unpaired_weights += [f"B: {weight.name}" for weight in others.unpaired_b]
        equal += others.equal
    elif a.tensors or b.tensors:
        report.notes.append(Note("surroundings", "", "--stack leaves the other weights out"))
    order = layer_order(equal)
    swapped = {weight.name for weight in order.swapped}
    report.weights = [*order.swapped, *(w for w in report.weights if w.name not in swapped)]
    if report.comparisons:
        report.checked.append("outputs")
    if report.weights:
        report.checked.append("weights")
    return pairing.matches, order, flattened


def _equal_stacks(agreeing: list[Match], a: Checkpoint, b: Checkpoint) -> list[EqualPair]:
    """Those that agree one to one, and share their weights with no other."""
    slots = {
        stack: LayerSlot(spelling(stack.name), stack.name, index if side.has_graph else None)
        for side in (a, b)
        for index, stack in enumerate(side.stacks)
    }
    uses = Counter(stack.layers for stack in slots)
    pairs = []
    for match in agreeing:
        both = first, second = match.a[0][0].stack, match.b[0][0].stack
        is_whole = first.shape == second.shape and len(match.a) == len(first.layers)
        if is_whole and all(stack in slots and uses[stack.layers] == 1 for stack in both):
            pairs.append(EqualPair(slots[first], slots[second], (first.shape, first.go_backwards)))
    return pairs


def _check_wiring(
    a: Checkpoint, b: Checkpoint, order: LayerOrder, tolerance: float | None, report: VerifyReport
) -> bool:
    """The weights agree, so this looks at how they are used, as far as the files show that.

    Returns whether the whole models were run and agree.
    """
    result = _whole_model_comparison(a, b, tolerance, report)
    pairs = listed(listed_pairs(order.against_flow))
    moved = f"B has these layers in another order: {pairs}" if pairs else ""
    if result and result.ok:  # so the port's Flatten makes up for any reordered columns
        report.weights = [replace(weight, ok=True, remark=None) for weight in report.weights]
    elif result:
        result.remark = moved or "look for another activation, stride, padding or order of layers"
    elif moved and report.agrees:
        raise Refused(
            f"the weights agree, but {moved}. That is right only for parallel branches, and the "
            "whole models could not be compared. Compare a recording, or name a --stack"
        )
    elif order.unknown:
        message = (
            "the files do not show which of these layers of one shape is which, so they were "
            f"paired by value: {listed(listed_pairs(order.unknown))}. Check that B uses them so"
        )
        report.notes.append(Note("inferred", "", message))
    return bool(result and result.ok)


def _whole_model_comparison(
    a: Checkpoint, b: Checkpoint, tolerance: float | None, report: VerifyReport
) -> Comparison | None:
    """Adds it to the report, if both files hold a model that can be run."""
    # An export of bare stacks is not meant to compute what the model around them does.
    # It may hold each layer of the one stack apart.
    is_bare = not (a.other_computation and b.other_computation)
    is_export = is_bare and 1 in (len(a.stacks), len(b.stacks))
    is_export |= bool(report.unpaired_weights) and not (report.weights or report.unpaired)
    if is_export or not (a.has_graph and b.has_graph):
        return None
    from cudnn_convert.checks.verify.whole_models import compare_models  # imports onnx

    try:
        report.comparisons.append(compare_models(a, b, tolerance))
    except (ConvertError, MemoryError) as error:
        # What follows the cause is advice on the flags of `convert`.
        reason = " ".join(str(error).splitlines()[:2]).partition(". ")[0] or "out of memory"
        message = f"only the weights were compared, not the whole models: {reason}"
        report.notes.append(Note("surroundings", "", message))
        return None
    return report.comparisons[-1]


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
    shapes = candidate_stacks.shapes_like(buffer, own.facts, other.stacks)
    if not shapes:
        raise Refused(buffer.problem)
    shape, about = shapes[0], own.facts.about(buffer.name)
    if any(replace(one, cell=shape.cell) != shape for one in shapes):
        lines = "".join(f"\n  {shape_flags(own, buffer.name, one)}" for one in shapes)
        raise Refused(f"{buffer.name} does not say which of these it is; pass one:{lines}")
    if len(shapes) > 1:  # the same weights run as tanh and as ReLU, so no partner can tell
        found_in = "the mode or nonlinearity that the layer was built with"
        shape = replace(shape, cell=about.plain_cell("rnn_tanh", found_in, has_default=False))
    stack = candidate_stacks.buffer_stack(buffer, shape, own.facts)
    stack = replace(stack, origins={**stack.origins, **about.origins})
    what = describe(shape).replace(shape.cell, stack.known_cell)
    message = f"inferred {what}: the other checkpoint has one, and it fits"
    notes.append(Note("inferred", buffer.name, message))
    return stack


def _unpaired(cells: list[StackCell], stacks: list[Stack], calls_differ: bool) -> list[str]:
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
    if has := differing_equations(match):
        messages.append(f"agrees within --tolerance, although only one side has {has}")
    return [Note("caution", a.name, message) for message in messages]
