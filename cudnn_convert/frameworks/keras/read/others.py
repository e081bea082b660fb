"""The weights that belong to no stack, and the typed layers that take them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CHILD_KEYS, RECURRENT
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.read.extra_weights import RENORM_STATISTICS, as_builtin
from cudnn_convert.frameworks.keras.read.layers import exported, read_layer
from cudnn_convert.frameworks.keras.read.ranks import input_ranks
from cudnn_convert.graph.layers import Layer


def named_layers(model: KerasLayer) -> Iterator[tuple[KerasLayer, str, dict[str, str]]]:
    """Each layer with other weights, its name, and by role their names in `Checkpoint.tensors`."""
    layer_names, tensor_names = UniqueNames(), UniqueNames()
    for layer in model.walk():
        if layer.kind in CELL_OF or not layer.weights:
            continue
        name = layer_names.claim(layer.path)
        roles = {role: short_role(layer, role) for role in layer.tensors}
        sources = {r: tensor_names.claim(f"{name}/{s}".lstrip("/")) for r, s in roles.items()}
        yield layer, name, sources


def short_role(layer: KerasLayer, role: str) -> str:
    """An opaque layer's weights have whole paths as their roles."""
    if layer.builtin:
        return role
    return re.sub(rf"^(.*/)?{re.escape(layer.name)}(_[0-9]+)?/|:0$", "", role)


def read_others(checkpoint: Checkpoint, document: KerasFile) -> None:
    """Fills the checkpoint's tensors and layers, and the document's records."""
    guessed, unconfigured = [], []
    previous: tuple[int, ...] = ()
    ranks = input_ranks(document.model)
    for layer, name, sources in named_layers(document.model):
        tensors = layer.tensors
        checkpoint.tensors |= {sources[role]: tensor for role, tensor in tensors.items()}
        if layer.origin != "config" and document.backend == "theano" and "Conv" in layer.kind:
            continue
        rank = layer.shown.get("input_rank", ranks.get(layer))
        axes = min(max((rank or _likely_rank(layer, previous)) - 2, 1), 3)
        records = document.records[layer] = _records(document, layer, name, sources, axes)
        if layer.config.get("renorm"):
            continue  # torch.nn has no place for its further statistics
        modules = exported(layer.shown.get("class_name", layer.class_name), records, rank)
        checkpoint.layers += modules
        previous = next((t.shape for role, t in tensors.items() if "kernel" in role), previous)
        if modules and layer.origin != "config" and not layer.shown:
            unconfigured.append(name)
            if layer.origin == "weights" and "kernel" in tensors:
                guessed.append(f"{name} a {layer.kind}")
    if guessed:
        message = f"inferred from the names and shapes of their weights: {listed(guessed)}"
        checkpoint.export_notes.append(Note("inferred", "", message))
    if not document.model.is_model and (unconfigured or checkpoint.stacks):
        message = "the file does not say how its layers are wired"
        if unconfigured:
            message += ", nor their strides, padding, groups and epsilon"
        if not document.has_config:
            message += "; --architecture does"
            checkpoint.model_route = (
                "For the whole model, pass its to_json() file with --architecture"
            )
        checkpoint.export_notes.append(Note("surroundings", "", message))


def _records(
    document: KerasFile, layer: KerasLayer, name: str, sources: dict[str, str], spatial_axes: int
) -> list[Layer]:
    known = as_builtin(layer)
    kind, config = layer.shown.get("class_name", known.kind), layer.config | layer.shown
    if layer.origin == "config":
        config = {"axis": -1, "epsilon": 1e-3, "momentum": 0.99} | config
    elif "Conv" in kind and not layer.shown and _has_groups(document):
        config["groups"] = None
    tensors = {role: t for role, t in known.tensors.items() if role not in RENORM_STATISTICS}
    records = read_layer(name, kind, config, tensors, sources, spatial_axes)
    if records and _may_be_transposed(layer, document):
        # Both classes take the same tensors, so only the class is open.
        (other,) = read_layer(name, f"{kind}Transpose", config, tensors, sources)
        return [replace(records[0], may_be=other)]
    if layer.same_as and layer.same_as in document.records:
        # Sharing is identity, which a reshaped weight would lose.
        pairs = zip(records, document.records[layer.same_as], strict=False)
        return [replace(first, name=own.name, sources=own.sources) for own, first in pairs]
    return records


def _has_groups(document: KerasFile) -> bool:
    """Convolutions have had them since TensorFlow 2.3, whose Keras calls itself 2.4.0."""
    return document.release >= (2, 4) and not document.version.endswith("tf")


def _may_be_transposed(layer: KerasLayer, document: KerasFile) -> bool:
    """Whether neither the shapes nor a name that Keras gave tell the two convolutions apart."""
    if layer.origin != "weights" or layer.shown or not re.fullmatch(r"Conv[123]D", layer.kind):
        return False
    if re.fullmatch(r"conv[123]d(_[0-9]+)?", layer.name):
        return False
    *_, inputs, outputs = layer.tensors["kernel"].shape
    existed = layer.kind != "Conv1D" or document.release >= (2, 4)
    return existed and (inputs == outputs or "bias" not in layer.tensors)


def other_computation(model: KerasLayer) -> list[str]:
    """The layers that compute something besides the stacks, once training is over."""
    idle = ("InputLayer", "Identity", "ActivityRegularization", "GaussianNoise")
    inert = {*RECURRENT, *CELL_OF, *CHILD_KEYS, *idle}
    return [
        f"{layer.path or layer.name} ({layer.class_name})"
        for layer in model.walk()
        if layer.class_name and layer.kind not in inert and "Dropout" not in layer.kind
    ]


def _likely_rank(layer: KerasLayer, previous_kernel: tuple[int, ...]) -> int:
    """For the name of a BatchNorm module. They all compute alike, and each rejects other ranks."""
    axis = layer.config.get("axis")
    if isinstance(axis, list) and axis in ([2], [3], [4]):
        return int(axis[0]) + 1
    same_width = layer.weights[0].tensor.size in previous_kernel[-2:]
    return len(previous_kernel) if same_width else 2
