"""Takes the arithmetic inside a loop apart: sums, products, activations and affine maps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.cntk.file.ops import IDENTITIES, SUM_OVER_TIME
from cudnn_convert.frameworks.cntk.read.constants import (
    Statics,
    elementwise,
    numpy_axis,
    slice_bounds,
)
from cudnn_convert.frameworks.cntk.read.graph import Graph, Node

ACTIVATIONS = {
    "Sigmoid": "sigmoid",
    "StableSigmoid": "sigmoid",
    "Tanh": "tanh",
    "ReLU": "relu",
    "ELU": "elu",
}
_MAX_DEPTH, _MAX_VISITS = 24, 2000


class Mismatch(Exception):
    """The expression does not have the form that was tried."""


def demand(condition: object) -> None:
    if not condition:
        raise Mismatch


@dataclass(frozen=True)
class Affine:
    """A sum of matrices times values, of biases, and of other values."""

    products: tuple[tuple[str, Tensor], ...] = ()
    """Each matrix is (inputs, outputs)."""
    biases: tuple[Tensor, ...] = ()
    rest: tuple[str, ...] = ()


class Expressions:
    """One attempt at reading a loop. It records every node that it accounts for."""

    def __init__(self, graph: Graph, statics: Statics, loop: set[Node], state: str) -> None:
        self.graph, self.statics, self.loop = graph, statics, loop
        self.state = state
        """The value that this attempt takes for h."""
        self.seen: set[Node] = set()
        self.folded = False
        """Whether a constant factor went into a matrix."""
        self.slopes: set[float] = set()
        self._visits = 0

    def in_loop(self, value: str) -> bool:
        return self.graph.producer(value) in self.loop

    def bare(self, value: str) -> str:
        """Without what changes no number inside the loop: dropout, and CNTK's marks of axes."""
        while (node := self.graph.producer(value)) and node in self.loop:
            marks_axes = node.op == "ReconcileDynamicAxis" and self.in_loop(node.inputs[0])
            if node.op not in IDENTITIES and not marks_axes:
                break
            self._visit(node)
            value = node.inputs[0]
        return value

    def take(self, value: str, op: str) -> tuple[str, ...]:
        """The inputs of the node that makes a value, if it has this operation."""
        node = self.graph.producer(self.bare(value))
        if node is None or node.op != op or self.statics.get(value):
            return ()
        self._visit(node)
        return tuple(map(self.bare, node.inputs))

    def factors(self, value: str) -> tuple[list[str], list[Tensor]]:
        """The factors of a product inside the loop: those that vary, and the static ones."""
        varying, static, pending = [], [], [self.bare(value)]
        while pending:
            value = pending.pop()
            if tensor := self.statics.get(value):
                static.append(tensor)
            elif self.in_loop(value) and (inputs := self.take(value, "ElementTimes")):
                pending += reversed(inputs)
            else:
                varying.append(value)
        return varying, static

    def pair(self, value: str) -> list[str]:
        """The two factors of a product of two varying values."""
        varying, static = self.factors(value)
        demand(len(varying) == 2 and not static)
        return varying

    def scaled(self, tensor: Tensor, scales: list[Tensor]) -> Tensor:
        demand(is_float(tensor.dtype))
        for scale in scales:
            demand(scale.shape in ((), (1,)) and is_float(scale.dtype))
            tensor = self.statics.apply(elementwise, "ElementTimes", tensor, scale)
            self.folded = True
        return tensor

    def product(self, value: str) -> tuple[str, Tensor] | None:
        """The operand of a product with a matrix, and that matrix times the operand's scale."""
        node = self.graph.producer(self.bare(value))
        if node is None or node.op not in ("Times", "TransposeTimes"):
            return None
        left, operand = self.take(value, node.op)
        matrix = self.statics.get(left)
        if matrix is None or matrix.ndim != 2 or node.attributes.get("outputRank") != 1:
            raise Mismatch
        demand(node.attributes.get("inferInputRankToMap") != SUM_OVER_TIME)
        if node.op == "TransposeTimes":
            matrix = self.statics.apply(Tensor.transpose, matrix)
        scales: list[Tensor] = []
        # A stabiliser is a learned scalar factor.
        while self.in_loop(operand) and (inputs := self._static_and_other(operand, "ElementTimes")):
            scales += filter(None, [self.statics.get(inputs[0])])
            operand = inputs[1]
        return operand, self.scaled(matrix, scales)

    def affine(self, value: str, depth: int = 0) -> Affine:
        demand(depth < _MAX_DEPTH)
        if tensor := self.statics.get(value):
            demand(tensor.ndim <= 1 and is_float(tensor.dtype))
            return Affine(biases=(tensor,))
        if inputs := self.take(value, "Plus"):
            a, b = (self.affine(term, depth + 1) for term in inputs)
            return Affine(a.products + b.products, a.biases + b.biases, a.rest + b.rest)
        if product := self.product(value):
            return Affine(products=self._unfused(*product))
        node = self.graph.producer(self.bare(value))
        if node and (inputs := self.take(value, "Slice")):
            return self._sliced(self.affine(inputs[0], depth + 1), node)
        return Affine(rest=(self.bare(value),))

    def activation(self, value: str) -> tuple[str, str]:
        """The name of the function that made a value, and its argument."""
        for op, name in ACTIVATIONS.items():
            if inputs := self.take(value, op):
                return name, inputs[0]
        if inputs := self._static_and_other(value, "LogPlus"):
            demand(self.statics.number(inputs[0]) == 0)
            return "softplus", inputs[1]
        if inputs := self.take(value, "Clip"):
            return "hard_sigmoid", self._hard_sigmoid(*inputs)
        return "linear", self.bare(value)

    def _hard_sigmoid(self, line: str, low: str, high: str) -> str:
        offset, product = self._static_and_other(line, "Plus") or (low, line)
        demand([self.statics.number(value) for value in (low, offset, high)] == [0, 0.5, 1])
        factor, argument = self._static_and_other(product, "ElementTimes") or (low, line)
        slope, tensor = self.statics.number(factor), self.statics.get(factor)
        if not slope or not tensor:
            raise Mismatch
        usual = {float(np.array(exact, tensor.dtype)): exact for exact in (0.2, 1 / 6)}
        self.slopes.add(usual.get(slope, slope))
        return argument

    def _static_and_other(self, value: str, op: str) -> tuple[str, ...]:
        inputs = sorted(self.take(value, op), key=lambda item: not self.statics.get(item))
        return tuple(inputs) if len(inputs) == 2 and self.statics.get(inputs[0]) else ()

    def _unfused(self, operand: str, matrix: Tensor) -> tuple[tuple[str, Tensor], ...]:
        """A product with the splice of x and the state, as one product with each."""
        node = self.graph.producer(operand)
        if node is None or node not in self.loop or not (parts := self.take(operand, "Splice")):
            return ((operand, matrix),)
        # A file holds the shape of what a loop feeds back, but not always that of x.
        shape, rows = self.graph.stored_shapes.get(self.state, ()), matrix.shape[0]
        demand(len(parts) == 2 and node.attributes["axis"].number == 0)
        demand(len(shape) == 1 and shape[0] < rows)
        cut = shape[0] if self.in_loop(parts[0]) else rows - shape[0]
        halves = (self.statics.apply(Tensor.slice, matrix, *at) for at in ((0, cut), (cut, rows)))
        return tuple(zip(parts, halves, strict=True))

    def _sliced(self, whole: Affine, node: Node) -> Affine:
        attributes = node.attributes
        demand("axis" in attributes and attributes.get("sliceStrides", 1) == 1)
        widths = {matrix.shape[1] for _, matrix in whole.products}
        widths |= {bias.size for bias in whole.biases if bias.size > 1}
        demand(numpy_axis(attributes["axis"], 1) == 0 and len(widths) == 1 and not whole.rest)
        (width,) = widths
        start, stop = slice_bounds(attributes["beginIndex"], attributes["endIndex"], width)
        demand(0 <= start < stop <= width)

        def cut(tensor: Tensor) -> Tensor:
            if tensor.size == 1 and tensor.ndim < 2:
                return tensor
            return self.statics.apply(Tensor.slice, tensor, start, stop, tensor.ndim - 1)

        products = tuple((operand, cut(matrix)) for operand, matrix in whole.products)
        return Affine(products, tuple(map(cut, whole.biases)))

    def _visit(self, node: Node) -> None:
        self._visits += 1
        demand(self._visits < _MAX_VISITS)
        self.seen.add(node)
