"""Each typed layer as a torch.nn module, or as a function where it has no weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cudnn_convert.frameworks.pytorch.write.constructors import constructor, own_padding, per_axis
from cudnn_convert.frameworks.pytorch.write.module.indexing import pad
from cudnn_convert.frameworks.pytorch.write.module.method_body import MethodBody
from cudnn_convert.frameworks.pytorch.write.module.source import ModuleSpec
from cudnn_convert.frameworks.pytorch.write.syntax import Code, call
from cudnn_convert.graph import layers
from cudnn_convert.graph.nodes import LayerCall, Value
from cudnn_convert.graph.windows import padding_pairs, spans_of

_FUNCTIONS = {
    **{name: f"torch.{name}" for name in ("relu", "tanh", "sigmoid")},
    **{name: f"F.{name}" for name in ("relu6", "softplus", "softsign", "elu", "selu", "celu")},
    **{name: f"F.{name}" for name in ("silu", "mish", "gelu")},
    "log_sigmoid": "F.logsigmoid",
    "hard_tanh": "F.hardtanh",
    "tanh_shrink": "F.tanhshrink",
    "hard_shrink": "F.hardshrink",
    "soft_shrink": "F.softshrink",
    "exponential": "torch.exp",
    "hard_swish": "F.hardswish",
    "hard_silu": "F.hardswish",
    "swish": "F.silu",
}
ACTIVATIONS: dict[str, Callable[[Code], Code]] = {
    **{name: partial(call, function) for name, function in _FUNCTIONS.items()},
    "linear": lambda x: x,
    "stop_gradient": lambda x: x.method("detach"),
    "leaky_relu": lambda x: call("F.leaky_relu", x, 0.2),
    "gelu_tanh": partial(call, "F.gelu", approximate="tanh"),
    "softmax": partial(call, "torch.softmax", dim=-1),
    "log_softmax": partial(call, "torch.log_softmax", dim=-1),
}
"""Those that torch has, by their names in the graph."""


def has_torch_form(node: LayerCall) -> bool:
    """If it has none, the layer's expansion is written instead."""
    layer, x = node.layer, node.first_input
    match layer:
        case layers.Activation():
            return layer.function in ACTIVATIONS
        case layers.ConvTranspose():
            return own_padding(layer) is not None or not any(layer.extra)
        case layers.Pool():
            return _pool_padding(layer, x) is not None or (layer.kind == "max" and not layer.ceil)
        case layers.LayerNorm():
            last = list(range(x.rank - len(layer.axes), x.rank))
            known = layer.weights or None not in x.shape[last[0] :]
            return bool([axis % x.rank for axis in layer.axes] == last and known)
        case layers.BatchNorm():
            return 2 <= x.rank <= 5
        case layers.PReLU():
            return x.rank >= 2 and layer.weight.ndim == 1
    return True


def write_layer(f: MethodBody, node: LayerCall) -> Code:
    """The call of a layer with one output."""
    layer, source = node.layer, node.first_input
    x = f.tensor(source)
    match layer:
        case layers.Activation():
            return ACTIVATIONS[layer.function](x)
        case layers.UnpackSteps():
            _, mask, before = (value and f.tensor(value) for value in node.inputs)
            flags = {"backwards": layer.backwards or None, "repeat": layer.repeat or None}
            return f.file.helper("unpack_steps", x, mask, **flags, before=before)
        case layers.Dropout():
            return _called(f, node, ModuleSpec(_dropout(f, layer, source)), x)
        case layers.Pool():
            return _pool(f, node, layer, x)
        case layers.LayerNorm() if not layer.weights:
            return call("F.layer_norm", x, source.shape[-len(layer.axes) :], eps=layer.epsilon)
        case layers.GroupNorm() if not layer.weights:
            return call("F.group_norm", x, layer.groups, eps=layer.epsilon)
        case layers.Embedding() if source.dtype.name not in ("int32", "int64"):
            x = x.method("long")
        case layers.BatchNorm():
            layer = replace(layer, spatial_axes=max(source.rank - 2, 1))
        case layers.Conv() if own_padding(layer) is None:
            spans = spans_of(layer.weight.shape[2:], layer.dilations)
            x = _padded(f, x, source, layer, spans, 0.0)
    y = _called(f, node, _module(layer, node.scope.trainable), x)
    if isinstance(layer, layers.ConvTranspose) and own_padding(layer) is None:
        pairs = padding_pairs(source, layer.pads, layer.weight.shape[2:], ()) or []
        return pad(y, [(-before, -after) for before, after in pairs])
    return y


