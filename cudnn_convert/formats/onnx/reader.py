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
_RECURRENT_TENSOR = re.compile(r"(weight|bias)_hh|recurrent_kernel")
_STATE_SLOTS = (5, 6)


def read(path: Path, facts: Facts) -> Checkpoint:
    walk = Walk(Document(path))
    checkpoint = Checkpoint(path, has_graph=True)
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
        for slot, edge in enumerate(visit.inputs):
            # A node that only moves a constant hands it on to its own users.
            if edge and not (slot == 0 and visit.moves):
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
    checkpoint.layers = [
        layer
        for layer in other_layers(walk, names)
        if all(source in checkpoint.tensors for source in layer.sources)
    ]
    message = "left out: it is sparse, or of a type that is not read"
    checkpoint.export_notes += [Note("left_out", name, message) for name in walk.unread]
    return checkpoint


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
