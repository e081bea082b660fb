"""Each time that a graph takes a cell over a sequence. One cell may have many such runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cudnn_convert.frameworks.tensorflow.dataflow import cudnn_ops, sources
from cudnn_convert.frameworks.tensorflow.dataflow.cell_steps import StepOps
from cudnn_convert.frameworks.tensorflow.dataflow.constants import is_zero
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin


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
    backwards: bool = False
    steps: tuple[StepEnds, ...] = ()
    """Empty for a cuDNN op."""


def cudnn_run(op: Op) -> Run:
    states = (1, 2) if cudnn_ops.stated_shape(op)["cell"] == "lstm" else (1,)
    return Run(
        (op,),
        (op.source(0),),
        (Edge(op),),
        0 if cudnn_ops.is_time_major(op) else 1,
        starts_from_zero=all(is_zero(op.source(index)) for index in states),
        has_mask=len(op.inputs) == 5 and op.source(4).op.kind != "Fill",
    )


@dataclass(frozen=True, eq=False)
class StepEnds:
    """What goes into a step, and what comes out."""

    step: StepOps
    x: Edge
    state: Edge
    output: Edge

    @property
    def states(self) -> list[tuple[Edge, Edge]]:
        """Each state before and after."""
        return [(self.state, self.output), *filter(None, [self.step.memory])]


def runs_of(steps: Sequence[StepEnds]) -> list[Run]:
    """Sorts one cell's steps into runs: a step continues the run whose state it gets."""
    makers = {new: ends for ends in steps for _, new in ends.states}
    chains: dict[StepEnds, list[StepEnds]] = {}
    for ends in sorted(steps, key=lambda ends: ends.step.product.rank):
        given = (value for old, _ in ends.states for value in sources.state_sources(old))
        earlier = [chains[makers[value]] for value in given if makers.get(value) in chains]
        chains[ends] = earlier[0] if earlier and not _takes_sequence(ends) else []
        chains[ends].append(ends)
    return [_run(chain) for ends, chain in chains.items() if chain[0] is ends]


def _takes_sequence(ends: StepEnds) -> bool:
    return ends.step.product.kind.startswith("BlockLSTM")


def _run(chain: list[StepEnds]) -> Run:
    first, outputs = chain[0], tuple(ends.output for ends in chain)
    starts: list[Edge] = []
    handed_on: list[tuple[Edge, set[Edge]]] = []
    has_mask = False
    for old, new in first.states:
        for value in sources.state_sources(old):
            if not sources.is_loop_state(value):
                starts.append(value)
                continue
            start, fed_back = value.op.source(0), sources.fed_back(value)
            starts += sources.state_sources(start)
            handed_on.append((new, {*sources.state_sources(fed_back)}))
            has_mask |= origin(fed_back).op.kind.startswith("Select")
    if len(chain) > 1:
        handed_on = [
            (before[1], {*sources.state_sources(after[0])})
            for previous, ends in pairwise(chain)
            for before, after in zip(previous.states, ends.states, strict=True)
        ]
    own = set(outputs)
    # That happens where steps of two runs were taken for one, or input and state change places.
    reads_itself = any(sources.sources(ends.x) & own for ends in chain)
    return Run(
        tuple(ends.step.product for ends in chain),
        tuple(ends.x for ends in chain),
        outputs,
        0 if _takes_sequence(first) else None,
        starts_from_zero=all(map(is_zero, starts)),
        has_mask=has_mask,
        keeps_state=all(new in given for new, given in handed_on) and not reads_itself,
        steps=tuple(chain),
    )
