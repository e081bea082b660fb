"""A stack as native LSTM, GRU and RNN nodes, one per layer."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.export import Placed
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64, DType, common_dtype
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.graph import shaping
from cudnn_convert.graph.onnx_cells import ACTIVATIONS, LAYOUT, PEEPHOLE_ORDER
from cudnn_convert.graph.tracing import Graph, Misfit, Value
from cudnn_convert.rnn.layout import apply_layout
from cudnn_convert.rnn.stack import CellWeights, Stack

States = Sequence[Value | None]


@dataclass(frozen=True)
class Recurrence:
    y: Value
    """The last layer's output at every step, direction 0 first. Output t belongs to input t."""
    h: list[Value]
    """Final states, each (batch, size), by layer and then direction."""
    c: list[Value]
    """Likewise for an LSTM's cells; otherwise empty."""


def runnable_dtype(dtypes: Collection[DType], notes: list[Note]) -> DType:
    """The one type in which a graph holds weights of these types."""
    dtype = common_dtype(dtypes)
    if dtype in (FLOAT16, FLOAT32):
        if len(dtypes) > 1:
            notes.append(Note("changed", "", "weights of mixed types are all widened to float32"))
        return dtype
    verb = "rounded" if dtype == FLOAT64 else "widened"
    message = f"onnxruntime cannot run recurrent nodes in {dtype.name}: {verb} to float32"
    notes.append(Note("caution" if dtype == FLOAT64 else "changed", "", message))
    return FLOAT32


def own_activation(stack: Stack) -> str:
    return stack.variant.activation or ("relu" if stack.cell == "rnn_relu" else "tanh")


def obstacles(stack: Stack) -> list[str]:
    """What the native nodes cannot express, as noun phrases."""
    variant = stack.variant
    found = [f"the activation {name}" for name in _activations(stack) if name not in ACTIVATIONS]
    if variant.cell_clip is not None:
        found.append(f"a cell state clipped at {variant.cell_clip:g}")
    return [*dict.fromkeys(found), *variant.opaque]


class NativeStacks:
    """Adds stacks to a graph, and remembers what each node must be read back as."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._stored: dict[object, tuple[tuple[CellWeights, ...], list[Value | None]]] = {}
        self._nodes: dict[str, list[tuple[str, Stack, str]]] = {}

    def add(
        self,
        stack: Stack,
        x: Value,
        initial_h: States = (),
        initial_c: States = (),
        lengths: Value | None = None,
    ) -> Recurrence:
        """`x` is (time, batch, input). With a projection, `initial_h` must be empty."""
        shape = stack.shape
        if x.rank != 3 or x.shape[2] not in (None, shape.input_size):
            raise Misfit(f"it takes sequences of {shape.input_size} features, not {x}")
        lengths = lengths and lengths.cast(np.dtype(np.int32))
        # A node's direction 0 always runs forwards.
        groups = [[0], [1]] if stack.go_backwards else [[0, 1]]
        groups = groups if shape.bidirectional else [[0]]
        h: list[Value] = []
        c: list[Value] = []
        for index, layer in enumerate(stack.layers):
            halves = []
            for group in groups:
                places = [index * shape.directions + direction for direction in group]
                starts = [
                    self._start(x, [given[place] for place in places] if given else [], stack)
                    for given in (initial_h, initial_c)
                ]
                y, *finals = self._node(stack, index, group, x, lengths, starts)
                if lengths:
                    finals = _kept_where_empty(finals, starts, lengths)
                for row, direction in enumerate(group):
                    half, last = shaping.select(y, 1, row), shaping.select(finals[0], 0, row)
                    if projection := layer[direction].projection:
                        matrix = self.graph.weight(projection, "projection", (1, 0))
                        half, last = half.op("MatMul", matrix), last.op("MatMul", matrix)
                    halves.append(half)
                    h.append(last)
                    c += [shaping.select(final, 0, row) for final in finals[1:]]
            x = shaping.concat(halves, 2)
        return Recurrence(x, h, c)

    def placed(self, stack: Stack, saved: Container[str]) -> Placed:
        """Where a stack went, however often it was added. `saved` names the file's nodes."""
        nodes = [node for node in self._nodes.get(stack.name, []) if node[0] in saved]
        if not nodes:
            return Placed(stack.name, parts=(), expected=replace(stack, layers=()))
        names, pieces, usages = zip(*nodes, strict=True)
        cells = [weights for piece in pieces for weights in piece.layers[0]]
        width = stack.shape.directions
        layers = tuple(tuple(cells[at : at + width]) for at in range(0, len(cells), width))
        usage = usages[0] if len(nodes) == 1 else f"{len(nodes)} x {usages[0]}"
        return Placed(stack.name, usage, names, replace(pieces[0], layers=layers))

    def _start(self, x: Value, states: States, stack: Stack) -> Value | None:
        """Initial states as a node takes them: (directions, batch, hidden)."""
        if not any(states):
            return None
        shape = [1, shaping.sizes(x)[1], stack.shape.hidden_size]
        return shaping.concat([shaping.expand(state or x.like(0), shape) for state in states], 0)

    def _node(
        self,
        stack: Stack,
        index: int,
        group: list[int],
        x: Value,
        lengths: Value | None,
        starts: States,
    ) -> list[Value]:
        stack = _plain_form(stack, self.graph.dtype)
        kind = {"lstm": "LSTM", "gru": "GRU"}.get(stack.cell, "RNN")
        name = self.graph.node_name(stack.name + f"/layer{index}" * (stack.shape.num_layers > 1))
        cells, (w, r, b, p) = self._weights(stack, tuple(stack.layers[index][d] for d in group))
        attributes = _attributes(stack, group)
        inputs = (x, w, r, b, lengths, *starts, p)
        outputs = self.graph.multi(kind, 2 + (kind == "LSTM"), *inputs, name=name, **attributes)
        usage = f"{kind}({', '.join(f'{key}={value!r}' for key, value in attributes.items())})"
        piece = replace(stack, layers=(cells,))
        self._nodes.setdefault(stack.name, []).append((name, piece, usage))
        return outputs

    def _weights(
        self, stack: Stack, source: tuple[CellWeights, ...]
    ) -> tuple[tuple[CellWeights, ...], list[Value | None]]:
        """The cells as a node holds them, and its inputs W, R, B and P."""
        if source not in self._stored:
            cells = _with_peepholes_settled([weights.folded() for weights in source], stack)
            stored = [apply_layout(LAYOUT, stack, weights) for weights in cells]
            inputs: dict[str, list[Tensor | None]] = {
                "W": [cell.kernel for cell in stored],
                "R": [cell.recurrent for cell in stored],
                "B": [cell.bias for cell in stored if stack.has_bias],
                "P": [_peepholes(cell.peepholes, stack.dtype) for cell in cells if cell.peepholes],
            }
            self._stored[source] = cells, [self._joined(*entry) for entry in inputs.items()]
        return self._stored[source]

    def _joined(self, label: str, directions: Sequence[Tensor | None]) -> Value | None:
        rows = [tensor.reshape(1, *tensor.shape) for tensor in directions if tensor]
        if not rows:
            return None
        value = self.graph.weight(concatenate(rows) if rows[1:] else rows[0], label)
        self.graph.cell_weights.add(value.name)
        return value


