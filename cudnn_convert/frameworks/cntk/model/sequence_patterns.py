"""Recognises `sequence.first`, `last` and `slice`.

CNTK builds each of them from several nodes, which gather the steps that a mask marks.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cudnn_convert.core.arrays import Array
from cudnn_convert.frameworks.cntk.file.ops import DELAYS
from cudnn_convert.frameworks.cntk.read.constants import Constants
from cudnn_convert.frameworks.cntk.read.graph import CntkGraph, CntkNode, drops_time

_ARITHMETIC: dict[str, Callable[[Array, Array], Array]] = {
    "Plus": np.add,
    "Minus": np.subtract,
    "ElementTimes": np.multiply,
}
_DEEPEST = 6
_LARGEST_OFFSET = 16
_LENGTH = 2 * _DEEPEST * _LARGEST_OFFSET + 1
"""So long that the delays cannot reach its middle from either end."""


def where_of(graph: CntkGraph, node: CntkNode) -> CntkNode | None:
    """The Where whose steps a GatherPacked takes."""
    for op in ("GatherPacked", "PackedIndex"):
        if node.op != op or not (above := graph.producer(node.inputs[1])):
            return None
        node = above
    return node if node.op == "Where" else None


def edge_step(graph: CntkGraph, constants: Constants, where: CntkNode) -> bool | None:
    """True if it marks only the last step, and False if only the first."""
    delay = graph.producer(where.inputs[0])
    if not delay or delay.op not in DELAYS or not drops_time(where):
        return None
    # Zeros are delayed by one step, and a one comes in at the edge.
    zeros = graph.producer(delay.inputs[0])
    if not zeros or zeros.op != "ReconcileDynamicAxis" or constants.number(zeros.inputs[0]) != 0:
        return None
    if constants.number(delay.inputs[1]) != 1 or delay.attributes["offset"] != 1:
        return None
    return delay.op == "FutureValue"


def time_slice(graph: CntkGraph, constants: Constants, where: CntkNode) -> slice | None:
    """The slice that takes the marked steps of a sequence of any length, if there is one."""

    def mask(value: str, length: int, depth: int = 0) -> Array:
        """NaN where it depends on more than the position."""
        if (number := constants.number(value)) is not None:
            return np.full(length, number)
        node = graph.producer(value)
        if node is None or depth == _DEEPEST:
            return np.full(length, np.nan)
        first = mask(node.inputs[0], length, depth + 1)
        if node.op == "ReconcileDynamicAxis":
            return first
        if node.op in _ARITHMETIC:
            return _ARITHMETIC[node.op](first, mask(node.inputs[1], length, depth + 1))
        start = constants.number(node.inputs[1]) if node.op in DELAYS else None
        if start is None or not 0 < (offset := node.attributes["offset"]) <= _LARGEST_OFFSET:
            return np.full(length, np.nan)
        padded = np.pad(first, offset, constant_values=start)
        return padded[:length] if node.op == "PastValue" else padded[2 * offset :]

    marked = np.flatnonzero(mask(where.inputs[0], _LENGTH) == 1).tolist()
    if drops_time(where) or not marked:
        return None
    # A bound counts from the end that it is near.
    start, stop = (n if n <= _LENGTH // 2 else n - _LENGTH for n in (marked[0], marked[-1] + 1))
    found = slice(start, stop or None)
    for length in range(1, _LENGTH + 1):
        expected = np.zeros(length)
        expected[found] = 1
        actual = mask(where.inputs[0], length)
        if not (np.array_equal(actual, expected) if expected.any() else (actual <= 0).all()):
            return None
    return found
