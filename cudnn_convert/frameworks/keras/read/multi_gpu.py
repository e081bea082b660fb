"""Recognises what `multi_gpu_model` builds: slices of the batch, one model, and concatenations."""

from __future__ import annotations

from cudnn_convert.frameworks.keras.file.model import KerasLayer, KerasPort, ports_in


def replicated_model(model: KerasLayer) -> KerasLayer | None:
    """The model inside, if this one only shares each batch among calls of it."""
    nested = [layer for layer in model.layers if layer.is_model]
    if model.kind != "Functional" or len(nested) != 1 or len(nested[0].calls) < 2:
        return None
    inner, by_name = nested[0], model.by_name()
    parts, inputs, outputs = len(inner.calls), ports_in(model.inputs), ports_in(model.outputs)

    def slices(port: KerasPort, whole: KerasPort, part: int) -> bool:
        layer = by_name[port.layer]
        return (
            layer.class_name == "Lambda"
            and layer.config.get("arguments") == {"i": part, "parts": parts}
            and [call.ports for call in layer.calls] == [[whole]]
        )

    def joins(port: KerasPort, output: int) -> bool:
        layer = by_name[port.layer]
        expected = [KerasPort(inner.name, part, output) for part in range(parts)]
        return (
            layer.kind == "Concatenate"
            and layer.config.get("axis") == 0
            and [call.ports for call in layer.calls] == [expected]
        )

    sliced = all(
        len(call.ports) == len(inputs)
        and all(map(slices, call.ports, inputs, [part] * len(inputs)))
        for part, call in enumerate(inner.calls)
    )
    joined = all(joins(port, index) for index, port in enumerate(outputs))
    has_all_outputs = len(outputs) == (len(ports_in(inner.outputs)) or 1)
    return inner if sliced and joined and has_all_outputs else None
