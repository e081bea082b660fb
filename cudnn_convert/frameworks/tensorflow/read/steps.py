"""Reads a CPU cell's equations off the graph, by following edges: names differ by version.

A step is matched from its output back to the products with its weights. Whatever else takes part
makes the match fail, so nothing that changes the result goes unnoticed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from cudnn_convert.frameworks.tensorflow.read.graph import Graph, Op, Value, origin
from cudnn_convert.frameworks.tensorflow.read.values import SUMS, Weights, scalar, small_constant

_UNARY = {k: k.lower() for k in ("Sigmoid", "Tanh", "Relu", "Elu", "Selu", "Softsign", "Softplus")}
_CUTS = {"Split": 1, "SplitV": 0, "StridedSlice": 0}
WITHIN_STEP = frozenset(
    {*SUMS, *_UNARY, *_CUTS, "Mul", "RealDiv", "Relu6", "Minimum", "Maximum", "ClipByValue"}
    | {"Identity", "Cast"}
)
_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3")
_BLOCKS = {"LSTMBlockCell": 0, "BlockLSTM": 1, "BlockLSTMV2": 1, "GRUBlockCell": -1}
"""How far each fused op's inputs are shifted against (x, c, h, w)."""
_MOST_OPS = 400


@dataclass(frozen=True)
class Equations:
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
class Step:
    equations: Equations
    product: Op
    """The multiplication by the weight that was asked about, or the fused op."""
    output: Value
    products: tuple[Op, ...] = ()
    keys: frozenset[str] = frozenset()
    """Every weight that takes part."""
    memory: tuple[Value, Value] | None = None
    """An LSTM's cell state, before and after."""

    @property
    def is_fused(self) -> bool:
        return len(self.products) <= 1

    @property
    def operands(self) -> tuple[Value, Value]:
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


@dataclass
class _Sum:
    """The terms of a gate before its activation."""

    products: list[Op] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)
    constant: float = 0.0
    scaled: list[tuple[Value, Value]] = field(default_factory=list)
    position: int = 0
    """Orders the gates by the columns that they take."""


class _Mismatch(Exception):
    pass


