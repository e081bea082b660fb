"""The paddle.nn layer that takes a stack's or a typed layer's weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cudnn_convert.core.calls import DOTS, call_text
from cudnn_convert.graph import layers
from cudnn_convert.rnn.stack import PLAIN_CELL, Stack


def stack_constructor(stack: Stack) -> str:
    shape = stack.shape
    return call_text(
        {"lstm": "nn.LSTM", "gru": "nn.GRU"}.get(stack.cell, "nn.SimpleRNN"),
        shape.input_size,
        shape.hidden_size,
        num_layers=shape.num_layers if shape.num_layers > 1 else None,
        direction="bidirect" if shape.bidirectional else None,
        time_major=True if stack.batch_first is False else None,
        activation={"rnn_relu": "relu", PLAIN_CELL: DOTS}.get(stack.known_cell),
        proj_size=shape.proj_size or None,
    )


def constructor(layer: layers.Layer) -> str:
    if layer.may_be:
        return f"...  # {constructor(replace(layer, may_be=None))} or {constructor(layer.may_be)}"
    size = next(iter(layer.weights.values())).shape
    match layer:
        case layers.Linear():
            return call_text("nn.Linear", *size[::-1], bias_attr=None if layer.bias else False)
        case layers.Embedding():
            # No padding_idx: Paddle's gives zeros for that row, whatever it holds.
            norm_type = None if layer.norm_type == 2 else layer.norm_type
            return call_text("nn.Embedding", *size, max_norm=layer.max_norm, norm_type=norm_type)
        case layers.Conv() | layers.ConvTranspose():
            return _convolution(layer)
        case layers.BatchNorm():
            return call_text(
                f"nn.BatchNorm{layer.spatial_axes}D",
                *size,
                momentum=None if layer.momentum == 0.1 else round(1 - layer.momentum, 8),
                epsilon=_stated(layer, "epsilon", layer.epsilon),
            )
        case layers.LayerNorm():
            epsilon = _stated(layer, "epsilon", layer.epsilon)
            return call_text("nn.LayerNorm", list(size) if size[1:] else size[0], epsilon=epsilon)
        case layers.GroupNorm():
            groups = _stated(layer, "groups", layer.groups)
            epsilon = _stated(layer, "epsilon", layer.epsilon)
            return call_text("nn.GroupNorm", groups, *size, epsilon=epsilon)
        case layers.PReLU():
            return call_text("nn.PReLU", layer.weight.size)
    raise TypeError(f"{type(layer).__name__} has no weights for paddle.nn")


def _stated(layer: layers.Layer, field: str, value: object) -> object:
    return DOTS if field in layer.unknown else value


def _convolution(layer: layers.Conv | layers.ConvTranspose) -> str:
    first, second, *kernel = layer.weight.shape
    grouped = _stated(layer, "groups", second * layer.groups)
    settings = {
        "stride": _stated(layer, "strides", _unless_all(layer.strides, 1)),
        "padding": _stated(layer, "pads", _padding(layer)),
        "dilation": _stated(layer, "dilations", _unless_all(layer.dilations, 1)),
        "groups": _stated(layer, "groups", layer.groups if layer.groups > 1 else None),
        "bias_attr": None if layer.bias else False,
    }
    if isinstance(layer, layers.Conv):
        return call_text(f"nn.Conv{len(kernel)}D", grouped, first, kernel, **settings)
    settings["output_padding"] = _stated(layer, "extra", _unless_all(layer.extra, 0))
    return call_text(f"nn.Conv{len(kernel)}DTranspose", first, grouped, kernel, **settings)


def _unless_all(values: Sequence[int], usual: int) -> list[int] | None:
    return list(values) if set(values) - {usual} else None


def _padding(layer: layers.Conv | layers.ConvTranspose) -> object:
    if not isinstance(layer.pads, str):
        pairs = [pad if isinstance(pad, tuple) else (pad, pad) for pad in layer.pads]
    elif set(layer.dilations) <= {1}:
        return "SAME"
    elif set(layer.strides) <= {1}:  # Paddle's SAME would switch the dilation off
        sides = zip(layer.weight.shape[2:], layer.dilations, strict=True)
        totals = [(size - 1) * dilation for size, dilation in sides]
        pairs = [(total // 2, total - total // 2) for total in totals]
    else:
        return DOTS
    if all(before == after for before, after in pairs):
        return _unless_all([before for before, _ in pairs], 0)
    return [pad for pair in pairs for pad in pair]
