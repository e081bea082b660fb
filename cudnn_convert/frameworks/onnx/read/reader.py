"""Reads ONNX: one stack for each LSTM, GRU and RNN node."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers import binary
from cudnn_convert.containers.unreadable import unreadable_tensor
from cudnn_convert.core.names import UniqueNames, unique_name
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.onnx.file.document import (
    CELLS,
    OLD_FILL,
    PRODUCER,
    WEIGHT_SLOTS,
    OnnxFile,
)
from cudnn_convert.frameworks.onnx.read.data_flow import DataFlow, Visit
from cudnn_convert.frameworks.onnx.read.layers import other_layers
from cudnn_convert.frameworks.onnx.read.recurrent import SharedCells, read_node, why_not_runnable
from cudnn_convert.frameworks.onnx.read.reversal import behind_reversals, reversed_axes
from cudnn_convert.frameworks.onnx.read.steps import written_out_cells
from cudnn_convert.frameworks.onnx.read.surroundings import (
    LENGTHS_SLOT,
    STATE_SLOTS,
    is_zero,
    other_computation,
)
from cudnn_convert.graph.onnx_cells import is_weight

_RECURRENT_KIND = re.compile("LSTM|Lstm|GRU|Gru|RNN|Rnn")
_RECURRENT_TENSOR = re.compile(r"(weight|bias)_hh|recurrent_kernel|h2h_weight")


def read(path: Path, facts: Facts) -> Checkpoint:
    document = OnnxFile(path)
    flow = _data_flow(document)
    checkpoint = Checkpoint(path, has_graph=True, document=document)
    checkpoint.files = {binary.inside(path.parent, name) for name in document.external_files()}
    own_slots = _read_stacks(checkpoint, document, flow)
    checkpoint.gpu_only += [
        f"{visit.name} (onnxruntime runs no {OLD_FILL})"
        for visit in flow.visits
        if visit.kind == OLD_FILL
    ]
    # The stored tensors that the stacks use, and those that anything else uses.
    inside: set[str] = set()
    outside: set[str] = set()
    for visit in flow.visits:
        moves = visit.moves
        for slot, edge in enumerate(visit.inputs):
            # A node that only moves a constant hands it on to its own users.
            if edge and not (moves and (slot == 0 or visit.kind == "Concat")):
                (inside if slot in own_slots.get(visit, ()) else outside).update(edge.stored)
    checkpoint.tensors = {
        name: tensor
        for name, tensor in flow.stored.items()
        if (name in outside or name not in inside) and is_weight(tensor)
    }
    in_no_stack = [name for name in checkpoint.tensors if name not in inside]
    checkpoint.refusals += _other_recurrences(flow, in_no_stack)
    checkpoint.layers = [
        layer
        for layer in other_layers(flow, document, [stack.name for stack in checkpoint.stacks])
        if all(source in checkpoint.tensors for source in layer.sources)
    ]
    reason = "a sparse or complex tensor, or one of less than 8 bits, is not read"
    for name in flow.unread:
        checkpoint.tensors[unique_name(name, checkpoint.tensors)] = unreadable_tensor(name, reason)
    checkpoint.other_computation = other_computation(flow)
    checkpoint.export_notes += [Note("dropped", name, "text, not weights") for name in flow.texts]
    checkpoint.export_notes += [
        Note("surroundings", visit.name, f"the graph reverses axis {axis} here")
        for visit in flow.visits
        for axis in reversed_axes(visit)
    ]
    return checkpoint


def _read_stacks(
    checkpoint: Checkpoint, document: OnnxFile, flow: DataFlow
) -> dict[Visit, list[int]]:
    """Returns the inputs that each node's stack stands for."""
    # Our own models have each layer's direction on its node, whatever comes before it.
    is_ours = document.model.producer_name == PRODUCER
    turned = set() if is_ours else behind_reversals(flow.visits)
    shared: SharedCells = {}
    names = UniqueNames()
    own_slots = {}
    for visit in (visit for visit in flow.visits if visit.kind in CELLS):
        name = names.claim(visit.name or "rnn")
        if reason := why_not_runnable(visit, document.opset):
            checkpoint.gpu_only.append(f"{name} (onnxruntime runs no {visit.kind} with {reason})")
        try:
            stack = read_node(name, visit, shared)
        except Refused as refusal:
            checkpoint.refusals.append(str(refusal))
            continue
        if visit in turned:
            # `sites` tells whoever runs the node alone to reverse its input too.
            stack = replace(stack, go_backwards=not stack.go_backwards, sites=visit.main_node)
            message = "the graph reverses its input in time, which counts as its direction"
            checkpoint.export_notes.append(Note("surroundings", name, message))
        checkpoint.stacks.append(stack)
        own_slots[visit] = [*WEIGHT_SLOTS, *(s for s in STATE_SLOTS if is_zero(visit.input(s)))]
        checkpoint.export_notes += _surroundings(name, visit, own_slots[visit])
    for cell in () if is_ours else written_out_cells(flow, checkpoint.refusals):
        name = names.claim(cell.stack.name)
        checkpoint.stacks.append(replace(cell.stack, name=name))
        own_slots |= cell.slots
        message = "the graph runs one step of it, with the states as inputs and outputs"
        checkpoint.export_notes.append(Note("surroundings", name, message))
    return own_slots