def path_of(node: LayerCall) -> str:
    return node.layer.name or node.scope.path


def _module(layer: layers.Layer, trainable: bool) -> ModuleSpec:
    state = layer.state
    filled_in = [name for name in state if name not in layer.weights]
    is_batch_norm = isinstance(layer, layers.BatchNorm)
    keeps_statistics = is_batch_norm and (not trainable or "running_mean" in layer.frozen)
    fixed = [name for name in ("weight", "bias") if name in layer.frozen and name in layer.weights]
    frozen = [*filled_in, *fixed]
    if not trainable or set(frozen) == set(state):
        frozen = [""]
    return ModuleSpec(
        constructor(layer), state, frozen, stays_in_eval=keeps_statistics, filled_in=filled_in
    )


def _called(f: MethodBody, node: LayerCall, module: ModuleSpec, x: Code) -> Code:
    kind = type(node.layer).__name__.lower()
    path = path_of(node)
    # Dropout that is an option of another layer must leave that layer its name.
    if isinstance(node.layer, layers.Dropout) and not node.layer.name:
        path = f"{f.graph.readable_names.get(path, path)}_dropout"
    return call(f.owner.attribute(path, kind, module).text, x)


def _dropout(f: MethodBody, layer: layers.Dropout, x: Value) -> Code:
    if layer.kind == "noise":
        return f.file.helper("GaussianNoise", layer.rate)
    if layer.kind == "gaussian":
        deviation = math.sqrt(layer.rate / (1 - layer.rate))
        return f.file.helper("GaussianNoise", round(deviation, 8), relative=True)
    if layer.shared_axes:
        axes = tuple(axis % x.rank for axis in layer.shared_axes)
        return f.file.helper("SharedDropout", layer.rate, shared_dims=axes)
    return call("nn.AlphaDropout" if layer.kind == "alpha" else "nn.Dropout", layer.rate)


def _pool_padding(layer: layers.Pool, x: Value) -> list[int] | None:
    """As torch.nn takes it: the same at both ends, and at most half the window."""
    pairs = padding_pairs(x, layer.pads, layer.window, layer.strides)
    if pairs is None:
        return None
    fits = (a == b <= size // 2 for (a, b), size in zip(pairs, layer.window, strict=True))
    return [before for before, _ in pairs] if all(fits) else None


def _pool(f: MethodBody, node: LayerCall, layer: layers.Pool, x: Code) -> Code:
    padding, strides = (
        _pool_padding(layer, node.first_input),
        layer.strides or [1] * len(layer.window),
    )
    if padding is None:
        x = _padded(f, x, node.first_input, layer, list(layer.window), -math.inf)
    skips_pads = layer.kind == "average" and any(padding or ()) and not layer.count_pads
    module = call(
        f"nn.{'Max' if layer.kind == 'max' else 'Avg'}Pool{len(layer.window)}d",
        per_axis(layer.window, None),
        stride=None if list(strides) == list(layer.window) else per_axis(strides, None),
        padding=per_axis(padding, 0),
        ceil_mode=layer.ceil or None,
        count_include_pad=False if skips_pads else None,
    )
    return _called(f, node, ModuleSpec(module), x)


def _padded(
    f: MethodBody,
    x: Code,
    source: Value,
    layer: layers.Conv | layers.Pool,
    spans: list[int],
    fill: float,
) -> Code:
    if (pairs := padding_pairs(source, layer.pads, spans, layer.strides)) is not None:
        return pad(x, pairs, fill)
    return f.file.helper("pad_same", x, tuple(spans), tuple(layer.strides), value=fill or None)
