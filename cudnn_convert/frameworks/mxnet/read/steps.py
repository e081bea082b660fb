"""Translates a symbol for the cell recogniser, and picks the readings that are time steps."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.file.attributes import unknown_attributes
from cudnn_convert.frameworks.mxnet.file.symbol import (
    EVIDENCE,
    Ref,
    SymbolNode,
    ordered,
    passed_on,
    passed_through,
)
from cudnn_convert.frameworks.mxnet.read.arrays import PARTS, NamedArrays, UnrolledStep
from cudnn_convert.rnn.cells import terms
from cudnn_convert.rnn.cells.equations import Equations
from cudnn_convert.rnn.cells.recogniser import CellStep, Recogniser
from cudnn_convert.rnn.cells.terms import Cut, Part, Term
from cudnn_convert.rnn.stack import CellWeights

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply"}
_KINDS = {
    f"{way}_{op}": kind for op, kind in _ARITHMETIC.items() for way in ("elemwise", "broadcast")
}
_KINDS |= {name: name for name in ("sigmoid", "tanh", "relu", "softsign")}
_KINDS |= {"softrelu": "softplus", "add_n": "add"}
_WITH_SCALAR = {
    "_plus_scalar": "add",
    "_minus_scalar": "subtract",
    "_mul_scalar": "multiply",
    "_div_scalar": "divide",
    "_maximum_scalar": "maximum",
    "_minimum_scalar": "minimum",
}


def find_steps(
    nodes: Sequence[SymbolNode], weights: NamedArrays, fed_back: Mapping[Ref, Ref] | None = None
) -> Iterator[tuple[Equations, UnrolledStep, tuple[SymbolNode, ...]]]:
    """Each step, with the nodes that multiply by its matrices; last step first.

    `fed_back` gives the next value of each state of a loop whose body these nodes are.
    """
    nodes_between = cache(_nodes_between)

    def nodes_of(step: CellStep) -> frozenset[SymbolNode]:
        return nodes_between(frozenset([step.x, *step.previous]), step.states)

    readings = _readings(nodes, Recogniser(partial(_term, weights)), nodes_of)
    steps = [step for group in readings.values() for step in group]
    made = {(step.equations, step.states) for step in steps}
    recurrent = {
        step.equations
        for step in steps
        if (step.equations, step.previous) in made
        or tuple(map((fed_back or {}).get, step.previous)) == step.states
    }
    fits = cache(partial(_fits, weights))
    seen: set[SymbolNode] = set()
    for products, group in readings.items():
        named = [step for step in group if _has_mxnets_names(step.equations)]
        proven = [step for step in (*named, *group) if step.equations in recurrent]
        # Any layer with two inputs has a plain cell's arithmetic, but gates are evidence enough.
        gated = [step for step in group if len(step.equations.gates) > 1]
        fitting = [step for step in gated if fits(step.equations)]
        candidates = proven or named or (fitting if len(fitting) == 1 else [])
        if not candidates or not seen.isdisjoint(products):
            continue
        found = candidates[0]
        step = UnrolledStep(found.x, found.previous, found.states, nodes_of(found))
        if not any(unknown_attributes(node) for node in step.nodes if not node.is_variable):
            seen |= products
            yield found.equations, step, found.products


def _readings(
    nodes: Sequence[SymbolNode],
    recogniser: Recogniser,
    nodes_of: Callable[[CellStep], frozenset[SymbolNode]],
) -> dict[frozenset[SymbolNode], list[CellStep]]:
    """Every way to read the nodes as steps, grouped by the products that they use."""
    readings: dict[frozenset[SymbolNode], list[CellStep]] = defaultdict(list)
    # The parts of an LSTM's or a GRU's step are no steps, though a gate looks like a plain cell.
    in_gated_steps: set[SymbolNode] = set()
    for node in reversed(nodes):
        if node in in_gated_steps or passed_through(node):
            continue
        for step in recogniser.steps(Ref(node)):
            is_gated = len(step.equations.gates) > 1
            if not is_gated and not in_gated_steps.isdisjoint(step.products):
                break
            readings[frozenset(step.products)].append(step)
            # What looks like a projection may be the next layer, so its input is read too.
            if is_gated and not step.equations.projection:
                in_gated_steps |= nodes_of(step)
    return readings


def _nodes_between(given: frozenset[Ref], states: tuple[Ref, ...]) -> frozenset[SymbolNode]:
    """Those that compute a step's states from the given values and its weights."""

    def operands(node: SymbolNode) -> list[Ref]:
        refs = [ref] if (ref := passed_through(node)) else node.inputs
        return [] if node.op == "ones_like" else [ref for ref in refs if ref not in given]

    return frozenset(ordered(states, operands))


