"""The normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudnn_convert.core.arrays import FLOAT32
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.classes import RENORM_STATISTICS
from cudnn_convert.frameworks.keras.model.calls import KerasCall, LayerFunction, keeping_mask
from cudnn_convert.frameworks.keras.model.elementwise import constant, number, stated_axes
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import GroupNorm, LayerNorm
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value

_EPSILON = 1e-7
"""Keras's `epsilon()`."""
_IN_THE_RECORD = ("axis", "epsilon", "scale", "center")


def _spread(at: KerasCall, values: Tensor | Value, axes: Sequence[int], label: str) -> Value:
    """Numbers for each position on these axes, shaped to broadcast against the input."""
    x, weight = at.x, functional.named(at.x, values, label)
    at.require_sizes(x, *axes)
    if list(axes) != sorted(axes):
        raise Unsupported(f"the axes {list(axes)} are not in order")
    if len(axes) == 1 and math.prod(size or 0 for size in weight.shape) == 1:
        return shaping.reshape(weight, [1])
    if weight.rank == x.rank:
        return weight
    others = (axis - axes[0] for axis in range(axes[0], x.rank) if axis not in axes) if axes else ()
    return shaping.unsqueeze(weight, *others)


def _statistic(at: KerasCall, role: str) -> Value:
    return at.builder.weight(at.weight(role), role, trainable=False)


def _batch_norm(at: KerasCall) -> Value:
    at.ignore("momentum", "synchronized", "renorm", "renorm_clipping", "renorm_momentum", "fused")
    at.ignore("virtual_batch_size", "adjustment", *RENORM_STATISTICS)
    axes = stated_axes(at)
    at.require_sizes(at.x, *axes)
    if at.records and not at.context.never_trains:
        return apply(at.take_records(*_IN_THE_RECORD)[0], at.x)
    # torch.nn has no module for several axes, or for statistics that stay while the scale trains.
    mean, variance = _statistic(at, "moving_mean"), _statistic(at, "moving_variance")
    if at.builder.current.trainable and not at.context.never_trains:
        at.hint("it normalises several axes: training will not update its statistics")
    centred = at.x - _spread(at, mean, axes, "mean")
    y = centred / (_spread(at, variance, axes, "variance") + number(at, "epsilon", 1e-3)).op("Sqrt")
    if gamma := at.optional("gamma", "scale"):
        y *= _spread(at, gamma, axes, "gamma")
    if beta := at.optional("beta", "center"):
        y += _spread(at, beta, axes, "beta")
    return y


def _layer_norm(at: KerasCall) -> Value:
    x, axes, epsilon = at.x, stated_axes(at), number(at, "epsilon", 1e-3)
    at.ignore(*_IN_THE_RECORD)
    if at.option("rms_scaling"):
        # Despite the name, Keras divides by the deviation from the mean.
        wide = x.cast(FLOAT32)
        y = (wide / (functional.variance(wide, axes, keep=True) + epsilon).op("Sqrt")).cast(x.dtype)
        return y * _spread(at, at.weight("gamma"), axes, "gamma")
    if not at.layer.weights:
        return apply(LayerNorm(None, None, epsilon, sorted(axes)), x)
    if axes != sorted(axes):
        raise Unsupported(f"the axes {axes} are not in order")
    at.require_sizes(x, *axes)
    return apply(at.take_records()[0], x)


def _group_norm(at: KerasCall) -> Value:
    x, (axis,), groups = at.x, stated_axes(at), at.option("groups")
    if at.mask and at.release < (3,):
        raise Unsupported("a mask, by which some releases of Keras 2 weight its statistics")
    at.require_sizes(x, axis)
    if at.layer.weights:
        return apply(at.take_records(*_IN_THE_RECORD)[0], x)
    at.ignore(*_IN_THE_RECORD)
    if (groups := x.shape[axis] if groups == -1 else groups) is None:
        raise ShapeError("it needs the size of a free axis")
    return apply(GroupNorm(None, None, number(at, "epsilon", 1e-3), groups, axis), x)


def unit_norm(x: Value, axes: Sequence[int], least_square: float) -> Value:
    wide = x.cast(FLOAT32)
    squares = functional.reduce(wide, "SumSquare", axes, keep=True)
    return (wide / functional.clip(squares, least_square, None).op("Sqrt")).cast(x.dtype)


def _unit_norm(at: KerasCall) -> Value:
    return unit_norm(at.x, stated_axes(at), 1e-24 if at.release >= (3, 16) else 1e-12)


def _normalization(at: KerasCall) -> Value:
    at.ignore("count")
    axes = sorted(stated_axes(at))

    def statistic(role: str) -> Value:
        given = at.option(role)
        if given is None:
            return _spread(at, _statistic(at, role), axes, role)
        numbers = constant(at, given)
        return _spread(at, numbers, axes, role) if numbers.rank else numbers

    mean = statistic("mean")
    deviation = functional.clip(statistic("variance").op("Sqrt"), _EPSILON, None)
    return at.x * deviation + mean if at.option("invert") else (at.x - mean) / deviation


LAYERS: dict[str, LayerFunction] = {
    "BatchNormalization": keeping_mask(_batch_norm),
    "LayerNormalization": keeping_mask(_layer_norm),
    "GroupNormalization": keeping_mask(_group_norm),
    "UnitNormalization": keeping_mask(_unit_norm),
    "Normalization": keeping_mask(_normalization, since=3),
}
