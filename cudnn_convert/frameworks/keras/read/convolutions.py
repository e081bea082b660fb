"""Keras's convolutions as typed layers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph.layers import Conv, ConvTranspose, Layer, Pads

CONVOLUTION = re.compile(r"(Depthwise|Separable)?Conv([123])D(Transpose)?")
_KERNELS = {
    None: {"kernel"},
    "Depthwise": {"depthwise_kernel"},
    "Separable": {"depthwise_kernel", "pointwise_kernel"},
}
_DEFAULTS = {"strides": 1, "dilation_rate": 1, "padding": "valid"}


def read_convolution(
    name: str,
    match: re.Match[str],
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    sources: Mapping[str, str],
) -> list[Layer]:
    """One layer, or two for a separable convolution. `match` is that of its class."""
    form, axes, transposed, bias = match[1], int(match[2]), bool(match[3]), tensors.get("bias")
    kernels = {role: tensor for role, tensor in tensors.items() if role != "bias"}
    if form == "Depthwise" and kernels.keys() == {"kernel"}:
        kernels = {"depthwise_kernel": kernels["kernel"]}
    if kernels.keys() != _KERNELS[form] or any(k.ndim != axes + 2 for k in kernels.values()):
        return []
    if form:
        *window, groups, multiplier = kernels["depthwise_kernel"].shape
        kernel = kernels["depthwise_kernel"].reshape(*window, 1, groups * multiplier)
    else:
        kernel, groups = kernels["kernel"], 1 if transposed else config.get("groups", 1)
    last = kernels.get("pointwise_kernel", kernel)
    if bias and bias.shape != (last.shape[-2 if transposed else -1],):
        return []
    if "kernel_size" in config:  # a whole config, so what it leaves out has its default
        config = _DEFAULTS | dict(config)
    strides, dilations = (_per_axis(config.get(key), axes) for key in ("strides", "dilation_rate"))
    spans = dilations and [(k - 1) * d + 1 for k, d in zip(kernel.shape, dilations, strict=False)]
    settings: dict[str, Any] = {"strides": strides, "dilations": dilations, "groups": groups}
    if transposed:
        settings |= _cropping(config, spans, strides)
    else:
        settings["pads"] = _padding(config.get("padding"), spans)
    order = (axes + 1, axes, *range(axes))
    layer = (ConvTranspose if transposed else Conv)(
        kernel.transpose(*order),
        bias,
        name=name,
        sources=tuple(sources.values()),
        unknown=frozenset(key for key, value in settings.items() if value is None),
        **{key: value for key, value in settings.items() if value is not None},
    )
    if form != "Separable":
        return [layer]
    first = sources["depthwise_kernel"]
    rest = tuple(source for source in layer.sources if source != first)
    return [
        replace(layer, name=f"{name}/depthwise", sources=(first,), bias=None),
        Conv(last.transpose(*order), bias, name=f"{name}/pointwise", sources=rest),
    ]


def _per_axis(value: Any, axes: int) -> list[int] | None:
    """None if it is not stated."""
    values = list(value) if isinstance(value, list | tuple) else [value] * axes
    is_stated = len(values) == axes and all(isinstance(number, int) for number in values)
    return values if is_stated else None


def _padding(mode: object, spans: list[int] | None) -> Pads | None:
    """`spans` say how far the dilated kernel reaches."""
    if mode == "causal" and spans:
        return [(span - 1, 0) for span in spans]
    return "same" if mode == "same" else () if mode == "valid" else None


def _cropping(
    config: Mapping[str, Any], spans: list[int] | None, strides: list[int] | None
) -> dict[str, object]:
    """What a transposed convolution takes off its output, and adds to the end."""
    mode = config.get("padding")
    if mode not in ("valid", "same") or not (spans and strides):
        return {"pads": None}
    if extra := _per_axis(config.get("output_padding"), len(spans)):
        return {"extra": extra} if mode == "valid" else {"pads": None}
    # By how much the windows of two neighbouring inputs overlap; a gap is negative.
    overlaps = [span - stride for span, stride in zip(spans, strides, strict=True)]
    cropped = [max(overlap, 0) if mode == "same" else 0 for overlap in overlaps]
    return {
        "pads": [(count // 2, count - count // 2) for count in cropped],
        "extra": [max(-overlap, 0) for overlap in overlaps],
    }