def prefix_of(equations: Equations) -> str:
    """What the names of a cell's arrays start with."""
    first: str = equations.gates[0].r.weight
    if _has_mxnets_names(equations):
        return first.removesuffix(PARTS["r"])
    starts = (first[: mark.end()] for mark in re.finditer("[_.]", first))
    shared = (start for start in starts if all(n.startswith(start) for n in equations.weights))
    return max(shared, key=len, default=f"{first}_")


def weights_of(equations: Equations, weights: NamedArrays) -> CellWeights:
    if missing := [name for name in equations.weights if name not in weights.tensors]:
        raise Refused(f"the symbol needs {listed(missing)}, which the .params file lacks")
    try:
        built = equations.build(weights.tensors.__getitem__)
    except Refused as cause:
        raise Refused(f"{listed(equations.weights)}: {cause}") from None
    matrices = {part.weight for gate in equations.gates for part in (gate.w, gate.r)}
    if built.w.size + built.r.size < sum(weights.tensors[name].size for name in matrices):
        raise Refused(f"{listed(sorted(matrices))} have rows that are no gate of a standard cell")
    return built


def show_facts(equations: Equations, about: StackFacts) -> None:
    """Records what would be open without the symbol."""
    variant = equations.variant
    if equations.cell != "gru":
        own = "relu" if equations.cell == "rnn_relu" else "tanh"
        about.shown("activation", variant.activation or own, EVIDENCE)
    if equations.cell == "lstm":
        about.shown("recurrent_activation", variant.recurrent_activation, EVIDENCE)
        starts = ([cut.start for cut in gate.r.cuts] for gate in equations.gates)
        order = sorted(zip(starts, "ifgo", strict=True), key=lambda pair: pair[0])
        about.shown("gate_order", "".join(gate for _, gate in order), EVIDENCE)


def _fits(weights: NamedArrays, equations: Equations) -> bool:
    try:
        return bool(weights_of(equations, weights))
    except Refused:
        return False


def _has_mxnets_names(equations: Equations) -> bool:
    """They tell x from h where no step feeds another, as in a symbol of one step."""
    first, *others = equations.gates
    if not others and (first.r.cuts or equations.variant.activation == "linear"):
        return False  # a piece of some other cell
    parts = {"w": first.w, "r": first.r, "projection": equations.projection}
    is_fused = all(gate.r.weight == first.r.weight for gate in others)
    return is_fused and all(p.weight.endswith(PARTS[role]) for role, p in parts.items() if p)


def _term(weights: NamedArrays, ref: Ref) -> Term:
    node, inputs = ref.node, tuple(map(passed_on, ref.node.inputs))
    if not inputs:
        is_stored = node.is_variable and node.name in weights.tensors
        return terms.vector(node.name) if is_stored else Term()
    x, op = inputs[0], node.text("act_type") if node.op == "Activation" else node.kind
    if op in _KINDS:
        return Term(_KINDS[op], inputs)
    if op in _WITH_SCALAR:
        return Term(_WITH_SCALAR[op], (x, terms.number(node.number("scalar", 0.0))))
    if op == "_rminus_scalar":
        return Term("subtract", (terms.number(node.number("scalar", 0.0)), x))
    if op == "ones_like":
        return terms.number(1)
    if op == "clip":
        return terms.clip(x, *(terms.number(node.number(key, 0.0)) for key in ("a_min", "a_max")))
    if op == "hard_sigmoid":
        return terms.hard_sigmoid(x, node.number("alpha", 0.2), node.number("beta", 0.5))
    if op == "expand_dims" and node.integer("axis", 0) == 0 and x.node.is_variable:
        return _term(weights, x)
    if op == "FullyConnected" and len(inputs) in (2, 3):
        matrix, *bias = (stored.node.name for stored in node.inputs[1:])
        if all(stored.node.is_variable for stored in node.inputs[1:]):
            return terms.linear(x, Part(matrix), *map(terms.vector, bias), node=node)
    if op == "Concat" and node.integer("dim", 1) in (1, -1):
        return Term("join", inputs)
    if op == "SliceChannel" and node.integer("axis", 1) in (1, -1):
        parts = node.integer("num_outputs", 0)
        if parts > ref.output and not node.flag("squeeze_axis"):
            return Term("slice", (x,), cut=Cut(ref.output, parts=parts))
    if op == "slice_axis" and node.integer("axis", 0) in (1, -1):
        cut = Cut(node.integer("begin", 0), node.integer("end", 0) or None)
        return Term("slice", (x,), cut=cut)
    return Term()
