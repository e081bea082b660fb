"""Writes a graph as ONNX. Each layer becomes its expansion, and each loop a Scan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from cudnn_convert.checkpoint.builder import Builder, widest_float
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, DType
from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.onnx.file.document import (
    WEIGHT_SLOTS,
)
from cudnn_convert.frameworks.onnx.write.saving import graph_proto, save
from cudnn_convert.graph.layers import Recurrent
from cudnn_convert.graph.nodes import LayerCall, Loop, Node, Primitive, all_nodes
from cudnn_convert.graph.onnx_cells import is_weight
from cudnn_convert.graph.operators import node_proto
from cudnn_convert.rnn.stack import Stack


def graph_dtype(source: Checkpoint, options: Options) -> DType:
    """onnxruntime runs recurrent nodes in no other types."""
    return FLOAT16 if widest_float(source, options) == FLOAT16 else FLOAT32


def write_model(graph: Builder, destination: Path, options: Options) -> Written:
    written = _write_graph(graph, destination)
    layers = (node.layer for node in all_nodes(graph.nodes) if isinstance(node, LayerCall))
    looped = {each.stack.name for each in layers if isinstance(each, Recurrent) and each.needs_loop}
    for stack, placed in zip(graph.source.stacks, written.stacks, strict=True):
        if stack.name in looped:
            message = "no native node computes this, so it runs step by step in a Scan"
            written.notes.append(Note("changed", stack.name, message))
        elif not placed.parts and stack.name not in graph.inlined_stacks:
            written.notes.append(Note("dropped", stack.name, "no output depends on it"))
        elif placed.parts and stack.shape.proj_size:
            message = "the projection is folded into the recurrent matrix, and follows as a MatMul"
            written.notes.append(Note("merged", stack.name, message))
    return written


def _write_graph(graph: Builder, destination: Path) -> Written:
    """Writes what the graph's outputs depend on, and accounts for it."""
    needed = {value.name for value in graph.outputs}
    nodes = _live_protos(_protos(graph.nodes), needed)
    constants = [
        helper.make_node("Constant", [], [value.name], value=numpy_helper.from_array(array))
        for value, array in graph.literals.items()
        if value.name in needed
    ]
    weights = {
        value: weight.tensor.astype(graph.dtype)
        for value, weight in graph.weights.items()
        if value.name in needed
    }
    # Constants precede all nodes, so that the bodies of loops see them too.
    notes = save([*constants, *nodes], graph.inputs, graph.outputs, weights, destination)
    saved = {node.name for node in _with_bodies(nodes)}
    cells: dict[str, list[Primitive]] = {}
    in_cells = set()
    for node in all_nodes(graph.nodes):
        if isinstance(node, Primitive) and node.stack and node.name in saved:
            cells.setdefault(node.stack.name, []).append(node)
            in_cells |= {value for slot, value in enumerate(node.inputs) if slot in WEIGHT_SLOTS}
    others = {v.name: t for v, t in weights.items() if v not in in_cells and is_weight(t)}
    placed = [_placed(stack, cells.get(stack.name, [])) for stack in graph.source.stacks]
    return Written(placed, others, notes)


def _protos(nodes: Iterable[Node]) -> list[onnx.NodeProto]:
    protos = []
    for node in nodes:
        outputs = [value.name for value in node.outputs]
        if isinstance(node, LayerCall):
            protos += _protos(node.expansion)
        elif isinstance(node, Loop):
            protos.append(node_proto("Scan", node.inputs, outputs, "", _scan_attributes(node)))
        elif isinstance(node, Primitive):
            protos.append(node_proto(node.kind, node.inputs, outputs, node.name, node.attributes))
    return protos


def _scan_attributes(loop: Loop) -> dict[str, object]:
    body = _live_protos(_protos(loop.body), {value.name for value in loop.body_outputs})
    inputs, outputs = (len(side) - loop.state_count for side in (loop.inputs, loop.outputs))
    return {
        "body": graph_proto(loop.name, body, loop.body_inputs, loop.body_outputs),
        "num_scan_inputs": inputs,
        "scan_input_directions": [int(loop.backwards)] * inputs,
        "scan_output_directions": [int(loop.backwards)] * outputs or None,
    }


def _live_protos(nodes: Sequence[onnx.NodeProto], needed: set[str]) -> list[onnx.NodeProto]:
    """The nodes that the needed values come from. Adds all that they take to `needed`."""
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(name for inner in _with_bodies([node]) for name in inner.input)
    return kept[::-1]


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_bodies(attribute.g.node)


def _placed(stack: Stack, nodes: Sequence[Primitive]) -> Placed:
    """Where a stack went, however often it was called."""
    pieces = [node.stack for node in nodes if node.stack]
    if not pieces:
        return Placed(stack.name, parts=(), expected=replace(stack, layers=()))
    cells = [weights for piece in pieces for weights in piece.layers[0]]
    width = stack.shape.directions
    layers = tuple(tuple(cells[at : at + width]) for at in range(0, len(cells), width))
    settings = ", ".join(f"{key}={value!r}" for key, value in nodes[0].attributes.items())
    usage = f"{nodes[0].kind}({settings})"
    usage = usage if len(nodes) == 1 else f"{len(nodes)} x {usage}"
    names = tuple(node.name for node in nodes)
    return Placed(stack.name, usage, names, replace(pieces[0], layers=layers))
