"""Reads TensorFlow checkpoints, frozen graphs and SavedModels."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.tensorflow.dataflow import cudnn_ops
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Op
from cudnn_convert.frameworks.tensorflow.file.document import (
    TensorFlowFile,
    open_document,
    training_note,
)
from cudnn_convert.frameworks.tensorflow.file.keras_metadata import PLAIN_CLASSES, layer_configs
from cudnn_convert.frameworks.tensorflow.read.context import ReadContext, sites_of
from cudnn_convert.frameworks.tensorflow.read.cudnn_stacks import CudnnStacks
from cudnn_convert.frameworks.tensorflow.read.graph_stacks import GraphStacks
from cudnn_convert.frameworks.tensorflow.read.keras_stacks import KerasStacks
from cudnn_convert.frameworks.tensorflow.read.other_computation import other_computation
from cudnn_convert.frameworks.tensorflow.read.other_layers import other_weights
from cudnn_convert.rnn.stack import BufferShape, Stack

_KERAS_CONFIG = "/.ATTRIBUTES/OBJECT_CONFIG_JSON"


def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.document = document = open_document(path, facts, checkpoint.notes)
    checkpoint.form = _form(document)
    checkpoint.has_graph = bool(document.graph.ops)
    context = ReadContext(checkpoint, document, facts)
    configs = layer_configs(document)
    cells = GraphStacks(context)
    cudnn = CudnnStacks(context, cells)
    cudnn.read_ops()
    KerasStacks(context, configs).read(leaving=cells.keys)
    cudnn.read_stored()
    cells.refuse_other_recurrences()
    _plan_lowering(document, cudnn)
    rebuilt = [entry for entry in configs.values() if entry.get("class_name") in PLAIN_CLASSES]
    document.obstacles += [
        f"no op of the graph runs {stack.name}, so there is none to replace; pass --stacks-only"
        for stack in checkpoint.stacks
        if stack.layout == "cudnn"
        and not any(map(cudnn_ops.needs_gpu, sites_of(stack).ops))
        and not (rebuilt and sites_of(stack).keras)  # saved without traces, for `load_model` alone
    ]
    checkpoint.stacks.sort(key=_place_in_flow)
    _find_gpu_only(checkpoint, document)
    checkpoint.gpu_only += [f"{entry['class_name']} {entry.get('name')}" for entry in rebuilt]
    checkpoint.other_computation += other_computation(document, checkpoint.stacks)
    checkpoint.tensors, checkpoint.layers = other_weights(context, configs)
    checkpoint.export_notes += training_note(document.training)
    others = document.bundle.others if document.bundle else ()
    if unread := [key for key in others if key[0] != "_" and _KERAS_CONFIG not in key]:
        message = f"holds no numbers, so an export has no place for it: {listed(unread, 3)}"
        checkpoint.export_notes.append(Note("dropped", "", message))
    return checkpoint


def _form(document: TensorFlowFile) -> str:
    if document.files.form != "checkpoint" or not document.bundle:
        return document.files.form
    kind = "object-based" if document.objects else "V1" if document.bundle.is_v1 else "V2"
    return f"{kind} checkpoint with .meta" if document.proto else f"{kind} checkpoint"


def _plan_lowering(document: TensorFlowFile, cudnn: CudnnStacks) -> None:
    shapes, unbiased = cudnn.shapes, cudnn.without_first_bias
    for op in filter(cudnn_ops.needs_gpu, document.graph.ops):
        role = cudnn_ops.role_of(op)
        shape = shapes.get(op)
        if role == "gradient":
            shape = BufferShape("lstm", 1, 1)  # its replacement computes nothing
        elif role != "run":
            shape = _buffer_shape(op, shapes)
        try:
            if shape is None:
                raise Refused(f"the graph does not state the sizes of {op.name}")
            spec = cudnn_ops.spec_of(op, shape, op not in unbiased)
            if document.specs.setdefault((*op.home, op.name), spec) != spec:
                raise Refused(f"{op.name} runs with other sizes in each call of its function")
        except Refused as refusal:
            document.obstacles.append(str(refusal))


def _buffer_shape(op: Op, of_runs: dict[Op, BufferShape]) -> BufferShape | None:
    """For an op that sizes, fills or saves a buffer. Only its length shows cuDNN 5's layout."""
    shape = cudnn_ops.buffer_shape(op, cudnn_ops.stated_shape(op), None)
    old = shape and replace(shape, keeps_unused_matrices=True)
    return old if old in of_runs.values() else shape


def _find_gpu_only(checkpoint: Checkpoint, document: TensorFlowFile) -> None:
    ops = document.graph.ops
    names = [op.name for op in ops if cudnn_ops.needs_gpu(op) or cudnn_ops.is_gpu_training(op.kind)]
    if not document.objects:  # TensorFlow 2 moves a pinned node by itself
        pinned = (op.node for op in ops if op.node and cudnn_ops.is_pinned(op.node))
        names += [f"device {node.device}" for node in pinned]
    checkpoint.gpu_only = list(dict.fromkeys(names))
    spatial = (op for op in ops if op.kind.startswith(("Conv", "MaxPool", "AvgPool", "Depthwise")))
    if found := [op.name for op in spatial if op.attribute("data_format", "s", b"")[:2] == b"NC"]:
        message = f"only oneDNN builds run channels-first ops on a CPU: {listed(found, 3)}"
        checkpoint.notes.append(Note("caution", "", message))


def _place_in_flow(stack: Stack) -> float:
    return min((op.rank for op in sites_of(stack).ops), default=float("inf"))
