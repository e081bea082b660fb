"""Keras's own layers that the reader leaves opaque, because an option gives them more weights."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.classes import is_builtin, roles_of
from cudnn_convert.frameworks.keras.file.legacy import split_name
from cudnn_convert.frameworks.keras.file.model import KerasLayer, KerasWeight


def as_builtin(layer: KerasLayer) -> KerasLayer:
    """For LoRA and renorm in an .h5, whose names tell the weights apart. Others stay opaque."""
    plain = {
        key: value for key, value in layer.config.items() if key not in ("lora_rank", "renorm")
    }
    if layer.builtin or not is_builtin(layer.class_name, layer.envelope.get("module"), plain):
        return layer
    tensors = {split_name(weight.name)[1]: weight.tensor for weight in layer.weights}
    roles = roles_of(layer.class_name, plain)
    if len(tensors) != len(layer.weights) or not roles or not tensors.keys() >= set(roles):
        return layer
    factors = [f"lora_{roles[0]}_{side}" for side in "ab"]
    if tensors.keys() >= set(factors):
        rank = layer.config["lora_rank"]
        scale = (layer.config.get("lora_alpha") or rank) / rank
        tensors[roles[0]] = _merged(tensors[roles[0]], scale, *map(tensors.pop, factors))
    weights = [KerasWeight(role, tensor) for role, tensor in tensors.items()]
    return replace(layer, builtin=True, weights=weights)


def _merged(kernel: Tensor, scale: float, a: Tensor, b: Tensor) -> Tensor:
    return kernel.derive(
        lambda values: (values + scale * (a.load() @ b.load())).astype(values.dtype), kernel.shape
    )
