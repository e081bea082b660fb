"""The ops that compute one step of a cell, for a use that is no plain run over a sequence."""

from __future__ import annotations

from cudnn_convert.frameworks.tensorflow.model.call import Handler, Item, OpCall
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import Value


def _gates(at: OpCall, x: Value, h: Value, kernel: int, bias: int, count: int) -> list[Value]:
    total = shaping.concat([x, h], 1).op("MatMul", at.value(kernel)) + at.value(bias)
    size = (total.shape[1] or 0) // count
    return [shaping.cut(total, 1, gate * size, (gate + 1) * size) for gate in range(count)]


def _lstm(at: OpCall) -> Item:
    x, c, h = map(at.value, range(3))
    i, g, f, o = _gates(at, x, h, 3, 7, 4)
    has_peepholes, clip = at.attribute("use_peephole"), at.attribute("cell_clip")
    if has_peepholes:
        i, f = i + c * at.value(4), f + c * at.value(5)
    i, f, g = i.op("Sigmoid"), (f + at.attribute("forget_bias")).op("Sigmoid"), g.op("Tanh")
    c = i * g + f * c
    c = functional.clip(c, -clip, clip) if clip > 0 else c
    o = (o + c * at.value(6) if has_peepholes else o).op("Sigmoid")
    return (i, c, f, o, g, c.op("Tanh"), o * c.op("Tanh"))[at.port]


def _gru(at: OpCall) -> Item:
    x, h = at.value(0), at.value(1)
    r, z = (gate.op("Sigmoid") for gate in _gates(at, x, h, 2, 4, 2))
    candidate = _gates(at, x, r * h, 3, 5, 1)[0].op("Tanh")
    return (r, z, candidate, z * h + (1 - z) * candidate)[at.port]


HANDLERS: dict[str, Handler] = {"LSTMBlockCell": _lstm, "GRUBlockCell": _gru}
