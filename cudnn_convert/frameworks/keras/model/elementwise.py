"""Layers that treat every step alike: dense, embedding, activations and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import FLOAT16, FLOAT32, Array
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.classes import is_builtin
from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.model.masks import any_along, differs, zeroed
from cudnn_convert.frameworks.keras.model.site import Flow, LayerFunction, Site, flat, keeping_mask
from cudnn_convert.frameworks.keras.read.cells import activation_name
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import Unsupported, Value

_EPSILON = 1e-7
"""Keras's `epsilon()`."""

KERAS_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "softmax": functional.softmax,
    "softmax_v2": functional.softmax,
    "log_softmax": lambda x: functional.softmax(x, log=True),
    "log_softmax_v2": lambda x: functional.softmax(x, log=True),
    "leaky_relu": lambda x: x.op("LeakyRelu", alpha=0.2),
    "hard_silu": lambda x: x.op("HardSwish"),
    "hard_swish": lambda x: x.op("HardSwish"),
    "celu": lambda x: x.op("Elu"),
    "hard_shrink": lambda x: x.op("Shrink", lambd=0.5, bias=0.0),
    "soft_shrink": lambda x: x.op("Shrink", lambd=0.5, bias=0.5),
    "squareplus": lambda x: (x + (x * x + 4).op("Sqrt")) / 2,
}
"""Beside those that all frameworks share."""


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


def activate(at: Site, x: Value, key: str = "activation") -> Value:
    """Applies the layer's `activation`, which may itself be a layer."""
    given = at.option(key)
    if is_activation_layer(given):
        kind = given["class_name"]
        inner = Site(at.context, KerasLayer(kind, kind, given["config"]), [Flow(x)], {})
        y = ACTIVATION_LAYERS[kind](inner)
        inner.refuse_unread()
        return y
    if (name := activation_name(given)) is None:
        raise Unsupported("a custom activation")
    if name == "hard_sigmoid":
        return x.op("HardSigmoid", alpha=at.context.document.defaults.hard_sigmoid_slope, beta=0.5)
    return (
        KERAS_ACTIVATIONS[name](x) if name in KERAS_ACTIVATIONS else functional.activation(x, name)
    )


def _dense(at: Site) -> Value:
    at.ignore("units")
    at.require_sizes(at.x, -1)
    y = at.x.op("MatMul", at.builder.weight(at.weight("kernel"), "kernel"))
    bias = at.optional("bias", "use_bias")
    return activate(at, y + functional.named(y, bias, "bias") if bias else y)


def _embedding(at: Site) -> Flow:
    at.ignore("output_dim")
    at.context.ids.append(at.raw)
    mask = differs(at.raw.cast(FLOAT32), 0) if at.option("mask_zero") else None
    return Flow(functional.embedding(at.raw, at.weight("embeddings")), mask)


def _masking(at: Site) -> Flow:
    at.keyword("mask")
    mask = any_along(differs(at.x, _number(at, "mask_value", 0)), [-1])
    return Flow(zeroed(at.x, shaping.unsqueeze(mask, -1)), mask)


def _unchanged(at: Site) -> Value:
    at.ignore("rate", "stddev", "noise_shape", "data_format", "l1", "l2")
    return at.raw


def _slope(at: Site, default: float) -> float:
    return _number(at, "negative_slope", _number(at, "alpha", default))


def _relu(at: Site) -> Value:
    x, slope = at.x, _slope(at, 0)
    threshold, top = _number(at, "threshold", 0), _number(at, "max_value", math.inf)
    y = x.op("ThresholdedRelu", alpha=threshold) if threshold else x.op("Relu")
    y = y if top == math.inf else functional.clip(y, 0, top)
    return y - (threshold - x).op("Relu") * slope if slope else y


def _prelu(at: Site) -> Value:
    at.ignore("shared_axes")
    alpha = at.weight("alpha")
    at.require_sizes(at.x, *(i - alpha.ndim for i, size in enumerate(alpha.shape) if size > 1))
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


def _softmax(at: Site) -> Value:
    mask = at.mask
    if mask and mask.rank != at.x.rank and not flat(at.keyword("mask")):
        if at.release >= (2, 5):
            raise Unsupported(f"Keras would hold a mask {mask} against the last axes of {at.x}")
        mask = None  # the layer did not take masks yet
    if at.release < (2, 4):
        mask = None
    replace = at.option("robust_masking")
    if not _axes(at) and at.release < (3,):
        raise Unsupported("axis=None, which is not the same in all releases of Keras 2")
    y = masked_softmax(at.x, mask, _axes(at) or range(at.x.rank), replace)
    return zeroed(y, mask) if mask and at.release >= (3, 10) else y


def _axes(at: Site) -> list[int]:
    axis = at.option("axis", -1)
    axes = [] if axis is None else axis if isinstance(axis, list) else [axis]
    return [shaping.axis_of(at.x, axis) for axis in axes]


def _spread(at: Site, values: Tensor | Value, axes: Sequence[int], label: str) -> Value:
    """Numbers for each position on these axes, shaped to broadcast against the input."""
    x, weight = at.x, functional.named(at.x, values, label)
    at.require_sizes(x, *axes)
    if list(axes) != sorted(axes):
        raise Unsupported(f"the axes {list(axes)} are not in order")
    if len(axes) == 1 and math.prod(size or 0 for size in weight.shape) == 1:
        return shaping.reshape(weight, [1])
    if weight.rank == x.rank:
        return weight
    return shaping.unsqueeze(weight, *(axis for axis in range(x.rank) if axis not in axes))


