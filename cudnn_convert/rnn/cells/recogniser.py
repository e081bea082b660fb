"""Matches a value against the equations of the cells. Whatever else takes part makes it no cell."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from cudnn_convert.core.arrays import FLOAT16, FLOAT32
from cudnn_convert.rnn.cells.equations import Equations, Gate
from cudnn_convert.rnn.cells.terms import ACTIVATIONS, Cut, Part, Term
from cudnn_convert.rnn.stack import Cell, Variant

_MAX_TERMS = 32
"""In one gate's sum, or in one chain of arithmetic with numbers."""
_WITH_NUMBER = frozenset({"add", "subtract", "multiply", "divide", "maximum", "minimum"})
_ZERO = Part(None, 0.0)
_USUAL_SLOPES = {
    float(dtype.type(slope)): slope for slope in (0.2, 1 / 6) for dtype in (FLOAT16, FLOAT32)
}


@dataclass(frozen=True)
class CellStep:
    equations: Equations
    x: Any
    previous: tuple[Any, ...]
    """h and, in an LSTM, c."""
    states: tuple[Any, ...]
    """The same after the step."""
    products: tuple[Any, ...]
    """The `node` of each product in the gates."""


class _Product(NamedTuple):
    operand: Any
    matrix: Part
    node: Any
    biases: tuple[Part, ...] = ()


@dataclass(slots=True)
class _Sum:
    """What goes into an activation."""

    function: tuple[str, float] = ("linear", 0.0)
    """The activation's name, and its slope if it is a hard sigmoid."""
    products: list[_Product] = field(default_factory=list)
    biases: list[Part] = field(default_factory=list)
    """Those that are not added straight to one product."""
    rest: list[Any] = field(default_factory=list)
    peephole: tuple[Part, ...] = ()


class _Line(NamedTuple):
    """clip(slope * x + offset, low, high)"""

    x: Any
    slope: float = 1.0
    offset: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    @property
    def only_clips(self) -> bool:
        is_symmetric = self.low == -self.high and 0 < self.high < math.inf
        return is_symmetric and self.slope == 1 and self.offset == 0


