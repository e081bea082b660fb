"""Calls the stacks that the reader found, in place of their ops or unrolled steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.tensorflow.dataflow import cudnn_ops
from cudnn_convert.frameworks.tensorflow.dataflow.constants import slice_index
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    CONCATS,
    Edge,
    Op,
    concat_inputs,
    origin,
    producers,
    reach,
)
from cudnn_convert.frameworks.tensorflow.dataflow.runs import Run
from cudnn_convert.frameworks.tensorflow.dataflow.sources import is_loop_state, state_sources
from cudnn_convert.frameworks.tensorflow.model import views
from cudnn_convert.frameworks.tensorflow.model.block_cells import block_sequence
from cudnn_convert.frameworks.tensorflow.model.joining import PendingStack, pending_stack
from cudnn_convert.frameworks.tensorflow.model.op_call import Handler, Item, OpCall
from cudnn_convert.frameworks.tensorflow.model.tracer import dims_of
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
from cudnn_convert.graph import shaping
from cudnn_convert.graph.expansions import pack_steps, unpack_steps
from cudnn_convert.graph.layers import UnpackSteps
from cudnn_convert.graph.nodes import BOOL, ShapeError, Unsupported, Value
from cudnn_convert.rnn.cells.recogniser import CellStep
from cudnn_convert.rnn.stack import Layers, Stack

if TYPE_CHECKING:
    from cudnn_convert.frameworks.tensorflow.model.translator import Translator

_CUDNN_ATTRIBUTES = ("rnn_mode", "input_mode", "direction", "num_proj", "time_major")
"""The reader has put these into the stack."""


@dataclass(frozen=True, eq=False)
class StackPart:
    """A run, and the part of a stack that it computes: one cell, or all of a cuDNN op's."""

    run: Run
    stack: Stack
    layers: Layers


class CountedSteps(NamedTuple):
    """Which steps count; all of them by default. With both, the lengths are the mask's counts."""

    lengths: Value | None = None
    mask: Value | None = None
    """(time, batch, 1)"""


class StackResults(NamedTuple):
    y: Value
    """Time-major, and zero at the steps that do not count."""
    finals: Sequence[Value]
    """Each h, and then each c."""
    repeating: Callable[[Value | None], Value] | None = None
    """With a mask: y with the latest output at masked steps, given what precedes the first."""


