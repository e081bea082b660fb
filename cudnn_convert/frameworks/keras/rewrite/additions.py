"""Operations and layers that a rewrite adds to a model for Keras 3."""

from __future__ import annotations

from typing import Any

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.frameworks.keras.file.classes import operation_envelope
from cudnn_convert.frameworks.keras.file.model import Call, KerasLayer, KerasPort, ports_in

ADDED = "added_for_keras_3"
"""How their names start. The model's own tensors go into the first argument, after a condition."""


def original_ports(model: KerasLayer, ports: list[KerasPort]) -> list[KerasPort]:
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


class Additions:
    """Adds to one functional model, and adds each operation once."""

    def __init__(self, model: KerasLayer) -> None:
        self._model = model
        self._names = UniqueNames(layer.name for layer in model.layers)
        self.layers: list[KerasLayer] = []
        self._operations: dict[str, KerasPort] = {}

    def layer(self, class_name: str, call: Call, **config: Any) -> KerasLayer:
        layer = KerasLayer(class_name, self._names.claim(ADDED), config, calls=[call])
        self._model.layers.append(layer)
        self.layers.append(layer)
        return layer

    def operation(self, class_name: str, *args: Any, **config: Any) -> KerasPort:
        key = repr((class_name, args, config))
        if key not in self._operations:
            layer = self.layer(class_name, Call(list(args)), **config)
            layer.builtin, layer.takes_name = False, not config
            layer.envelope = operation_envelope(class_name)
            self._operations[key] = KerasPort(layer.name)
        return self._operations[key]
