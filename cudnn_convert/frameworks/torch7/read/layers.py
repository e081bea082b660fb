"""What the layers that are not recurrent compute, in torch.nn's terms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cudnn_convert.checkpoint import torch_layers
from cudnn_convert.core.arrays import FLOAT64, Array, cast
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.torch7.file.objects import Instance, View
from cudnn_convert.graph.layers import Layer

CONVOLUTIONS = (
    "TemporalConvolution",
    "SpatialConvolution",
    "SpatialConvolutionMM",
    "SpatialDilatedConvolution",
    "SpatialFullConvolution",
    "VolumetricConvolution",
    "VolumetricDilatedConvolution",
    "VolumetricFullConvolution",
)
BATCH_NORMS = {
    "BatchNormalization": 2,
    "SpatialBatchNormalization": 4,
    "VolumetricBatchNormalization": 5,
}
"""With the rank of their input."""
POOLINGS = tuple(
    f"{space}{kind}Pooling" for space in ("Spatial", "Volumetric") for kind in ("Max", "Average")
)


def kind_of(module: Instance) -> str:
    """The class without its package, for the two packages whose names mean the same."""
    package, _, kind = module.name.partition(".")
    return kind if package in ("nn", "cudnn") else ""


def axes_of(module: Instance) -> str:
    """The letters by which its fields name the axes, in the order of the input's axes."""
    return "THW" if "Volumetric" in module.name else "HW"


def per_axis(module: Instance, prefix: str, default: int | None, least: int) -> tuple[int, ...]:
    return tuple(module.integer(prefix + axis, default, least) for axis in axes_of(module))


def paddings(module: Instance) -> tuple[int, ...]:
    if module.flag("padding"):  # early releases had one for all sides
        return (module.integer("padding", least=0),) * len(axes_of(module))
    return per_axis(module, "pad", 0, 0)


@dataclass(frozen=True)
class Convolution:
    weight: Tensor
    """(outputs, inputs / groups, *kernel); transposed, (inputs, outputs / groups, *kernel)."""
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    extra: tuple[int, ...] = ()
    """What a transposed convolution adds to the end of each axis."""


def convolution_of(module: Instance) -> Convolution:
    kind, on_gpu = kind_of(module), module.name.startswith("cudnn.")
    weight, bias = module.tensor("weight"), module.optional("bias")
    if kind == "TemporalConvolution":
        # cudnn runs it as a spatial one over (time, frame), so its H is nn's W.
        axis = "H" if on_gpu else "W"
        width, stride = module.integer(f"k{axis}", least=1), module.integer(f"d{axis}", least=1)
        frames = weight.reshape(weight.shape[0], width, module.integer("inputFrameSize", least=1))
        padding = module.integer("padH", 0, 0) if on_gpu else 0
        return Convolution(frames.transpose(0, 2, 1), bias, (stride,), (padding,))
    if module.name == "nn.VolumetricFullConvolution" and "adjW" not in module.fields:
        raise module.damaged("its weights have the order of 2015; load and save it in a later nn")
    kernel, transposed = per_axis(module, "k", None, 1), "Full" in kind
    groups = module.integer("groups", 1, 1) if on_gpu and kind.startswith("Spatial") else 1
    planes = module.integer("nInputPlane" if transposed else "nOutputPlane", least=1)
    if planes % groups:
        raise module.damaged(f"{planes} planes make no {groups} groups")
    return Convolution(
        weight.reshape(planes, weight.size // (planes * math.prod(kernel)), *kernel),
        bias,
        per_axis(module, "d", None, 1),
        paddings(module),
        per_axis(module, "dilation", None, 1) if "Dilated" in kind else (),
        groups,
        transposed,
        per_axis(module, "adj", 0, 0) if transposed else (),
    )


def variance_of(module: Instance) -> Tensor:
    """The first version of batch normalisation kept 1 / sqrt(variance + eps)."""
    inverse = module.optional("running_std")
    if inverse is None or (module.version_number >= 2 and module.view("running_var")):
        return module.tensor("running_var", 1)
    epsilon = module.number("eps")

    def variance(values: Array) -> Array:
        with np.errstate(all="ignore"):
            return cast(values.astype(FLOAT64) ** -2 - epsilon, values.dtype)

    return inverse.derive(variance, inverse.shape)


def root_offset(module: Instance) -> float:
    """What nn.Sqrt adds first: its eps on a GPU, and nothing on a CPU."""
    output = module.get("output")
    return module.number("eps", 0) if isinstance(output, View) and output.element.on_gpu else 0


def embeddings_of(module: Instance) -> Tensor:
    """The rows as a lookup gives them: id 0 of the masking table is always zero."""
    weight = module.tensor("weight", 2)
    if module.name != "nn.LookupTableMaskZero":
        return weight
    return weight.derive(lambda rows: np.vstack([np.zeros_like(rows[0]), rows[1:]]), weight.shape)


def _linear(name: str, sources: list[str], module: Instance) -> Layer:
    return torch_layers.linear(name, sources, module.tensor("weight", 2), module.optional("bias"))


def _embedding(name: str, sources: list[str], module: Instance) -> Layer:
    weight, limited = embeddings_of(module), module.flag("maxNorm")
    return torch_layers.torch_layer(
        name,
        sources,
        "Embedding",
        {"weight": weight},
        *weight.shape,
        padding_idx=0 if module.name == "nn.LookupTableMaskZero" else None,
        max_norm=module.number("maxNorm") if limited else None,
        norm_type=module.number("normType", 2) if limited else None,
    )


def _convolution(name: str, sources: list[str], module: Instance) -> Layer:
    def setting(values: tuple[int, ...], default: int) -> object:
        distinct = set(values) or {default}
        return None if distinct == {default} else values[0] if len(distinct) == 1 else values

    found = convolution_of(module)
    return torch_layers.convolution(
        name,
        sources,
        found.weight,
        found.bias,
        groups=found.groups,
        transposed=found.transposed,
        stride=setting(found.stride, 1),
        padding=setting(found.padding, 0),
        dilation=setting(found.dilation, 1),
        output_padding=setting(found.extra, 0),
    )


def _batch_norm(name: str, sources: list[str], module: Instance) -> Layer:
    return torch_layers.batch_norm(
        name,
        sources,
        module.optional("weight"),
        module.optional("bias"),
        module.tensor("running_mean", 1),
        variance_of(module),
        eps=module.number("eps"),
        dimensions=max(1, BATCH_NORMS[kind_of(module)] - 2),
    )


def _prelu(name: str, sources: list[str], module: Instance) -> Layer:
    weight = module.tensor("weight", 1)
    return torch_layers.torch_layer(name, sources, "PReLU", {"weight": weight}, weight.size)


PARAMETERS = ("weight", "bias", "running_mean", "running_var", "running_std")
ADAPTERS: dict[str, Callable[[str, list[str], Instance], Layer]] = {
    "Linear": _linear,
    "LinearNoBias": _linear,
    "LookupTable": _embedding,
    "LookupTableMaskZero": _embedding,
    "PReLU": _prelu,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
}
"""By kind. Each takes the layer's name and the names of its `PARAMETERS`."""