def _other_recurrences(flow: DataFlow, other_tensors: list[str]) -> Iterator[str]:
    """A refusal for each that is no LSTM, GRU or RNN node."""
    for visit in flow.visits:
        if visit.kind not in CELLS and _RECURRENT_KIND.search(visit.kind):
            yield f"{visit.name} is a {visit.kind} node, which is not supported"
    if unrolled := list(filter(_RECURRENT_TENSOR.search, other_tensors)):
        yield (
            f"{listed(unrolled)}: recurrent weights that no LSTM, GRU or RNN node takes. A cell "
            "in elementary nodes is read only as one standard step, from the model's inputs to its "
            "outputs: convert the file it came from"
        )
    if loops := _recurrent_loops(flow):
        yield f"{listed(loops)}: a recurrence that runs step by step, with no LSTM, GRU or RNN node"


def _data_flow(document: OnnxFile) -> DataFlow:
    """MXNet's exporter cuts the weights out of one vector, by the shape of the node's input."""
    flow = DataFlow(document, {})
    weights = (v.input(slot) for v in flow.visits if v.kind in CELLS for slot in WEIGHT_SLOTS)
    if any(edge and not edge.tensor and edge.producer for edge in weights):
        return DataFlow(document, document.inferred_shapes())
    return flow


def _recurrent_loops(flow: DataFlow) -> list[str]:
    """Those that multiply their state by a matrix, unless they hand it to a native node too."""
    products = (v.input(0) for v in flow.visits if v.kind in ("MatMul", "Gemm"))
    states = (v.input(slot) for v in flow.visits if v.kind in CELLS for slot in STATE_SLOTS)
    native = {"", *(edge.carried_by for edge in states if edge)}
    return list(dict.fromkeys(e.carried_by for e in products if e and e.carried_by not in native))


def _surroundings(name: str, visit: Visit, own_slots: list[int]) -> Iterator[Note]:
    states = [edge for slot in STATE_SLOTS if slot not in own_slots and (edge := visit.input(slot))]
    if stored := [source for edge in states for source in edge.stored]:
        yield Note("surroundings", name, f"it starts from the stored state {listed(stored)}")
    elif states:
        yield Note("surroundings", name, "the graph gives it an initial state")
    if visit.input(LENGTHS_SLOT):
        yield Note("surroundings", name, "the graph gives it the length of each sequence")
    before = visit.source(0)
    if before and before.kind == "Transpose" and before.attributes.get("perm") == [1, 0, 2]:
        yield Note("surroundings", name, "a Transpose feeds it: the model may be batch-first")
