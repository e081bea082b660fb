"""Reads the nodes that are not recurrent as typed layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.mxnet.file.attributes import unknown_attributes
from cudnn_convert.frameworks.mxnet.file.symbol import Symbol, SymbolNode
from cudnn_convert.frameworks.mxnet.read.time_axis import route_back
from cudnn_convert.graph import layers
from cudnn_convert.graph.layers import Layer

_ROLE = re.compile(r"[_.]?(weight|bias|gamma|beta|alpha)\Z")
_NOT_EXPORTED = ("GroupNorm", "_contrib_BatchNormWithReLU")
"""An export carries the arrays of these as they are."""

_Parts = Sequence[Tensor]


def layer_key(node: SymbolNode) -> object:
    """Equal for all nodes that apply the same arrays with the same settings."""
    settings = {(key, text) for key, text in node.attrs.items() if not key.startswith("__")}
    return node.kind, _array_names(node), len(node.inputs), frozenset(settings)


def read_layers(
    checkpoint: Checkpoint, symbol: Symbol, arrays: Mapping[str, Tensor], taken: set[str]
) -> dict[object, Layer]:
    """By `layer_key`, each layer whose weights are stored. The checkpoint gets those to export."""
    found: dict[object, Layer] = {}
    spatial_axes: dict[SymbolNode, int] = {}
    for node in symbol.nodes:
        spatial_axes[node] = _spatial_axes(node, spatial_axes)
        if node.kind not in _READERS or (key := layer_key(node)) in found:
            continue
        names = _array_names(node)
        is_stored = len(names) == len(node.inputs) - 1 > 0 and arrays.keys() >= set(names)
        if not is_stored or unknown_attributes(node):
            continue
        if (layer := _READERS[node.kind](node, [arrays[name] for name in names])) is None:
            continue
        if isinstance(layer, layers.BatchNorm):
            layer = replace(layer, spatial_axes=max(spatial_axes[node], 1))
        frozen = layer.frozen | _frozen_weights(node)
        layer = found[key] = replace(layer, name=_name(node, taken), sources=names, frozen=frozen)
        if checkpoint.tensors.keys() >= set(names) and (exported := _exported(node, layer)):
            checkpoint.layers.append(exported)
            checkpoint.export_notes += _notes(layer.name, node)
            taken.add(layer.name)
    return found


def is_frozen(variable: SymbolNode) -> bool:
    return variable.number("__lr_mult__", variable.number("lr_mult", 1.0)) == 0


def window_settings(node: SymbolNode, count: int) -> dict[str, Any]:
    """Those of a convolution over this many axes, by their names in `Conv` and `ConvTranspose`."""
    keys = {"strides": "stride", "pads": "pad", "dilations": "dilate"}
    if node.kind == "Deconvolution":
        keys["extra"] = "adj"
    settings = {name: node.integers(key)[:count] for name, key in keys.items()}
    return {**settings, "groups": node.integer("num_group", 1)}


def normalisation(
    node: SymbolNode, scale: Tensor | None, offset: Tensor | None, channels: int
) -> Layer:
    """A LayerNorm, InstanceNorm or GroupNorm node."""
    if node.kind == "LayerNorm":
        return layers.LayerNorm(scale, offset, node.number("eps", 1e-5), [node.integer("axis", -1)])
    if node.kind == "InstanceNorm":
        return layers.GroupNorm(scale, offset, node.number("eps", 1e-3), channels)
    return layers.GroupNorm(scale, offset, node.number("eps", 1e-5), node.integer("num_groups", 1))


def _array_names(node: SymbolNode) -> tuple[str, ...]:
    return tuple(ref.node.name for ref in node.inputs[1:] if ref.node.is_variable)


def _name(node: SymbolNode, taken: set[str]) -> str:
    # Tied layers share their matrix's name, but not their bias's.
    labels = [_ROLE.sub("", name) for name in _array_names(node)[1::-1]]
    labels.append(node.name.removesuffix("_fwd"))
    free = (label for label in labels if label and label not in taken)
    return next(free, "") or unique_name(node.kind, taken)


def _frozen_weights(node: SymbolNode) -> set[str]:
    variables = zip(("weight", "bias"), node.inputs[1:], strict=False)
    return {weight for weight, ref in variables if is_frozen(ref.node)}


def _exported(node: SymbolNode, layer: Layer) -> Layer | None:
    """nn.LayerNorm takes the last axis. An export knows only the rank of an RNN's output."""
    if isinstance(layer, layers.LayerNorm) and layer.axes != [-1]:
        is_last = layer.axes == [2] and route_back(node.inputs[0]).end.node.op == "RNN"
        return replace(layer, axes=[-1]) if is_last else None
    return None if node.kind in _NOT_EXPORTED else layer


