"""The expansion of a stack that ONNX's recurrent nodes cannot express: a loop over its steps."""

from __future__ import annotations

import functools

from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.layers import Recurrent
from cudnn_convert.graph.loops import scan
from cudnn_convert.graph.nodes import INT64, RecurrentInputs, Value
from cudnn_convert.rnn.stack import CellWeights


def stepwise_stack(layer: Recurrent, inputs: RecurrentInputs) -> list[Value]:
    """For time-major input. Gives y, each final h and each final c."""
    stack, shape, x = layer.stack, layer.stack.shape, inputs.x
    flags = {"reset": inputs.reset} if inputs.reset else {}
    if inputs.lengths:
        flags["live"] = functional.positions(x, 0, 2).op("Less", inputs.lengths.cast(INT64))
    batch = shaping.sizes(x)[1]
    initial = [(inputs.h, shape.state_size), (inputs.c, shape.hidden_size)][: stack.state_count]
    h: list[Value] = []
    c: list[Value] = []
    for row in stack.layers:
        halves = []
        for direction, weights in enumerate(row):
            states = [
                shaping.expand(given[len(h)] or x.like(0), [batch, size]) for given, size in initial
            ]
            sequences = [functional.dense(x, weights.w, weights.bw)]
            sequences += [shaping.unsqueeze(flag, 2) for flag in flags.values()]
            step = functools.partial(_step, layer, weights, list(flags))
            finals, outputs = scan(step, states, sequences, stack.runs_backwards(direction))
            halves += outputs
            h.append(finals[0])
            c += finals[1:]
        x = shaping.concat(halves, 2)
    return [x, *h, *c]


def _step(
    layer: Recurrent,
    weights: CellWeights,
    names: list[str],
    states: list[Value],
    items: list[Value],
) -> tuple[list[Value], list[Value]]:
    driven, flags = items[0], dict(zip(names, items[1:], strict=True))
    new = _cell(layer, weights, driven, states)
    zero = driven.like(0)
    if reset := flags.get("reset"):
        new = [reset.op("Where", zero, state) for state in new]
    if live := flags.get("live"):
        kept = [live.op("Where", *pair) for pair in zip(new, states, strict=True)]
        return kept, [live.op("Where", new[0], zero)]
    return new, new[:1]


def _cell(
    layer: Recurrent, weights: CellWeights, driven: Value, states: list[Value]
) -> list[Value]:
    """One step. `driven` is the input's part of the gates."""
    stack = layer.stack
    variant, size, h = stack.variant, stack.shape.hidden_size, states[0]

    def act(x: Value, name: str = stack.activation) -> Value:
        if name == "hard_sigmoid":
            return x.op("HardSigmoid", alpha=variant.hard_sigmoid_slope, beta=0.5)
        own = layer.activations.get(name)
        return own(x) if own else functional.activation(x, name)

    def gate(x: Value) -> Value:
        return act(x, variant.recurrent_activation)

    def blocks(x: Value) -> list[Value]:
        return [shaping.cut(x, 1, at, at + size) for at in range(0, stack.shape.gate_rows, size)]

    fed_back = functional.dense(h, weights.r, weights.br)
    if stack.cell == "gru":
        r, z, _ = map(gate, blocks(driven + fed_back))
        if variant.reset_before:
            recurrent = blocks(functional.dense(r * h, weights.r, weights.br))[2]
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
        c = functional.clip(c, -variant.cell_clip, variant.cell_clip)
    h = gate(o + c * peepholes[2] if peepholes else o) * act(c)
    return [functional.dense(h, weights.projection) if weights.projection else h, c]
