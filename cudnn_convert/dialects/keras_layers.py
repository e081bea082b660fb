"""Keras's dense, embedding, convolution and normalisation layers as torch.nn holds them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from cudnn_convert.checkpoint import Layer
from cudnn_convert.dialects import torch_layers
from cudnn_convert.tensor import Tensor

_CONVOLUTION = re.compile(r"(Depthwise|Separable)?Conv([123])D(Transpose)?")
_EPSILON = 1e-3


def class_by_roles(tensors: Mapping[str, Tensor]) -> str | None:
    """The class that creates weights of these names and shapes, for a file without a config."""
    roles = tensors.keys() - {"bias"}
    if tensors.keys() == {"embeddings"}:
        return "Embedding"
    if tensors.keys() - {"gamma", "beta"} == {"moving_mean", "moving_variance"}:
        return "BatchNormalization"
    if roles in ({"depthwise_kernel"}, {"depthwise_kernel", "pointwise_kernel"}):
        rank = tensors["depthwise_kernel"].ndim - 2
        return (
            f"{('Depthwise', 'Separable')[len(roles) - 1]}Conv{rank}D" if rank in (1, 2) else None
        )
    if roles != {"kernel"} or not 2 <= tensors["kernel"].ndim <= 5:
        return None
    shape = tensors["kernel"].shape
    bias = tensors["bias"].shape if "bias" in tensors else shape[-1:]
    if bias == shape[-1:]:
        return "Dense" if len(shape) == 2 else f"Conv{len(shape) - 2}D"
    return f"Conv{len(shape) - 2}DTranspose" if len(shape) > 2 and bias == shape[-2:-1] else None


def adapt_layer(
    name: str,
    class_name: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    sources: Mapping[str, str],
    spatial_axes: int = 1,
) -> list[Layer]:
    """The torch.nn modules for a layer; none for another class, or for weights that do not fit.

    `tensors` are its weights by role, and `sources` their names in `Checkpoint.tensors`.
    `spatial_axes` says which BatchNorm to name.
    """
    ranks = {role: tensor.ndim for role, tensor in tensors.items()}
    names, epsilon = list(sources.values()), config.get("epsilon", _EPSILON)
    if ranks.pop("bias", 1) != 1 or not tensors:
        return []
    if class_name == "Dense" and ranks == {"kernel": 2}:
        return [
            torch_layers.linear(name, names, tensors["kernel"].transpose(), tensors.get("bias"))
        ]
    if class_name == "Embedding" and ranks == {"embeddings": 2}:
        return [torch_layers.embedding(name, names, tensors["embeddings"])]
    if match := _CONVOLUTION.fullmatch(class_name):
        fits = set(ranks.values()) == {int(match[2]) + 2}
        return _convolution(name, match, config, tensors, sources) if fits else []
    first = next(iter(tensors.values()))
    if any(tensor.shape != first.shape for tensor in tensors.values()):
        return []
    if class_name == "BatchNormalization" and first.ndim == 1:
        gamma, beta = tensors.get("gamma"), tensors.get("beta")
        mean, variance = tensors["moving_mean"], tensors["moving_variance"]
        return [
            torch_layers.batch_norm(
                name, names, gamma, beta, mean, variance, eps=epsilon, dimensions=spatial_axes
            )
        ]
    state = {
        "weight": tensors.get("gamma") or Tensor.full(first.shape, 1.0, first.dtype),
        "bias": tensors.get("beta") or Tensor.full(first.shape, 0.0, first.dtype),
    }
    if class_name == "LayerNormalization" and not config.get("rms_scaling"):
        size = first.size if first.ndim == 1 else first.shape
        return [torch_layers.torch_layer(name, names, "LayerNorm", state, size, eps=epsilon)]
    if class_name == "GroupNormalization" and "groups" in config:
        sizes = first.size if config["groups"] == -1 else config["groups"], first.size
        return [torch_layers.torch_layer(name, names, "GroupNorm", state, *sizes, eps=epsilon)]
    return []


def padding_caveat(class_name: str, config: Mapping[str, Any]) -> str | None:
    """What the constructor of a convolution cannot say about its padding."""
    match, padding = _CONVOLUTION.fullmatch(class_name), config.get("padding", "valid")
    if not match or (padding == "valid" and not (match[3] and _setting(config, "strides"))):
        return None
    if match[3]:
        return f"has {padding} padding: crop or extend the module's output to Keras's length"
    if padding == "causal":
        return "has causal padding: put dilation * (kernel_size - 1) zeros before its input"
    if _setting(config, "strides"):
        return "has same padding with a stride: pad its input, with any odd zero at the end"
    return None


def _setting(config: Mapping[str, Any], key: str) -> object:
    """Strides or dilations as torch.nn takes them; None where they are all 1."""
    value = config.get(key, 1)
    values = tuple(value) if isinstance(value, list) else (value,)
    return None if all(step == 1 for step in values) else values if values[1:] else values[0]


def _convolution(
    name: str,
    match: re.Match[str],
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    sources: Mapping[str, str],
) -> list[Layer]:
    axes, bias = int(match[2]), tensors.get("bias")
    order = (axes + 1, axes, *range(axes))
    same = config.get("padding") == "same" and not padding_caveat(match[0], config)
    settings: dict[str, Any] = {
        "stride": _setting(config, "strides"),
        "padding": "same" if same else None,
        "dilation": _setting(config, "dilation_rate"),
    }
    if not match[1]:
        settings |= {"groups": int(config.get("groups") or 1), "transposed": bool(match[3])}
        weight = tensors["kernel"].transpose(*order)
        return [torch_layers.convolution(name, sources.values(), weight, bias, **settings)]
    *window, channels, multiplier = tensors["depthwise_kernel"].shape
    weight = (
        tensors["depthwise_kernel"].reshape(*window, 1, channels * multiplier).transpose(*order)
    )
    settings["groups"] = channels
    if match[1] == "Depthwise":
        return [torch_layers.convolution(name, sources.values(), weight, bias, **settings)]
    first, *rest = sources.values()
    pointwise = tensors["pointwise_kernel"].transpose(*order)
    return [
        torch_layers.convolution(f"{name}/depthwise", [first], weight, None, **settings),
        torch_layers.convolution(f"{name}/pointwise", rest, pointwise, bias),
    ]
