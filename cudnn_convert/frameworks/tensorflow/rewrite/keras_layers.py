"""Makes Keras 2's `load_model` build LSTM and GRU where a SavedModel has CuDNNLSTM and CuDNNGRU.

`load_model` builds a layer from its config, and never calls the functions that we rewrote. So each
such layer gets a plain config, and a cell with its weights in the plain layout. The old variables
stay for the saved functions, in an object where Keras does not take them for weights.
"""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.keras.read import cells
from cudnn_convert.frameworks.tensorflow.file import objects
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.keras_metadata import PLAIN_CLASSES, read_metadata

_LAYER = "_tf_keras_layer"


@dataclass
class PlainLayers:
    """The parts of the rewritten SavedModel that differ from the source's."""

    saved_objects: Any
    metadata: Any
    """None where the objects hold it, as before TensorFlow 2.4."""
    variables: dict[str, Tensor]


def plain_layers(document: TensorFlowFile) -> PlainLayers | None:
    """None if the model has no CuDNN layer."""
    if document.files.form != "SavedModel" or not (document.objects and document.bundle):
        return None
    editor = _ObjectEditor(document)
    layers = [n for n, entry in editor.entries.items() if entry.get("class_name") in PLAIN_CLASSES]
    if not layers:
        return None
    for number in layers:
        editor.add_cell(number)
    return editor.finish()


class _ObjectEditor:
    """The SavedModel and its checkpoint each have the objects, under the same numbers."""

    def __init__(self, document: TensorFlowFile) -> None:
        assert document.objects
        assert document.bundle
        self.keys, self.variables = document.objects.keys, document.bundle.everything()
        self.saved = copy.deepcopy(document.proto.meta_graphs[0].object_graph_def)
        self.stored = copy.deepcopy(document.objects.proto)
        while len(self.stored.nodes) < len(self.saved.nodes):
            self.stored.nodes.add()
        self.metadata = read_metadata(document)
        self.holders = {n: node.user_object for n, node in enumerate(self.saved.nodes)}
        if self.metadata:
            self.holders = {node.node_id: node for node in self.metadata.nodes}
        self.entries = {n: json.loads(h.metadata) for n, h in self.holders.items() if h.metadata}

    def add_cell(self, layer: int) -> None:
        children = {child.local_name: child.node_id for child in self.saved.nodes[layer].children}
        if "recurrent_kernel" not in children:  # the unbuilt pattern inside a Bidirectional
            return
        entry = self.entries[layer]
        if any(children.get(role) not in self.keys for role in cells.ROLES):
            raise Refused(f"the CuDNN layer {entry.get('name')} lacks one of its variables")
        old = [self.variables[self.keys[children[role]]] for role in cells.ROLES]
        stack = cells.read_layer(str(entry.get("name")), [old], Facts().about(""), cells.TF_2)
        cell = self._add_object(layer, "cell", _LAYER)
        self._describe_cell(cell, layer, stack.cell, stack.shape.hidden_size)
        holder = self._add_object(layer, objects.CUDNN_WEIGHTS, "_generic_user_object")
        new = cells.store_cell(stack, stack.layers[0][0], "gemm")
        for role, tensor in zip(cells.ROLES, new, strict=True):
            self._add_variable(cell, role, children[role], tensor)
            for graph in (self.saved, self.stored):
                edges = graph.nodes[layer].children
                edges.remove(next(edge for edge in edges if edge.local_name == role))
                graph.nodes[holder].children.add(node_id=children[role], local_name=role)
        # TensorFlow 1.15 saved no shape, without which the loader cannot build the layer.
        shape = {"class_name": "TensorShape", "items": [None, None, stack.shape.input_size]}
        for number, other in self.entries.items():
            wraps = any(child.node_id == layer for child in self.saved.nodes[number].children)
            if number == layer or (wraps and other.get("class_name") == "Bidirectional"):
                other.setdefault("build_input_shape", shape)

    def _add_node(self, parent: int, name: str) -> int:
        number = len(self.saved.nodes)
        for graph in (self.saved, self.stored):
            graph.nodes.add()
            graph.nodes[parent].children.add(node_id=number, local_name=name)
        return number

    def _add_object(self, parent: int, name: str, identifier: str) -> int:
        number = self._add_node(parent, name)
        described = self.saved.nodes[number].user_object
        described.identifier = identifier
        described.version.producer = described.version.min_consumer = 1
        return number

    def _add_variable(self, cell: int, role: str, like: int, tensor: Tensor) -> None:
        number = self._add_node(cell, role)
        variable = self.saved.nodes[number].variable
        variable.CopyFrom(self.saved.nodes[like].variable)
        variable.shape.Clear()
        for size in tensor.shape:
            variable.shape.dim.add(size=size)
        key = f"_cudnn_convert_cell_{cell}/{role}{objects.VALUE}"
        attributes = self.stored.nodes[number].attributes
        attributes.add(name="VARIABLE_VALUE", full_name=variable.name, checkpoint_key=key)
        self.variables[key] = tensor

    def _describe_cell(self, cell: int, layer: int, kind: str, units: int) -> None:
        self.holders[cell] = self.saved.nodes[cell].user_object
        if self.metadata:
            path = f"{self.holders[layer].node_path}.cell"
            self.holders[cell] = self.metadata.nodes.add(
                node_id=cell, node_path=path, identifier=_LAYER, version=self.holders[layer].version
            )
        name, class_name = f"{kind}_cell", f"{kind.upper()}Cell"
        config = {"name": name, "units": units} | _settings(kind.upper())
        self.entries[cell] = {"name": name, "class_name": class_name, "config": config}

    def finish(self) -> PlainLayers:
        for number, entry in self.entries.items():
            plain = json.loads(json.dumps(entry), object_hook=_plain_config)
            if plain != json.loads(self.holders[number].metadata or "null"):
                self.holders[number].metadata = json.dumps(plain)
        self.variables[objects.OBJECT_GRAPH_KEY] = Tensor.of(
            np.array(self.stored.SerializeToString(), object)
        )
        return PlainLayers(self.saved, self.metadata, self.variables)


def _plain_config(entry: dict[str, Any]) -> dict[str, Any]:
    """Also reaches the copies of a layer's config inside its wrapper's and its model's."""
    name = PLAIN_CLASSES.get(str(entry.get("class_name")))
    if not name:
        return entry
    return entry | {"class_name": name, "config": entry["config"] | _settings(name)}


def _settings(class_name: str) -> dict[str, Any]:
    own = cells.CUDNN_SETTINGS.items()
    return {key: value for key, value in own if class_name == "GRU" or key != "reset_after"}
