"""What each typed layer computes, in primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph import functional, layers, masks, shaping, windows
from cudnn_convert.graph.native import native_stack
from cudnn_convert.graph.nodes import (
    Dims,
    Node,
    Primitive,
    RecurrentInputs,
    ShapeError,
    Unsupported,
    Value,
    all_nodes,
)
from cudnn_convert.graph.stepwise import stepwise_stack


@dataclass(frozen=True)
class Recurrence:
    y: Value
    """The last layer's output at every step, direction 0 first. Output t belongs to input t."""
    h: list[Value]
    """Final states, each (batch, size), by layer and then direction."""
    c: list[Value]
    """Likewise for an LSTM's cells; otherwise empty."""


def apply(layer: layers.Layer, x: Value) -> Value:
    """Calls a layer that has one input and one output."""
    if layer.unknown:
        raise Unsupported(f"the file does not state its {', '.join(sorted(layer.unknown))}")
    return x.graph.call(layer, [x], lambda: [_expand(layer, x)])[0]


def apply_recurrent(layer: layers.Recurrent, inputs: RecurrentInputs) -> Recurrence:
    def expand() -> list[Value]:
        x, reset = inputs.x, inputs.reset
        if layer.batch_first:
            x, reset = shaping.swap(x, 0, 1), reset and shaping.swap(reset, 0, 1)
        given = inputs._replace(x=x, reset=reset)
        y, *finals = (
            stepwise_stack(layer, given) if layer.needs_loop else native_stack(layer.stack, given)
        )
        return [shaping.swap(y, 0, 1) if layer.batch_first else y, *finals]

    y, *finals = inputs.x.graph.call(layer, inputs.flat(), expand)
    return Recurrence(y, finals[: layer.stack.cell_count], finals[layer.stack.cell_count :])


def pack_steps(x: Value, mask: Value) -> tuple[Value, Value]:
    """The unmasked steps at the front of each row, and how many they are."""
    packed, lengths = x.graph.call(layers.PackSteps(), [x, mask], lambda: masks.pack(x, mask))
    return packed, lengths


def unpack_steps(layer: layers.UnpackSteps, y: Value, mask: Value, before: Value | None) -> Value:
    return y.graph.call(layer, [y, mask, before], lambda: [masks.unpack(layer, y, mask, before)])[0]


def call_again(old: Node, layer: layers.Layer, inputs: Sequence[Value | None]) -> None:
    """Adds a call of a recurrent or a mask's layer that takes the place of an old one."""
    x, second, *rest = inputs
    assert x
    if isinstance(layer, layers.Recurrent):
        apply_recurrent(layer, RecurrentInputs.of(inputs, layer.stack))
    elif second and isinstance(layer, layers.UnpackSteps):
        unpack_steps(layer, x, second, *rest)
    elif second:
        pack_steps(x, second)
    new = x.graph.nodes[-1]
    for cell, before in zip(_cells(new), _cells(old), strict=False):
        cell.name = before.name
    for y, same in zip(new.outputs, old.outputs, strict=True):
        x.graph.nodes.append(Primitive([y], [same], old.scope, "Identity"))


def _cells(call: Node) -> list[Primitive]:
    return [node for node in all_nodes([call]) if isinstance(node, Primitive) and node.stack]


def placeholder(
    layer: layers.Placeholder,
    inputs: Sequence[Value],
    shapes: Sequence[Dims],
    dtypes: Sequence[DType | None] = (),
) -> list[Value]:
    """Calls a layer whose computation is unknown, and whose outputs have these shapes.

    An output without a type has the graph's.
    """
    graph = inputs[0].graph
    pairs = zip_longest(shapes, dtypes)
    return graph.call(
        layer, inputs, lambda: [graph.fresh("output", t or graph.dtype, s) for s, t in pairs]
    )


def _expand(layer: layers.Layer, x: Value) -> Value:
    match layer:
        case layers.Linear():
            return functional.dense(x, layer.weight, layer.bias)
        case layers.Embedding():
            rows = functional.embedding(x, layer.weight)
            if layer.max_norm is None:
                return rows
            length = functional.norm(rows, layer.norm_type)
            too_long = length.op("Greater", rows.like(layer.max_norm))
            return too_long.op("Where", rows * layer.max_norm / (length + 1e-7), rows)
        case layers.Conv():
            return windows.convolution(x, layer.weight, layer.bias, **_window_settings(layer))
        case layers.ConvTranspose():
            return windows.transposed_convolution(
                x, layer.weight, layer.bias, extra=layer.extra, **_window_settings(layer)
            )
        case layers.Pool():
            return windows.pool(x, layer)
        case layers.BatchNorm():
            return _batch_norm(layer, x)
        case layers.LayerNorm():
            axes = [shaping.axis_of(x, axis) for axis in layer.axes]
            y = functional.standardise(x, axes, layer.epsilon)
            return _scaled(y, layer.weight, layer.bias, axes)
        case layers.GroupNorm():
            return _group_norm(layer, x)
        case layers.PReLU():
            one_slope = layer.weight.size == 1
            slope = (
                x.like(layer.weight) if one_slope else functional.along(x, layer.weight, layer.axis)
            )
            return x.op("PRelu", slope)
        case layers.Activation():
            return functional.ACTIVATIONS[layer.function](x)
        case layers.Dropout():
            return x
    raise TypeError(f"{type(layer).__name__} is not a layer of one input")


def _window_settings(layer: layers.Conv | layers.ConvTranspose) -> dict[str, Any]:
    return {key: getattr(layer, key) for key in ("strides", "pads", "dilations", "groups")}


def _batch_norm(layer: layers.BatchNorm, x: Value) -> Value:
    """With the running statistics."""
    if x.rank == 1:
        return shaping.squeeze(_batch_norm(replace(layer, axis=1), shaping.unsqueeze(x, 0)), 0)
    labels = ("scale", "offset", "mean", "variance")
    weights = list(map(x.graph.weight, layer.state.values(), labels))
    y = shaping.move(x, layer.axis, 1)
    y = y.op("BatchNormalization", *weights, epsilon=float(layer.epsilon))
    return shaping.move(y, 1, layer.axis)


def _group_norm(layer: layers.GroupNorm, x: Value) -> Value:
    y = shaping.move(x, layer.axis, 1)
    grouped = shaping.regroup(y, 1, 2, [layer.groups, -1])
    grouped = functional.standardise(grouped, range(2, grouped.rank), layer.epsilon)
    y = _scaled(shaping.reshape(grouped, shaping.sizes(y)), layer.weight, layer.bias, [1])
    return shaping.move(y, 1, layer.axis)


def _scaled(x: Value, weight: Tensor | None, bias: Tensor | None, axes: Sequence[int]) -> Value:
    """With a scale and an offset for each position on these axes."""

    def spread(tensor: Tensor, label: str) -> Value:
        sizes = [x.shape[axis] for axis in axes]
        if tensor.ndim != len(axes) or math.prod(size or 1 for size in sizes) > tensor.size:
            raise ShapeError(f"its {label} {tensor.shape} does not fit the axes {axes} of {x}")
        others = (axis - axes[0] for axis in range(axes[0], x.rank) if axis not in axes)
        return shaping.unsqueeze(x.graph.weight(tensor, label), *others)

    y = x * spread(weight, "scale") if weight else x
    return y + spread(bias, "offset") if bias else y
