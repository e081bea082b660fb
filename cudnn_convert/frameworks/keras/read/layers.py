"""Keras's dense, embedding, convolution and normalisation layers as torch.nn holds them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from cudnn_convert.checkpoint import torch_layers
from cudnn_convert.checkpoint.torch_layers import UNKNOWN
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph.layers import Layer

_CONVOLUTION = re.compile(r"(Depthwise|Separable)?Conv([123])D(Transpose)?")
_KERNELS = {
    None: {"kernel"},
    "Depthwise": {"depthwise_kernel"},
    "Separable": {"depthwise_kernel", "pointwise_kernel"},
}
_NAMED_CONVOLUTION = re.compile(r"(depthwise_)?conv([123])d(_transpose)?(_[0-9]+)?")
_NO_CONVOLUTION = re.compile(
    r"(query|key|value|attention_output|einsum_dense|locally_connected[12]d)(_[0-9]+)?"
)
"""Keras's names for layers whose kernel only looks like a convolution's."""


def class_by_roles(tensors: Mapping[str, Tensor], name: str = "") -> str | None:
    """The class that creates weights of these names and shapes, for a file without a config.

    Where several do, the layer's `name` decides if it is one that Keras gave.
    """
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
    if len(shape) > 2 and _NO_CONVOLUTION.fullmatch(name):
        return None
    if (named := _NAMED_CONVOLUTION.fullmatch(name)) and int(named[2]) == len(shape) - 2:
        if named[1]:  # Keras 3 calls a depthwise kernel just `kernel`
            return f"DepthwiseConv{named[2]}D" if len(shape) < 5 else None
        return f"Conv{named[2]}D" + ("Transpose" if named[3] else "")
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
    input_rank: int | None = None,
) -> list[Layer]:
    """The torch.nn modules for a layer; none for another class, or unless they take every weight.

    `tensors` are its weights by role, and `sources` their names in `Checkpoint.tensors`.
    A setting that `config` lacks is printed as dots. `spatial_axes` says which BatchNorm to name.
    """
    if not tensors or not all(is_float(tensor.dtype) for tensor in tensors.values()):
        return []
    if match := _CONVOLUTION.fullmatch(class_name):
        return _convolution(name, match, config, tensors, sources)
    names, epsilon = list(sources.values()), config.get("epsilon", UNKNOWN)
    ranks = {role: tensor.ndim for role, tensor in tensors.items()}
    if class_name == "Dense" and ranks in ({"kernel": 2}, {"kernel": 2, "bias": 1}):
        weight, bias = tensors["kernel"].transpose(), tensors.get("bias")
        fits = bias is None or bias.size == weight.shape[0]
        return [torch_layers.linear(name, names, weight, bias)] if fits else []
    if class_name == "Embedding" and ranks == {"embeddings": 2}:
        return [torch_layers.embedding(name, names, tensors["embeddings"])]
    first = next(iter(tensors.values()))
    if any(tensor.shape != first.shape for tensor in tensors.values()):
        return []
    gamma, beta = tensors.get("gamma"), tensors.get("beta")
    further = tensors.keys() - {"gamma", "beta"}
    if class_name == "BatchNormalization" and further == {"moving_mean", "moving_variance"}:
        if first.ndim != 1:
            return []
        mean, variance = tensors["moving_mean"], tensors["moving_variance"]
        return [
            torch_layers.batch_norm(
                name, names, gamma, beta, mean, variance, eps=epsilon, dimensions=spatial_axes
            )
        ]
    if further:
        return []
    state = {
        "weight": gamma or Tensor.full(first.shape, 1.0, first.dtype),
        "bias": beta or Tensor.full(first.shape, 0.0, first.dtype),
    }
    if class_name == "LayerNormalization" and not config.get("rms_scaling"):
        at_the_end = _are_last_axes(config.get("axis"), input_rank)
        if at_the_end is False:
            return []  # torch.nn normalises the last axes only
        shape = first.size if first.ndim == 1 else first.shape
        size = shape if at_the_end else UNKNOWN
        return [torch_layers.torch_layer(name, names, "LayerNorm", state, size, eps=epsilon)]
    if class_name == "GroupNormalization" and "groups" in config and first.ndim == 1:
        sizes = first.size if config["groups"] == -1 else config["groups"], first.size
        return [torch_layers.torch_layer(name, names, "GroupNorm", state, *sizes, eps=epsilon)]
    return []


def _are_last_axes(axis: Any, rank: int | None) -> bool | None:
    """None if that cannot be told. Keras 2 saves `axis=-1` as the axis's number."""
    if axis is None:
        return None
    axes = axis if isinstance(axis, list) else [axis]
    if max(axes) >= 0:
        if rank is None:
            return None
        axes = [number % rank - rank for number in axes]
    return axes == list(range(-len(axes), 0))


