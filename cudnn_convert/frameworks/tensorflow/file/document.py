"""A source as TensorFlow stores it: its graphs, its checkpoint, and names for its weights."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint.checkpoint import ParsedFile
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.names import natural_order, unique_name
from cudnn_convert.core.notes import Note, counted, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.tensorflow.dataflow.constants import is_filler
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_spec import CudnnSpec
from cudnn_convert.frameworks.tensorflow.dataflow.ops import VARIABLES, Edge, ExpandedGraph
from cudnn_convert.frameworks.tensorflow.dataflow.weights import GraphWeights
from cudnn_convert.frameworks.tensorflow.file.bundle import Bundle
from cudnn_convert.frameworks.tensorflow.file.files import Files, locate, parse_file
from cudnn_convert.frameworks.tensorflow.file.library import GraphDef, MetaGraphDef, SavedModel
from cudnn_convert.frameworks.tensorflow.file.objects import OBJECT_GRAPH_KEY, VALUE, Objects
from cudnn_convert.frameworks.tensorflow.file.training_state import lone_averages, training_state

DEFAULT_SIGNATURE = "serving_default"
NodeKey = tuple[int, str, str]
"""The number of the graph, the function's name ("" at the top level) and the node's name."""


@dataclass
class TensorFlowFile(ParsedFile):
    files: Files
    proto: Any
    """A GraphDef, MetaGraphDef or SavedModel; None for a checkpoint without a graph."""
    bundle: Bundle | None
    objects: Objects | None
    graph: ExpandedGraph
    weights: GraphWeights
    keys: dict[str, str] = field(default_factory=dict)
    """Each weight's key in `weights`, by the name that we report. No training state."""
    training: list[str] = field(default_factory=list)
    """The keys of optimizer state."""
    specs: dict[NodeKey, CudnnSpec] = field(default_factory=dict)
    """How to replace each cuDNN node."""
    obstacles: list[str] = field(default_factory=list)
    """Why the graph cannot be rewritten."""
    claimed: set[str] = field(default_factory=set)
    """The keys that belong to a stack, or to something recurrent that was refused."""

    def signatures(self) -> tuple[int, dict[str, Any]]:
        """The number of the graph that serves, and its signatures by name, the default first."""
        choices = []
        metas = self.proto.meta_graphs if self.files.form == "SavedModel" else ()
        for number, meta in enumerate(metas):
            names = sorted(meta.signature_def, key=lambda name: (name != DEFAULT_SIGNATURE, name))
            if own := {
                name: meta.signature_def[name] for name in names if not name.startswith("__")
            }:
                likelihood = "serve" in meta.meta_info_def.tags, DEFAULT_SIGNATURE in own
                choices.append((likelihood, (number, own)))
        return max(choices, key=lambda choice: choice[0])[1] if choices else (0, {})

    def served_outputs(self) -> list[Edge]:
        """Those of all signatures."""
        number, signatures = self.signatures()
        ports = (port for signature in signatures.values() for port in signature.outputs.values())
        parts = (part for port in ports for part in port.composite_tensor.components or [port])
        names = sorted({part.name or part.coo_sparse.values_tensor_name for part in parts})
        return [self.graph.tensor(number, name) for name in names if name]

    def unclaimed(self) -> dict[str, Tensor]:
        tensors = self.weights.tensors
        return {name: tensors[key] for name, key in self.keys.items() if key not in self.claimed}


@dataclass(frozen=True)
class _BareGraph:
    graph_def: Any
    object_graph_def: Any


def metas_of(proto: Any) -> list[Any]:
    """The MetaGraphDefs, or something with the same `graph_def`."""
    if isinstance(proto, GraphDef):
        return [_BareGraph(proto, MetaGraphDef().object_graph_def)]
    return [] if proto is None else list(getattr(proto, "meta_graphs", [proto]))


def open_document(path: Path, facts: Facts, notes: list[Note]) -> TensorFlowFile:
    files = locate(path, facts)
    notes += files.notes
    bundle = Bundle(files.prefix) if files.prefix else None
    message = {"checkpoint": MetaGraphDef, "frozen graph": GraphDef, "SavedModel": SavedModel}
    proto = parse_file(files.graph, message[files.form], files.text) if files.graph else None
    graph = ExpandedGraph(metas_of(proto))
    if files.graph and not graph.ops:
        raise UnreadableSource(f"{files.graph} is cut off or damaged: it holds no graph")
    unfrozen = any(op.kind in VARIABLES for op in graph.ops)
    if files.graph and files.form == "SavedModel" and unfrozen and not bundle:
        missing = files.graph.parent / "variables" / "variables.index"
        raise UnreadableSource(f"{missing} is missing: it belongs to this SavedModel")
    stored = bundle.tensors if bundle else {}
    objects = None
    if bundle and OBJECT_GRAPH_KEY in bundle.others:
        objects = Objects(bundle.load(OBJECT_GRAPH_KEY).item(), stored, {*graph.objects.values()})
    weights = GraphWeights(graph, stored, objects.keys if objects else {})
    document = TensorFlowFile(files, proto, bundle, objects, graph, weights)
    _name_weights(document, stored, facts)
    return document


def _name_weights(document: TensorFlowFile, stored: dict[str, Tensor], facts: Facts) -> None:
    objects = document.objects
    keys = dict(objects.names) if objects else {}
    for key in sorted(stored, key=natural_order):
        if not objects or key not in objects.described:
            keys.setdefault(key.removesuffix(VALUE), key)
    named = {name: stored[key] for name, key in keys.items()}
    averages = {name: keys[average] for name, average in lone_averages(named).items()}
    if averages and _averages_stand_in(document, averages, facts):
        keys |= averages
    state = training_state(named)
    document.keys = {name: key for name, key in keys.items() if name not in state}
    kept = set(document.keys.values())
    document.training = [key for key in stored if key not in kept]
    # A graph with variables has constants too, but those are no weights.
    constants = () if stored else document.weights.keys.items()
    for key in dict.fromkeys(key for op, key in constants if not is_filler(op)):
        document.keys[unique_name(variable_name(key), document.keys)] = key


def _averages_stand_in(document: TensorFlowFile, averages: dict[str, str], facts: Facts) -> bool:
    about = facts.about("")
    restored = {(op.name, key) for op, key in document.weights.keys.items()}
    if restored.issuperset(averages.items()):
        return about.shown("moving_averages", True, "the graph, whose Saver restores them")
    found_in = (
        f"whether the model is meant to run on the moving averages of {listed(list(averages), 3)}, "
        "which the checkpoint holds in place of those weights"
    )
    return about.ask("moving_averages", (True, False), found_in, has_default=False)


def variable_name(node: str) -> str:
    """Folding constants renames a frozen variable after the node that read it."""
    return re.sub(r"(/read)?/_[0-9]+__cf__[0-9]+\Z", "", node)


def training_note(keys: list[str]) -> list[Note]:
    names = [key.removesuffix(VALUE) for key in keys]
    message = (
        f"{counted(len(names), 'tensor')} that no prediction depends on, such as an optimizer's "
        f"state, a counter or a second copy of converted weights ({listed(names, 3)})"
    )
    return [Note("dropped", "", message)] if names else []