class Recogniser:
    def __init__(self, translate: Callable[[Any], Term]) -> None:
        self._term = cache(lambda value: value if isinstance(value, Term) else translate(value))
        self._gate = cache(self._read_gate)

    def steps(self, output: Any) -> Iterator[CellStep]:
        """Each way to read a value as a cell's new h.

        The arithmetic of an LSTM or a plain cell does not show which operand is x and which is h,
        nor whether a product after an LSTM is its projection. The caller chooses.
        """
        yield from self.gated_steps(output)
        yield from self.plain_steps(output)

    def gated_steps(self, output: Any) -> Iterator[CellStep]:
        term = self._term(output)
        if term.kind == "product":
            for step in self._lstm(term.operands[0]):
                equations = replace(step.equations, projection=term.part)
                yield replace(step, equations=equations, states=(output, step.states[1]))
            return
        yield from self._lstm(output)
        yield from self._gru(output)

    def plain_steps(self, output: Any) -> Iterator[CellStep]:
        """Every gate of an LSTM or a GRU looks like one of these too."""
        total = None if self._term(output).kind == "product" else self._gate(output)
        if total and not total.rest:
            is_relu = total.function[0] == "relu"
            yield from self._read("rnn_relu" if is_relu else "rnn_tanh", [total], (output,))

    def _lstm(self, h: Any) -> Iterator[CellStep]:
        """h = o * act(c), c = clip(f * old_c + i * act(g))"""
        for o, squashed in self._pairs(h, "multiply"):
            function, c = self._activation(squashed)
            clip = next((line for line in self._lines(c) if line.only_clips), None)
            for kept, added in self._pairs(clip.x if clip else c, "add"):
                factors = (self._pairs(value, "multiply") for value in (kept, added))
                for (f, old_c), (i, g) in itertools.product(*factors):
                    candidate = self._gate(g)
                    if not candidate or candidate.rest or candidate.function != function:
                        continue
                    peeped = ((i, old_c), (f, old_c), (o, c))
                    gates = [total for pair in peeped if (total := self._peeping_gate(*pair))]
                    if len(gates) == 3:
                        sums = [*gates[:2], candidate, gates[2]]
                        limit = clip.high if clip else None
                        for step in self._read("lstm", sums, (h, c), cell_clip=limit):
                            yield replace(step, previous=(*step.previous, old_c))

    def _peeping_gate(self, value: Any, state: Any) -> _Sum | None:
        total = self._gate(value)
        if total is None or not total.rest:
            return total
        factors: list[Term] = []
        value = total.rest[0]
        while value != state and len(factors) < _MAX_TERMS:
            pairs = [(self._term(a), b) for a, b in self._pairs(value, "multiply") if a != state]
            found = next((pair for pair in pairs if pair[0].kind == "constant"), None)
            if found is None:
                return None
            factors.append(found[0])
            value = found[1]
        factors.sort(key=lambda factor: factor.number is not None)
        scales = [factor.number for factor in factors[1:] if factor.number is not None]
        part = factors[0].part if factors else None
        if value != state or len(total.rest) > 1 or not part or len(scales) < len(factors) - 1:
            return None
        return replace(total, peephole=(part._replace(scale=part.scale * math.prod(scales)),))

    def _gru(self, new_h: Any) -> Iterator[CellStep]:
        """new_h = z * h + (1 - z) * act(n)"""
        for z, closed, opened in self._blends(new_h):
            for h, n, admits in ((opened, closed, False), (closed, opened, True)):
                update, total = self._gate(z), self._gate(n)
                if not update or update.rest or not total:
                    continue
                if admits:  # cuDNN's z keeps the state instead, and 1 - sigmoid(a) is sigmoid(-a)
                    if update.function[0] not in ("sigmoid", "hard_sigmoid"):
                        continue
                    update = _negated(update)
                for r, candidate in self._resets(total, h):
                    if (reset := self._gate(r)) and not reset.rest:
                        sums = [reset, update, candidate]
                        yield from self._read("gru", sums, (new_h,), h, reset_before=not total.rest)

    def _blends(self, value: Any) -> Iterator[tuple[Any, Any, Any]]:
        """z, a and b of (1 - z) * a + z * b, in each of its spellings."""
        for first, second in self._pairs(value, "add"):
            for z, b in self._pairs(second, "multiply"):
                for complement, a in self._pairs(first, "multiply"):
                    if _Line(z, -1, 1) in self._lines(complement):
                        yield z, a, b
                yield from ((z, first, end) for end, a in self._pairs(b, "subtract") if a == first)
                for a, taken in self._pairs(first, "subtract"):
                    if (z, a) in self._pairs(taken, "multiply"):
                        yield z, a, b
        for a, change in self._pairs(value, "subtract"):
            for z, gap in self._pairs(change, "multiply"):
                yield from ((z, a, b) for start, b in self._pairs(gap, "subtract") if start == a)

    def _resets(self, total: _Sum, h: Any) -> Iterator[tuple[Any, _Sum]]:
        """r, and the sum without it, of W x + R (r * h) or W x + r * (R h)."""
        if not total.rest:
            for driven, fed_back in itertools.permutations(self._two_products(total), 2):
                for r, state in self._pairs(fed_back.operand, "multiply"):
                    if state == h:
                        yield r, replace(total, products=[driven, fed_back._replace(operand=state)])
        elif len(total.rest) == len(total.products) == 1:
            for r, scaled in self._pairs(total.rest[0], "multiply"):
                inner = self._sum(scaled)
                if not inner or inner.rest or len(inner.products) != 1:
                    continue
                # Which side of the reset gate a bias is on matters here.
                sides = [
                    side.products[0]._replace(biases=(*side.products[0].biases, *side.biases))
                    for side in (total, inner)
                ]
                if sides[1].operand == h:
                    yield r, _Sum(total.function, sides)

    def _read(
        self,
        cell: Cell,
        sums: Sequence[_Sum],
        states: tuple[Any, ...],
        h: Any = None,
        **options: Any,
    ) -> Iterator[CellStep]:
        """The steps in which all gates take the same x and h. Only a GRU knows its h already.

        `sums` are in cuDNN's order, and `options` are fields of `Variant`.
        """
        products = [self._two_products(total) for total in sums]
        if not all(products):
            return
        variant = _variant(cell, *(total.function for total in sums), **options)
        if variant is None:
            return
        nodes = tuple(dict.fromkeys(product.node for pair in products for product in pair))
        readings = [products[-1]] if h is not None else [products[-1], products[-1][::-1]]
        for x, state in ((first.operand, second.operand) for first, second in readings):
            gates = [
                _gate_of(total, w, r)
                for total, pair in zip(sums, products, strict=True)
                for w, r in (pair, pair[::-1])
                if w.operand == x and r.operand == state
            ]
            if len(gates) == len(sums) and x != state:
                yield CellStep(Equations(cell, variant, tuple(gates)), x, (state,), states, nodes)

    def _two_products(self, total: _Sum) -> list[_Product]:
        """A product with two joined values counts as one with each. Empty unless there are two."""
        if len(total.products) != 1:
            return total.products if len(total.products) == 2 else []
        (fused,) = total.products
        halves = [
            _Product(operand, fused.matrix._replace(half=half), fused.node, fused.biases)
            for pair in self._pairs(fused.operand, "join")
            for half, operand in enumerate(pair)
        ]
        return [halves[0], halves[1]._replace(biases=())] if halves else []

    def _read_gate(self, value: Any) -> _Sum | None:
        function, argument = self._activation(value)
        if total := self._sum(argument):
            total.function = function
        return total

    def _sum(self, value: Any) -> _Sum | None:
        total = _Sum()
        pending: list[tuple[Any, tuple[Cut, ...]]] = [(value, ())]
        for _ in range(_MAX_TERMS):
            if not pending:
                return total
            value, cuts = pending.pop()
            term = self._term(value)
            biases: tuple[Part, ...] = ()
            if term.kind == "add" and len(term.operands) == 2:
                product, bias = map(self._term, term.operands)
                if bias.kind == "product":
                    product, bias = bias, product
                if product.kind == "product" and bias.kind == "constant" and bias.part:
                    term, biases = product, (_cut(bias.part, cuts),)
            if term.kind == "add":
                pending += [(operand, cuts) for operand in reversed(term.operands)]
            elif term.cut:
                pending.append((term.operands[0], (term.cut, *cuts)))
            elif term.kind == "product" and term.part:
                matrix = _cut(term.part, cuts)
                total.products.append(_Product(term.operands[0], matrix, term.node, biases))
            elif term.part == _ZERO:  # such as a forget bias of 0
                continue
            elif term.part:
                total.biases.append(_cut(term.part, cuts))
            elif cuts:
                return None
            else:
                total.rest.append(value)
        return None

    def _activation(self, value: Any) -> tuple[tuple[str, float], Any]:
        """The function that made a value, and its argument. Several gates may share one call."""
        term = self._term(value)
        if term.cut and not self._term(term.operands[0]).cut:
            function, argument = self._activation(term.operands[0])
            if function[0] != "linear":
                return function, replace(term, operands=(argument,))
        if term.kind in ACTIVATIONS:
            return (term.kind, 0.0), term.operands[0]
        lines = list(self._lines(value))
        for line in reversed(lines):
            if line.slope > 0 and all(map(_is_about, line[2:], (0.5, 0, 1))):
                return ("hard_sigmoid", _USUAL_SLOPES.get(line.slope, line.slope)), line.x
        if lines and lines[0][1:] == (1, 0, 0, math.inf):
            return ("relu", 0.0), lines[0].x
        return ("linear", 0.0), value

    def _lines(self, value: Any) -> Iterator[_Line]:
        """The value in terms of each earlier one from which only numbers lead to it."""
        x, slope, offset, low, high = _Line(value)
        for _ in range(_MAX_TERMS):
            term = self._term(x)
            if term.kind not in _WITH_NUMBER or len(term.operands) != 2:
                return
            first, second = term.operands
            comes_first = self._term(first).number is not None
            x, other = (second, first) if comes_first else (first, second)
            number = self._term(other).number
            if number is None or self._term(x).number is not None:
                return
            if term.kind == "add":
                offset += slope * number
            elif term.kind == "subtract" and comes_first:
                slope, offset = -slope, offset + slope * number
            elif term.kind == "subtract":
                offset -= slope * number
            elif term.kind == "multiply":
                slope *= number
            elif term.kind == "divide" and number and not comes_first:
                slope /= number
            elif term.kind == "maximum" and slope > 0:
                low = max(low, slope * number + offset)
            elif term.kind == "minimum" and slope > 0:
                high = min(high, slope * number + offset)
            else:
                return
            yield _Line(x, slope, offset, low, high)

    def _pairs(self, value: Any, kind: str) -> list[tuple[Any, Any]]:
        """The two operands, in both orders if their order does not matter."""
        term = self._term(value)
        if term.kind != kind or len(term.operands) != 2:
            return []
        a, b = term.operands
        return [(a, b), (b, a)] if kind in ("add", "multiply") else [(a, b)]


