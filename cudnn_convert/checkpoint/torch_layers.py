"""Typed layers from torch.nn's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph import layers
from cudnn_convert.graph.layers import Layer


class Unknown:
    """A setting that the source does not state."""


UNKNOWN = Unknown()


def _made(kind: type[Layer], name: str, sources: Iterable[str], **fields: Any) -> Layer:
    placeholders = {"epsilon": 1e-5, "groups": 1}
    unknown = frozenset(key for key, value in fields.items() if value is UNKNOWN)
    fields |= {key: placeholders.get(key, ()) for key in unknown}
    if fields.get("epsilon", 0) is None:
        fields["epsilon"] = 1e-5
    return kind(name=name, sources=tuple(sources), unknown=unknown, **fields)


def torch_layer(
    name: str,
    sources: Iterable[str],
    module: str,
    state: Mapping[str, Tensor | None],
    *arguments: Any,
    **keywords: Any,
) -> Layer:
    if module == "Embedding":
        return _made(
            layers.Embedding, name, sources, **state, padding_index=keywords.get("padding_idx")
        )
    if module == "PReLU":
        return _made(layers.PReLU, name, sources, **state)
    scaled = {
        "weight": state.get("weight"),
        "bias": state.get("bias"),
        "epsilon": keywords.get("eps"),
    }
    if module == "LayerNorm":
        rank = next(filter(None, state.values())).ndim
        return _made(layers.LayerNorm, name, sources, **scaled, axes=range(-rank, 0))
    return _made(layers.GroupNorm, name, sources, **scaled, groups=arguments[0])


def linear(name: str, sources: Iterable[str], weight: Tensor, bias: Tensor | None) -> Layer:
    return _made(layers.Linear, name, sources, weight=weight, bias=bias)


def embedding(name: str, sources: Iterable[str], weight: Tensor) -> Layer:
    return _made(layers.Embedding, name, sources, weight=weight)


def convolution(
    name: str,
    sources: Iterable[str],
    weight: Tensor,
    bias: Tensor | None,
    *,
    groups: int | Unknown = 1,
    transposed: bool = False,
    **settings: object,
) -> Layer:
    names = {
        "stride": "strides",
        "padding": "pads",
        "dilation": "dilations",
        "output_padding": "extra",
    }
    fields = {
        names[key]: (value,) * (weight.ndim - 2) if isinstance(value, int) else value
        for key, value in settings.items()
        if value is not None
    }
    kind = layers.ConvTranspose if transposed else layers.Conv
    return _made(kind, name, sources, weight=weight, bias=bias, groups=groups, **fields)


def batch_norm(
    name: str,
    sources: Iterable[str],
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float | Unknown | None,
    dimensions: int = 1,
) -> Layer:
    statistics = {"running_mean": mean, "running_var": variance}
    return _made(
        layers.BatchNorm,
        name,
        sources,
        weight=weight,
        bias=bias,
        **statistics,
        epsilon=eps,
        spatial_axes=dimensions,
    )
