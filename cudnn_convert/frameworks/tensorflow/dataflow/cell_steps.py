"""Translates a graph for the cell recogniser, and finds the steps that each weight is part of."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from cudnn_convert.frameworks.tensorflow.dataflow.constants import (
    SUMS,
    GraphWeights,
    scalar,
    slice_index,
    small_constant,
)
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, ExpandedGraph, Op, origin
from cudnn_convert.rnn.cells import terms
from cudnn_convert.rnn.cells.recogniser import CellStep, Recogniser
from cudnn_convert.rnn.cells.terms import Cut, Part, Term
from cudnn_convert.rnn.stack import GATES

_KINDS = {name.title(): name for name in (*terms.ACTIVATIONS, "minimum", "maximum")}
_KINDS |= dict.fromkeys(SUMS, "add") | {"Mul": "multiply", "RealDiv": "divide"}
_CUTS = {"Split": 1, "SplitV": 0, "StridedSlice": 0}
WITHIN_STEP = frozenset({*_KINDS, *_CUTS, "Relu6", "ClipByValue", "Identity", "Cast"})
_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3")
_BLOCKS = {"LSTMBlockCell": 0, "BlockLSTM": 1, "BlockLSTMV2": 1, "GRUBlockCell": -1}
"""How far each fused op's inputs are shifted against (x, c, h, w)."""
_MOST_OPS = 400


@dataclass(frozen=True)
class CellSettings:
    cell: str
    """lstm, gru or rnn"""
    activation: str = "tanh"
    gates: str = "sigmoid"
    slope: float = 0.2
    order: str = ""
    """The gates as they lie in the weights."""
    forget_bias: float = 0.0
    cell_clip: float | None = None
    reset_before: bool = False


@dataclass(frozen=True)
class StepOps:
    equations: CellSettings
    product: Op
    """The multiplication by the weight that was asked about, or the fused op."""
    output: Edge
    products: tuple[Op, ...] = ()
    keys: frozenset[str] = frozenset()
    """Every weight that takes part."""
    memory: tuple[Edge, Edge] | None = None
    """An LSTM's cell state, before and after."""

    @property
    def is_fused(self) -> bool:
        return len(self.products) <= 1

    @property
    def operands(self) -> tuple[Edge, Edge]:
        """The input and the state; one and the same unless the kernel is fused."""
        op = self.product
        if op.kind in _BLOCKS:
            first = max(_BLOCKS[op.kind], 0)
            return op.source(first), op.source(_BLOCKS[op.kind] + 2)
        joined = op.source(0).op
        if joined.kind in ("ConcatV2", "Concat") and len(joined.inputs) == 3:
            first = int(joined.kind == "Concat")
            return joined.source(first), joined.source(first + 1)
        return op.source(0), op.source(0)


class StepFinder:
    def __init__(self, graph: ExpandedGraph, weights: GraphWeights) -> None:
        self._weights = weights
        self.uses: dict[str, list[Op]] = {}
        """The forward multiplications by each weight."""
        self._steps: dict[str, list[StepOps]] = {}
        recogniser = Recogniser(self._term, _unmasked)
        self._readings = cache(lambda output: list(recogniser.steps(output)))
        for op in graph.ops:
            for key in self._multiplied(op):
                self.uses.setdefault(key, []).append(op)

    def of(self, key: str) -> list[StepOps]:
        """Those of the weight's uses that are steps of a standard cell."""
        if key not in self._steps:
            found = map(self._match, self.uses.get(key, []))
            self._steps[key] = [step for step in found if step]
        return self._steps[key]

    def _multiplied(self, op: Op) -> list[str]:
        if op.kind in _BLOCKS:
            return self._weights.roots(op.source(_BLOCKS[op.kind] + 3)) or []
        transposed = any(op.attribute(f"transpose_{side}", "b") for side in "ab")
        if op.kind not in _PRODUCTS or transposed:
            return []
        return self._weights.roots(op.source(1)) or []

    def _match(self, product: Op) -> StepOps | None:
        if product.kind in _BLOCKS:
            given = product.inputs[_BLOCKS[product.kind] + 3 :]
            if product.kind != "GRUBlockCell" and not product.attribute("use_peephole", "b"):
                given = [given[0], given[-1]]  # the kernel and the bias
            keys = frozenset(key for value in given for key in self._weights.roots(value) or ())
            return replace(_block_step(product), keys=keys)
        outputs = [(Edge(op), True) for op in _within_step(product)]
        for output, is_gated in [*outputs, (_plain_output(product), False)]:
            for found in self._readings(output):
                equations = found.equations
                is_fitting = product in found.products and is_gated == (len(equations.gates) > 1)
                # With no known activation after it, a plain cell's sum must be the output itself.
                is_bare = not is_gated and equations.variant.activation == "linear"
                if is_bare and not all(map(_hands_on, output.op.consumers)):
                    continue
                if is_fitting and not equations.projection and (settings := _settings(found)):
                    roots = (self._weights.roots(value) or () for value in equations.weights)
                    memory = (found.previous[1], found.states[1]) if found.states[1:] else None
                    keys = frozenset(key for names in roots for key in names)
                    return StepOps(settings, product, output, found.products, keys, memory)
        return None

    def _term(self, value: Edge) -> Term:
        op = value.op
        inputs = tuple(map(_uncast, op.inputs))
        if op.kind in _KINDS or op.kind == "Sub":
            return Term(_KINDS.get(op.kind, "subtract"), inputs)
        if op.kind in _PRODUCTS and self._multiplied(op):
            return terms.linear(inputs[0], Part(inputs[1], transposed=True), node=op)
        if (number := 1 if op.kind == "OnesLike" else scalar(value)) is not None:
            is_single = op.attribute("dtype", "type") == 1
            return terms.number(_as_written(number) if is_single else number)
        if self._weights.roots(value):
            return terms.vector(value)
        if op.kind == "Relu6" and inputs:
            return terms.clip(inputs[0], terms.number(0), terms.number(6))
        if op.kind == "ClipByValue" and len(inputs) == 3:
            return terms.clip(*inputs)
        if op.kind in ("ConcatV2", "Concat") and len(inputs) == 3:
            return Term("join", inputs[:2] if op.kind == "ConcatV2" else inputs[1:])
        if cut := _cut(value):
            return Term("slice", (inputs[_CUTS[op.kind]],), cut=cut)
        return Term()