def _spatial_axes(node: SymbolNode, known: Mapping[SymbolNode, int]) -> int:
    """How many spatial axes the node's output has, as far as a convolution before it tells."""
    if node.kind in ("Convolution", "Deconvolution"):
        return len(node.integers("kernel"))
    keeps_rank = node.kind not in ("FullyConnected", "Flatten", "Reshape", "RNN", "squeeze")
    return known[node.inputs[0].node] if node.inputs and keeps_rank else 0


def _notes(name: str, node: SymbolNode) -> Iterator[Note]:
    if node.kind == "BatchNorm" and node.integer("axis", 1) != 1:
        message = f"has its channels on axis {node.text('axis')}; torch.nn takes them on axis 1"
        yield Note("surroundings", name, message)
    if node.text("layout").endswith("C"):
        yield Note("surroundings", name, "has its channels last; torch.nn takes them on axis 1")
    if node.kind == "BatchNorm" and node.flag("fix_gamma", True):
        yield Note("changed", name, "fix_gamma ignores the stored scale, so torch.nn gets ones")


def _dense(node: SymbolNode, parts: _Parts) -> Layer | None:
    weight, bias = parts[0], parts[1] if parts[1:] else None
    if weight.ndim != 2 or (bias and bias.size != weight.shape[0]):
        return None
    return layers.Linear(weight, bias and bias.reshape(bias.size))


def _embedding(node: SymbolNode, parts: _Parts) -> Layer | None:
    return layers.Embedding(parts[0]) if parts[0].ndim == 2 else None


def _convolution(node: SymbolNode, parts: _Parts) -> Layer | None:
    weight, bias = parts[0], parts[1] if parts[1:] else None
    count = len(node.integers("kernel"))
    if weight.ndim != count + 2 or not count or any(node.integers("target_shape")):
        return None
    if node.text("layout").endswith("C"):
        weight = weight.transpose(0, weight.ndim - 1, *range(1, weight.ndim - 1))
    kind = layers.ConvTranspose if node.kind == "Deconvolution" else layers.Conv
    return kind(weight, bias, **window_settings(node, count))


def _batch_norm(node: SymbolNode, parts: _Parts) -> Layer | None:
    """`fix_gamma` is the symbol API's default, and ignores the stored scale."""
    if len(parts) != 4:
        return None
    gamma, beta, mean, variance = parts
    statistics = {"running_mean", "running_var"}
    return layers.BatchNorm(
        None if node.flag("fix_gamma", True) else gamma,
        beta,
        mean,
        variance,
        node.number("eps", 1e-3),
        momentum=1 - node.number("momentum", 0.9),  # MXNet's is the old statistics' share
        axis=node.integer("axis", 1),
        frozen=frozenset(statistics if node.flag("use_global_stats") else ()),
    )


def _normalisation(node: SymbolNode, parts: _Parts) -> Layer | None:
    if len(parts) != 2:
        return None
    scale, offset = parts
    is_by_group = node.kind == "GroupNorm" and scale.size == node.integer("num_groups", 1)
    return None if is_by_group else normalisation(node, scale, offset, scale.size)


def _prelu(node: SymbolNode, parts: _Parts) -> Layer | None:
    is_prelu = node.text("act_type") == "prelu" and parts[0].ndim == 1
    return layers.PReLU(parts[0]) if is_prelu else None


_READERS: dict[str, Callable[[SymbolNode, _Parts], Layer | None]] = {
    "FullyConnected": _dense,
    "Embedding": _embedding,
    **dict.fromkeys(("Convolution", "Deconvolution"), _convolution),
    **dict.fromkeys(("BatchNorm", "_contrib_BatchNormWithReLU"), _batch_norm),
    **dict.fromkeys(("LayerNorm", "InstanceNorm", "GroupNorm"), _normalisation),
    "LeakyReLU": _prelu,
}