@cache
def _variant(cell: Cell, *functions: tuple[str, float], **options: Any) -> Variant | None:
    """None if the gates' activations differ. `functions` has each one's, as `_Sum` does."""
    names = [name for name, _ in functions]
    candidate = names.pop(2 if names[1:] else 0)
    slopes = {slope for _, slope in functions if slope}
    if len(set(names)) > 1 or len(slopes) > 1:
        return None
    return Variant(
        activation=None if candidate == "tanh" or cell == "rnn_relu" else candidate,
        recurrent_activation=names[0] if names else "sigmoid",
        hard_sigmoid_slope=slopes.pop() if slopes else 0.2,
        **options,
    )


def _cut(part: Part, cuts: tuple[Cut, ...]) -> Part:
    return part if cuts == part.cuts else part._replace(cuts=cuts)


def _is_about(found: float, expected: float) -> bool:
    return math.isclose(found, expected, abs_tol=1e-7)


def _gate_of(total: _Sum, w: _Product, r: _Product) -> Gate:
    """A further bias goes to a side that has none yet, so that no sum is rounded."""
    bw, br = (r.biases, ()) if r.matrix.half is not None and r.biases else (w.biases, r.biases)
    for bias in total.biases:
        bw, br = (bw, (*br, bias)) if bw else ((bias,), br)
    return Gate(w.matrix, r.matrix, bw, br, total.peephole)


def _negated(total: _Sum) -> _Sum:
    def negate(part: Part) -> Part:
        return part._replace(scale=-part.scale)

    products = [
        product._replace(matrix=negate(product.matrix), biases=tuple(map(negate, product.biases)))
        for product in total.products
    ]
    return _Sum(total.function, products, list(map(negate, total.biases)))
