"""Which signature serves, and which ops lead to one another."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.read.graph import Op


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
