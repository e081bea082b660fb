"""Any recurrence, as a loop over steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudnn_convert.graph.nodes import Loop, ShapeError, Value, live_nodes

Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]
"""From the states and one step of each sequence, to the new states and that step's outputs."""


def scan(
    step: Step,
    states: Sequence[Value],
    sequences: Sequence[Value],
    backwards: bool = False,
    stateful: bool = False,
) -> tuple[list[Value], list[Value]]:
    """Loops along axis 0; gives the final states and the outputs, where t belongs to input t.

    States need their full shape. `step` may use values from outside, but its own stay inside.
    """
    graph = sequences[0].graph
    before = [graph.fresh("state", state.dtype, state.dims) for state in states]
    items = [graph.fresh("step", x.dtype, x.dims[1:]) for x in sequences]
    with graph.recording() as body:
        after, outputs = step(before, items)
        results = [value.op("Identity") for value in (*after, *outputs)]
    for old, new in zip(before, after, strict=True):
        pairs = zip(old.shape, new.shape, strict=False)
        if old.rank != new.rank or any(a and b and a != b for a, b in pairs):
            raise ShapeError(f"a step turns a state of shape {old} into {new}")
    finals = [graph.fresh("final", state.dtype, state.dims) for state in states]
    stacked = [graph.fresh("Scan", y.dtype, (sequences[0].dims[0], *y.dims)) for y in outputs]
    loop = Loop(
        [*states, *sequences],
        [*finals, *stacked],
        graph.current,
        graph.unique("step"),
        live_nodes(body, results),
        [*before, *items],
        results,
        len(states),
        backwards,
        stateful,
    )
    graph.nodes.append(loop)
    return finals, stacked
