"""The torch.nn module that takes a typed layer's weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cudnn_convert.frameworks.pytorch.write.syntax import Code, call
from cudnn_convert.graph import layers
from cudnn_convert.graph.layers import Layer
from cudnn_convert.rnn.stack import PLAIN_CELL, Stack

_TORCH_NAMES = {
    "strides": "stride",
    "pads": "padding",
    "dilations": "dilation",
    "epsilon": "eps",
    "extra": "output_padding",
}
_DOTS = Code("...")
"""For a setting that the source does not state. torch.nn cannot compute with it."""


def constructor(layer: Layer) -> Code:
    """Of a layer that has weights."""
    if layer.may_be:
        return Code(
            f"...  # {constructor(replace(layer, may_be=None))} or {constructor(layer.may_be)}"
        )
    module, arguments, settings = _call(layer)
    keywords = [name for name in unknown_settings(layer) if name in settings]
    settings |= dict.fromkeys(keywords, _DOTS)
    return call(f"nn.{module}", *arguments, **settings)


def stack_constructor(
    stack: Stack, batch_first: bool | None, dropout: float = 0.0, bias: bool = True
) -> Code:
    shape = stack.shape
    return call(
        f"nn.{stack.cell.partition('_')[0].upper()}",
        shape.input_size,
        shape.hidden_size,
        num_layers=shape.num_layers if shape.num_layers > 1 else None,
        nonlinearity={"rnn_relu": "relu", PLAIN_CELL: _DOTS}.get(stack.known_cell),
        bias=None if bias else False,
        bidirectional=shape.bidirectional or None,
        proj_size=shape.proj_size or None,
        batch_first=batch_first or None,
        dropout=dropout or None,
    )


def for_report(code: Code) -> str:
    """With single quotes, which need no escaping in JSON."""
    return code.text.replace('"', "'")


def unknown_settings(layer: Layer) -> list[str]:
    return sorted(_TORCH_NAMES.get(field, field) for field in layer.unknown)


def own_padding(layer: layers.Conv | layers.ConvTranspose) -> Sequence[int] | str | None:
    """What torch.nn's `padding` can say of the layer's, if it can say all of it."""
    if isinstance(layer.pads, str):
        return "same" if set(layer.strides) <= {1} else None
    pairs = [pad if isinstance(pad, tuple) else (pad, pad) for pad in layer.pads]
    if isinstance(layer, layers.ConvTranspose):
        ends = zip(layer.extra, layer.strides or [1] * len(layer.extra), strict=False)
        if any(extra >= stride for extra, stride in ends):
            return None
    return [before for before, _ in pairs] if all(a == b >= 0 for a, b in pairs) else None


def missing_padding(layer: Layer) -> str | None:
    """What the user must do around the module, because its constructor cannot say it."""
    if not isinstance(layer, layers.Conv | layers.ConvTranspose) or "pads" in layer.unknown:
        return None
    if own_padding(layer) is not None:
        return None
    if isinstance(layer, layers.ConvTranspose):
        return f"crop its output by {list(layer.pads)} and extend the end by {list(layer.extra)}"
    if layer.pads == "same":
        return "has same padding with a stride: pad its input, with any odd zero at the end"
    return f"pad its input with zeros: {list(layer.pads)} (before, after) on each axis"


def per_axis(values: Sequence[int] | str | None, usual: int | None) -> object:
    """A setting as torch.nn takes it; None if it is the usual one on every axis."""
    if values is None or isinstance(values, str):
        return values
    if all(value == usual for value in values):
        return None
    return tuple(values) if values[1:] else values[0]


def _call(layer: Layer) -> tuple[str, Sequence[object], dict[str, object]]:
    no_bias = None if "bias" in layer.weights else False
    size = next(iter(layer.weights.values())).shape
    match layer:
        case layers.Linear():
            return "Linear", size[::-1], {"bias": no_bias}
        case layers.Embedding():
            norm_type = None if layer.norm_type == 2 else layer.norm_type
            limit = {"max_norm": layer.max_norm, "norm_type": norm_type}
            return "Embedding", size, {"padding_idx": layer.padding_index, **limit}
        case layers.Conv() | layers.ConvTranspose():
            module, arguments, settings = _convolution(layer)
            return module, arguments, settings | {"bias": no_bias}
        case layers.BatchNorm():
            momentum = round(layer.momentum, 8)
            settings = {"eps": layer.epsilon, "momentum": None if momentum == 0.1 else momentum}
            return f"BatchNorm{layer.spatial_axes}d", size, settings
        case layers.LayerNorm():
            shape = _DOTS if "axes" in layer.unknown else size if size[1:] else size[0]
            return "LayerNorm", [shape], {"eps": layer.epsilon}
        case layers.GroupNorm():
            groups = _DOTS if "groups" in layer.unknown else layer.groups
            return "GroupNorm", [groups, *size], {"eps": layer.epsilon}
        case layers.PReLU():
            return "PReLU", [layer.weight.size], {}
    raise TypeError(f"{type(layer).__name__} has no weights for torch.nn")


def _convolution(
    layer: layers.Conv | layers.ConvTranspose,
) -> tuple[str, Sequence[object], dict[str, object]]:
    first, second, *kernel = layer.weight.shape
    grouped = _DOTS if "groups" in layer.unknown else second * layer.groups
    padding = own_padding(layer)
    settings = {"stride": per_axis(layer.strides, 1), "padding": per_axis(padding, 0)}
    if isinstance(layer, layers.ConvTranspose) and padding is not None:
        settings["output_padding"] = per_axis(layer.extra, 0)
    settings |= {"dilation": per_axis(layer.dilations, 1), "groups": per_axis([layer.groups], 1)}
    window = per_axis(kernel, None)
    if isinstance(layer, layers.Conv):
        return f"Conv{len(kernel)}d", [grouped, first, window], settings
    return f"ConvTranspose{len(kernel)}d", [first, grouped, window], settings
