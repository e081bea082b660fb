"""The ops that compute one step of a cell, for a use that is no plain run over a sequence."""

from __future__ import annotations

from cudnn_convert.frameworks.tensorflow.model.op_call import Handler, Item, OpCall
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.loops import scan
from cudnn_convert.graph.nodes import Value


def _gates(x: Value, h: Value, kernel: Value, bias: Value, count: int) -> list[Value]:
    total = shaping.concat([x, h], 1).op("MatMul", kernel) + bias
    size = (total.shape[1] or 0) // count
    return [shaping.cut(total, 1, gate * size, (gate + 1) * size) for gate in range(count)]


def _lstm_step(at: OpCall, x: Value, c: Value, h: Value, weights: list[Value]) -> list[Value]:
    """All seven outputs of the op."""
    kernel, *peepholes, bias = weights
    i, g, f, o = _gates(x, h, kernel, bias, 4)
    if at.op.kind == "BlockLSTMV2":
        g, f = f, g
    has_peepholes, clip = at.attribute("use_peephole"), at.attribute("cell_clip")
    if has_peepholes:
        i, f = i + c * peepholes[0], f + c * peepholes[1]
    f += at.attribute("forget_bias") or 0
    i, f, g = i.op("Sigmoid"), f.op("Sigmoid"), g.op("Tanh")
    c = i * g + f * c
    c = functional.clip(c, -clip, clip) if clip > 0 else c
    o = (o + c * peepholes[2] if has_peepholes else o).op("Sigmoid")
    return [i, c, f, o, g, c.op("Tanh"), o * c.op("Tanh")]


def _lstm(at: OpCall) -> Item:
    x, c, h, *weights = map(at.value, range(8))
    return _lstm_step(at, x, c, h, weights)[at.port]


def block_sequence(at: OpCall) -> Value:
    """An output of BlockLSTM that no recurrent layer gives, such as c at every step."""
    count, x, c, h, *weights = map(at.value, range(9))

    def step(states: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        results = _lstm_step(at, items[0], states[0], states[1], weights)
        return [results[1], results[6]], [results[at.port]]

    (y,) = scan(step, [c, h], [x])[1]
    y = y.op("Identity", dims=[*x.dims[:2], c.dims[1]])
    return functional.positions(y, 0).op("Less", count).op("Where", y, y.like(0))


def _gru(at: OpCall) -> Item:
    x, h, gate_kernel, kernel, gate_bias, bias = map(at.value, range(6))
    r, z = (gate.op("Sigmoid") for gate in _gates(x, h, gate_kernel, gate_bias, 2))
    candidate = _gates(x, r * h, kernel, bias, 1)[0].op("Tanh")
    return (r, z, candidate, z * h + (1 - z) * candidate)[at.port]


HANDLERS: dict[str, Handler] = {"LSTMBlockCell": _lstm, "GRUBlockCell": _gru}