def _scaled(at: Site, y: Value, axes: Sequence[int]) -> Value:
    if gamma := at.optional("gamma", "scale"):
        y *= _spread(at, gamma, axes, "gamma")
    if beta := at.optional("beta", "center"):
        y += _spread(at, beta, axes, "beta")
    return y


def _batch_norm(at: Site) -> Value:
    at.ignore("momentum", "synchronized", "renorm", "renorm_clipping", "renorm_momentum", "fused")
    at.ignore("virtual_batch_size", "adjustment", "moving_stddev", "renorm_mean", "renorm_stddev")
    axes, epsilon = _axes(at), _number(at, "epsilon", 1e-3)
    mean, variance = at.weight("moving_mean"), at.weight("moving_variance")
    if len(axes) == mean.ndim == 1:
        at.require_sizes(at.x, *axes)
        scale, offset = at.optional("gamma", "scale"), at.optional("beta", "center")
        return functional.batch_norm(at.x, scale, offset, mean, variance, epsilon, axes[0])
    deviation = (_spread(at, variance, axes, "variance") + epsilon).op("Sqrt")
    return _scaled(at, (at.x - _spread(at, mean, axes, "mean")) / deviation, axes)


def _layer_norm(at: Site) -> Value:
    axes, epsilon = _axes(at), _number(at, "epsilon", 1e-3)
    if not at.option("rms_scaling"):
        return _scaled(at, functional.standardise(at.x, axes, epsilon), axes)
    at.ignore("scale", "center")
    # Despite the name, Keras divides by the deviation from the mean.
    wide = at.x.cast(FLOAT32)
    y = (wide / (functional.variance(wide, axes, keep=True) + epsilon).op("Sqrt")).cast(at.x.dtype)
    return y * _spread(at, at.weight("gamma"), axes, "gamma")


def unit_norm(x: Value, axes: Sequence[int], least_square: float) -> Value:
    wide = x.cast(FLOAT32)
    squares = functional.clip(
        functional.reduce(wide, "SumSquare", axes, keep=True), least_square, None
    )
    return (wide / squares.op("Sqrt")).cast(x.dtype)


def _unit_norm(at: Site) -> Value:
    return unit_norm(at.x, _axes(at), 1e-24 if at.release >= (3, 16) else 1e-12)


def _normalization(at: Site) -> Value:
    at.ignore("count")
    axes = sorted(_axes(at))

    def statistic(role: str) -> Value:
        given = at.option(role)
        if given is None:
            return _spread(at, at.weight(role), axes, role)
        numbers = constant(at, given)
        return _spread(at, numbers, axes, role) if numbers.rank else numbers

    mean, deviation = (
        statistic("mean"),
        functional.clip(statistic("variance").op("Sqrt"), _EPSILON, None),
    )
    return at.x * deviation + mean if at.option("invert") else (at.x - mean) / deviation


def _rescaling(at: Site) -> Value:
    return at.x * constant(at, at.option("scale")) + constant(at, at.option("offset", 0))


def constant(at: Site, numbers: Any) -> Value:
    """A number or array that a config holds, as floating-point."""
    return at.builder.literal(_array(numbers))


def _number(at: Site, key: str, default: float) -> float:
    given = at.option(key)
    if given is not None and _array(given).size != 1:
        raise Unsupported(f"several numbers as its {key}")
    return float(default if given is None else _array(given).item())


def _array(numbers: Any) -> Array:
    """Keras wraps a NumPy value in one dict or two, depending on its release."""
    if isinstance(numbers, dict):
        numbers = numbers.get("config", numbers).get("value", numbers)
    array = np.asarray(numbers)
    if array.dtype.kind not in "biuf":
        raise Unsupported(f"{str(numbers)[:40]} where a number is due")
    return array.astype(np.float64)


ACTIVATION_LAYERS: dict[str, Callable[[Site], Value]] = {
    "ReLU": _relu,
    "LeakyReLU": lambda at: at.x.op("LeakyRelu", alpha=_slope(at, 0.3)),
    "ELU": lambda at: at.x.op("Elu", alpha=_slope(at, 1)),
    "ThresholdedReLU": lambda at: at.x.op("ThresholdedRelu", alpha=_number(at, "theta", 1)),
    "Softmax": _softmax,
}

_ONLY_IN_TRAINING = (
    *("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", "AlphaDropout"),
    *("GaussianDropout", "GaussianNoise", "ActivityRegularization"),
)

LAYERS: dict[str, LayerFunction] = {
    "Dense": keeping_mask(_dense),
    "Embedding": _embedding,
    "Masking": _masking,
    "Activation": keeping_mask(lambda at: activate(at, at.x)),
    "PReLU": keeping_mask(_prelu),
    **{kind: keeping_mask(function) for kind, function in ACTIVATION_LAYERS.items()},
    **dict.fromkeys(_ONLY_IN_TRAINING, keeping_mask(_unchanged)),
    "Identity": keeping_mask(_unchanged, since=3),
    "BatchNormalization": keeping_mask(_batch_norm),
    "LayerNormalization": keeping_mask(_layer_norm),
    "UnitNormalization": keeping_mask(_unit_norm),
    "Normalization": keeping_mask(_normalization, since=3),
    "Rescaling": keeping_mask(_rescaling, since=3),
}
