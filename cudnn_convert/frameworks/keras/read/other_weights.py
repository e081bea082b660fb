"""The weights that belong to no stack."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import reading
from cudnn_convert.frameworks.keras import on_demand
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CHILD_KEYS, RECURRENT
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer

if TYPE_CHECKING:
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
    """Fills the checkpoint's tensors and layers."""
    for layer, _, sources in named_layers(document.model):
        checkpoint.tensors |= {sources[role]: tensor for role, tensor in layer.tensors.items()}
    checkpoint.layers = cast("list[Layer]", _ExportedLayers(checkpoint.path, document))
    unconfigured = {}
    if any(layer.found for layer in document.model.walk()):
        exported = on_demand.records.exported_records(document)
        unconfigured = {
            name: layer
            for layer, name, _ in named_layers(document.model)
            if exported.get(layer) and layer.origin != "config" and not layer.shown
        }
    guessed = [
        f"{name} a {layer.kind}"
        for name, layer in unconfigured.items()
        if layer.origin == "weights" and "kernel" in layer.tensors
    ]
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


class _ExportedLayers(Sequence["Layer"]):
    """Made at their first use: `inspect` and a rewrite need none, and start faster without."""

    def __init__(self, path: Path, document: KerasFile) -> None:
        self._path, self._document = path, document

    @cached_property
    def _layers(self) -> list[Layer]:
        with reading(self._path):
            exported = on_demand.records.exported_records(self._document)
        return [record for records in exported.values() for record in records]

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        return self._layers[index]


def other_computation(model: KerasLayer) -> list[str]:
    """The layers that compute something besides the stacks, once training is over."""
    idle = ("InputLayer", "Identity", "ActivityRegularization", "GaussianNoise")
    inert = {*RECURRENT, *CELL_OF, *CHILD_KEYS, *idle}
    return [
        f"{layer.path or layer.name} ({layer.class_name})"
        for layer in model.walk()
        if layer.class_name and layer.kind not in inert and "Dropout" not in layer.kind
    ]
