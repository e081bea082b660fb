"""Recognises a matrix whose columns were reordered for a Flatten over other axes.

Keras flattens (positions, channels) and PyTorch (channels, positions), so a correct port reorders
the columns of the next layer. So does a port that should have left them alone.
"""

from __future__ import annotations

from dataclasses import dataclass

from cudnn_convert.checks.verify.similarity import equal_values
from cudnn_convert.core.arrays import Array


@dataclass(frozen=True)
class FlattenOrder:
    """The columns stood for two axes of these sizes, which have changed places."""

    outer: int
    inner: int

    def apply(self, matrix: Array) -> Array:
        return matrix.reshape(-1, self.outer, self.inner).swapaxes(1, 2).reshape(matrix.shape)

    def __str__(self) -> str:
        old, new = (self.outer, self.inner), (self.inner, self.outer)
        return f"its columns in the order of a Flatten of {new}, not of {old}"


def flatten_order(first: Array, second: Array) -> FlattenOrder | None:
    """The order that turns the first matrix into the second, if there is one."""
    if first.ndim != 2 or first.shape != second.shape:
        return None

    def is_same(order: FlattenOrder) -> bool:
        """Row by row, so that a wrong order costs only one."""
        return all(map(equal_values, map(order.apply, first), second))

    width = first.shape[1]
    orders = (FlattenOrder(size, width // size) for size in range(2, width) if width % size == 0)
    return next(filter(is_same, orders), None)
