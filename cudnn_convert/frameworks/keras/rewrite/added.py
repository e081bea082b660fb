"""Operations that a rewrite adds to a functional model for Keras 3."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.frameworks.keras.file.classes import operation_envelope
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, Port


def make_functional(model: KerasLayer) -> None:
    """For a Sequential that starts with its input."""
    for before, layer in pairwise(model.layers):
        layer.calls = [Call([Port(before.name)])]
    model.class_name, model.envelope = "Functional", {}
    model.inputs, model.outputs = Port(model.layers[0].name), Port(model.layers[-1].name)


def can_be_functional(model: KerasLayer) -> bool:
    return model.is_model and any(layer.kind == "InputLayer" for layer in model.layers)


class Additions:
    """Adds each operation to a functional model once."""

    def __init__(self, model: KerasLayer, stem: str) -> None:
        self._model, self._stem = model, stem
        self._names = UniqueNames(layer.name for layer in model.layers)
        self._made: dict[str, Port] = {}

    def operation(self, class_name: str, *args: Any, **config: Any) -> Port:
        key = repr((class_name, args, config))
        if key not in self._made:
            name, envelope = self._names.claim(self._stem), operation_envelope(class_name)
            layer = KerasLayer(class_name, name, config, False, envelope, takes_name=not config)
            layer.calls = [Call(list(args))]
            self._model.layers.append(layer)
            self._made[key] = Port(name)
        return self._made[key]
