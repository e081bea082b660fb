"""The likely inputs and outputs of a graph that has no signature."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from cudnn_convert.frameworks.tensorflow.dataflow.constants import static_shape
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_ops import is_gpu_training
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, producers, reach
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
from cudnn_convert.rnn.stack import Stack

_TRAINING = re.compile(r"(\A|/)gradients(_[0-9]+)?/|_grad/|cross_entropy|loss|accuracy|metric")
_NO_RESULT = re.compile(
    r"Assign|Apply|Summary|Shape|Size|Rank|Assert|NoOp|Stack|Switch|Exit|Scatter"
)
_OUTPUT_NAME = re.compile(r"(?i)output|logit|predict|prob|softmax|\AIdentity(_[0-9]+)?\Z")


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
    top_level = (op for op in ops if op in after and op.node is not None and not op.home[1])
    return [op for op in top_level if not _NO_RESULT.search(op.kind)]


def last_of(ops: Sequence[Op]) -> list[Op]:
    """Those that lead to none of the others."""
    earlier = reach((source for op in ops for source in producers(op)), producers)
    return [op for op in ops if op not in earlier]


def is_named_as_output(name: str) -> bool:
    return bool(_OUTPUT_NAME.search(name))


def bare_endpoints(document: TensorFlowFile, stacks: Sequence[Stack]) -> tuple[list[Op], list[Op]]:
    """The likeliest inputs and outputs of a graph without a signature."""
    ops, starts = document.graph.ops, stack_ops(stacks)
    inputs = reach(starts, producers)
    labels = [op for op in ops if op.kind == "Placeholder" and op not in inputs and document.bundle]
    results = results_after(document, starts or ops, labels)
    named = [op for op in results if is_named_as_output(op.name)]
    named = [op for op in named if "/" not in op.name] or named
    # A frozen graph holds only what its outputs need, and TensorFlow 2 calls those Identity.
    names_decide = named and (document.bundle or named[0].name.startswith("Identity"))
    outputs = last_of(named if names_decide else results)
    needed = reach(outputs, producers)
    return [op for op in ops if op in needed and op.kind == "Placeholder"], outputs


def _is_total(op: Op) -> bool:
    """One number for the whole batch, as a loss is."""
    return op.kind in ("Sum", "Mean") and static_shape(Edge(op)) == []