def padding_caveat(class_name: str, config: Mapping[str, Any]) -> str | None:
    """What to do about a stated padding that torch.nn's convolutions do not have."""
    match, padding = _CONVOLUTION.fullmatch(class_name), config.get("padding")
    if not match or not padding or _padding(bool(match[3]), config).get("padding") is not UNKNOWN:
        return None
    if match[3]:
        return f"has {padding} padding: crop or extend the module's output to Keras's length"
    if padding == "causal":
        return "has causal padding: put dilation * (kernel_size - 1) zeros before its input"
    return "has same padding with a stride: pad its input, with any odd zero at the end"


def _per_axis(config: Mapping[str, Any], key: str) -> list[int] | None:
    """None if it is not stated."""
    value = config.get(key)
    if value is None and key == "dilation_rate" and "kernel_size" in config:
        value = 1  # a whole config from before the class had a dilation
    if isinstance(value, int):
        sizes = config.get("kernel_size")
        return [value] * (len(sizes) if isinstance(sizes, list | tuple) else 1)
    return list(value) if isinstance(value, list | tuple) else None


def _argument(values: list[int] | None, default: int) -> object:
    """As torch.nn takes it; None where that is its default."""
    if values is None:
        return UNKNOWN
    if all(value == default for value in values):
        return None
    return tuple(values) if values[1:] else values[0]


def _padding(transposed: bool, config: Mapping[str, Any]) -> dict[str, object]:
    """torch.nn's arguments for Keras's padding. Dots stand where none computes the same."""
    mode, strides = config.get("padding"), _per_axis(config, "strides")
    if not transposed:
        if mode == "valid":
            return {}
        return {"padding": "same" if mode == "same" and strides and max(strides) == 1 else UNKNOWN}
    sizes, dilations = _per_axis(config, "kernel_size"), _per_axis(config, "dilation_rate")
    extra = _per_axis(config, "output_padding")
    if mode == "valid" and extra:
        return {"output_padding": _argument(extra, 0)}
    if mode not in ("valid", "same") or extra or not (strides and sizes and dilations):
        return {"padding": UNKNOWN}
    # By how much the windows of two neighbouring inputs overlap; a gap is negative.
    overlaps = [d * (k - 1) + 1 - s for k, d, s in zip(sizes, dilations, strides, strict=True)]
    cropped = [max(overlap, 0) if mode == "same" else 0 for overlap in overlaps]
    if any(count % 2 for count in cropped):
        return {"padding": UNKNOWN}  # Keras crops more at the end than at the start
    return {
        "padding": _argument([count // 2 for count in cropped], 0),
        "output_padding": _argument([max(-overlap, 0) for overlap in overlaps], 0),
    }


def _convolution(
    name: str,
    match: re.Match[str],
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    sources: Mapping[str, str],
) -> list[Layer]:
    axes, transposed, bias = int(match[2]), bool(match[3]), tensors.get("bias")
    kernels = {role: tensor for role, tensor in tensors.items() if role != "bias"}
    if match[1] == "Depthwise" and kernels.keys() == {"kernel"}:
        kernels = {"depthwise_kernel": kernels["kernel"]}
    if kernels.keys() != _KERNELS[match[1]] or any(k.ndim != axes + 2 for k in kernels.values()):
        return []
    order = (axes + 1, axes, *range(axes))
    settings: dict[str, Any] = {
        "stride": _argument(_per_axis(config, "strides"), 1),
        **_padding(transposed, config),
        "dilation": _argument(_per_axis(config, "dilation_rate"), 1),
    }
    if match[1]:
        *window, channels, multiplier = kernels["depthwise_kernel"].shape
        kernel = kernels["depthwise_kernel"].reshape(*window, 1, channels * multiplier)
        settings["groups"] = channels
    else:
        kernel = kernels["kernel"]
        settings |= {"groups": int(config.get("groups") or 1), "transposed": transposed}
    outputs = kernels.get("pointwise_kernel", kernel).shape[-2 if transposed else -1]
    if bias and bias.shape != (outputs,):
        return []
    weight = kernel.transpose(*order)
    if match[1] != "Separable":
        return [torch_layers.convolution(name, sources.values(), weight, bias, **settings)]
    first = sources["depthwise_kernel"]
    rest = [source for source in sources.values() if source != first]
    pointwise = kernels["pointwise_kernel"].transpose(*order)
    return [
        torch_layers.convolution(f"{name}/depthwise", [first], weight, None, **settings),
        torch_layers.convolution(f"{name}/pointwise", rest, pointwise, bias),
    ]
