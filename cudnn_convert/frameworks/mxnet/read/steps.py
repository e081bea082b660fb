"""Recognises the time steps of unrolled cells by the equations that their nodes compute."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cudnn_convert.checkpoint.facts import StackFacts
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.file.attributes import unknown_attributes
from cudnn_convert.frameworks.mxnet.file.symbol import (
    EVIDENCE,
    Node,
    Ref,
    ordered,
    passed_on,
    passed_through,
)
from cudnn_convert.frameworks.mxnet.read.weights import PARTS, Step, Weights
from cudnn_convert.rnn.layout import Layout, Stored, undo_layout
from cudnn_convert.rnn.stack import Cell, CellWeights, Variant

_Bindings = dict[str, Any]
_Pattern = Any
"""A name, which binds any value, or a tuple of a kind of node and its operands."""

_COMMUTATIVE = {"+": ("elemwise_add", "broadcast_add"), "*": ("elemwise_mul", "broadcast_mul")}
_ACTIVATIONS = {name: name for name in ("sigmoid", "tanh", "relu", "softsign")} | {
    "softrelu": "softplus"
}

_I2H, _H2H = ("dense", "i2h", "x"), ("dense", "h2h", "h")
_SUM = ("+", _I2H, _H2H)


def _lstm_gate(gate: str, activation: str = "gates") -> _Pattern:
    return ("activation", activation, ("part", gate, 4, _SUM))


def _gru_gate(gate: str) -> _Pattern:
    parts = (("part", gate, 3, side) for side in (_I2H, _H2H))
    return ("activation", "gates", ("+", *parts))


_NEW_C = ("+", ("*", _lstm_gate("f"), "c"), ("*", _lstm_gate("i"), _lstm_gate("g", "candidate")))
_LSTM = ("*", _lstm_gate("o"), ("activation", "candidate", ("named", "new_c", _NEW_C)))
_RESET = ("*", _gru_gate("r"), ("part", "n", 3, _H2H))
_CANDIDATE = ("activation", "candidate", ("+", ("part", "n", 3, _I2H), _RESET))
_GRU = ("+", ("*", ("1 -", _gru_gate("z")), _CANDIDATE), ("*", _gru_gate("z"), "h"))
_CELLS: list[tuple[Cell, str, _Pattern]] = [
    ("lstm", "ifgo", ("dense", "h2r", _LSTM)),
    ("lstm", "ifgo", _LSTM),
    ("gru", "rzn", _GRU),
    ("rnn_tanh", "", ("activation", "candidate", _SUM)),
]


@dataclass(frozen=True)
class Equations:
    """What a step computes, and from which variables. Equal for all steps of one cell."""

    cell: Cell
    gates: str
    """In the order of the stored rows. MXNet's early examples have their own."""
    variant: Variant
    variables: tuple[tuple[str, str], ...]
    """Each part of `CellWeights` with its variable's name."""

    @property
    def prefix(self) -> str:
        return dict(self.variables)["r"].removesuffix(PARTS["r"])

    def weights_from(self, weights: Weights) -> CellWeights:
        """In cuDNN's gate order."""
        names = dict(self.variables)
        if missing := [name for name in names.values() if name not in weights.tensors]:
            raise Refused(f"the symbol needs {listed(missing)}, which the .params file lacks")
        kernel = weights.tensors[names["w"]]
        parts = (names.get(part) for part in ("r", "bw", "br", "projection"))
        stored = Stored(kernel, *(weights.tensors[name] if name else None for name in parts))
        return undo_layout(Layout(lstm_gates=self.gates, gru_gates=self.gates), self.cell, stored)

    def show(self, about: StackFacts) -> None:
        """Records what would be open without the symbol."""
        own_activation = "relu" if self.cell == "rnn_relu" else "tanh"
        if self.cell != "gru":
            about.shown("activation", self.variant.activation or own_activation, EVIDENCE)
        if self.cell == "lstm":
            about.shown("recurrent_activation", self.variant.recurrent_activation, EVIDENCE)
            about.shown("gate_order", self.gates, EVIDENCE)


