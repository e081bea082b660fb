"""Reads ONNX: one stack for each LSTM, GRU and RNN node."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cudnn_convert.checkpoint import Checkpoint, unique_name
from cudnn_convert.errors import Refused
from cudnn_convert.facts import Facts
from cudnn_convert.formats.onnx.cells import is_weight
from cudnn_convert.formats.onnx.document import Document
from cudnn_convert.formats.onnx.nodes import CELLS, WEIGHT_SLOTS, SharedCells, read_node
from cudnn_convert.formats.onnx.other_layers import other_layers
from cudnn_convert.formats.onnx.walk import Edge, Visit, Walk
from cudnn_convert.notes import Note, listed

_RECURRENT_KIND = re.compile("LSTM|Lstm|GRU|Gru|RNN|Rnn")
_RECURRENT_TENSOR = re.compile(r"(weight|bias)_hh|recurrent_kernel|h2h_weight")
_STATE_SLOTS = (5, 6)


def read(path: Path, facts: Facts) -> Checkpoint:
    document = Document(path)
    walk = _walk(document)
    checkpoint = Checkpoint(path, has_graph=True, document=document)
    shared: SharedCells = {}
    repeats: Counter[str] = Counter()
    names: set[str] = set()
    inside: set[str] = set()
    outside: set[str] = set()
    for visit in walk.visits:
        own_slots: list[int] = []
        if visit.kind in CELLS:
            count = repeats[visit.name]
            name = unique_name(f"{visit.name}_{count}" if count else visit.name or "rnn", names)
            repeats[visit.name] += 1
            names.add(name)
            try:
                checkpoint.stacks.append(read_node(name, visit, shared))
            except Refused as refusal:
                checkpoint.refusals.append(str(refusal))
            else:
                own_slots = [*WEIGHT_SLOTS, *(s for s in _STATE_SLOTS if _is_zero(visit.input(s)))]
                checkpoint.export_notes += _surroundings(name, visit, own_slots)
        elif _RECURRENT_KIND.search(visit.kind):
            checkpoint.refusals.append(
                f"{visit.name} is a {visit.kind} node, which is not supported"
            )
        moves = visit.moves
        for slot, edge in enumerate(visit.inputs):
            # A node that only moves a constant hands it on to its own users.
            if edge and not (moves and (slot == 0 or visit.kind == "Concat")):
                (inside if slot in own_slots else outside).update(edge.stored)
    checkpoint.tensors = {
        name: tensor
        for name, tensor in walk.stored.items()
        if (name in outside or name not in inside) and is_weight(tensor)
    }
    unrolled = [name for name in checkpoint.tensors if _RECURRENT_TENSOR.search(name)]
    if unrolled := [name for name in unrolled if name not in inside]:
        checkpoint.refusals.append(
            f"{listed(unrolled)}: recurrent weights that no LSTM, GRU or RNN node takes"
        )
    if loops := _recurrent_loops(walk):
        checkpoint.refusals.append(
            f"{listed(loops)}: a recurrence that runs step by step, with no LSTM, GRU or RNN node"
        )
    checkpoint.layers = [
        layer
        for layer in other_layers(walk, names)
        if all(source in checkpoint.tensors for source in layer.sources)
    ]
    message = "left out: it is sparse, or of a type that is not read"
    checkpoint.export_notes += [Note("left_out", name, message) for name in walk.unread]
    return checkpoint


def _walk(document: Document) -> Walk:
    """MXNet's exporter cuts the weights out of one vector, by the shape of the node's input."""
    walk = Walk(document, {})
    weights = (v.input(slot) for v in walk.visits if v.kind in CELLS for slot in WEIGHT_SLOTS)
    if any(edge and not edge.tensor and edge.producer for edge in weights):
        return Walk(document, document.inferred_shapes())
    return walk


def _recurrent_loops(walk: Walk) -> list[str]:
    """Those that multiply their state by a matrix, unless they hand it to a native node too."""
    products = (v.input(0) for v in walk.visits if v.kind in ("MatMul", "Gemm"))
    states = (v.input(slot) for v in walk.visits if v.kind in CELLS for slot in _STATE_SLOTS)
    native = {"", *(edge.carried_by for edge in states if edge)}
    return list(dict.fromkeys(e.carried_by for e in products if e and e.carried_by not in native))


def _is_zero(edge: Edge | None) -> bool:
    values = edge and (edge.tensor or edge.elements)
    return edge is None or bool(values and not values.load().any())


def _surroundings(name: str, visit: Visit, own_slots: list[int]) -> Iterator[Note]:
    states = [
        edge for slot in _STATE_SLOTS if slot not in own_slots and (edge := visit.input(slot))
    ]
    if stored := [source for edge in states for source in edge.stored]:
        yield Note("surroundings", name, f"it starts from the stored state {listed(stored)}")
    elif states:
        yield Note("surroundings", name, "the graph gives it an initial state")
    if visit.input(4):
        yield Note("surroundings", name, "the graph gives it the length of each sequence")
    x = visit.input(0)
    before = x.producer if x else None
    if before and before.kind == "Transpose" and before.attributes.get("perm") == [1, 0, 2]:
        yield Note("surroundings", name, "a Transpose feeds it: the model may be batch-first")
    if before and before.kind == "ReverseSequence":
        yield Note("surroundings", name, "the graph reverses its input in time")
