"""Compares the sizes in a config with the shapes of the weights that it was paired with."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CONVOLUTIONS
from cudnn_convert.frameworks.keras.file.model import KerasLayer


def size_mismatch(model: KerasLayer) -> str | None:
    """The first size that differs, which shows that the config is another model's."""
    widths = dict(_input_widths(model))
    for layer in model.walk():
        stated = layer.config | {"inputs": widths.get(layer)}
        for key, size in _sizes(layer).items():
            if isinstance(stated.get(key), int | list) and stated[key] != size:
                return f"{layer.path} has {key}={stated[key]}, but its weights are for {size}"
    return None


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
    inputs = {layer.name: layer for layer in model.layers if layer.kind == "InputLayer"}
    if model.kind == "Sequential":
        fed = [(before.name, layer) for before, layer in pairwise(model.layers)]
    else:
        calls = ((call, layer) for layer in model.layers for call in layer.calls)
        fed = [(call.inputs[0].layer, layer) for call, layer in calls if call.inputs]
    for name, layer in fed:
        if name in inputs and (shape := inputs[name].config.get("batch_shape")):
            halves = layer.layers if layer.kind == "Bidirectional" else [layer]
            yield from ((half, shape[-1]) for half in halves)