def _plain_form(stack: Stack, dtype: DType) -> Stack:
    """The same stack as the reader describes it: each activation has one spelling."""
    cell, activation = stack.cell, own_activation(stack)
    if cell.startswith("rnn"):
        cell = "rnn_relu" if activation == "relu" else "rnn_tanh"
    variant = replace(
        stack.variant,
        activation=None if activation == "tanh" or cell == "rnn_relu" else activation,
        recurrent_activation="sigmoid" if "rnn" in cell else stack.variant.recurrent_activation,
    )
    shape = replace(stack.shape, cell=cell, proj_size=0)
    return replace(stack, shape=shape, variant=variant, dtype=dtype)


def _with_peepholes_settled(cells: list[CellWeights], stack: Stack) -> tuple[CellWeights, ...]:
    """A node has peepholes in all its directions or in none, and zeros count as none."""
    if not any(c.peepholes and c.peepholes.astype(stack.dtype).load().any() for c in cells):
        return tuple(replace(weights, peepholes=None) for weights in cells)
    zeros = Tensor.full((3, stack.shape.hidden_size), 0.0, stack.dtype)
    return tuple(replace(weights, peepholes=weights.peepholes or zeros) for weights in cells)


def _peepholes(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor.astype(dtype).derive(lambda rows: rows[PEEPHOLE_ORDER].ravel(), [tensor.size])


def _activations(stack: Stack) -> list[str]:
    gates, own = stack.variant.recurrent_activation, own_activation(stack)
    return {"lstm": [gates, own, own], "gru": [gates, own]}.get(stack.cell, [own])


def _attributes(stack: Stack, group: list[int]) -> dict[str, Any]:
    variant = stack.variant
    attributes: dict[str, Any] = {"hidden_size": stack.shape.hidden_size}
    if len(group) == 2 or stack.runs_backwards(group[0]):
        attributes["direction"] = "bidirectional" if len(group) == 2 else "reverse"
    if stack.cell == "gru":
        attributes["linear_before_reset"] = int(not variant.reset_before)
    if own_activation(stack) != "tanh" or variant.recurrent_activation != "sigmoid":
        known = ACTIVATIONS | {"hard_sigmoid": ("HardSigmoid", (variant.hard_sigmoid_slope, 0.5))}
        used = [known[name] for name in _activations(stack)] * len(group)
        attributes["activations"] = [name for name, _ in used]
        # Only the activations that take an alpha or a beta consume one.
        for position, key in enumerate(("activation_alpha", "activation_beta")):
            if values := [float(numbers[position]) for _, numbers in used if numbers[position:]]:
                attributes[key] = values
    return attributes


def _kept_where_empty(finals: list[Value], starts: States, lengths: Value) -> list[Value]:
    """After no step the state is the initial one, where onnxruntime gives zeros."""
    empty = shaping.unsqueeze(lengths.op("Equal", lengths.like(0)), 1)
    return [
        empty.op("Where", start, final) if start else final
        for final, start in zip(finals, starts, strict=False)
    ]
