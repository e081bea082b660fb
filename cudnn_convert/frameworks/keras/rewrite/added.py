"""Operations and layers that a rewrite adds to a model for Keras 3."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.frameworks.keras.file.classes import operation_envelope
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, Port, ports_in
from cudnn_convert.frameworks.keras.read.mask_terms import Mask, Place

ADDED = "added_for_keras_3"
"""How their names start. The model's own tensors go into the first argument, after a condition."""


def original_ports(model: KerasLayer, ports: list[Port]) -> list[Port]:
    """The model's own tensors for which these stand."""
    added = {
        layer.name: call.args[1:2] if layer.class_name == "Where" else call.args[:1]
        for layer in model.layers
        for call in layer.calls
        if layer.name.startswith(ADDED)
    }
    for _ in added:
        if not any(port.layer in added for port in ports):
            break
        ports = ports_in([added.get(port.layer, port) for port in ports])
    return ports


def make_functional(model: KerasLayer) -> None:
    """For a Sequential that starts with its input."""
    for before, layer in pairwise(model.layers):
        layer.calls = [Call([Port(before.name)])]
    model.class_name, model.envelope = "Functional", {}
    model.inputs, model.outputs = Port(model.layers[0].name), Port(model.layers[-1].name)


def can_be_functional(model: KerasLayer) -> bool:
    return model.is_model and any(layer.kind == "InputLayer" for layer in model.layers)


class Additions:
    """Adds to one functional model, and adds each operation once."""

    def __init__(self, model: KerasLayer) -> None:
        self._model = model
        self._names = UniqueNames(layer.name for layer in model.layers)
        self.layers: list[KerasLayer] = []
        self._operations: dict[str, Port] = {}
        self._masks: dict[Mask, Port | None] = {}

    def layer(self, class_name: str, call: Call, **config: Any) -> KerasLayer:
        layer = KerasLayer(class_name, self._names.claim(ADDED), config, calls=[call])
        self._model.layers.append(layer)
        self.layers.append(layer)
        return layer

    def operation(self, class_name: str, *args: Any, **config: Any) -> Port:
        key = repr((class_name, args, config))
        if key not in self._operations:
            layer = self.layer(class_name, Call(list(args)), **config)
            layer.builtin, layer.takes_name = False, not config
            layer.envelope = operation_envelope(class_name)
            self._operations[key] = Port(layer.name)
        return self._operations[key]

    def with_mask(self, tensor: Port, mask: Port | None, dtype: str | None) -> Port:
        """No operation passes a mask on, and a model puts the one that it gets on its input."""
        copy = self.operation("Copy", tensor)
        if mask is None:
            return copy
        carrier = self.layer("Sequential", Call([copy], {"mask": mask}))
        config = {"dtype": dtype} if dtype else {}
        carrier.layers = [KerasLayer("Identity", f"{carrier.name}_identity", config)]
        return Port(carrier.name)

    def mask(self, mask: Mask, tensors: Mapping[Place, Port]) -> Port | None:
        """Computes a mask from the model's tensors; None if they do not give it."""
        if mask not in self._masks:
            self._masks[mask] = None if mask.operation == "Unknown" else self._mask(mask, tensors)
        return self._masks[mask]

    def _mask(self, mask: Mask, tensors: Mapping[Place, Port]) -> Port | None:
        def operand(value: Any) -> Any:
            if isinstance(value, Mask):
                return self.mask(value, tensors)
            return tensors.get(value) if isinstance(value, Place) else value

        first, *others = operands = [operand(value) for value in mask.operands]
        if None in operands:
            return None
        if mask.operation == "Any":
            return self.operation("Any", first, axis=-1, keepdims=False)
        if mask.operation == "Concatenate":
            return self.operation("Concatenate", others, axis=first)
        result: Port = first
        for other in others:
            result = self.operation(mask.operation, result, other)
        return result
