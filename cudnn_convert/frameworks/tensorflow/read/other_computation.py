"""Lists what a graph computes besides its stacks. Whatever is not known to be wiring counts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    READS_NO_VALUES,
    Edge,
    Op,
    origin,
    producers,
    reach,
)
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run
from cudnn_convert.frameworks.tensorflow.dataflow.sequences import SequenceFlow, SequenceView
from cudnn_convert.frameworks.tensorflow.dataflow.sources import (
    fed_back,
    is_loop_state,
    state_sources,
)
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.library import STRING
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
from cudnn_convert.rnn.stack import Stack


def other_computation(document: TensorFlowFile, stacks: Sequence[Stack]) -> list[str]:
    if not document.graph.ops or not stacks:
        return []
    uses = [(stack, layers) for stack in stacks for layers in sites_of(stack).uses]
    runs = [run for _, layers in uses for row in layers for run in row]
    flow = SequenceFlow(runs, document.weights)
    if outputs := document.served_outputs():  # a SavedModel also has functions for training
        needed = reach((value.op for value in outputs), producers)
        served = {run for run in runs if run.ops[0] in needed}
        uses = [(stack, layers) for stack, layers in uses if served.intersection(chain(*layers))]
    else:
        outputs = _loose_ends(document, runs)
    tops = {run: stack for stack, layers in uses for run in layers[-1]}
    found = [name for output in outputs for name in _after_stack(flow, tops, output)]
    for stack in stacks:
        own = [layers for owner, layers in uses if owner is stack]
        found += _around_stack(flow, stack, own)
    return list(dict.fromkeys(found))


def _loose_ends(document: TensorFlowFile, runs: Sequence[Run]) -> list[Edge]:
    """A graph without a signature gives whatever it computes from its inputs and does not use."""

    def users(op: Op) -> list[Op]:
        return [user for user in op.consumers if not user.kind.startswith(READS_NO_VALUES)]

    ops = document.graph.ops
    inputs = [op for op in ops if _is_input(op) and op.attribute("dtype", "type") != STRING]
    computed = reach([*inputs, *(run.ops[0] for run in runs)], users)
    # What leads to a run's output is judged as that run's input or state.
    inside = reach((value.op for run in runs for value in run.outputs), producers)

    def is_left_over(op: Op) -> bool:
        """A loop puts out its final states and arrays whether or not anybody wants them."""
        end = origin(Edge(op)).op
        if end.kind != "Exit":
            is_argument = op.node is None and "LoopVariable" in (op.kind, end.kind)
            return op in inside or is_argument or op.kind.endswith(("While", "Call"))
        last = end.source(0)
        last = fed_back(last) if is_loop_state(last) else last
        made = (value.op for value in state_sources(last))
        return any(maker in inside or maker.kind.startswith("Tensor") for maker in made)

    ends = (op for op in ops if op in computed and not op.consumers and not op.home[1])
    return [Edge(op) for op in ends if not is_left_over(op)]


def _after_stack(flow: SequenceFlow, tops: dict[Run, Stack], output: Edge) -> list[str]:
    """Nothing if this output is a stack's, in the order of time."""
    for axis in (0, 1):
        views = flow.parts(SequenceView((output,), axis))
        if len(views) == 1 and _is_input(views[0].op) and not views[0].reversed:
            return []  # an input, under another name or transposed
        row = [run for run in map(flow.run_at, views) if run and run in tops]
        if len(row) < len(views):
            continue
        stack = tops[row[0]]
        directions = [(tops[run], run.backwards) for run in row]
        both = stack.shape.bidirectional and directions == [(stack, False), (stack, True)]
        if any(view.masked for view in views):
            return [f"the lengths or mask of {stack.name}"]
        if (both or len(row) == 1) and flow.is_output_of(views, row, backwards=False):
            return []
        return [f"the order in which the outputs of {stack.name} are given"]
    return [view.op.label for view in views if flow.run_at(view) not in tops]


def _around_stack(
    flow: SequenceFlow, stack: Stack, uses: Sequence[Sequence[Sequence[Run]]]
) -> Iterator[str]:
    if not uses:
        yield f"whatever the graph does with {stack.name}"
    for layers in uses:
        inputs = set()
        for run in chain(*layers):
            if not run.starts_from_zero:
                yield f"the initial state of {stack.name}"
            if run.has_mask or any(view.masked for view in flow.inputs_of(run)):
                yield f"the lengths or mask of {stack.name}"
        for run in layers[0]:
            views = flow.inputs_of(run)
            inputs |= {(view.values, view.time_axis) for view in views}
            if len(set(views)) < len(views):
                yield f"the repetition of the input of {stack.name}"
            for view in views:
                if flow.run_at(view):
                    yield f"the connection from another recurrent layer to {stack.name}"
                elif not _is_input(view.op) or view.time_axis is None:
                    yield view.op.label
                elif view.reversed != run.backwards:
                    yield f"the reversal of the input of {stack.name}"
        if len(inputs) > 1:
            yield f"the several inputs of {stack.name}"


def _is_input(op: Op) -> bool:
    return op.kind.startswith("Placeholder")
