"""What a Keras 2 SavedModel says of its layers, from which `load_model` builds them anew."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

from cudnn_convert.formats.tensorflow.document import Document
from cudnn_convert.formats.tensorflow.files import companion, parse_file
from cudnn_convert.formats.tensorflow.library import KerasMetadata

METADATA_NAME = "keras_metadata.pb"
CPU_NAMES = {"CuDNNLSTM": "RewrittenCuDNNLSTM", "CuDNNGRU": "RewrittenCuDNNGRU"}
"""Keras does not know these classes, so it calls the layer's saved functions instead."""


def layer_configs(document: Document) -> dict[str, dict[str, Any]]:
    """Each layer's `class_name` and `config`, by its path."""
    if document.files.form != "SavedModel" or not document.objects:
        return {}
    if path := _metadata_file(document):
        texts = {n.node_id: n.metadata for n in parse_file(path, KerasMetadata).nodes}
    else:  # before 2.4
        nodes = document.proto.meta_graphs[0].object_graph_def.nodes
        texts = {number: node.user_object.metadata for number, node in enumerate(nodes)}
    paths = document.objects.paths
    return {
        paths[number]: json.loads(text, object_hook=_without_tuples)
        for number, text in texts.items()
        if text and number in paths
    }


def cpu_metadata(document: Document) -> bytes | None:
    """The contents for the rewritten model's metadata file, if they differ from the source's."""
    if not (path := _metadata_file(document)):
        return None
    old = parse_file(path, KerasMetadata)
    new = copy.deepcopy(old)
    for node in new.nodes:
        _rename_classes(node)
    return None if new == old else bytes(new.SerializeToString(deterministic=True))


def cpu_objects(object_graph: Any) -> Any:
    """A copy of a SavedModel's object graph, which up to TensorFlow 2.4 holds the metadata too."""
    renamed = copy.deepcopy(object_graph)
    for node in renamed.nodes:
        _rename_classes(node.user_object)
    return renamed


def _metadata_file(document: Document) -> Path | None:
    path = document.files.graph and document.files.graph.parent / METADATA_NAME
    return companion(path) if path and path.exists() else None


def _without_tuples(entry: dict[str, Any]) -> Any:
    return entry.get("items") if entry.get("class_name") == "__tuple__" else entry


def _rename_classes(holder: Any) -> None:
    def renamed(entry: dict[str, Any]) -> dict[str, Any]:
        name = CPU_NAMES.get(str(entry.get("class_name")))
        return entry | {"class_name": name} if name else entry

    if any(f'"{name}"' in holder.metadata for name in CPU_NAMES):
        holder.metadata = json.dumps(json.loads(holder.metadata, object_hook=renamed))
