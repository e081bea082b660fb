"""What a Keras 2 SavedModel says of its layers, from which `load_model` builds them anew."""

from __future__ import annotations

from typing import Any

from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.files import companion, parse_file
from cudnn_convert.frameworks.tensorflow.file.library import KerasMetadata

METADATA_NAME = "keras_metadata.pb"
PLAIN_CLASSES = {"CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU"}


def layer_configs(document: TensorFlowFile) -> dict[str, dict[str, Any]]:
    """Each layer's `class_name` and `config`, by its path."""
    if document.files.form != "SavedModel" or not document.objects:
        return {}
    if metadata := read_metadata(document):
        texts = {node.node_id: node.metadata for node in metadata.nodes}
    else:  # before 2.4
        nodes = document.proto.meta_graphs[0].object_graph_def.nodes
        texts = {number: node.user_object.metadata for number, node in enumerate(nodes)}
    paths = document.objects.paths
    return {
        paths[number]: parse_json(text, "the Keras metadata", _without_tuples)
        for number, text in texts.items()
        if text and number in paths
    }


def read_metadata(document: TensorFlowFile) -> Any:
    """None if the model has no such file."""
    path = document.files.graph and document.files.graph.parent / METADATA_NAME
    return parse_file(companion(path), KerasMetadata) if path and path.exists() else None


def _without_tuples(entry: dict[str, Any]) -> Any:
    return entry.get("items") if entry.get("class_name") == "__tuple__" else entry
