"""Whole CNTK v2 models: batch-major, with sequences that are equally long within one batch."""

from __future__ import annotations

from collections import Counter

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.names import short_kind
from cudnn_convert.frameworks.cntk.model.walk import GraphConverter
from cudnn_convert.frameworks.cntk.read.reader import CntkModel


def build(source: Checkpoint, options: Options) -> Builder:
    builder = Builder(source, options)
    builder.readable_names = _readable_names(source)
    GraphConverter(builder).run()
    return builder


def _readable_names(source: Checkpoint) -> dict[str, str]:
    """What has no name in CNTK is called by its kind and a number, as in `dense_2`."""
    model, counts = source.parsed(CntkModel), Counter[str]()
    uids = model.graph.functions.keys() | model.graph.variables.keys()
    names: dict[str, str] = {}

    def number(path: str, kind: str) -> None:
        outer, _, own = path.rpartition(".")
        if own in uids and path not in names:
            kind = f"{outer}_{short_kind(kind)}" if outer else short_kind(kind)
            counts[kind] += 1
            names[path] = f"{kind}_{counts[kind]}"

    for stack in source.stacks:
        number(stack.name, stack.cell.partition("_")[0])
    for node in model.graph.nodes:
        if found := model.layers.get(node):
            number(found.layer.name, node.kind if node.scope else type(found.layer).__name__)
            if node.label in uids:
                names.setdefault(node.label, names.get(found.layer.name, found.layer.name))
        number(node.label, node.kind)
    for name in model.names.values():
        owner, _, own = name.rpartition(".")
        number(name, "weight")
        if owner in names:
            names[name] = f"{names[owner]}_{own}"
    return names