class StackCalls:
    def __init__(self, translator: Translator) -> None:
        self._translator, self._graph = translator, translator.graph
        self.cells_in_loops: list[StackPart] = []
        self.state_updates: set[Op] = set()
        """The assignments that a stateful layer's call stands for."""
        self._of_ops: dict[Op, StackPart] = {}
        self._of_steps: dict[Edge, StackPart] = {}
        for cell in (cell for stack in self._graph.source.stacks for cell in _cells(stack)):
            if cell.run.time_axis is not None:
                self._of_ops[cell.run.ops[0]] = cell
            elif _is_in_loop(cell.run):
                self.cells_in_loops.append(cell)
            else:
                self._of_steps |= {new: cell for step in cell.run.steps for new in step.states}

    def leave_out_steps_at(self, edges: set[Edge]) -> None:
        """Unrolled steps that the reader traced back to these edges are translated as ops."""
        for cell in set(self._of_steps.values()):
            taken = (edge for step in cell.run.steps for edge in (step.x, *step.previous))
            if not edges.isdisjoint(taken):
                self._forget_steps(cell)

    def _forget_steps(self, cell: StackPart) -> None:
        self._of_steps = {edge: part for edge, part in self._of_steps.items() if part is not cell}

    def handler(self, edge: Edge) -> Handler | None:
        op = edge.op
        if cudnn_ops.role_of(op) == "run":
            return self._cudnn_op
        if op.kind.startswith("BlockLSTM"):
            return self._block_op
        if op.kind == "StridedSlice" and op.source(0).op.kind.startswith("BlockLSTM"):
            is_last_c = op.source(0).port == 1 and slice_index(op) == (-1,)
            return self._last_cell_state if is_last_c else None
        return self._unrolled_step if edge in self._of_steps else None

    def is_buffer(self, op: Op, source: Edge) -> bool:
        """The reader has unpacked a cuDNN op's weights, so that input is never translated."""
        return cudnn_ops.role_of(op) == "run" and source == op.inputs[3]

    def run_cell(
        self,
        cell: StackPart,
        x: Value,
        starts: Sequence[Value],
        steps: CountedSteps,
        stateful: bool = False,
        dropout: float = 0.0,
    ) -> StackResults:
        """On a time-major sequence. One that the graph reversed is run backwards instead."""
        graph, (lengths, mask) = self._graph, steps
        if x.rank != 3:
            raise ShapeError(f"it takes a batch of sequences, not {x}")
        if lengths and graph.fill_of(lengths) == x.dims[0]:
            lengths = None
        reading = views.reading_of(x, lengths)
        backwards = reading.reversed and len(cell.layers[0]) == 1
        if mask:
            flips = backwards and not lengths  # Keras's loops reverse the mask with the sequence
            if flips and views.reading_of(mask).reversed:
                mask = views.reverse(mask, 0)
            elif flips:
                backwards = False
            mask = views.squeeze(views.swap(mask), 2)
        ordered = views.reverse(x, 0, lengths) if backwards else x
        batch_first = reading.batch_first or mask is not None
        taken, counts = views.swap(ordered) if batch_first else ordered, lengths
        if mask:
            taken, counts = self._translator.once((taken, mask), partial(pack_steps, taken, mask))
        given = [None if stateful or graph.fill_of(start) == 0 else start for start in starts]
        settings = PendingStack.Settings(cell.stack, batch_first, stateful, dropout)
        node = pending_stack(settings, cell.layers, backwards, taken, counts, given)
        graph.nodes.append(node)

        def output(repeat: bool, before: Value | None = None) -> Value:
            y = node.outputs[0]
            y = unpack_steps(UnpackSteps(backwards, repeat), y, mask, before) if mask else y
            y = views.swap(y) if batch_first else y
            return views.reverse(y, 0, lengths) if backwards else y

        repeating = partial(output, True) if mask else None
        return StackResults(output(False), node.outputs[1:], repeating)

    def is_plain_step(self, step: CellStep) -> bool:
        """Whether its products take a batch of x and h themselves, and no masked copies."""
        value = self._translator.value
        x, *states = map(value, (step.x, *step.previous))
        is_broadcast = x.shape[0] == 1 and states[0].shape[0] not in (1, None)
        if is_broadcast or any(each.rank != 2 for each in (x, *states)):
            return False
        others = set()
        for product in (op for op in step.products if "MatMul" in op.kind):
            operand = product.source(0).op
            edges = concat_inputs(operand)[0] if operand.kind in CONCATS else product.inputs[:1]
            if value(product.inputs[0]) is not x:  # x may be a concatenation itself
                others |= set(map(value, edges)) - {x, states[0]}
        if step.equations.variant.reset_before and len(others) == 1:
            reset = self._graph.made_by(others.pop(), "Mul")
            return reset is not None and states[0] in reset.inputs
        return not others

    def claim_states(self, states: Sequence[tuple[Edge, Sequence[Edge]]]) -> bool:
        """Whether each initial state is a variable to which the final state is assigned."""
        weights, updates = self._translator.document.weights, []
        for start, finals in states:
            key = weights.keys.get(_unshaped(start).op)
            assignments = (
                op
                for variable, ops in weights.assigned.items()
                if key and weights.keys.get(variable) == key
                for op in ops
            )
            updates.append([op for op in assignments if _unshaped(op.inputs[1]) in finals])
        if all(updates):
            self.state_updates.update(*updates)
        return all(updates)

    def _cell_of(self, op: Op) -> StackPart:
        if op not in self._of_ops:
            causes = "; ".join(self._graph.source.refusals)
            raise Unsupported(causes or "its weights make no recurrent layer")
        return self._of_ops[op]

    def _cudnn_op(self, at: OpCall) -> Item:
        cell, time_major = self._cell_of(at.op), cudnn_ops.is_time_major(at.op)
        count = len(cell.layers) * len(cell.layers[0])
        if at.port > cell.stack.state_count:
            raise Unsupported("the model uses cuDNN's scratch space")
        results = self._translator.once(at.op, lambda: self._run_cudnn(at, cell, count))
        if not at.port:
            return results.y if time_major else views.swap(results.y)
        finals = results.finals[(at.port - 1) * count : at.port * count]
        if time_major or count == 1:
            return views.stack(finals, 0 if time_major else 1)
        batch, size = dims_of(finals[0])
        return views.reshape(views.stack(finals, 0), [batch, count, size])

    def _run_cudnn(self, at: OpCall, cell: StackPart, count: int) -> StackResults:
        op, time_major = at.op, cudnn_ops.is_time_major(at.op)
        ports = range(1, 1 + cell.stack.state_count)
        x, starts = at.value(0), []
        for state in map(at.value, ports):
            if state.rank != 3:
                raise ShapeError(f"its initial state has the shape {state}")
            if time_major or count == 1:
                rows = [views.select(state, 0 if time_major else 1, row) for row in range(count)]
            else:  # TensorFlow hands a batch-major state to cuDNN as it lies in memory
                whole = views.reshape(state, [count, *dims_of(state)[::2]])
                rows = [views.select(whole, 0, row) for row in range(count)]
            starts += [at.with_fill(row, state) for row in rows]
        rate = at.attribute("dropout") if at.attribute("is_training") and cell.layers[1:] else 0
        if rate:
            message = "cuDNN's dropout between layers, which is for training"
            self._graph.notes.append(Note("dropped", cell.stack.name, message))
        at.ignore(*_CUDNN_ATTRIBUTES, "dropout", "seed", "seed2")
        at.refuse_unread()
        lengths = at.value(4) if op.inputs[4:] else None
        mask = _counted_mask(lengths) if lengths and cudnn_ops.keras_pieces(op) else None
        stateful = self.claim_states([(op.inputs[port], [Edge(op, port)]) for port in ports])
        x = x if time_major else views.swap(x)
        return self.run_cell(cell, x, starts, CountedSteps(lengths, mask), stateful, round(rate, 6))

    def _block_op(self, at: OpCall) -> Item:
        return self._run_block(at).y if at.port == 6 else block_sequence(at)

    def _last_cell_state(self, at: OpCall) -> Item:
        block = OpCall(self._translator, at.op.source(0))
        if block.sizes(0)[0] != block.value(1).dims[0]:
            return self._translator.translate_op(at)
        return self._run_block(block).finals[1]

    def _run_block(self, at: OpCall) -> StackResults:
        def run() -> StackResults:
            x, count = at.value(1), at.value(0)
            lengths = at.with_fill(shaping.expand(count, [self._graph.free(x.dims[1])]), count)
            starts = [at.value(3), at.value(2)]
            return self.run_cell(self._cell_of(at.op), x, starts, CountedSteps(lengths))

        return self._translator.once(at.op, run)

    def _unrolled_step(self, at: OpCall) -> Item:
        """Steps that are more than a plain run, and an LSTM's earlier c, are translated as ops."""
        edge = Edge(at.op, at.port)
        cell = self._of_steps[edge]
        self._forget_steps(cell)
        found = self._run_unrolled(cell)
        self._translator.items |= found
        return found[edge] if edge in found else self._translator.translate_op(at)

    def _run_unrolled(self, cell: StackPart) -> dict[Edge, Value]:
        translator, steps = self._translator, cell.run.steps
        if not set(cell.run.ops).isdisjoint(reach((step.x.op for step in steps), producers)):
            return {}  # a decoder that reads its own output
        for before, after in pairwise(steps):
            if list(map(_unshaped, before.states)) != list(map(_unshaped, after.previous)):
                return {}  # a mask or a wrapper comes between them
        xs = [translator.value(step.x) for step in steps]
        first, last = steps[0].previous, steps[-1].states
        starts = list(map(translator.value, first))
        if not self._is_plain_chain(steps, starts):
            return {}
        stateful = self.claim_states([(old, [new]) for old, new in zip(first, last, strict=True)])
        results = self.run_cell(cell, views.stack(xs, 0), starts, CountedSteps(), stateful)
        found = {step.states[0]: views.select(results.y, 0, n) for n, step in enumerate(steps)}
        return dict(zip(last, results.finals, strict=True)) | found

    def _is_plain_chain(self, steps: Sequence[CellStep], starts: Sequence[Value]) -> bool:
        """Whether each step gets the very states of the step before it."""
        translator = self._translator
        known, given = dict(translator.items), list(starts)
        try:
            for step in steps:
                states = list(map(translator.value, step.previous))
                if states != given or not self.is_plain_step(step):
                    return False
                given = [self._graph.fresh("state", x.dtype, x.dims) for x in given]
                translator.items |= zip(step.states, given, strict=True)
            return True
        finally:
            translator.items = known


