"""The expansion of a stack as LSTM, GRU and RNN primitives, one per layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import RecurrentInputs, Value
from cudnn_convert.graph.onnx_cells import ACTIVATIONS, LAYOUT, PEEPHOLE_ORDER
from cudnn_convert.graph.tracing import Graph
from cudnn_convert.rnn.layout import apply_layout
from cudnn_convert.rnn.stack import CellWeights, Stack

States = Sequence[Value | None]


def obstacles(stack: Stack) -> list[str]:
    """What these primitives cannot express, as noun phrases."""
    variant = stack.variant
    found = [f"the activation {name}" for name in _activations(stack) if name not in ACTIVATIONS]
    if variant.cell_clip is not None:
        found.append(f"a cell state clipped at {variant.cell_clip:g}")
    return [*dict.fromkeys(found), *variant.opaque]


def native_stack(stack: Stack, inputs: RecurrentInputs) -> list[Value]:
    """For time-major input. Gives y, each final h and each final c.

    A projection is folded into the recurrent matrix, so such a stack takes no initial h.
    """
    shape, x = stack.shape, inputs.x
    lengths = inputs.lengths and inputs.lengths.cast(np.dtype(np.int32))
    # A node's direction 0 always runs forwards.
    directions = list(range(shape.directions))
    groups = [[direction] for direction in directions] if stack.go_backwards else [directions]
    h: list[Value] = []
    c: list[Value] = []
    for index, layer in enumerate(stack.layers):
        halves = []
        for group in groups:
            places = [index * shape.directions + direction for direction in group]
            starts = [
                _start(x, [given[place] for place in places] if given else [], stack)
                for given in (inputs.h, inputs.c)
            ]
            y, *finals = _node(stack, index, group, x, lengths, starts)
            if lengths:
                finals = _kept_where_empty(finals, starts, lengths)
            for row, direction in enumerate(group):
                half, last = _direction(y, 1, row), _direction(finals[0], 0, row)
                if projection := layer[direction].projection:
                    matrix = x.graph.weight(projection.transpose(), "projection")
                    half, last = half.op("MatMul", matrix), last.op("MatMul", matrix)
                halves.append(half)
                h.append(last)
                c += [_direction(final, 0, row) for final in finals[1:]]
        x = shaping.concat(halves, 2)
    return [x, *h, *c]


def _direction(x: Value, axis: int, row: int) -> Value:
    """Dropping an axis of size 1 copies nothing."""
    return shaping.squeeze(x, axis) if x.shape[axis] == 1 else shaping.select(x, axis, row)


def _start(x: Value, states: States, stack: Stack) -> Value | None:
    """Initial states as a node takes them: (directions, batch, hidden)."""
    if not any(states):
        return None
    shape = [1, shaping.sizes(x)[1], stack.shape.hidden_size]
    return shaping.concat([shaping.expand(state or x.like(0), shape) for state in states], 0)


def _node(
    stack: Stack, index: int, group: list[int], x: Value, lengths: Value | None, starts: States
) -> list[Value]:
    graph, stack = x.graph, _plain_form(stack, x.graph.dtype)
    kind = {"lstm": "LSTM", "gru": "GRU"}.get(stack.cell, "RNN")
    name = f"{stack.name}/layer{index}" if stack.shape.num_layers > 1 else stack.name
    name = graph.node_name(name)
    source = tuple(stack.layers[index][direction] for direction in group)
    if source not in graph.shared:
        graph.shared[source] = _weights(graph, stack, source)
    cells, (w, r, b, p) = graph.shared[source]
    inputs = (x, w, r, b, lengths, *starts, p)
    held, attributes = replace(stack, layers=(cells,)), _attributes(stack, group)
    return graph.multi(kind, 1 + stack.state_count, *inputs, name=name, stack=held, **attributes)


def _weights(
    graph: Graph, stack: Stack, source: tuple[CellWeights, ...]
) -> tuple[tuple[CellWeights, ...], list[Value | None]]:
    """The cells as a node holds them, and its inputs W, R, B and P."""
    cells = _with_uniform_peepholes([weights.folded() for weights in source], stack)
    stored = [apply_layout(LAYOUT, stack, weights) for weights in cells]
    inputs: dict[str, list[Tensor | None]] = {
        "W": [cell.kernel for cell in stored],
        "R": [cell.recurrent for cell in stored],
        "B": [cell.bias for cell in stored if stack.has_bias],
        "P": [_peepholes(cell.peepholes, stack.dtype) for cell in cells if cell.peepholes],
    }
    return cells, [_joined(graph, label, directions) for label, directions in inputs.items()]


def _joined(graph: Graph, label: str, directions: Sequence[Tensor | None]) -> Value | None:
    rows = [tensor.reshape(1, *tensor.shape) for tensor in directions if tensor]
    if not rows:
        return None
    return graph.weight(concatenate(rows) if rows[1:] else rows[0], label)


def _plain_form(stack: Stack, dtype: DType) -> Stack:
    """The same stack as the reader describes it: each activation has one spelling."""
    cell, activation = stack.cell, stack.activation
    if cell.startswith("rnn"):
        cell = "rnn_relu" if activation == "relu" else "rnn_tanh"
    variant = replace(
        stack.variant,
        activation=None if activation == "tanh" or cell == "rnn_relu" else activation,
        recurrent_activation="sigmoid" if "rnn" in cell else stack.variant.recurrent_activation,
    )
    shape = replace(stack.shape, cell=cell, proj_size=0)
    return replace(stack, shape=shape, variant=variant, dtype=dtype)


def _with_uniform_peepholes(cells: list[CellWeights], stack: Stack) -> tuple[CellWeights, ...]:
    """A node has peepholes in all its directions or in none, and zeros count as none."""
    if not any(c.peepholes and c.peepholes.astype(stack.dtype).load().any() for c in cells):
        return tuple(replace(weights, peepholes=None) for weights in cells)
    zeros = Tensor.full((3, stack.shape.hidden_size), 0.0, stack.dtype)
    return tuple(replace(weights, peepholes=weights.peepholes or zeros) for weights in cells)


def _peepholes(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor.astype(dtype).derive(lambda rows: rows[PEEPHOLE_ORDER].ravel(), [tensor.size])


def _activations(stack: Stack) -> list[str]:
    gates, own = stack.variant.recurrent_activation, stack.activation
    return {"lstm": [gates, own, own], "gru": [gates, own]}.get(stack.cell, [own])


def _attributes(stack: Stack, group: list[int]) -> dict[str, Any]:
    variant = stack.variant
    attributes: dict[str, Any] = {"hidden_size": stack.shape.hidden_size}
    if len(group) == 2 or stack.runs_backwards(group[0]):
        attributes["direction"] = "bidirectional" if len(group) == 2 else "reverse"
    if stack.cell == "gru":
        attributes["linear_before_reset"] = int(not variant.reset_before)
    if stack.activation != "tanh" or variant.recurrent_activation != "sigmoid":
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
