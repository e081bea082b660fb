"""A graph's inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from cudnn_convert.frameworks.tensorflow.dataflow.constants import static_shape
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_ops import is_gpu_training
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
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


def stack_ops(stacks: Sequence[Stack]) -> list[Op]:
    return [op for stack in stacks for op in sites_of(stack).ops]


def results_after(
    document: TensorFlowFile, starts: Sequence[Op], labels: Iterable[Op] = ()
) -> list[Op]:
    """The top-level ops that compute something from these, and are not for training."""
    ops = document.graph.ops
    excluded = [*labels, *(op for op in ops if is_gpu_training(op.kind))]
    if document.bundle:
        excluded += [op for op in ops if _TRAINING.search(op.name) or _is_total(op)]
    after = reach(starts, lambda op: [] if op.kind == "Shape" else op.consumers)
    after -= reach(excluded, lambda op: op.consumers)
    return [op for op in ops if op in after and not op.home[1] and _gives_result(op)]


def last_of(ops: Sequence[Op]) -> list[Op]:
    """Those that lead to none of the others."""
    earlier = reach((source for op in ops for source in producers(op)), producers)
    return [op for op in ops if op not in earlier]


def is_named_as_output(name: str) -> bool:
    return bool(_TELLING.search(name))


def bare_endpoints(document: TensorFlowFile, stacks: Sequence[Stack]) -> tuple[list[Op], list[Op]]:
    """The likeliest inputs and outputs of a graph without a signature."""
    ops, starts = document.graph.ops, stack_ops(stacks)
    inputs = reach(starts, producers)
    labels = [op for op in ops if op.kind == "Placeholder" and op not in inputs and document.bundle]
    results = results_after(document, starts or ops, labels)
    telling = [op for op in results if is_named_as_output(op.name)]
    named = [op for op in telling if "/" not in op.name] or telling
    candidates = (
        named if named and (document.bundle or named[0].name.startswith("Identity")) else results
    )
    outputs = last_of(candidates)
    needed = reach(outputs, producers)
    return [op for op in ops if op in needed and op.kind == "Placeholder"], outputs


def _is_total(op: Op) -> bool:
    """One number for the whole batch, as a loss is."""
    return op.kind in ("Sum", "Mean") and static_shape(Edge(op)) == []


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
