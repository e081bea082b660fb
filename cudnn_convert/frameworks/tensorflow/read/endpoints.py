"""A graph's inputs and outputs, and the tf2onnx command that takes them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.read.finding import sites_of
from cudnn_convert.frameworks.tensorflow.read.graph import Op, Value
from cudnn_convert.frameworks.tensorflow.read.sites import is_gpu_training
from cudnn_convert.frameworks.tensorflow.read.values import static_shape
from cudnn_convert.rnn.stack import Stack

_TRAINING = re.compile(r"(\A|/)gradients(_[0-9]+)?/|_grad/|cross_entropy|loss|accuracy|metric")
_NO_RESULT = re.compile(
    r"Assign|Apply|Summary|Shape|Size|Rank|Assert|NoOp|Stack|Switch|Exit|Scatter"
)
_TELLING = re.compile(r"(?i)output|logit|predict|prob|softmax|\AIdentity(_[0-9]+)?\Z")


def serving_signature(document: TensorFlowFile) -> tuple[int, str] | None:
    """The number of the graph that serves, and the name of its signature."""
    if document.files.form != "SavedModel":
        return None
    choices = [
        ("serve" not in meta.meta_info_def.tags, key != "serving_default", number, key)
        for number, meta in enumerate(metas_of(document.proto))
        for key in meta.signature_def
        if not key.startswith("__")
    ]
    return min(choices)[2:] if choices else None


def bare_endpoints(document: TensorFlowFile, stacks: Sequence[Stack]) -> tuple[list[Op], list[Op]]:
    """A graph without a signature does not state them: the last nodes after its stacks."""
    ops = document.graph.ops
    starts = [op for stack in stacks for op in sites_of(stack).ops]
    inputs = reach(starts, producers)
    excluded = [op for op in ops if is_gpu_training(op.kind)]
    if document.bundle:  # a training graph's loss also takes labels
        excluded += [op for op in ops if _TRAINING.search(op.name) or _is_total(op)]
        excluded += [op for op in ops if op.kind == "Placeholder" and op not in inputs]
    after = reach(starts or ops, lambda op: [] if op.kind == "Shape" else op.consumers)
    after -= reach(excluded, lambda op: op.consumers)
    results = [op for op in ops if op in after and not op.home[1] and _gives_result(op)]
    telling = [op for op in results if _TELLING.search(op.name)]
    named = [op for op in telling if "/" not in op.name] or telling
    candidates = (
        named if named and (document.bundle or named[0].name.startswith("Identity")) else results
    )
    earlier = reach((p for op in candidates for p in producers(op)), producers)
    outputs = [op for op in candidates if op not in earlier]
    needed = reach(outputs, producers)
    return [op for op in ops if op in needed and op.kind == "Placeholder"], outputs


def tf2onnx_hint(
    document: TensorFlowFile, stacks: Sequence[Stack], model: Path, text: bool = False
) -> list[Note]:
    """`model` is the frozen graph, the SavedModel's folder or the checkpoint's .meta."""
    form = document.files.form
    words = ["python", "-m", "tf2onnx.convert"]
    if signature := serving_signature(document):
        tags = metas_of(document.proto)[signature[0]].meta_info_def.tags
        if len(tags) != 1:  # tf2onnx takes only one
            return []
        words += [f"--saved-model={model}", f"--tag={tags[0]}", f"--signature_def={signature[1]}"]
    else:
        inputs, outputs = bare_endpoints(document, stacks)
        if text or form == "SavedModel" or not (inputs and outputs):
            return []
        words.append(f"--{'checkpoint' if form == 'checkpoint' else 'graphdef'}={model}")
        words += [f"--inputs={_tensor_list(inputs)}", f"--outputs={_tensor_list(outputs)}"]
    words.append(
        f"--output={model.parent / model.name.removesuffix('.meta').removesuffix('.pb')}.onnx"
    )
    return [Note("hint", "", f"for ONNX, run: {shlex.join(words)}")]


def _tensor_list(ops: Iterable[Op]) -> str:
    return ",".join(f"{op.name}:0" for op in ops)


def _is_total(op: Op) -> bool:
    """One number for the whole batch, as a loss is."""
    return op.kind in ("Sum", "Mean") and static_shape(Value(op)) == []


def _gives_result(op: Op) -> bool:
    return op.node is not None and not _NO_RESULT.search(op.kind)


def producers(op: Op) -> list[Op]:
    return [value.op for value in op.inputs]


def reach(starts: Iterable[Op], following: Callable[[Op], list[Op]]) -> set[Op]:
    found: set[Op] = set()
    pending = list(starts)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += following(op)
    return found
