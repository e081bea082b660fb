"""The layers that are not recurrent. No file names their class; their parameters' names tell."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph.layers import BatchNorm, Conv, Layer, Linear

_OLD_NAME = re.compile(r"(.+)[-/_](weight|w|bias|b|gamma|beta|mean|var)", re.DOTALL)
_NEW_LEAVES = {
    "weight": "W",
    "w": "W",
    "bias": "b",
    "b": "b",
    "gamma": "scale",
    "beta": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_BATCH_NORM = ("scale", "bias", "running_mean", "running_var")


def current_name(name: str) -> str:
    """What SINGA 3 and later call a parameter of SINGA 1 or 2: `dense/weight` is `dense.W`."""
    match = _OLD_NAME.fullmatch(name)
    return f"{match[1].replace('/', '.')}.{_NEW_LEAVES[match[2]]}" if match else name


def read_layers(checkpoint: Checkpoint, parameters: Mapping[str, Tensor], *, old: bool) -> None:
    """A lone matrix is left alone: it may be an Embedding's or a Linear's without a bias."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in parameters:
        path, _, leaf = (current_name(name) if old else name).rpartition(".")
        groups[path][leaf] = name
    for path, names in groups.items():
        parts = {leaf: parameters[name] for leaf, name in names.items()}
        if path and (layer := _layer(parts, old)):
            checkpoint.layers.append(replace(layer, name=path, sources=tuple(names.values())))
            message = (
                f"inferred a {type(layer).__name__} layer from its parameters' names and shapes"
            )
            checkpoint.export_notes.append(Note("inferred", path, message))


def _layer(parts: Mapping[str, Tensor], old: bool) -> Layer | None:
    weight, bias = parts.get("W"), parts.get("b")
    if parts.keys() == set(_BATCH_NORM):
        scale, offset, mean, variance = (parts[leaf] for leaf in _BATCH_NORM)
        unknown = frozenset({"epsilon"})
        return BatchNorm(scale, offset, mean, variance, 1e-5, spatial_axes=2, unknown=unknown)
    if weight is None or parts.keys() - {"W", "b"}:
        return None
    if weight.ndim == 4:
        return Conv(weight, bias, unknown=frozenset({"strides", "pads", "dilations", "groups"}))
    # SINGA 1 and 2 store (outputs, inputs) for a convolution, and for Dense if asked to.
    # A square matrix does not show that.
    may_be_transposed = old and len(set(weight.shape)) == 1
    if weight.ndim == 2 and bias and bias.shape == weight.shape[1:] and not may_be_transposed:
        return Linear(weight.transpose(), bias)
    return None