def _counted_mask(lengths: Value) -> Value | None:
    """The mask whose steps Keras counted. It asserts that padding comes last, and we cannot, so
    the mask itself is used: that is right for any padding."""
    graph = views.tracer_of(lengths)
    total = graph.made_by(lengths, "ReduceSum")
    cast = total and graph.made_by(views.first_input(total), "Cast")
    if not (total and cast and (mask := views.first_input(cast)).dtype == BOOL and mask.rank == 2):
        return None
    mask = views.unsqueeze(mask, 2)
    return views.swap(mask) if graph.numbers(total.inputs[1]) == [1] else mask


def _cells(stack: Stack) -> list[StackPart]:
    if stack.variant.opaque:
        return []
    cells = []
    for use in sites_of(stack).uses:
        for weights, row in zip(stack.layers, use, strict=False):
            for run in row:
                one = weights[-1] if run.backwards else weights[0]
                layers = stack.layers if _is_whole(run, stack) else ((one,),)
                cells.append(StackPart(run, stack, layers))
    return cells


def _is_whole(run: Run, stack: Stack) -> bool:
    """Whether it is a cuDNN op for all of the stack. Keras has one for each direction."""
    if run.steps:
        return False
    return bool(cudnn_ops.stated_shape(run.ops[0])["bidirectional"] == stack.shape.bidirectional)


def _is_in_loop(run: Run) -> bool:
    return any(map(is_loop_state, state_sources(run.steps[0].previous[0])))


def _unshaped(edge: Edge) -> Edge:
    """Looks through casts, and through axes of size 1 that are added or dropped."""
    edge = origin(edge)
    while edge.op.kind in ("Cast", "ExpandDims", "Squeeze") or _takes_only_row(edge.op):
        edge = edge.op.source(0)
    return edge


def _takes_only_row(op: Op) -> bool:
    """As Keras takes the state of its one layer from a cuDNN op."""
    if op.kind != "StridedSlice" or slice_index(op) != (0,):
        return False
    source = op.source(0).op
    return cudnn_ops.role_of(source) == "run" and bool(cudnn_ops.keras_pieces(source))
