"""Recognises a loop as an LSTM, a GRU or a plain RNN by its arithmetic, never by its names."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.cntk.file.ops import DELAYS
from cudnn_convert.frameworks.cntk.read.constants import Statics, elementwise
from cudnn_convert.frameworks.cntk.read.expressions import Affine, Expressions, Mismatch, demand
from cudnn_convert.frameworks.cntk.read.graph import Block, Graph, Node
from cudnn_convert.rnn.layout import Layout, Stored, join_gates, undo_layout
from cudnn_convert.rnn.stack import GATES, Cell, CellWeights, Stack, Variant

_COLUMNS = Layout(matrices="columns")


@dataclass(frozen=True, eq=False)
class Recurrence:
    """One direction of one layer."""

    stack: Stack
    """The cell alone, as a stack of one layer."""
    x: str
    states: tuple[str, ...]
    """The values h and, in an LSTM, c."""
    initial: tuple[str, ...]
    """What each state starts from."""
    nodes: frozenset[Node]
    block: Block | None
    """The Block that holds the step and not the loop, as those of `cntk.layers` do."""
    folded: bool

    @property
    def weights(self) -> CellWeights:
        return self.stack.layers[0][0]


@dataclass(frozen=True)
class _Gate:
    x: str
    w: Tensor
    r: Tensor
    bw: Tensor | None = None
    br: Tensor | None = None


@dataclass(frozen=True)
class _Step:
    cell: Cell
    gates: dict[str, _Gate]
    variant: Variant
    projection: Tensor | None = None
    peepholes: Tensor | None = None


def match_loop(graph: Graph, statics: Statics, loop: list[Node]) -> Recurrence | None:
    delays = [node for node in loop if node.op in DELAYS]
    steps = {(node.op, len(node.inputs), node.attributes.get("offset")) for node in delays}
    if len(delays) > 2 or steps not in [{(op, 2, 1)} for op in DELAYS]:
        return None
    forms: tuple[Callable[..., _Step], ...] = (_lstm,) if len(delays) == 2 else (_gru, _rnn)
    # Sums and products have their operands in either order, so each choice is tried.
    for form, states, flips in itertools.product(
        forms, itertools.permutations(delays), itertools.product((1, -1), repeat=3)
    ):
        terms = Expressions(graph, statics, set(loop), states[0].inputs[0])
        try:
            return _recurrence(terms, form(terms, flips, *states), states)
        except (Mismatch, Refused):
            continue
    return None


def _recurrence(terms: Expressions, step: _Step, delays: tuple[Node, ...]) -> Recurrence:
    inputs = {gate.x for gate in step.gates.values()}
    demand(len(inputs) == 1 and len(terms.slopes) < 2 and terms.loop <= terms.seen | set(delays))
    hidden = next(iter(step.gates.values())).w.shape[1]
    apply = terms.statics.apply

    def joined(part: str) -> Tensor | None:
        blocks = [getattr(step.gates[gate], part) for gate in GATES[step.cell]]
        return apply(_joined, step.cell, hidden, *blocks) if any(blocks) else None

    kernel, *others = map(joined, ("w", "r", "bw", "br"))
    weights = apply(_canonical, step.cell, kernel, *others, step.projection, step.peepholes)
    variant = replace(step.variant, hard_sigmoid_slope=next(iter(terms.slopes), 0.2))
    alone = Stack.build("", step.cell, [[weights]])
    top = terms.graph.producer(terms.bare(delays[0].inputs[0]))
    inner = [block for block in top.scope if block not in delays[0].scope] if top else []
    own = terms.seen | set(delays)
    return Recurrence(
        replace(alone, variant=variant, go_backwards=delays[0].op == "FutureValue"),
        inputs.pop(),
        tuple(terms.bare(delay.inputs[0]) for delay in delays),
        tuple(delay.inputs[1] for delay in delays),
        frozenset(own | terms.statics.behind([v for node in terms.seen for v in node.inputs])),
        inner[0] if inner else None,
        terms.folded,
    )


def _joined(cell: Cell, hidden: int, *blocks: Tensor | None) -> Tensor:
    """Gates side by side. A bias that is missing or a scalar is spread over its gate."""
    dtypes = {block.dtype for block in blocks if block}
    demand(len(dtypes) == 1)
    zero = Tensor.full((), 0.0, dtypes.pop())
    parts = [
        part.derive(lambda array: np.broadcast_to(array, hidden), (hidden,))
        if part.ndim < 2 and part.size == 1
        else part
        for part in (block or zero for block in blocks)
    ]
    return join_gates(_COLUMNS, cell, dict(zip(GATES[cell], parts, strict=True)))


def _canonical(cell: Cell, kernel: Tensor, *others: Tensor | None) -> CellWeights:
    return replace(undo_layout(_COLUMNS, cell, Stored(kernel, *others[:-1])), peepholes=others[-1])


def _gate(terms: Expressions, affine: Affine, state: str) -> _Gate:
    """W x + R state, and up to two biases. The caller accounts for `affine.rest`."""
    products = sorted(affine.products, key=lambda product: product[0] == state)
    demand(len(products) == 2 and len(affine.biases) <= 2)
    (x, w), (operand, r) = products
    demand(operand == state and not terms.in_loop(x) and not terms.statics.get(x))
    return _Gate(x, w, r, *affine.biases)


def _plain_gate(terms: Expressions, value: str, state: str) -> tuple[str, _Gate]:
    name, argument = terms.activation(value)
    affine = terms.affine(argument)
    demand(not affine.rest)
    return name, _gate(terms, affine, state)


def _variant(activation: str, *gates: str) -> Variant:
    demand(len(set(gates)) == 1)
    return Variant(None if activation == "tanh" else activation, gates[0])


def _two(values: tuple[str, ...] | list[str], flip: int = 1) -> list[str]:
    demand(len(values) == 2)
    return list(values[::flip])


def _other(values: tuple[str, ...] | list[str], known: str) -> str:
    first, second = _two(values)
    demand(known in (first, second))
    return second if first == known else first


def _rnn(terms: Expressions, flips: tuple[int, ...], delay: Node) -> _Step:
    name, gate = _plain_gate(terms, delay.inputs[0], delay.output)
    variant = Variant(None if name in ("tanh", "relu") else name)
    return _Step("rnn_relu" if name == "relu" else "rnn_tanh", {"h": gate}, variant)


def _lstm(terms: Expressions, flips: tuple[int, ...], h_delay: Node, c_delay: Node) -> _Step:
    h, c, clip = terms.bare(h_delay.inputs[0]), terms.bare(c_delay.inputs[0]), None
    unclipped = c
    if bounds := terms.take(c, "Clip"):
        unclipped, (low, clip) = bounds[0], map(terms.statics.number, _two(bounds[1:]))
        demand(clip and clip > 0 and low == -clip)
    kept, added = _two(terms.take(unclipped, "Plus"), flips[0])
    i, g = _two(terms.pair(added), flips[1])
    h, projection = terms.product(h) or (h, None)
    o, squashed = _two(terms.pair(h), flips[2])
    activation, candidate = _plain_gate(terms, g, h_delay.output)
    demand(terms.activation(squashed) == (activation, c))

    gates, names, peepholes = {"g": candidate}, [], []
    f = _other(terms.pair(kept), c_delay.output)
    for letter, value, peeped in (("i", i, c_delay.output), ("f", f, c_delay.output), ("o", o, c)):
        name, argument = terms.activation(value)
        affine = terms.affine(argument)
        gates[letter] = _gate(terms, affine, h_delay.output)
        names.append(name)
        demand(len(affine.rest) <= 1)
        for term in affine.rest:
            varying, static = terms.factors(term)
            demand(varying == [peeped] and static)
            vector, *scales = sorted(static, key=lambda tensor: (-tensor.size, -tensor.ndim))
            demand(vector.shape == candidate.w.shape[1:] and vector.dtype == candidate.w.dtype)
            peepholes.append(terms.scaled(vector, scales))
    demand(len(peepholes) in (0, 3))
    rows = terms.statics.apply(_stacked, *peepholes) if peepholes else None
    variant = replace(_variant(activation, *names), cell_clip=clip)
    return _Step("lstm", gates, variant, projection, rows)


def _stacked(*vectors: Tensor) -> Tensor:
    return concatenate([vector.reshape(1, vector.size) for vector in vectors])


def _blend(terms: Expressions, flips: tuple[int, ...], value: str) -> tuple[str, str, str]:
    """z, a and b of (1 - z) * a + z * b, or of a + z * (b - a)."""
    first, second = _two(terms.take(value, "Plus"), flips[0])
    z, factor = _two(terms.pair(second), flips[1])
    if difference := terms.take(factor, "Minus"):
        demand(difference[1:] == (first,))
        return z, first, difference[0]
    complement, a = _two(terms.pair(first), flips[2])
    one, subtracted = _two(terms.take(complement, "Minus"))
    demand(terms.statics.number(one) == 1 and subtracted == z)
    return z, a, factor


def _gru(terms: Expressions, flips: tuple[int, ...], delay: Node) -> _Step:
    previous = delay.output
    z, closed, opened = _blend(terms, flips, delay.inputs[0])
    n = _other([closed, opened], previous)
    activation, argument = terms.activation(n)
    affine = terms.affine(argument)
    if affine.rest:
        demand(len(affine.rest) == 1 and len(affine.biases) <= 1)
        # Of the two factors, only the recurrent part is affine.
        options = [(terms.affine(value), value) for value in terms.pair(affine.rest[0])]
        (inner, _), (_, r) = sorted(options, key=lambda option: len(option[0].rest))
        demand(not inner.rest and len(inner.biases) <= 1)
        demand([operand for operand, _ in inner.products] == [previous])
        candidate = _gate(terms, Affine(affine.products + inner.products, affine.biases), previous)
        candidate = replace(candidate, br=next(iter(inner.biases), None))
    else:
        gated = [operand for operand, _ in affine.products if terms.in_loop(operand)]
        demand(len(gated) == 1)
        r, candidate = _other(terms.pair(gated[0]), previous), _gate(terms, affine, gated[0])
    (r_name, reset), (z_name, update) = (_plain_gate(terms, gate, previous) for gate in (r, z))
    if opened == n:  # z admits the candidate, where cuDNN's keeps the state: 1 - s(a) is s(-a)
        demand(z_name in ("sigmoid", "hard_sigmoid"))
        parts = (update.w, update.r, update.bw, update.br)
        negated = (terms.statics.apply(elementwise, "Negate", part) for part in parts if part)
        update = _Gate(update.x, *negated)
    variant = replace(_variant(activation, r_name, z_name), reset_before=not affine.rest)
    return _Step("gru", {"r": reset, "z": update, "n": candidate}, variant)
