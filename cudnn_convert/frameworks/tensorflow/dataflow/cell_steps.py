"""Translates a graph's ops into the terms of the shared cell recogniser, and finds each step."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.dataflow.constants import (
    scalar,
    slice_index,
    small_constant,
)
from cudnn_convert.frameworks.tensorflow.dataflow.ops import CONCATS, SUMS, Edge, Op, concat_inputs
from cudnn_convert.frameworks.tensorflow.dataflow.sources import before_dropout_mask
from cudnn_convert.frameworks.tensorflow.dataflow.weights import GraphWeights
from cudnn_convert.frameworks.tensorflow.file.library import FLOAT32
from cudnn_convert.rnn.cells import terms
from cudnn_convert.rnn.cells.equations import Equations, Gate
from cudnn_convert.rnn.cells.recogniser import CellStep, Recogniser
from cudnn_convert.rnn.cells.terms import Cut, Part, Term
from cudnn_convert.rnn.stack import Variant

_KINDS = {name.title(): name for name in (*terms.ACTIVATIONS, "minimum", "maximum")}
_KINDS |= dict.fromkeys(SUMS, "add") | {"Sub": "subtract", "Mul": "multiply", "RealDiv": "divide"}
_CUT_INPUT = {"Split": 1, "SplitV": 0, "StridedSlice": 0}
_ARITHMETIC = frozenset({*_KINDS, "Relu6", "ClipByValue"})
WITHIN_STEP = frozenset({*_ARITHMETIC, *_CUT_INPUT, "Identity", "Cast"})
_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3")
_KERNEL_OF_BLOCK = {"LSTMBlockCell": 3, "BlockLSTM": 4, "BlockLSTMV2": 4, "GRUBlockCell": 2}
"""The ops that compute a whole cell, and which of their inputs is the first weight."""
_MOST_OPS = 400


class StepFinder:
    """In its steps, values are edges, products are ops, and weights are tensors."""

    def __init__(self, ops: Iterable[Op], weights: GraphWeights) -> None:
        self._weights = weights
        self.products = {op: keys for op in ops if (keys := self._multiplied_keys(op))}
        """The ops that multiply by weights, and the keys of those weights."""
        self.keys: dict[Tensor, list[str]] = {}
        """The stored tensors that each weight in a step is made from."""
        self._recogniser = Recogniser(self._term)
        self._gated = cache(lambda output: list(self._recogniser.gated_steps(output)))
        self._products_of: dict[Edge, list[Op]] = {}
        for op in self.products:
            self._products_of.setdefault(before_dropout_mask(op.inputs[0]), []).append(op)

    def readings(self, product: Op) -> list[CellStep]:
        """Each way to read the step that this product is a part of."""
        if product.kind in _KERNEL_OF_BLOCK:
            return self._block_step(product)
        for output in _within_step(product):
            if found := [step for step in self._gated(output) if product in step.products]:
                projections = map(Edge, self._products_of.get(output, ()))
                return found + [step for y in projections for step in self._gated(y)]
        plain = (s for y in _within_step(product) for s in self._recogniser.plain_steps(y))
        return [step for step in plain if product in step.products]

    def _multiplied_keys(self, op: Op) -> list[str] | None:
        if op.kind in _KERNEL_OF_BLOCK:
            return self._weights.roots(op.source(_KERNEL_OF_BLOCK[op.kind]))
        if op.kind not in _PRODUCTS:
            return None
        transposes_x = op.attribute("transpose_a", "b") or op.attribute("adj_x", "b")
        is_gradient = transposes_weight(op) and "grad" in op.name
        return None if transposes_x or is_gradient else self._weights.roots(op.source(1))

    def _weight(self, value: Edge) -> Tensor | None:
        tensor = self._weights.fold(value)
        if tensor and tensor not in self.keys:
            self.keys[tensor] = self._weights.roots(value) or []
        return tensor

    def _term(self, value: Edge) -> Term:
        op = value.op
        inputs = tuple(map(before_dropout_mask, op.inputs))
        if op.kind in _KINDS:
            return Term(_KINDS[op.kind], inputs)
        if op.kind in _PRODUCTS and op in self.products and (matrix := self._weight(op.inputs[1])):
            part = Part(matrix, transposed=not transposes_weight(op))
            return terms.linear(inputs[0], part, node=op)
        if op.kind == "OnesLike":
            return terms.number(1)
        if (number := scalar(value)) is not None:
            is_single = op.attribute("dtype", "type") == FLOAT32
            return terms.number(_as_written(number) if is_single else number)
        if self._weights.roots(value) and (vector := self._weight(value)):
            return terms.vector(vector)
        if op.kind == "Relu6":
            return terms.clip(inputs[0], terms.number(0), terms.number(6))
        if op.kind == "ClipByValue":
            return terms.clip(*inputs)
        if op.kind in CONCATS:
            parts, axis = concat_inputs(op)
            if scalar(axis) in (1, -1):
                return Term("join", tuple(map(before_dropout_mask, parts)))
        if cut := _cut(value):
            return Term("slice", (inputs[_CUT_INPUT[op.kind]],), cut=cut)
        return Term()

    def _block_step(self, op: Op) -> list[CellStep]:
        """The inputs of such an op end with x, its states (c before h) and its weights."""
        first = _KERNEL_OF_BLOCK[op.kind]
        given = op.inputs[first:]
        if op.kind != "GRUBlockCell" and not op.attribute("use_peephole", "b"):
            given = [given[0], given[-1]]
        weights = [tensor for tensor in map(self._weight, given) if tensor]
        if len(weights) < len(given):
            return []
        if op.kind == "GRUBlockCell":
            x, h = op.source(0), op.source(1)
            return [CellStep(_block_gru(*weights), x, (h,), (Edge(op, 3),), (op,))]
        x, c, h = map(op.source, range(first - 3, first))
        return [CellStep(_block_lstm(op, weights), x, (h, c), (Edge(op, 6), Edge(op, 1)), (op,))]


def transposes_weight(product: Op) -> bool:
    return bool(product.attribute("transpose_b", "b") or product.attribute("adj_y", "b"))


def _block_gate(kernel: Tensor, bias: Tensor, place: int, count: int) -> Gate:
    cuts = (Cut(place, parts=count),)
    w, r = (Part(kernel, transposed=True, cuts=cuts, half=half) for half in (0, 1))
    return Gate(w, r, (Part(bias, cuts=cuts),))


def _block_gru(gates: Tensor, candidate: Tensor, gate_bias: Tensor, bias: Tensor) -> Equations:
    r, z = (_block_gate(gates, gate_bias, place, 2) for place in (0, 1))
    return Equations("gru", Variant(reset_before=True), (r, z, _block_gate(candidate, bias, 0, 1)))


def _block_lstm(op: Op, weights: list[Tensor]) -> Equations:
    kernel, *peepholes, bias = weights
    order, forget_bias, clip = "igfo", 1.0, 3.0  # the defaults of its attributes
    if op.kind == "BlockLSTMV2":
        order, forget_bias, clip = "ifgo", 0.0, 0.0
    gates = {name: _block_gate(kernel, bias, order.index(name), 4) for name in "ifgo"}
    for name, peephole in zip("ifo", peepholes, strict=False):
        gates[name] = gates[name]._replace(peephole=(Part(peephole),))
    if forget_bias := op.attribute("forget_bias", "f", forget_bias):
        gates["f"] = gates["f"]._replace(br=(Part(None, _as_written(forget_bias)),))
    clip = op.attribute("cell_clip", "f", clip)
    return Equations("lstm", Variant(cell_clip=clip if clip > 0 else None), tuple(gates.values()))


def _within_step(product: Op) -> Iterator[Edge]:
    """What is computed from a product before any further product, nearest first."""
    seen, pending = {product}, deque([product])
    while pending and len(seen) < _MOST_OPS:
        for op in pending.popleft().consumers:
            if op.kind in WITHIN_STEP and op not in seen:
                seen.add(op)
                pending.append(op)
                if op.kind in _ARITHMETIC:
                    yield Edge(op)


def _as_written(number: float) -> float:
    """float32's 0.1 is reported as 0.1."""
    return float(str(np.float32(number)))


def _cut(value: Edge) -> Cut | None:
    """Which columns of its input the value is."""
    op, port = value
    if op.kind == "Split" and scalar(op.source(0)) in (1, -1):
        return Cut(port, parts=op.attribute("num_split", "i", 1))
    if op.kind == "SplitV" and scalar(op.source(2)) in (1, -1):
        sizes = small_constant(op.source(1))
        if isinstance(sizes, list) and port < len(sizes) and min(sizes[:-1], default=0) >= 0:
            return Cut(sum(sizes[:port]), sum(sizes[: port + 1]) if sizes[port] >= 0 else None)
    if op.kind == "StridedSlice" and len(index := slice_index(op)) == 2:
        rows, columns = index
        takes_all_rows = rows in (..., slice(None, None, 1), slice(0, None, 1))
        if takes_all_rows and isinstance(columns, slice) and columns.step == 1:
            return Cut(columns.start or 0, columns.stop)
    return None
