"""Compares the sizes in a config with the shapes of the weights that it was paired with."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.frameworks.keras.file.call_order import graph_of
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CONVOLUTIONS
from cudnn_convert.frameworks.keras.file.legacy import ConfigMismatch
from cudnn_convert.frameworks.keras.file.model import KerasLayer


def check_sizes(model: KerasLayer) -> None:
    """A size that differs shows that the config is another model's."""
    widths = dict(_input_widths(model))
    for layer in model.walk():
        stated = layer.config | {"inputs": widths.get(layer)}
        for key, size in _sizes(layer).items():
            if isinstance(stated.get(key), int | list) and stated[key] != size:
                raise ConfigMismatch(
                    f"{layer.path} has {key}={stated[key]}, but its weights are for {size}"
                )


def _sizes(layer: KerasLayer) -> dict[str, object]:
    """What the weights show, by the config's keys."""
    shapes = [weight.tensor.shape for weight in layer.weights]
    if not shapes or len(shapes[0]) < 2:
        return {}
    first = shapes[0]
    if layer.kind in CELL_OF and len(shapes[1]) == 2:
        return {"inputs": first[0], "units": shapes[1][0]}
    if layer.kind == "Dense":
        return {"inputs": first[0], "units": first[-1]}
    if layer.kind == "Embedding":
        return {"input_dim": first[0], "output_dim": first[-1]}
    if layer.kind in CONVOLUTIONS:
        filters = first[-2] if layer.kind.endswith("Transpose") else first[-1]
        return {"filters": filters, "kernel_size": list(first[:-2])}
    return {}


def _input_widths(model: KerasLayer) -> Iterator[tuple[KerasLayer, object]]:
    """Of the layers that take an input directly."""
    shapes = {layer.name: layer.config.get("batch_shape") for layer in model.layers}
    for layer, _, call in graph_of(model)[0]:
        if call.inputs and (shape := shapes.get(call.inputs[0].layer)):
            yield from ((half, shape[-1]) for half in layer.halves)
