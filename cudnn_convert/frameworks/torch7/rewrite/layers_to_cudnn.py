"""The cudnn modules that compute exactly what nn's layers do."""

from __future__ import annotations

from typing import Any

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read import layers
from cudnn_convert.frameworks.torch7.read.classes import has_own_code, overwrites_its_input
from cudnn_convert.frameworks.torch7.read.cudnn_differences import (
    may_overhang,
    may_start_in_padding,
)
from cudnn_convert.frameworks.torch7.read.data_flow import ModuleFlow
from cudnn_convert.frameworks.torch7.read.layers import axes_of, kind_of, paddings
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap
from cudnn_convert.frameworks.torch7.rewrite.change_class import (
    recast,
    recast_batch_norm,
    window_fields,
)
from cudnn_convert.frameworks.torch7.write.factory import longs

_LEAST_EPSILON = 1e-5
"""cuDNN rejects a smaller one in batch normalisation."""
_POINTWISE = ("ReLU", "Tanh", "Sigmoid", "SpatialSoftMax", "SpatialLogSoftMax")
_BEFORE_ACTIVATIONS = ("Linear", *layers.CONVOLUTIONS, *layers.BATCH_NORMS, *layers.POOLINGS)


def on_cudnn(module: LuaInstance, flow: ModuleFlow) -> LuaInstance | None:
    """None for a module that stays in nn, which runs on a GPU too."""
    if not module.name.startswith("nn.") or has_own_code(module):
        return None
    kind = kind_of(module)
    # Only cudnn's plain convolutions copy an input that is not contiguous.
    copies_input = kind in ("SpatialConvolution", "SpatialConvolutionMM", "VolumetricConvolution")
    if not copies_input and not flow.gets_contiguous(module):
        return None
    if kind == "Sequential":
        return _padded_temporal_convolution(module, flow.object_map)
    if kind in layers.CONVOLUTIONS and module.view("weight") and "Dilated" not in kind:
        return _temporal_convolution(module, 0) if "Temporal" in kind else _convolution(module)
    if kind in layers.BATCH_NORMS:
        return _batch_norm(module)
    if kind in layers.POOLINGS:
        return _pooling(module)
    # An activation moves only behind such a layer, whose output has a rank that cudnn takes.
    feeder = flow.feeder(module)
    if feeder is None or kind_of(feeder) not in _BEFORE_ACTIVATIONS:
        return None
    if kind in _POINTWISE or (kind in ("SoftMax", "LogSoftMax") and feeder.name == "nn.Linear"):
        plain = module.number("threshold", 0) == module.number("val", 0) == 0
        algorithm = "CUDNN_SOFTMAX_LOG" if "Log" in kind else None
        fields: dict[str, Any] = {"threshold": None, "val": None, "algorithm": algorithm}
        fields["inplace"] = overwrites_its_input(module)
        return recast(module, f"cudnn.{kind}", **fields) if plain else None
    if kind in ("HardTanh", "Clamp") and module.number("min_val", -1) == 0:
        ceiling = module.number("max_val", 1)
        return recast(module, "cudnn.ClippedReLU", ceiling=ceiling, min_val=None, max_val=None)
    if kind == "SpatialCrossMapLRN" and module.integer("size") in range(1, 16, 2):
        return recast(module, f"cudnn.{kind}", scale=None)
    return None


def _cudnn_window_fields(module: LuaInstance) -> dict[str, Any]:
    return {**window_fields(module), "iSize": longs(*[0] * (2 + len(axes_of(module))))}


def _convolution(module: LuaInstance) -> LuaInstance:
    layers.convolution_of(module)  # refuses fields that do not fit the weights
    name = f"cudnn.{kind_of(module).removesuffix('MM')}"
    return recast(module, name, groups=1, **_cudnn_window_fields(module))


def _temporal_convolution(module: LuaInstance, padding: int) -> LuaInstance:
    found = layers.convolution_of(module)
    outputs, inputs, width = found.weight.shape
    return recast(
        module,
        "cudnn.TemporalConvolution",
        nInputPlane=1,
        nOutputPlane=outputs,
        kW=inputs,
        kH=width,
        dW=1,
        dH=found.strides[0],
        padW=0,
        padH=padding,
        groups=1,
        iSize=longs(0, 0, 0, 0),
    )


def _padded_temporal_convolution(chain: LuaInstance, object_map: ObjectMap) -> LuaInstance | None:
    """Equal zeros before and after in time become padH."""
    modules = chain.children()
    if [m.name for m in modules] != ["nn.Padding", "nn.Padding", "nn.TemporalConvolution"]:
        return None
    *ends, convolution = modules
    if any(map(has_own_code, modules)) or object_map.uses[convolution] > 1:
        return None
    before, after = sorted(end.integer("pad") for end in ends)
    in_time = all(
        (end.get("dim"), end.get("nInputDim"), end.number("value", 0), end.integer("index", 1))
        == (1, 2, 0, 1)
        for end in ends
    )
    return _temporal_convolution(convolution, after) if in_time and before == -after else None


def _batch_norm(module: LuaInstance) -> LuaInstance | None:
    if not module.view("weight") or module.number("eps") < _LEAST_EPSILON:
        return None
    return recast_batch_norm(module, f"cudnn.{kind_of(module)}")


def _pooling(module: LuaInstance) -> LuaInstance | None:
    if "Max" in module.name:
        exact = not may_start_in_padding(module)
    else:
        counts_padding = module.flag("count_include_pad", True) or not any(paddings(module))
        divides = module.flag("divide", "Volumetric" in module.name)
        exact = counts_padding and divides and not may_overhang(module)
    return (
        recast(module, f"cudnn.{kind_of(module)}", **_cudnn_window_fields(module))
        if exact
        else None
    )
