"""Reads a CNTK model."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint, ParsedFile
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import map_file
from cudnn_convert.core.arrays import FLOAT16, DType
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.cntk import SPLIT_MAGIC, V1_MAGIC
from cudnn_convert.frameworks.cntk.file.decode import decode
from cudnn_convert.frameworks.cntk.file.ops import IDENTITIES
from cudnn_convert.frameworks.cntk.file.schema import DTYPE_CODES, Record
from cudnn_convert.frameworks.cntk.read.constants import Constants
from cudnn_convert.frameworks.cntk.read.graph import CntkGraph, CntkNode
from cudnn_convert.frameworks.cntk.read.layers import FoundLayer, read_layers
from cudnn_convert.frameworks.cntk.read.stacks import StackFinder, site_of
from cudnn_convert.frameworks.cntk.read.weight_names import name_weights
from cudnn_convert.rnn.stack import Stack


@dataclass(frozen=True)
class CntkModel(ParsedFile):
    """The document of a v2 checkpoint."""

    graph: CntkGraph
    constants: Constants
    names: dict[str, str]
    """By uid, each weight's name in `Checkpoint.tensors`."""
    layers: dict[CntkNode, FoundLayer]
    split: bool
    """Whether the file has the form for 2 GB and more."""
    broken_stacks: list[str]

    def require_whole_stacks(self) -> None:
        if self.broken_stacks:
            raise Refused("; ".join(self.broken_stacks))


def read(path: Path, facts: Facts) -> Checkpoint:
    data = map_file(path)
    if data[: len(V1_MAGIC)] == V1_MAGIC:
        from cudnn_convert.frameworks.cntk.read.v1_model import read_v1_model

        return read_v1_model(path, data)
    document = decode(data, str(path))
    _require_model(document, path)
    return read_document(path, document, split=data[:4] == SPLIT_MAGIC)


def read_document(path: Path, document: Record, *, split: bool = False) -> Checkpoint:
    graph = CntkGraph(document)
    constants = Constants(graph)
    checkpoint = Checkpoint(path, form="v2 model", has_graph=True)
    finder = StackFinder(checkpoint, graph, constants)
    finder.find()
    in_stacks = {node for stack in checkpoint.stacks for node in site_of(stack).nodes}
    names = name_weights(graph, constants, in_stacks)
    checkpoint.tensors = {name: graph.variables[uid]["value"] for uid, name in names.items()}
    layers = read_layers(checkpoint, graph, names, in_stacks)
    checkpoint.other_computation = _other_computation(checkpoint.stacks, graph, in_stacks)
    checkpoint.gpu_only += without_cpu_kernel(graph)
    checkpoint.document = CntkModel(graph, constants, names, layers, split, finder.broken_stacks)
    return checkpoint


def _other_computation(
    stacks: list[Stack], graph: CntkGraph, in_stacks: set[CntkNode]
) -> list[str]:
    """The layers and operations outside the stacks, and outputs from the inside of one."""
    found = [
        f"{node.label} ({node.kind})"
        for node in graph.nodes
        if node not in in_stacks and node.op not in IDENTITIES
    ]
    for stack in stacks:
        site = site_of(stack)
        inner = {node.output for node in site.nodes} - {site.last.output}
        passed_on = (n.inputs[0] for n in graph.nodes if n.op in IDENTITIES and n not in in_stacks)
        if not inner.isdisjoint([*graph.outputs, *passed_on]):
            found.append(f"{stack.name} (an output of its cell state, or of one direction)")
    return list(dict.fromkeys(found))


def without_cpu_kernel(graph: CntkGraph, dtype: DType | None = None) -> list[str]:
    """The nodes besides stacks that CNTK runs only through cuDNN. `dtype` is that of --dtype."""
    has_half = any(v.get("data_type") == DTYPE_CODES[FLOAT16] for v in graph.variables.values())
    all_half = has_half and all(node.op != "Cast" for node in graph.nodes)
    found = []
    for node in (node for node in graph.nodes if node.op in ("Convolution", "Pooling")):
        kernel = graph.weight(node.inputs[0])
        is_half = kernel.dtype == FLOAT16 if kernel else all_half
        if max(node.attributes.get("dilation") or [1]) > 1:
            found.append(f"{node.label} (dilated convolution)")
        elif is_half if dtype is None else dtype == FLOAT16:
            found.append(f"{node.label} (float16 {node.op.lower()})")
    return found


def _require_model(document: Record, path: Path) -> None:
    if "Learners" in document:
        model = shlex.quote(str(path.with_suffix(""))) if path.suffix.lower() == ".ckp" else ""
        raise UnreadableSource(
            f"{path} is the learner state of a CNTK trainer (.ckp) and holds no weights; "
            f"convert the model that was saved with it{model and ', '}{model}"
        )
    if missing := sorted({"root", "uid", "inputs", "primitive_functions"} - document.keys()):
        raise UnreadableSource(
            f"{path} is cut off, or is a CNTK dictionary that is no model: it has no {missing[0]!r}"
        )