def _settings(step: CellStep) -> CellSettings | None:
    """None unless the weights can be read as those of TensorFlow's or Keras's cells."""
    equations, variant = step.equations, step.equations.variant
    gates = dict(zip(GATES[equations.cell], equations.gates, strict=True))
    forget_gate = gates.get("f")
    biases = (*forget_gate.bw, *forget_gate.br) if forget_gate else ()
    numbers = [part for part in biases if part.weight is None]
    altered = [part for part in equations.parts if part.weight is None or part.scale != 1]
    if len(altered) > len(numbers) or any(gate.r.half == 0 for gate in equations.gates):
        return None
    ordered = [name for name in gates if name not in "nh"]
    order = "".join(sorted(ordered, key=lambda name: _position(gates[name].r)))
    if order != "".join(sorted(ordered, key=lambda name: _position(gates[name].w))):
        return None
    places = {(gate.r.weight, gate.r.cuts) for gate in equations.gates}
    activation = variant.activation or ("relu" if equations.cell == "rnn_relu" else "tanh")
    # With one activation for both, the input gate and the candidate can change places.
    is_swapped = activation == variant.recurrent_activation and order.find("g") < order.find("i")
    if is_swapped or len(places) < len(gates):
        return None
    return CellSettings(
        equations.cell.partition("_")[0],
        activation,
        variant.recurrent_activation,
        variant.hard_sigmoid_slope,
        order,
        float(sum(part.scale for part in numbers)),
        variant.cell_clip,
        variant.reset_before,
    )


def _plain_output(product: Op) -> Edge:
    """The activation of the sum that the product goes into, or else that sum."""
    op = product
    for _ in range(8):
        following = [user for user in op.consumers if user.kind in (*SUMS, "Cast", "Identity")]
        if len(following) != 1:
            break
        op = following[0]
    return _uncast(Edge(next((user for user in op.consumers if user.kind in WITHIN_STEP), op)))


def _as_written(number: float) -> float:
    """float32's 0.1 is reported as 0.1."""
    return float(str(np.float32(number)))


def _hands_on(op: Op) -> bool:
    kinds = ("Identity", "NextIteration", "Select", "Tensor", "Pack", "Concat", "Shape", "Stack")
    return op.kind.startswith((*kinds, "LoopVariable", "Exit", "MatMul"))


def _block_step(op: Op) -> StepOps:
    if op.kind == "GRUBlockCell":
        return StepOps(CellSettings("gru", order="rz", reset_before=True), op, Edge(op, 3))
    second = op.kind == "BlockLSTMV2"
    clip = op.attribute("cell_clip", "f", 0.0 if second else 3.0)
    equations = CellSettings(
        "lstm",
        order="ifgo" if second else "igfo",
        forget_bias=_as_written(op.attribute("forget_bias", "f", float(not second))),
        cell_clip=clip if clip > 0 else None,
    )
    return StepOps(
        equations, op, Edge(op, 6), memory=(op.source(_BLOCKS[op.kind] + 1), Edge(op, 1))
    )


def _within_step(product: Op) -> Iterator[Op]:
    seen, pending = {product}, deque([product])
    while pending and len(seen) < _MOST_OPS:
        for op in pending.popleft().consumers:
            if (op.kind in WITHIN_STEP or op.kind == "Sub") and op not in seen:
                seen.add(op)
                pending.append(op)
                yield op


def _uncast(value: Edge) -> Edge:
    """Also looks through a cast, which mixed precision puts anywhere."""
    value = origin(value)
    return value.op.source(0) if value.op.kind == "Cast" else value


def _unmasked(value: Edge) -> Edge:
    """Keras gives each gate a dropout mask of its own, which is all ones in inference."""
    for _ in range(8):
        if value.op.kind != "Mul" or scalar(value.op.source(1)) is not None:
            break
        value = _uncast(value.op.source(0))
    return value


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


def _position(matrix: Part) -> list[int]:
    """Orders the gates by their columns. A graph may cut the weight, or the product, or both."""
    return [cut.start for cut in (_cut(matrix.weight) or Cut(0), *matrix.cuts)]
