"""The torch.nn modules for the other layers that a symbol names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from cudnn_convert.checkpoint import torch_layers
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.mxnet.file.attributes import unknown_attributes
from cudnn_convert.frameworks.mxnet.file.symbol import Node, Symbol
from cudnn_convert.frameworks.mxnet.read.time_axis import route_back
from cudnn_convert.graph.layers import Layer

_ROLE = re.compile(r"[_.]?(weight|bias|gamma|beta|alpha)\Z")

_Parts = Sequence[Tensor]


def read_layers(checkpoint: Checkpoint, symbol: Symbol, taken: set[str]) -> None:
    """One module for each set of weights and settings, however many nodes apply it."""
    seen = set()
    dimensions: dict[Node, int] = {}
    for node in symbol.nodes:
        dimensions[node] = _dimensions(node, dimensions)
        names = tuple(ref.node.name for ref in node.inputs[1:] if ref.node.is_variable)
        stored = len(names) == len(node.inputs) - 1 > 0 and checkpoint.tensors.keys() >= set(names)
        settings = {(key, text) for key, text in node.attrs.items() if not key.startswith("__")}
        use = node.kind, names, frozenset(settings)
        if node.kind not in _MODULES or not stored or use in seen or unknown_attributes(node):
            continue
        seen.add(use)
        # Tied layers share their matrix's name, but not their bias's.
        labels = [*(_ROLE.sub("", name) for name in names[1::-1]), node.name.removesuffix("_fwd")]
        name = next((label for label in labels if label and label not in taken), "")
        name = name or unique_name(node.kind, taken)
        parts = [checkpoint.tensors[key] for key in names]
        if layer := _MODULES[node.kind](name, names, node, parts, dimensions[node]):
            checkpoint.layers.append(layer)
            checkpoint.export_notes += _notes(name, node)
            taken.add(name)


def _dimensions(node: Node, known: Mapping[Node, int]) -> int:
    """How many spatial axes the node's output has, as far as a convolution before it tells."""
    if node.kind in ("Convolution", "Deconvolution"):
        return len(node.integers("kernel"))
    keeps_rank = node.kind not in ("FullyConnected", "Flatten", "Reshape", "RNN", "squeeze")
    return known[node.inputs[0].node] if node.inputs and keeps_rank else 0


def _notes(name: str, node: Node) -> Iterator[Note]:
    if node.kind == "BatchNorm" and node.integer("axis", 1) != 1:
        message = f"has its channels on axis {node.text('axis')}; torch.nn takes them on axis 1"
        yield Note("surroundings", name, message)
    if node.text("layout").endswith("C"):
        yield Note("surroundings", name, "has its channels last; torch.nn takes them on axis 1")
    if node.kind == "BatchNorm" and node.flag("fix_gamma", True):
        yield Note("changed", name, "fix_gamma ignores the stored scale, so torch.nn gets ones")


def _dense(name: str, names: Sequence[str], node: Node, parts: _Parts, _: int) -> Layer | None:
    weight, bias = [*parts, None][:2]
    if not weight or weight.ndim != 2 or (bias and bias.size != weight.shape[0]):
        return None
    return torch_layers.linear(name, names, weight, bias and bias.reshape(bias.size))


def _embedding(name: str, names: Sequence[str], node: Node, parts: _Parts, _: int) -> Layer | None:
    return torch_layers.embedding(name, names, parts[0]) if parts[0].ndim == 2 else None


def _convolution(
    name: str, names: Sequence[str], node: Node, parts: _Parts, dimensions: int
) -> Layer | None:
    weight, bias = parts[0], parts[1] if len(parts) > 1 else None
    if weight.ndim != dimensions + 2 or not dimensions or any(node.integers("target_shape")):
        return None
    if node.text("layout").endswith("C"):
        weight = weight.transpose(0, weight.ndim - 1, *range(1, weight.ndim - 1))

    def setting(key: str, default: int) -> int | tuple[int, ...] | None:
        values = node.integers(key)[:dimensions]
        return None if set(values) <= {default} else values[0] if dimensions == 1 else values

    transposed = node.kind == "Deconvolution"
    return torch_layers.convolution(
        name,
        names,
        weight,
        bias,
        groups=node.integer("num_group", 1),
        transposed=transposed,
        stride=setting("stride", 1),
        padding=setting("pad", 0),
        dilation=setting("dilate", 1),
        **({"output_padding": setting("adj", 0)} if transposed else {}),
    )


def _batch_norm(
    name: str, names: Sequence[str], node: Node, parts: _Parts, dimensions: int
) -> Layer | None:
    if len(parts) != 4:
        return None
    gamma, beta, mean, variance = parts
    scale = None if node.flag("fix_gamma", True) else gamma
    eps = node.number("eps", 1e-3)
    return torch_layers.batch_norm(
        name, names, scale, beta, mean, variance, eps=eps, dimensions=max(dimensions, 1)
    )


def _normalisation(
    name: str, names: Sequence[str], node: Node, parts: _Parts, dimensions: int
) -> Layer | None:
    if len(parts) != 2:
        return None
    state, size = {"weight": parts[0], "bias": parts[1]}, parts[0].size
    if node.kind == "LayerNorm":
        behind_rnn = route_back(node.inputs[0]).end.node.op == "RNN"
        if node.integer("axis", -1) not in ((-1, 2) if behind_rnn else (-1,)):
            return None  # nn.LayerNorm takes the last axis
        eps = node.number("eps", 1e-5)
        return torch_layers.torch_layer(name, names, "LayerNorm", state, size, eps=eps)
    module, eps = f"InstanceNorm{max(dimensions, 1)}d", node.number("eps", 1e-3)
    return torch_layers.torch_layer(name, names, module, state, size, eps=eps, affine=True)


def _prelu(name: str, names: Sequence[str], node: Node, parts: _Parts, _: int) -> Layer | None:
    if node.text("act_type") != "prelu" or parts[0].ndim != 1:
        return None
    return torch_layers.torch_layer(name, names, "PReLU", {"weight": parts[0]}, parts[0].size)


_MODULES: dict[str, Callable[[str, Sequence[str], Node, _Parts, int], Layer | None]] = {
    "FullyConnected": _dense,
    "Embedding": _embedding,
    "Convolution": _convolution,
    "Deconvolution": _convolution,
    "BatchNorm": _batch_norm,
    "LayerNorm": _normalisation,
    "InstanceNorm": _normalisation,
    "LeakyReLU": _prelu,
}