def find_steps(nodes: Sequence[Node]) -> Iterator[tuple[Equations, Step, Node]]:
    """Each step, with the node that multiplies its state; last step first."""
    seen = set()
    for node in reversed(nodes):  # so that a projection comes before the LSTM inside it
        if passed_through(node):
            continue
        for cell, gates, pattern in _CELLS:
            found = next(_match(pattern, Ref(node), {}), None)
            if found and found["h2h"] not in seen:
                previous = (found["h"], found["c"]) if cell == "lstm" else (found["h"],)
                states = (Ref(node), found["new_c"]) if cell == "lstm" else (Ref(node),)
                step = Step(found["x"], previous, states)
                if not any(unknown_attributes(n) for n in step_nodes([step]) if not n.is_variable):
                    seen.add(found["h2h"])
                    yield _equations(cell, gates, found), step, found["h2h"]


def step_nodes(steps: Iterable[Step]) -> set[Node]:
    """Those that compute these steps from their inputs, states and weights."""
    nodes: set[Node] = set()
    for step in steps:
        nodes.update(_nodes_between((step.x, *step.previous), step.states))
    return nodes


def _nodes_between(inputs: Sequence[Ref], outputs: Sequence[Ref]) -> list[Node]:
    def operands(node: Node) -> list[Ref]:
        refs = [ref] if (ref := passed_through(node)) else node.inputs
        return [] if node.op == "ones_like" else [ref for ref in refs if ref not in inputs]

    return ordered(outputs, operands)


def _equations(cell: Cell, gates: str, found: _Bindings) -> Equations:
    activation = found["candidate"]
    if cell == "rnn_tanh" and activation == "relu":
        cell, activation = "rnn_relu", "tanh"
    variant = Variant(None if activation == "tanh" else activation, found.get("gates", "sigmoid"))
    variables = []
    for side, parts in (("i2h", ("w", "bw")), ("h2h", ("r", "br")), ("h2r", ("projection",))):
        inputs = found[side].inputs[1:] if side in found else []
        variables += [(part, ref.node.name) for part, ref in zip(parts, inputs, strict=False)]
    shared = len({found[gate] for gate in gates}) < len(gates)
    if shared:
        variant = Variant(opaque=("gates that share their rows",))
    order = gates if shared else "".join(sorted(gates, key=found.__getitem__))
    return Equations(cell, order, variant, tuple(variables))


def _match(pattern: _Pattern, ref: Ref, found: _Bindings) -> Iterator[_Bindings]:
    """Each way in which the value fits the pattern and the names that are bound so far."""
    ref = passed_on(ref)
    if isinstance(pattern, str):
        yield from _bind(found, pattern, ref)
        return
    node, (kind, *operands) = ref.node, pattern
    if kind in _COMMUTATIVE:
        if node.kind in _COMMUTATIVE[kind] and len(node.inputs) == 2:
            for left, right in (node.inputs, node.inputs[::-1]):
                for partial in _match(operands[0], left, found):
                    yield from _match(operands[1], right, partial)
    elif kind == "1 -":
        if subtrahend := _subtracted_from_one(node):
            yield from _match(operands[0], subtrahend, found)
    elif node.inputs and (value := _value_of(kind, operands, ref)) is not None:
        for partial in _bind(found, operands[0], value):
            yield from _match(operands[-1], ref if kind == "named" else node.inputs[0], partial)


def _bind(found: _Bindings, name: str, value: object) -> Iterator[_Bindings]:
    if found.get(name, value) == value:
        yield {**found, name: value}


def _value_of(kind: str, operands: Sequence[Any], ref: Ref) -> object:
    """What a node of this kind binds to its name; None if it is of another kind."""
    node = ref.node
    if kind == "activation":
        return _ACTIVATIONS.get(node.text("act_type") if node.op == "Activation" else node.op)
    if kind == "part":
        splits = node.kind == "SliceChannel" and node.integer("num_outputs", 0) == operands[1]
        splits = splits and not node.flag("squeeze_axis")
        return ref.output if splits and node.integer("axis", 1) in (1, -1) else None
    if kind == "dense":
        most = 2 if operands[0] == "h2r" else 3
        fits = node.op == "FullyConnected" and 2 <= len(node.inputs) <= most
        stored = fits and all(ref.node.is_variable for ref in node.inputs[1:])
        return (
            node if stored and node.inputs[1].node.name.endswith(f"{operands[0]}_weight") else None
        )
    return ref


def _subtracted_from_one(node: Node) -> Ref | None:
    if node.kind == "_rminus_scalar" and node.inputs and node.number("scalar", 0.0) == 1:
        return node.inputs[0]
    if node.kind == "elemwise_sub" and [ref.node.op for ref in node.inputs[:-1]] == ["ones_like"]:
        return node.inputs[1]
    return None
