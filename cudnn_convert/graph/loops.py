"""Recurrences that no native node computes, as Scan nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from onnx import helper

from cudnn_convert.frameworks.onnx.write.saving import graph_proto, live_nodes
from cudnn_convert.graph import functional as layers
from cudnn_convert.graph import shaping
from cudnn_convert.graph.native import Recurrence, States, own_activation
from cudnn_convert.graph.tracing import INT64, Misfit, Value
from cudnn_convert.rnn.stack import CellWeights, Stack

Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]
"""From the states and one step of each sequence, to the new states and that step's outputs."""


def scan(
    step: Step, states: Sequence[Value], sequences: Sequence[Value], backwards: bool = False
) -> tuple[list[Value], list[Value]]:
    """Loops along axis 0; gives the final states and the outputs, where t belongs to input t.

    States need their full shape. `step` may use values from outside, but its own stay inside.
    """
    graph = sequences[0].graph
    before = [graph.fresh("state", state.dtype, state.dims) for state in states]
    items = [graph.fresh("step", x.dtype, x.dims[1:]) for x in sequences]
    outer, graph.nodes = graph.nodes, []
    try:
        after, outputs = step(before, items)
        results = [value.op("Identity") for value in (*after, *outputs)]
        nodes = live_nodes(graph.nodes, {value.name for value in results})
    finally:
        graph.nodes = outer
    for old, new in zip(before, after, strict=True):
        pairs = zip(old.shape, new.shape, strict=False)
        if old.rank != new.rank or any(a and b and a != b for a, b in pairs):
            raise Misfit(f"a step turns a state of shape {old} into {new}")
    finals = [graph.fresh("final", state.dtype, state.dims) for state in states]
    stacked = [graph.fresh("Scan", y.dtype, (sequences[0].dims[0], *y.dims)) for y in outputs]
    node = helper.make_node(
        "Scan",
        [value.name for value in (*states, *sequences)],
        [value.name for value in (*finals, *stacked)],
        body=graph_proto(graph.unique("step"), nodes, [*before, *items], results),
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(backwards)] * len(sequences),
        scan_output_directions=[int(backwards)] * len(outputs) or None,
    )
    graph.nodes.append(node)
    return finals, stacked


def stepwise(
    stack: Stack,
    x: Value,
    initial_h: States,
    initial_c: States,
    lengths: Value | None,
    reset: Value | None,
    activations: layers.Activations,
) -> Recurrence:
    """`Builder.stack` for time-major input, from elementary nodes."""
    shape = stack.shape
    flags = {"reset": reset} if reset else {}
    if lengths:
        flags["live"] = layers.positions(x, 0, 2).op("Less", lengths.cast(INT64))
    batch = shaping.sizes(x)[1]
    wanted = [(initial_h, shape.state_size), (initial_c, shape.hidden_size)]
    h: list[Value] = []
    c: list[Value] = []
    for layer in stack.layers:
        halves = []
        for direction, weights in enumerate(layer):
            states = [
                shaping.expand((given[len(h)] if given else None) or x.like(0), [batch, size])
                for given, size in wanted[: 1 + (stack.cell == "lstm")]
            ]
            sequences = [layers.dense(x, weights.w, weights.bw)]
            sequences += [shaping.unsqueeze(flag, 2) for flag in flags.values()]
            cell = functools.partial(_cell, stack, weights, activations)
            step = functools.partial(_step, cell, list(flags))
            finals, outputs = scan(step, states, sequences, stack.runs_backwards(direction))
            halves += outputs
            h.append(finals[0])
            c += finals[1:]
        x = shaping.concat(halves, 2)
    return Recurrence(x, h, c)


def _step(
    cell: Callable[[Value, list[Value]], list[Value]],
    names: list[str],
    states: list[Value],
    items: list[Value],
) -> tuple[list[Value], list[Value]]:
    driven, flags = items[0], dict(zip(names, items[1:], strict=True))
    new = cell(driven, states)
    zero = driven.like(0)
    if reset := flags.get("reset"):
        new = [reset.op("Where", zero, state) for state in new]
    if live := flags.get("live"):
        kept = [live.op("Where", *pair) for pair in zip(new, states, strict=True)]
        return kept, [live.op("Where", new[0], zero)]
    return new, new[:1]


def _cell(
    stack: Stack,
    weights: CellWeights,
    activations: layers.Activations,
    driven: Value,
    states: list[Value],
) -> list[Value]:
    variant, size, h = stack.variant, stack.shape.hidden_size, states[0]

    def act(x: Value, name: str = own_activation(stack)) -> Value:
        if name == "hard_sigmoid":
            return x.op("HardSigmoid", alpha=variant.hard_sigmoid_slope, beta=0.5)
        return activations[name](x) if name in activations else layers.activation(x, name)

    def gate(x: Value) -> Value:
        return act(x, variant.recurrent_activation)

    def blocks(x: Value) -> list[Value]:
        return [shaping.cut(x, 1, at, at + size) for at in range(0, stack.shape.gate_rows, size)]

    fed_back = layers.dense(h, weights.r, weights.br)
    if stack.cell == "gru":
        r, z, _ = map(gate, blocks(driven + fed_back))
        if variant.reset_before:
            recurrent = blocks(layers.dense(r * h, weights.r, weights.br))[2]
        else:
            recurrent = r * blocks(fed_back)[2]
        return [(1 - z) * act(blocks(driven)[2] + recurrent) + z * h]
    if stack.cell != "lstm":
        return [act(driven + fed_back)]
    (i, f, g, o), c = blocks(driven + fed_back), states[1]
    peepholes = weights.peepholes and [weights.peepholes.slice(k, k + 1) for k in range(3)]
    if peepholes:
        i, f = i + c * peepholes[0], f + c * peepholes[1]
    c = gate(f) * c + gate(i) * act(g)
    if variant.cell_clip is not None:
        c = layers.clip(c, -variant.cell_clip, variant.cell_clip)
    h = gate(o + c * peepholes[2] if peepholes else o) * act(c)
    return [layers.dense(h, weights.projection) if weights.projection else h, c]
