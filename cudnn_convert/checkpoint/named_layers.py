"""Ordinary layers in a file that has only names and shapes to show them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field, replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph.layers import (
    BatchNorm,
    Conv,
    ConvTranspose,
    Embedding,
    GroupNorm,
    Layer,
    LayerNorm,
    Linear,
    PReLU,
)

_EMBEDDING_NAME = re.compile(
    r"(^|[./_])emb(ed(ding|der)?s?)?(_?[0-9]+|_tokens|_layer)?$", re.IGNORECASE
)
_WINDOW = frozenset({"strides", "pads", "dilations", "groups"})
_EPSILON = frozenset({"epsilon"})


@record
class Naming:
    """How a framework names the weights of its ordinary layers."""

    separator: str
    roles: Mapping[str, str]
    """From the last part of a name to torch.nn's word for that weight."""
    classes: Mapping[str, type[Layer]] = field(default_factory=dict)
    """The last parts that only one class of layer has."""
    transposes_linear: bool = False
    """Whether a Linear's matrix is stored as (inputs, outputs)."""


_TORCH_ROLES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
TORCH_NAMING = Naming(".", {role: role for role in _TORCH_ROLES})


def find_layers(
    tensors: Mapping[str, Tensor], naming: Naming, stated: Mapping[str, type[Layer]] | None = None
) -> list[Layer]:
    """`stated` has the class that a tensor belongs to, by its name, where the file says so."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    classes: dict[str, type[Layer]] = {}
    for name in tensors:
        path, _, leaf = name.rpartition(naming.separator)
        if leaf not in naming.roles or naming.roles[leaf] in groups[path]:
            continue
        groups[path][naming.roles[leaf]] = name
        if kind := naming.classes.get(leaf) or (stated or {}).get(name):
            classes[path] = kind
    layers = []
    for path, names in groups.items():
        parts = {role: tensors[name] for role, name in names.items()}
        parts.pop("num_batches_tracked", None)  # inference does not use it
        if not all(is_float(part.dtype) and part.size and part.ndim for part in parts.values()):
            continue
        candidates = _candidates(parts, naming)
        if path in classes:
            candidates = [layer for layer in candidates if isinstance(layer, classes[path])]
        else:  # a lone vector may as well be the scale of some normalisation
            candidates = [layer for layer in candidates if not isinstance(layer, PReLU)]
        if candidates:
            other = candidates[1] if candidates[1:] else None
            sources = tuple(names.values())
            layers.append(replace(candidates[0], name=path, sources=sources, may_be=other))
    return layers


def decide_matrix(layer: Layer, source: Checkpoint, *, for_torch: bool) -> Layer:
    """A lone matrix is an embedding or a Linear without a bias, which most targets store apart."""
    if not (isinstance(layer, Embedding) and isinstance(layer.may_be, Linear)):
        return layer
    about = source.facts.about(layer.name)
    kind = about.values.get("layer") or about.given("layer")
    is_like_torch = layer.weight is layer.may_be.weight
    if not kind and for_torch and is_like_torch:
        return layer
    rows, columns = layer.weight.shape
    # PyTorch and Flax reject an oblong matrix that is the wrong way round. Paddle skips it and
    # keeps random values, so in that direction the widths must show it too.
    shape_fits = _only_feeds_a_stack(rows, columns, source) if is_like_torch else rows != columns
    if not kind and shape_fits and _EMBEDDING_NAME.search(layer.name):
        message = "taken for an embedding by its name and shape; if not, set its layer=linear"
        about.solved({"layer": "embedding"}, message)
    elif not kind:
        found_in = "the class of this layer, whose only weight is a matrix"
        kind = about.ask("layer", ("embedding", "linear"), found_in, has_default=False)
    if kind == "linear":
        return replace(layer.may_be, name=layer.name, sources=layer.sources)
    return replace(layer, may_be=None)


def _only_feeds_a_stack(rows: int, columns: int, source: Checkpoint) -> bool:
    """Whether a matrix fits before a stack as an embedding, and nowhere beside one as a Linear."""
    inputs = {stack.shape.input_size for stack in source.stacks}
    outputs = {n for s in source.stacks for n in (s.shape.state_size, s.shape.output_size)}
    return columns in inputs - outputs and rows not in inputs


def _candidates(parts: Mapping[str, Tensor], naming: Naming) -> list[Layer]:
    """The layers that have just these weights, likeliest first."""
    weight, bias = parts.get("weight"), parts.get("bias")
    mean, variance = parts.get("running_mean"), parts.get("running_var")
    if mean or variance:
        if not (mean and variance) or any(t.shape != (mean.size,) for t in parts.values()):
            return []
        norm = BatchNorm(weight, bias, mean, variance, 1e-5, unknown=_EPSILON)
        return [norm, replace(norm, spatial_axes=2)]
    if weight is None or (bias and bias.ndim != 1):
        return []
    if weight.ndim > 2:
        return _convolutions(weight, bias)
    if weight.ndim == 2:
        matrix = weight.transpose() if naming.transposes_linear else weight
        if bias is None:
            return [Embedding(weight), Linear(matrix)]
        return [Linear(matrix, bias)] if bias.size == matrix.shape[0] else []
    if bias is None:
        return [PReLU(weight)]
    if bias.shape != weight.shape:
        return []
    return [
        LayerNorm(weight, bias, 1e-5, unknown=_EPSILON),
        GroupNorm(weight, bias, 1e-5, 1, unknown=_EPSILON | {"groups"}),
    ]


def _convolutions(weight: Tensor, bias: Tensor | None) -> list[Layer]:
    found: list[Layer] = []
    if bias is None or bias.size == weight.shape[0]:
        found.append(Conv(weight, bias, unknown=_WINDOW))
    if bias is None or bias.size == weight.shape[1] or not found:
        found.append(ConvTranspose(weight, bias, unknown=_WINDOW | {"extra"}))
    return found if weight.ndim <= 5 else []
