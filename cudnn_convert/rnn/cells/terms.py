"""What a framework's nodes are translated into. Everything acts on the last axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cudnn_convert.errors import Refused

ACTIVATIONS = ("sigmoid", "tanh", "relu", "elu", "selu", "softsign", "softplus")


class Cut(NamedTuple):
    """The features [start:stop] or, if `parts` is set, number `start` of so many equal parts."""

    start: int
    stop: int | None = None
    parts: int = 0

    def of(self, features: range) -> range:
        if not self.parts:
            return features[self.start : self.stop]
        size, left_over = divmod(len(features), self.parts)
        if left_over:
            raise Refused(f"{len(features)} rows cannot hold {self.parts} gates")
        return features[self.start * size : (self.start + 1) * size]


class Part(NamedTuple):
    """A weight, or the piece of it that one gate takes."""

    weight: Any
    """Whatever the framework knows it by. None is a vector of ones."""
    scale: float = 1.0
    transposed: bool = False
    """A matrix that is stored as (inputs, outputs)."""
    cuts: tuple[Cut, ...] = ()
    """Of the outputs, to be applied in this order."""
    half: int | None = None
    """Of a matrix that multiplies x and h joined: 0 for its first inputs, 1 for its last."""


@dataclass(eq=False, slots=True)
class Term:
    """How a value is computed. The default is a value that no cell looks into."""

    kind: str = "unknown"
    """add, subtract, multiply, divide, minimum, maximum, join, slice, product, constant, or one of
    `ACTIVATIONS`."""
    operands: tuple[Any, ...] = ()
    """The framework's values, past any nodes that change nothing, or further terms."""
    part: Part | None = None
    """A product's matrix, or a constant's vector."""
    number: float | None = None
    """Of a constant that is one number."""
    cut: Cut | None = None
    node: Any = None
    """Of a product: handed back in `CellStep.products`."""


def number(value: float) -> Term:
    return Term("constant", part=Part(None, value), number=value)


def vector(weight: Any, only_number: float | None = None) -> Term:
    return Term("constant", part=Part(weight), number=only_number)


def linear(x: Any, matrix: Part, *biases: Any, node: Any = None) -> Term:
    product = Term("product", (x,), matrix, node=node)
    return Term("add", (product, *biases)) if biases else product


def clip(x: Any, low: Any, high: Any) -> Term:
    return Term("minimum", (Term("maximum", (x, low)), high))


def hard_sigmoid(x: Any, slope: float, offset: float) -> Term:
    line = Term("add", (Term("multiply", (x, number(slope))), number(offset)))
    return clip(line, number(0), number(1))
