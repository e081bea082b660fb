"""Keras's ordinary layers as typed records, for an export of the weights and for a whole model."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import Array, is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.read.convolutions import CONVOLUTION, read_convolution
from cudnn_convert.graph import layers
from cudnn_convert.graph.layers import Layer

ATTENTION_PARTS = ("query", "key", "value", "output")
"""MultiHeadAttention's projections, in the order of their records."""
_STATISTICS = {"moving_mean", "moving_variance"}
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
    if tensors.keys() - {"gamma", "beta"} == _STATISTICS:
        return "BatchNormalization"
    if roles in ({"depthwise_kernel"}, {"depthwise_kernel", "pointwise_kernel"}):
        rank = tensors["depthwise_kernel"].ndim - 2
        form = "Separable" if "pointwise_kernel" in roles else "Depthwise"
        return f"{form}Conv{rank}D" if rank in (1, 2) else None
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
    """The records of a layer that an export gives torch.nn's names."""
    records = read_layer(name, class_name, config, tensors, sources, spatial_axes)
    return exported(class_name, records, input_rank)


def read_layer(
    name: str,
    class_name: str,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    sources: Mapping[str, str],
    spatial_axes: int = 1,
) -> list[Layer]:
    """A layer's records; none for another class, or unless they take every weight.

    `tensors` are its weights by role, and `sources` their names in `Checkpoint.tensors`.
    A setting that `config` lacks is unknown, and so are groups that are None in it.
    `spatial_axes` says which BatchNorm an export names.
    """
    if not all(is_float(tensor.dtype) for tensor in tensors.values()):
        return []
    if match := CONVOLUTION.fullmatch(class_name):
        return read_convolution(name, match, config, tensors, sources)
    if class_name == "MultiHeadAttention":
        return _projections(name, tensors)
    if class_name.endswith("Normalization"):
        record = _normalisation(class_name, config, tensors, spatial_axes)
    else:
        record = _without_settings(class_name, tensors)
    return [replace(record, name=name, sources=tuple(sources.values()))] if record else []


def exported(class_name: str, records: Sequence[Layer], input_rank: int | None) -> list[Layer]:
    """Those that an export names as torch.nn does. Other weights keep Keras's names."""
    if class_name in ("PReLU", "MultiHeadAttention") or not (records and records[0].weights):
        return []
    first = records[0]
    if not isinstance(first, layers.LayerNorm) or "axes" in first.unknown:
        return list(records)
    axes = list(first.axes)
    if max(axes) >= 0:  # Keras 2 saves `axis=-1` as the axis's number
        if input_rank is None:
            return [replace(first, unknown=first.unknown | {"axes"})]
        axes = [axis % input_rank - input_rank for axis in axes]
    # torch.nn normalises the last axes only.
    return [first] if axes == list(range(-len(axes), 0)) else []


def config_numbers(given: Any) -> Array | None:
    """Keras wraps a NumPy value in one dict or two, depending on its release."""
    if isinstance(given, dict):
        given = given.get("config", given).get("value", given)
    array = np.asarray(given)
    return array.astype(np.float64) if array.dtype.kind in "biuf" else None


def _without_settings(class_name: str, tensors: Mapping[str, Tensor]) -> Layer | None:
    ranks = {role: tensor.ndim for role, tensor in tensors.items()}
    if class_name == "Dense" and ranks in ({"kernel": 2}, {"kernel": 2, "bias": 1}):
        weight, bias = tensors["kernel"].transpose(), tensors.get("bias")
        return layers.Linear(weight, bias) if not bias or bias.size == weight.shape[0] else None
    if class_name == "Embedding" and ranks == {"embeddings": 2}:
        return layers.Embedding(tensors["embeddings"])
    if class_name == "PReLU" and tensors.keys() == {"alpha"}:
        alpha = tensors["alpha"]
        varying = [axis - alpha.ndim for axis, size in enumerate(alpha.shape) if size > 1]
        if len(varying) < 2:  # torch.nn's slopes lie along one axis
            return layers.PReLU(alpha.reshape(alpha.size), varying[0] if varying else -1)
    return None


def _normalisation(
    class_name: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor], spatial_axes: int
) -> Layer | None:
    shapes = {tensor.shape for tensor in tensors.values()}
    if len(shapes) > 1:
        return None
    shape = shapes.pop() if shapes else (0,)
    gamma, beta = tensors.get("gamma"), tensors.get("beta")
    further = tensors.keys() - {"gamma", "beta"}
    axis = config.get("axis")
    axes = axis if isinstance(axis, list) else [-1 if axis is None else axis]
    epsilon = _number(config, "epsilon")
    common: dict[str, Any] = {
        "epsilon": 1e-3 if epsilon is None else epsilon,
        "unknown": frozenset({"epsilon"} if epsilon is None else ()),
    }
    if class_name == "LayerNormalization" and not (further or config.get("rms_scaling")):
        common["unknown"] |= {"axes"} if axis is None else set()
        return layers.LayerNorm(gamma, beta, axes=axes, **common)
    if len(shape) != 1 or len(axes) != 1:
        return None
    if class_name == "GroupNormalization" and not further and "groups" in config:
        groups = shape[0] if config["groups"] == -1 else config["groups"]
        return layers.GroupNorm(gamma, beta, groups=groups, axis=axes[0], **common)
    if class_name == "BatchNormalization" and further == _STATISTICS:
        if (kept := _number(config, "momentum")) is not None:
            common["momentum"] = 1 - kept
        statistics = tensors["moving_mean"], tensors["moving_variance"]
        return layers.BatchNorm(
            gamma, beta, *statistics, axis=axes[0], spatial_axes=spatial_axes, **common
        )
    return None


def _number(config: Mapping[str, Any], key: str) -> float | None:
    array = config_numbers(config.get(key))
    return float(array.item()) if array is not None and array.size == 1 else None


def _projections(name: str, tensors: Mapping[str, Tensor]) -> list[Layer]:
    """Each as one matrix, with the heads side by side."""
    records: list[Layer] = []
    for part in ATTENTION_PARTS:
        kernel, bias = (tensors.get(f"{part}_dense/{role}") for role in ("kernel", "bias"))
        if kernel is None or kernel.ndim < 3:
            return []
        inputs = math.prod(kernel.shape[: 2 if part == "output" else 1])
        outputs = kernel.size // max(inputs, 1)
        if bias and bias.size != outputs:
            return []
        weight = kernel.reshape(inputs, outputs).transpose()
        records.append(layers.Linear(weight, bias and bias.reshape(outputs), name=f"{name}/{part}"))
    return records
