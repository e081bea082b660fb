"""Layers that treat every step alike: dense, embedding, activations and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from cudnn_convert.core.arrays import FLOAT16, FLOAT32, Array, is_float
from cudnn_convert.frameworks.keras.file.classes import is_builtin
from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.model.calls import (
    KerasCall,
    KerasTensor,
    LayerFunction,
    flat,
    keeping_mask,
)
from cudnn_convert.frameworks.keras.model.masks import any_along, differs, zeroed
from cudnn_convert.frameworks.keras.model.placeholders import activation_placeholder
from cudnn_convert.frameworks.keras.read.cells import activation_name
from cudnn_convert.frameworks.keras.read.layers import config_numbers
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Dropout
from cudnn_convert.graph.nodes import Unsupported, Value


def is_activation_layer(given: object) -> bool:
    """Whether an `activation` in a config is one of Keras's layers, such as LeakyReLU(0.1)."""
    if not isinstance(given, dict):
        return False
    kind = given.get("class_name")
    return (
        kind in ACTIVATION_LAYERS
        and is_builtin(kind, given.get("module"), given["config"])
        and given.get("registered_name") in (None, kind)
    )


def activate(at: KerasCall, x: Value, key: str = "activation") -> Value:
    """Applies the layer's `activation`, which may itself be a layer."""
    given = at.option(key)
    if is_activation_layer(given):
        kind = given["class_name"]
        inner = KerasCall(at.context, KerasLayer(kind, kind, given["config"]), [KerasTensor(x)], {})
        y = ACTIVATION_LAYERS[kind](inner)
        inner.refuse_unread()
        return y
    name = activation_name(given) or ""
    if name == "hard_sigmoid":
        return x.op("HardSigmoid", alpha=at.context.document.defaults.hard_sigmoid_slope, beta=0.5)
    if name in functional.ACTIVATIONS:
        return x if name == "linear" else functional.activation(x, name)
    if at.builder.options.placeholders:
        return activation_placeholder(at, x, given)
    raise at.needs_code(f"the activation {name}" if name else "a custom activation")


def _dense(at: KerasCall) -> Value:
    at.require_sizes(at.x, -1)
    (record,) = at.take_records("units", "use_bias")
    return activate(at, apply(record, at.x))


def _embedding(at: KerasCall) -> KerasTensor:
    (record,) = at.take_records("output_dim")
    at.context.ids.append(at.raw)
    # onnxruntime compares only the usual types.
    ids = at.raw if at.raw.dtype.name in ("int32", "int64") else at.raw.cast(FLOAT32)
    return KerasTensor(apply(record, at.raw), differs(ids, 0) if at.option("mask_zero") else None)


def _masking(at: KerasCall) -> KerasTensor:
    at.keyword("mask")
    mask = any_along(differs(at.x, number(at, "mask_value", 0)), [-1])
    return KerasTensor(zeroed(at.x, shaping.unsqueeze(mask, -1)), mask)


def _unchanged(at: KerasCall) -> Value:
    at.ignore("l1", "l2")
    return at.raw


def dropped_out(at: KerasCall, x: Value, dropout: Dropout) -> Value:
    """Adds the dropout, unless it can never have an effect."""
    is_on = 0 < dropout.rate < (math.inf if dropout.kind == "noise" else 1)
    return apply(dropout, x) if is_on and is_float(x.dtype) and not at.context.never_trains else x


def _dropout(at: KerasCall) -> Value:
    x, kind = at.raw, _DROPOUT_KINDS[at.layer.kind]
    shape, shared = at.option("noise_shape"), []
    if at.layer.kind.startswith("Spatial"):
        channels = 1 if at.option("data_format") == "channels_first" else x.rank - 1
        shared = [axis for axis in range(1, x.rank) if axis != channels]
    elif isinstance(shape, list) and kind == "plain":
        sizes = [1] * (x.rank - len(shape)) + shape
        shared = [axis for axis, size in enumerate(sizes) if size == 1]
    rate = number(at, "stddev" if kind == "noise" else "rate", 0)
    return dropped_out(at, x, Dropout(rate, kind, shared, name=at.layer.path))


def _slope(at: KerasCall, default: float) -> float:
    return number(at, "negative_slope", number(at, "alpha", default))


def _relu(at: KerasCall) -> Value:
    x, slope = at.x, _slope(at, 0)
    threshold, top = number(at, "threshold", 0), number(at, "max_value", math.inf)
    if slope and not threshold and top == math.inf:
        return x.op("LeakyRelu", alpha=slope)
    y = x.op("ThresholdedRelu", alpha=threshold) if threshold else x.op("Relu")
    y = y if top == math.inf else functional.clip(y, 0, top)
    return y - (threshold - x).op("Relu") * slope if slope else y