class Steps:
    def __init__(self, graph: Graph, weights: Weights) -> None:
        self._weights = weights
        self.uses: dict[str, list[Op]] = {}
        """The forward multiplications by each weight."""
        self._steps: dict[str, list[Step]] = {}
        for op in graph.ops:
            for key in self._multiplied(op):
                self.uses.setdefault(key, []).append(op)

    def of(self, key: str) -> list[Step]:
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

    def _match(self, product: Op) -> Step | None:
        if product.kind in _BLOCKS:
            given = product.inputs[_BLOCKS[product.kind] + 3 :]
            if product.kind != "GRUBlockCell" and not product.attribute("use_peephole", "b"):
                given = [given[0], given[-1]]  # the kernel and the bias
            keys = frozenset(key for value in given for key in self._weights.roots(value) or ())
            return replace(_block_step(product), keys=keys)
        for op in _within_step(product):
            for match in (self._lstm, self._gru):
                try:
                    step = match(product, Value(op))
                except _Mismatch:
                    continue
                if product in step.products:
                    return step
        return self._plain(product)

    def _lstm(self, product: Op, h: Value) -> Step:
        """h = o * act(c'), c' = f * c + i * act(g)"""
        for output_gate, squashed in _either_way(h, "Mul"):
            activation, _, new_c = _activation(squashed)
            unclipped, clip = _clipped(new_c)
            for kept, added in _either_way(unclipped, *SUMS):
                for forget_gate, c in _either_way(kept, "Mul"):
                    for input_gate, candidate in _either_way(added, "Mul"):
                        values = (input_gate, forget_gate, candidate, output_gate)
                        try:
                            equations, sums = self._gates(
                                "lstm", dict(zip("ifgo", values, strict=True))
                            )
                        except _Mismatch:
                            continue
                        if equations.activation == activation and _in_order(equations):
                            self._peepholes(sums, c, new_c)
                            bias = sums["f"].constant
                            equations = replace(equations, forget_bias=bias, cell_clip=clip)
                            return replace(_step(equations, product, h, sums), memory=(c, new_c))
        raise _Mismatch

    def _peepholes(self, sums: dict[str, _Sum], c: Value, new_c: Value) -> None:
        for gate, total in sums.items():
            for pair in total.scaled:
                state = new_c if gate == "o" else c
                keys = self._weights.roots(pair[pair[0] == state])
                if gate == "g" or state not in pair or not keys:
                    raise _Mismatch
                total.keys.update(keys)

    def _gru(self, product: Op, new_h: Value) -> Step:
        """h' = z * h + (1 - z) * act(n)"""
        for kept, added in _either_way(new_h, *SUMS):
            for rest, candidate in _either_way(added, "Mul"):
                if rest.op.kind != "Sub" or scalar(rest.op.source(0)) != 1:
                    continue
                update = _plain(rest.op.source(1))
                if all(factor != update for factor, _ in _either_way(kept, "Mul")):
                    continue
                total = self._sum(_activation(candidate)[2])
                factors = total.scaled or [p for op in total.products for p in _reset_states(op)]
                for reset, other in (p for pair in factors for p in (pair, pair[::-1])):
                    try:
                        values = {"r": reset, "z": update, "n": candidate}
                        equations, sums = self._gates("gru", values)
                        sums["u"] = self._sum(other) if total.scaled else _Sum()
                    except _Mismatch:
                        continue
                    odd = any(sums[gate].scaled for gate in "rzu") or sums["u"].constant
                    if not odd and len(total.scaled) <= 1:
                        equations = replace(equations, reset_before=not total.scaled)
                        return _step(equations, product, new_h, sums)
        raise _Mismatch

    def _plain(self, product: Op) -> Step | None:
        """h = act(sum)"""
        value = Value(product)
        for _ in range(8):
            following = [op for op in value.op.consumers if op.kind in (*SUMS, "Cast", "Identity")]
            if len(following) != 1:
                break
            value = Value(following[0])
        users = [op for op in value.op.consumers if op.kind in WITHIN_STEP]
        output = Value(users[0]) if users else value
        activation, _, inner = _activation(output)
        try:
            total = self._sum(inner)
        except _Mismatch:
            return None
        # With no known activation after it, the sum must be the output itself.
        handed_on = all(_hands_on(op) for op in value.op.consumers)
        if total.constant or total.scaled or (activation == "linear" and not handed_on):
            return None
        return _step(Equations("rnn", activation), product, output, {"h": total})

    def _gates(self, cell: str, values: dict[str, Value]) -> tuple[Equations, dict[str, _Sum]]:
        opened = {gate: _activation(value) for gate, value in values.items()}
        sums = {gate: self._sum(inner) for gate, (_, _, inner) in opened.items()}
        candidate = opened["g" if cell == "lstm" else "n"]
        gates = {found[:2] for gate, found in opened.items() if gate not in "gn"}
        biased = any(total.constant for gate, total in sums.items() if gate != "f")
        if len(gates) > 1 or biased or not all(total.products for total in sums.values()):
            raise _Mismatch
        ((name, slope),) = gates
        ordered = (gate for gate in sums if gate != "n")
        order = "".join(sorted(ordered, key=lambda g: (sums[g].position, _position(values[g]))))
        return Equations(cell, candidate[0], name, slope or candidate[1] or 0.2, order), sums

    def _sum(self, value: Value) -> _Sum:
        total, pending = _Sum(), [value]
        for _ in range(_MOST_OPS):
            if not pending:
                return total
            value = _plain(pending.pop())
            op = value.op
            if op.kind in SUMS:
                pending += op.inputs
            elif op.kind in _PRODUCTS and (keys := self._multiplied(op)):
                total.products.append(op)
                total.keys.update(keys)
                total.position = max(total.position, _position(_plain(op.source(1))))
            elif (constant := scalar(value)) is not None:
                # float32's 0.1 is reported as 0.1.
                total.constant += float(str(np.float32(constant))) if _is_single(op) else constant
            elif keys := self._weights.roots(value) or []:
                total.keys.update(keys)
            elif op.kind in _CUTS:
                total.position = max(total.position, _position(value))
                pending.append(op.source(_CUTS[op.kind]))
            elif op.kind == "Mul":
                total.scaled.append((_plain(op.source(0)), _plain(op.source(1))))
            else:
                break
        raise _Mismatch


def _is_single(op: Op) -> bool:
    return bool(op.attribute("dtype", "type") == 1)


def _hands_on(op: Op) -> bool:
    kinds = ("Identity", "NextIteration", "Select", "Tensor", "Pack", "Concat", "Shape", "Stack")
    return op.kind.startswith((*kinds, "LoopVariable", "Exit", "MatMul"))


