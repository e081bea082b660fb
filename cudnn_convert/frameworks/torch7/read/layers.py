"""Reads the modules that are not recurrent as typed layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cudnn_convert.core.arrays import FLOAT64, Array, cast
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap
from cudnn_convert.graph.layers import (
    BatchNorm,
    Conv,
    ConvTranspose,
    Embedding,
    Layer,
    Linear,
    PReLU,
)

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


def kind_of(module: LuaInstance) -> str:
    """The class without its package, for the two packages whose names mean the same."""
    package, _, kind = module.name.partition(".")
    return kind if package in ("nn", "cudnn") else ""


def axes_of(module: LuaInstance) -> str:
    """The letters by which its fields name the axes, in the order of the input's axes."""
    return "THW" if "Volumetric" in module.name else "HW"


def per_axis(
    module: LuaInstance, prefix: str, default: int | None = None, least: int = 1
) -> tuple[int, ...]:
    """A window's setting, such as (kH, kW) for the prefix k."""
    return tuple(module.integer(prefix + axis, default, least) for axis in axes_of(module))


def paddings(module: LuaInstance) -> tuple[int, ...]:
    if module.flag("padding"):  # early releases had one for all sides
        return (module.integer("padding", least=0),) * len(axes_of(module))
    return per_axis(module, "pad", default=0, least=0)


def convolution_of(module: LuaInstance) -> Conv | ConvTranspose:
    kind, on_gpu = kind_of(module), module.is_cudnn
    weight, bias = module.tensor("weight"), module.optional("bias")
    if kind == "TemporalConvolution":
        # cudnn runs it as a spatial one over (time, frame), so its H is nn's W.
        axis = "H" if on_gpu else "W"
        width, stride = module.integer(f"k{axis}", least=1), module.integer(f"d{axis}", least=1)
        frames = weight.reshape(weight.shape[0], width, module.integer("inputFrameSize", least=1))
        padding = module.integer("padH", 0, 0) if on_gpu else 0
        return Conv(frames.transpose(0, 2, 1), bias, (stride,), (padding,))
    if module.name == "nn.VolumetricFullConvolution" and "adjW" not in module.fields:
        raise module.damaged("its weights have the order of 2015; load and save it in a later nn")
    kernel, transposed = per_axis(module, "k"), "Full" in kind
    groups = module.integer("groups", 1, 1) if on_gpu and kind.startswith("Spatial") else 1
    planes = module.integer("nInputPlane" if transposed else "nOutputPlane", least=1)
    if planes % groups:
        raise module.damaged(f"{planes} planes make no {groups} groups")
    weight = weight.reshape(planes, weight.size // (planes * math.prod(kernel)), *kernel)
    strides, pads = per_axis(module, "d"), paddings(module)
    if transposed:
        extra = per_axis(module, "adj", default=0, least=0)
        return ConvTranspose(weight, bias, strides, pads, groups=groups, extra=extra)
    dilations = per_axis(module, "dilation") if "Dilated" in kind else ()
    return Conv(weight, bias, strides, pads, dilations, groups)


def variance_of(module: LuaInstance) -> Tensor:
    """The first version of batch normalisation kept 1 / sqrt(variance + eps)."""
    inverse = module.optional("running_std")
    if inverse is None or (module.version_number >= 2 and module.view("running_var")):
        return module.tensor("running_var", 1)
    epsilon = module.number("eps")

    def variance(values: Array) -> Array:
        with np.errstate(all="ignore"):
            return cast(values.astype(FLOAT64) ** -2 - epsilon, values.dtype)

    return inverse.derive(variance, inverse.shape)


def root_offset(module: LuaInstance) -> float:
    """What nn.Sqrt adds first: its eps on a GPU, and nothing on a CPU."""
    return module.number("eps", 0) if module.is_on_gpu("output") else 0


def _linear(module: LuaInstance) -> Linear:
    return Linear(module.tensor("weight", 2), module.optional("bias"))


def _embedding(module: LuaInstance) -> Embedding:
    padding_id = module.integer("paddingValue", 0)  # counted from 1; 0 is none
    layer = Embedding(module.tensor("weight", 2))
    if 0 < padding_id <= layer.weight.shape[0]:
        layer = replace(layer, padding_index=padding_id - 1)
    if not module.flag("maxNorm"):
        return layer
    return replace(layer, max_norm=module.number("maxNorm"), norm_type=module.number("normType", 2))


def _batch_norm(module: LuaInstance) -> BatchNorm:
    return BatchNorm(
        module.optional("weight"),
        module.optional("bias"),
        module.tensor("running_mean", 1),
        variance_of(module),
        module.number("eps"),
        module.number("momentum", 0.1),
        spatial_axes=max(1, BATCH_NORMS[kind_of(module)] - 2),
    )


def _with_zero_row(table: Tensor) -> Tensor:
    return table.derive(lambda rows: np.vstack([np.zeros_like(rows[0]), rows[1:]]), table.shape)


_PARAMETERS = ("weight", "bias", "running_mean", "running_var", "running_std")
_READERS: dict[str, Callable[[LuaInstance], Layer]] = {
    **dict.fromkeys(("Linear", "LinearNoBias"), _linear),
    **dict.fromkeys(("LookupTable", "LookupTableMaskZero"), _embedding),
    **dict.fromkeys(CONVOLUTIONS, convolution_of),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    "PReLU": lambda module: PReLU(module.tensor("weight", 1)),
}


class LayerReader:
    """Reads each module with weights once, for the weights export and the whole model."""

    def __init__(self, object_map: ObjectMap) -> None:
        self._places = object_map.places
        self._layers: dict[LuaInstance, Layer] = {}
        self._with_zero_row = functools.cache(_with_zero_row)  # tied tables stay tied

    def knows(self, module: LuaInstance) -> bool:
        return kind_of(module) in _READERS

    def read(self, module: LuaInstance) -> Layer:
        if module not in self._layers:
            layer, place = _READERS[kind_of(module)](module), self._places[module]
            if isinstance(layer, Embedding) and module.name == "nn.LookupTableMaskZero":
                # Id 0 gives zeros, whatever its row holds.
                layer = replace(layer, weight=self._with_zero_row(layer.weight), padding_index=0)
            sources = tuple(place.below(key) for key in _PARAMETERS if module.view(key))
            self._layers[module] = replace(layer, name=place.path, sources=sources)
        return self._layers[module]
