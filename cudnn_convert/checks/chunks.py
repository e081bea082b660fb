"""Compares a streaming model's output for two chunks with its output for the whole sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from cudnn_convert.core.arrays import Array
from cudnn_convert.graph.nodes import Value
from cudnn_convert.graph.time_axis import TimeFlow
from cudnn_convert.graph.timings import Steps
from cudnn_convert.graph.tracing import Graph

Run = Callable[[Sequence[Array]], list[Array]]


def can_be_split(flow: TimeFlow, graph: Graph, inputs: Sequence[Array]) -> bool:
    """A model whose time axis is fixed takes no shorter chunk."""
    given = dict(zip(graph.inputs, inputs, strict=True))
    return all(x.shape[axis] is None and given[x].shape[axis] > 1 for x, axis in flow.axes.items())


def whole_and_chunked(
    flow: TimeFlow, graph: Graph, run: Run, inputs: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """The outputs of one call, and those of two calls that pass the states on, joined."""
    count = len(graph.states)
    own = dict(zip(graph.inputs[:-count], inputs, strict=False))
    zeros = [np.zeros_like(state) for state in inputs[-count:]]
    whole = run([*own.values(), *zeros])
    split = max(1, min(own[x].shape[axis] for x, axis in flow.axes.items()) // 3)
    heads, tails = zip(*(_halves(flow, x, array, split) for x, array in own.items()), strict=True)
    first = run([*heads, *zeros])
    second = run([*tails, *first[-count:]])
    return whole, [
        _joined(steps, head, tail, split) if isinstance(steps := flow.of(y), Steps) else tail
        for y, head, tail in zip(graph.outputs, first, second, strict=True)
    ]


def _halves(flow: TimeFlow, x: Value, array: Array, split: int) -> Sequence[Array]:
    if x in flow.axes:
        return np.split(array, [split], flow.axes[x])
    if x in flow.lengths:
        head = np.minimum(array, split)
        return head, array - head
    return array, array


def _joined(steps: Steps, head: Array, tail: Array, split: int) -> Array:
    """Along time, which may share its axis with the batch."""
    axis = steps.axis
    rows = 1 if steps.inner.free else head.shape[axis] // (split * steps.inner.fixed)
    parts = [y.reshape(*y.shape[:axis], rows, -1, *y.shape[axis + 1 :]) for y in (head, tail)]
    return np.concatenate(parts, axis + 1).reshape(*head.shape[:axis], -1, *head.shape[axis + 1 :])
