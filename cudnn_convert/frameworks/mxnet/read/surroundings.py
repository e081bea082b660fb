"""Accounts for all that a symbol computes besides its stacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.frameworks.mxnet.file.symbol import (
    Ref,
    Symbol,
    SymbolNode,
    ordered,
    passed_on,
    passed_through,
)
from cudnn_convert.frameworks.mxnet.read.arrays import arrays_of, site_of
from cudnn_convert.frameworks.mxnet.read.fused import states_of
from cudnn_convert.frameworks.mxnet.read.time_axis import reversed_axes, route_back, route_on
from cudnn_convert.rnn.stack import Stack


def shared_arrays(stacks: Sequence[Stack], symbol: Symbol) -> set[str]:
    """The stacks' arrays that other nodes use too, as a tied decoder does."""
    inside = {node for stack in stacks for node in _nodes_of(stack)}
    loops = {node for node in symbol.nodes if node.subgraphs}  # which are checked as they are read
    return arrays_of(stacks) & symbol.variables_used_outside(inside | loops)


def describe_surroundings(checkpoint: Checkpoint, symbol: Symbol) -> None:
    """Fills in `other_computation`, and notes what a user of the bare weights must add."""
    accounted: set[SymbolNode] = set()
    wiring = []
    for stack in checkpoint.stacks:
        site = site_of(stack)
        bare = _bare_fused(stack, symbol) if site.nodes else _bare_unrolled(stack, symbol)
        accounted.update(_nodes_of(stack), site.reversals, bare or ())
        if bare is None:
            wiring.append(f"the wiring of {stack.name}")
        for part, message in _extra_inputs(stack):
            checkpoint.other_computation.append(f"the {part} of {stack.name}")
            checkpoint.export_notes.append(Note("surroundings", stack.name, message))
    needed = ordered(symbol.heads, lambda n: [ref] if (ref := passed_through(n)) else n.inputs)
    others = [
        node
        for node in needed
        if node not in accounted and node.op not in ("null", "_zeros") and not passed_through(node)
    ]
    checkpoint.other_computation += [f"{node.name} ({node.op})" for node in others] or wiring
    if checkpoint.stacks and (reversals := [node.name for node in others if reversed_axes(node)]):
        message = "reverses an axis. In the output's stacks, step t belongs to step t of the input"
        checkpoint.export_notes.append(Note("surroundings", listed(reversals), message))


def _nodes_of(stack: Stack) -> set[SymbolNode]:
    """Those that compute the stack from its arrays."""
    site = site_of(stack)
    vectors = ordered((node.inputs[1] for node in site.nodes), lambda node: node.inputs)
    steps = (step for use in site.runs for run in use for step in run)
    return {*site.nodes, *vectors, *(node for step in steps for node in step.nodes)}


def _extra_inputs(stack: Stack) -> Iterator[tuple[str, str]]:
    site = site_of(stack)
    if any(node.flag("use_sequence_length") for node in (*site.nodes, *site.reversals)):
        yield "lengths", "takes each row's length as an input: pass it packed sequences"
    states = [ref for node in site.nodes for ref in states_of(node)]
    states += [ref for use in site.runs for run in use for ref in run[0].previous]
    sources = (passed_on(ref).node for ref in states)
    if names := list(dict.fromkeys(node.name for node in sources if node.op != "_zeros")):
        yield "initial state", f"takes its initial state from {listed(names)}"
    if (uses := len(site.nodes) + len(site.runs)) > 1:
        yield "repeated use", f"the symbol applies it {uses} times"


def _bare_fused(stack: Stack, symbol: Symbol) -> list[SymbolNode] | None:
    """The nodes between an input, the stack and an output, if they only move its axes."""
    site = site_of(stack)
    rnn = site.nodes[0]
    before, after = route_back(rnn.inputs[0]), route_on(Ref(rnn), symbol)
    gives_states = any(ref.node is rnn and ref.output for ref in map(passed_on, symbol.heads))
    is_bare = (
        before.end.node.is_variable
        and after.end in symbol.heads
        and before.axes == after.axes in ((0, 1, 2), (1, 0, 2))
        and {before.reversal, after.reversal} <= {None, *site.reversals}
    )
    return [*before.nodes, *after.nodes] if is_bare and not gives_states else None


def _bare_unrolled(stack: Stack, symbol: Symbol) -> list[SymbolNode] | None:
    """The nodes that cut an input into the stack's steps and join them to the only output."""
    site = site_of(stack)
    if len(site.runs) != 1 or len(symbol.heads) != 1:
        return None
    (runs,) = site.runs
    in_time = [
        run[:: -1 if stack.runs_backwards(index % stack.shape.directions) else 1]
        for index, run in enumerate(runs)
    ]
    cut, join = in_time[0][0].x.node, passed_on(symbol.heads[0]).node
    axis, count = cut.integer("axis", 1), cut.integer("num_outputs", 0)
    if cut.kind != "SliceChannel" or not passed_on(cut.inputs[0]).node.is_variable:
        return None
    if count != len(runs[0]) or [s.x for s in in_time[0]] != [Ref(cut, t) for t in range(count)]:
        return None
    nodes, steps = [cut, join], [passed_on(ref) for ref in join.inputs]
    if _joins(join, "Concat", axis) and all(_joins(s.node, "expand_dims", axis) for s in steps):
        nodes += [step.node for step in steps]
        steps = [passed_on(step.node.inputs[0]) for step in steps]
    elif not _joins(join, "stack", axis):
        return None
    halves = [[step] for step in steps]
    if stack.shape.bidirectional and all(_joins(step.node, "Concat", 1) for step in steps):
        nodes += [step.node for step in steps]
        halves = [[passed_on(ref) for ref in step.node.inputs] for step in steps]
    last_layer = zip(*in_time[-stack.shape.directions :], strict=True)
    return nodes if halves == [[step.states[0] for step in own] for own in last_layer] else None


def _joins(node: SymbolNode, kind: str, axis: int) -> bool:
    own_axis = node.integer("dim", 1) if kind == "Concat" else node.integer("axis", 0)
    return node.kind == kind and own_axis == axis and bool(node.inputs)