def _in_order(equations: Equations) -> bool:
    """With one activation for both, the input gate and the candidate can change places."""
    alike = equations.activation == equations.gates
    return not alike or equations.order.index("i") < equations.order.index("g")


def _step(equations: Equations, product: Op, output: Value, sums: dict[str, _Sum]) -> Step:
    products = dict.fromkeys(op for total in sums.values() for op in total.products)
    keys = frozenset(key for total in sums.values() for key in total.keys)
    return Step(equations, product, output, tuple(products), keys)


def _block_step(op: Op) -> Step:
    if op.kind == "GRUBlockCell":
        return Step(Equations("gru", order="rz", reset_before=True), op, Value(op, 3))
    second = op.kind == "BlockLSTMV2"
    clip = op.attribute("cell_clip", "f", 0.0 if second else 3.0)
    equations = Equations(
        "lstm",
        order="ifgo" if second else "igfo",
        forget_bias=float(str(np.float32(op.attribute("forget_bias", "f", float(not second))))),
        cell_clip=clip if clip > 0 else None,
    )
    return Step(equations, op, Value(op, 6), memory=(op.source(_BLOCKS[op.kind] + 1), Value(op, 1)))


def _within_step(product: Op) -> Iterator[Op]:
    seen, pending = {product}, deque([product])
    while pending and len(seen) < _MOST_OPS:
        for op in pending.popleft().consumers:
            if op.kind in WITHIN_STEP and op not in seen:
                seen.add(op)
                pending.append(op)
                yield op


def _plain(value: Value) -> Value:
    """Also looks through a cast, which mixed precision puts anywhere."""
    value = origin(value)
    return value.op.source(0) if value.op.kind == "Cast" else value


def _either_way(value: Value, *kinds: str) -> list[tuple[Value, Value]]:
    op = _plain(value).op
    if op.kind not in kinds or len(op.inputs) != 2:
        return []
    first, second = map(_plain, op.inputs)
    return [(first, second), (second, first)]


def _with_scalar(value: Value | None, *kinds: str) -> tuple[Value | None, float | None]:
    for other, constant in _either_way(value, *kinds) if value else ():
        if (number := scalar(constant)) is not None:
            return other, number
    return None, None


def _bounds(value: Value) -> tuple[Value | None, float | None, float | None]:
    op = value.op
    if op.kind == "ClipByValue":
        return _plain(op.source(0)), scalar(op.source(1)), scalar(op.source(2))
    rest, low = _with_scalar(value, "Maximum")
    inner, high = _with_scalar(rest, "Minimum")
    return inner, low, high


def _clipped(value: Value) -> tuple[Value, float | None]:
    inner, low, high = _bounds(value)
    return (inner, high) if inner and high and low == -high else (value, None)


def _activation(value: Value) -> tuple[str, float, Value]:
    """Its name, a hard sigmoid's slope, and its argument."""
    value = _plain(value)
    op = value.op
    if op.kind == "Split" and op.source(1).op.kind == "Sigmoid":  # GRUCell's two gates at once
        op = op.source(1).op
    if op.kind in _UNARY:
        return _UNARY[op.kind], 0.0, _plain(op.source(0))
    inner, low, high = _bounds(value)
    scaled, offset = _with_scalar(inner, *SUMS)
    argument, slope = _with_scalar(scaled, "Mul")
    if argument and (low, high, offset) == (0, 1, 0.5) and abs((slope or 0) - 0.2) < 1e-3:
        return "hard_sigmoid", 0.2, argument
    if op.kind == "RealDiv" and scalar(op.source(1)) == 6 and op.source(0).op.kind == "Relu6":
        argument, offset = _with_scalar(op.source(0).op.source(0), *SUMS)
        if argument and offset == 3:
            return "hard_sigmoid", 1 / 6, argument
    return "linear", 0.0, value


def _position(value: Value) -> int:
    if value.op.kind != "StridedSlice":
        return value.port if value.op.kind in _CUTS else 0
    begin = small_constant(value.op.source(1))
    return int(begin[-1]) if isinstance(begin, list) and begin else 0


def _reset_states(product: Op) -> list[tuple[Value, Value]]:
    """The factors of r * h, which a reset-before GRU multiplies by its weights."""
    operand = _plain(product.source(0))
    joined = {"ConcatV2": -2, "Concat": -1}.get(operand.op.kind)
    return _either_way(operand.op.source(joined) if joined else operand, "Mul")
