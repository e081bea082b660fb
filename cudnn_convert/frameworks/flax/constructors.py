"""The flax.linen module that takes a stack's or a typed layer's weights. Channels come last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cudnn_convert.core.calls import DOTS, Verbatim, call_text
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.flax import cells
from cudnn_convert.graph import layers
from cudnn_convert.rnn.stack import PLAIN_CELL, Stack


def stack_constructor(stack: Stack) -> str:
    time_major = True if stack.batch_first is False else None
    cell = _cell(stack)
    if stack.shape.bidirectional:
        half = call_text("nn.RNN", cell)
        layer = call_text("nn.Bidirectional", half, half, time_major=time_major)
    else:
        reverse = DOTS if stack.is_unknown("go_backwards") else stack.go_backwards or None
        keep_order = True if reverse else None
        layer = call_text(
            "nn.RNN", cell, time_major=time_major, reverse=reverse, keep_order=keep_order
        )
    depth = stack.shape.num_layers
    return f"nn.Sequential([{layer} for _ in range({depth})])" if depth > 1 else layer


def _cell(stack: Stack) -> Verbatim:
    gates = stack.variant.recurrent_activation
    activation = (
        None if stack.activation == "tanh" else Verbatim(cells.ACTIVATIONS[stack.activation])
    )
    return call_text(
        {"lstm": "nn.OptimizedLSTMCell", "gru": "nn.GRUCell"}.get(stack.cell, "nn.SimpleCell"),
        stack.shape.hidden_size,
        gate_fn=None if gates == "sigmoid" else Verbatim(cells.GATE_ACTIVATIONS[gates]),
        activation_fn=DOTS if stack.known_cell == PLAIN_CELL else activation,
    )


def constructor(layer: layers.Layer) -> str:
    if layer.may_be:
        first, second = constructor(replace(layer, may_be=None)), constructor(layer.may_be)
        return first if first == second else f"...  # {first} or {second}"
    size = next(iter(layer.weights.values())).shape
    match layer:
        case layers.Linear():
            return call_text("nn.Dense", size[0], use_bias=None if layer.bias else False)
        case layers.Embedding():
            return call_text("nn.Embed", *size)
        case layers.Conv() | layers.ConvTranspose():
            return _convolution(layer)
        case layers.BatchNorm():
            return call_text(
                "nn.BatchNorm",
                use_running_average=True,
                momentum=round(1 - layer.momentum, 8),
                epsilon=_stated(layer, "epsilon", layer.epsilon),
            )
        case layers.LayerNorm():
            axes = tuple(range(-len(size), 0)) if size[1:] else None
            epsilon = _stated(layer, "epsilon", layer.epsilon)
            return call_text(
                "nn.LayerNorm", epsilon=epsilon, reduction_axes=axes, feature_axes=axes
            )
        case layers.GroupNorm():
            groups = _stated(layer, "groups", layer.groups)
            epsilon = _stated(layer, "epsilon", layer.epsilon)
            return call_text("nn.GroupNorm", groups, epsilon=epsilon)
        case layers.PReLU() if layer.weight.size == 1:
            return "nn.PReLU()"
        case layers.PReLU():
            return "...  # jnp.where(x < 0, negative_slope * x, x): nn.PReLU has only one slope"
    raise TypeError(f"{type(layer).__name__} has no weights for Flax")


def _stated(layer: layers.Layer, field: str, value: object) -> object:
    return DOTS if field in layer.unknown else value


def _convolution(layer: layers.Conv | layers.ConvTranspose) -> str:
    first, second, *kernel = layer.weight.shape
    settings = {
        "strides": _stated(layer, "strides", _unless_ones(layer.strides)),
        "padding": _stated(layer, "pads", _padding(layer)),
        "kernel_dilation": _stated(layer, "dilations", _unless_ones(layer.dilations)),
        "use_bias": None if layer.bias else False,
    }
    if isinstance(layer, layers.Conv):
        groups = _stated(layer, "groups", layer.groups if layer.groups > 1 else None)
        return call_text("nn.Conv", first, tuple(kernel), **settings, feature_group_count=groups)
    if layer.groups > 1:
        raise Refused(
            f"{layer.name} is a transposed convolution in groups, which Flax cannot express; "
            "--stacks-only leaves it out"
        )
    return call_text("nn.ConvTranspose", second, tuple(kernel), **settings, transpose_kernel=True)


def _unless_ones(values: Sequence[int]) -> tuple[int, ...] | None:
    return tuple(values) if set(values) - {1} else None


def _padding(layer: layers.Conv | layers.ConvTranspose) -> object:
    if isinstance(layer.pads, str):
        return "SAME"
    kernel = layer.weight.shape[2:]
    pairs = [
        pad if isinstance(pad, tuple) else (pad, pad) for pad in layer.pads or [0] * len(kernel)
    ]
    if isinstance(layer, layers.Conv):
        return pairs
    # Flax pads the spread-out input, where torch.nn crops the output.
    dilations, extras = layer.dilations or [1] * len(kernel), layer.extra or [0] * len(kernel)
    reaches = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    return [
        (reach - before, reach - after + extra)
        for reach, (before, after), extra in zip(reaches, pairs, extras, strict=True)
    ]
