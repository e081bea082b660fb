"""Each time that a graph takes a cell over a sequence. One cell may have many such runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cudnn_convert.frameworks.tensorflow.dataflow import cudnn_ops
from cudnn_convert.frameworks.tensorflow.dataflow.constants import is_full_length, is_zero
from cudnn_convert.frameworks.tensorflow.dataflow.handover import handover
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op
from cudnn_convert.frameworks.tensorflow.dataflow.sources import (
    is_loop_state,
    sources,
    state_sources,
)
from cudnn_convert.rnn.cells.recogniser import CellStep


@dataclass(eq=False)
class Run:
    """A loop's one step, the steps of an unrolled layer, or an op that takes a whole sequence."""

    ops: tuple[Op, ...]
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    time_axis: int | None = None
    """Of an op that takes a whole sequence. None where the values are single steps."""
    starts_from_zero: bool = True
    has_mask: bool = False
    """Whether lengths or a mask decide which steps count."""
    keeps_state: bool = True
    """Whether each step gets the state that the step before it computed."""
    is_single_step: bool = False
    backwards: bool = False
    steps: tuple[CellStep, ...] = ()
    """Empty for a cuDNN op."""


def cudnn_run(op: Op, backwards: bool) -> Run:
    states = (1, 2) if cudnn_ops.stated_shape(op)["cell"] == "lstm" else (1,)
    time_axis = 0 if cudnn_ops.is_time_major(op) else 1
    return Run(
        (op,),
        (op.source(0),),
        (Edge(op),),
        time_axis,
        starts_from_zero=all(is_zero(op.source(index)) for index in states),
        has_mask=len(op.inputs) == 5 and not is_full_length(op.source(4), op.inputs[0], time_axis),
        backwards=backwards,
    )


def runs_of(steps: Sequence[CellStep]) -> list[Run]:
    """Sorts one cell's steps, earliest first, into runs. A step continues the one before it."""
    chains: list[list[CellStep]] = []
    chain_of: dict[Edge, list[CellStep]] = {}
    for step in steps:
        given = (value for old in step.previous for value in state_sources(old))
        chain = next((chain_of[value] for value in given if value in chain_of), None)
        if chain is None or _takes_sequence(step):
            chains.append(chain := [])
        chain.append(step)
        chain_of |= dict.fromkeys(step.states, chain)
    return [_run(chain) for chain in chains]


def _takes_sequence(step: CellStep) -> bool:
    return bool(step.products[0].kind.startswith("BlockLSTM"))


def _run(chain: list[CellStep]) -> Run:
    first, outputs = chain[0], tuple(step.states[0] for step in chain)
    starts: list[Edge] = []
    # Each new state, and what the next step gets in its place.
    passed: list[tuple[Edge, Edge]] = []
    looped = set()
    for old, new in zip(first.previous, first.states, strict=True):
        for value in state_sources(old):
            if is_loop_state(value):
                starts += state_sources(value.op.source(0))
                passed.append((new, old))
                looped.add(new)
            else:
                starts.append(value)
    if len(chain) > 1:
        passed = [p for a, b in pairwise(chain) for p in zip(a.states, b.previous, strict=True)]
    # These two happen where steps of two runs were taken for one, or x was taken for the state.
    own = set(outputs)
    reads_itself = any(not own.isdisjoint(sources(step.x)) for step in chain)
    loops_partly = 0 < len(looped) < len(first.states)
    states = {state for step in chain for state in (*step.previous, *step.states)}
    handovers = [handover(new, taken, states) for new, taken in passed]
    passes_states = all(each.keeps_state for each in handovers)
    return Run(
        tuple(step.products[0] for step in chain),
        tuple(step.x for step in chain),
        outputs,
        0 if _takes_sequence(first) else None,
        starts_from_zero=all(map(is_zero, starts)),
        has_mask=any(each.has_mask for each in handovers),
        keeps_state=passes_states and not (reads_itself or loops_partly),
        is_single_step=not (passed or _takes_sequence(first)),
        steps=tuple(chain),
    )