def _prelu(at: KerasCall) -> Value:
    at.ignore("shared_axes")
    alpha = at.weight("alpha")
    at.require_sizes(at.x, *(i - alpha.ndim for i, size in enumerate(alpha.shape) if size > 1))
    if at.records:
        return apply(at.records[0], at.x)
    return at.x.op("Relu") - (-at.x).op("Relu") * functional.named(at.x, alpha, "alpha")


def masked_softmax(x: Value, mask: Value | None, axes: Sequence[int], replace: bool) -> Value:
    """Keras adds a large negative number where the mask is off, or else puts it there."""
    if mask:
        low = x.like(-3e4 if x.dtype == FLOAT16 else -1e9)
        x = mask.op("Where", x, low if replace else x + low)
    return softmax_over(x, axes)


def softmax_over(x: Value, axes: Sequence[int], log: bool = False) -> Value:
    if len(axes) == 1:
        return functional.softmax(x, axes[0], log)
    logarithm = x - functional.reduce(x, "LogSumExp", axes, keep=True)
    return logarithm if log else logarithm.op("Exp")


def _softmax(at: KerasCall) -> Value:
    mask = at.mask
    if mask and mask.rank != at.x.rank and not flat(at.keyword("mask")):
        if at.release >= (2, 5):
            raise Unsupported(f"Keras would apply a mask {mask} to the last axes of {at.x}")
        mask = None  # the layer did not take masks yet
    if at.release < (2, 4):
        mask = None
    replace = at.option("robust_masking")
    if not stated_axes(at) and at.release < (3,):
        raise Unsupported("axis=None, which is not the same in all releases of Keras 2")
    y = masked_softmax(at.x, mask, stated_axes(at) or range(at.x.rank), replace)
    return zeroed(y, mask) if mask and at.release >= (3, 10) else y


def stated_axes(at: KerasCall) -> list[int]:
    axis = at.option("axis", -1)
    axes = [] if axis is None else axis if isinstance(axis, list) else [axis]
    return [shaping.axis_of(at.x, axis) for axis in axes]


def _rescaling(at: KerasCall) -> Value:
    y, offset = at.x * constant(at, at.option("scale")), at.option("offset", 0)
    return y if offset == 0 else y + constant(at, offset)


def constant(at: KerasCall, numbers: Any) -> Value:
    """A number or array that a config holds, as floating-point."""
    return at.builder.literal(_array(numbers))


def number(at: KerasCall, key: str, default: float) -> float:
    given = at.option(key)
    if given is not None and _array(given).size != 1:
        raise Unsupported(f"several numbers as its {key}")
    return float(default if given is None else _array(given).item())


def _array(numbers: Any) -> Array:
    if (array := config_numbers(numbers)) is None:
        raise Unsupported(f"{str(numbers)[:40]} where a number is expected")
    return array


ACTIVATION_LAYERS: dict[str, Callable[[KerasCall], Value]] = {
    "ReLU": _relu,
    "LeakyReLU": lambda at: at.x.op("LeakyRelu", alpha=_slope(at, 0.3)),
    "ELU": lambda at: at.x.op("Elu", alpha=_slope(at, 1)),
    "ThresholdedReLU": lambda at: at.x.op("ThresholdedRelu", alpha=number(at, "theta", 1)),
    "Softmax": _softmax,
}

_DROPOUT_KINDS: dict[str, Literal["plain", "alpha", "gaussian", "noise"]] = {
    **dict.fromkeys(("Dropout", *(f"SpatialDropout{axes}D" for axes in (1, 2, 3))), "plain"),
    "AlphaDropout": "alpha",
    "GaussianDropout": "gaussian",
    "GaussianNoise": "noise",
}

LAYERS: dict[str, LayerFunction] = {
    "Dense": keeping_mask(_dense),
    "Embedding": _embedding,
    "Masking": _masking,
    "Activation": keeping_mask(lambda at: activate(at, at.x)),
    "PReLU": keeping_mask(_prelu),
    **{kind: keeping_mask(function) for kind, function in ACTIVATION_LAYERS.items()},
    **dict.fromkeys(_DROPOUT_KINDS, keeping_mask(_dropout)),
    "ActivityRegularization": keeping_mask(_unchanged),
    "Identity": keeping_mask(_unchanged, since=3),
    "Rescaling": keeping_mask(_rescaling, since=3),
}
