"""Exporters fold a batch normalisation into the convolution or dense layer before it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.checks.verify.weights.values import NamedWeight, by_layer, same_values
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, epsilon, is_float
from cudnn_convert.core.tensor import Tensor

_EPSILONS = (1e-5, 1e-3, 2e-5, 1e-4, 1e-6)
"""The usual ones, since a file of weights does not state its own."""


def with_norms_folded(
    weights: Sequence[NamedWeight], free: Sequence[NamedWeight], others: Sequence[NamedWeight]
) -> list[NamedWeight]:
    """With each pair of `free` layers folded whose product is one of the other side's weights."""
    layers = by_layer(w for w in free if w.in_torch_shape and is_float(w.tensor.dtype))
    norms = [layer for layer in layers.values() if {"running_mean", "running_var"} <= layer.keys()]
    products = [layer for layer in layers.values() if "weight" in layer and layer not in norms]
    replaced: dict[NamedWeight, list[NamedWeight]] = {}
    for norm, product in itertools.product(norms, products):
        weight = product["weight"]
        partners = [other for other in others if other.tensor.shape == weight.tensor.shape]
        if weight in replaced or norm["running_var"] in replaced or not partners:
            continue
        for folded in _foldings(product, norm):
            if any(same_values(folded[0], other, None) for other in partners):
                replaced |= {old: [] for old in (*norm.values(), *product.values())}
                replaced[weight] = folded
                break
    return [new for weight in weights for new in replaced.get(weight, [weight])]


def _foldings(
    product: Mapping[str, NamedWeight], norm: Mapping[str, NamedWeight]
) -> Iterator[list[NamedWeight]]:
    """The weight and the bias, for each usual epsilon."""
    weight = product["weight"]
    vectors = [*norm.values(), *(w for w in product.values() if w is not weight)]
    if weight.tensor.ndim < 2 or any(v.tensor.shape != weight.tensor.shape[:1] for v in vectors):
        return

    def values(layer: Mapping[str, NamedWeight], role: str, default: float = 0.0) -> Array:
        return layer[role].tensor.load().astype(FLOAT64) if role in layer else np.array(default)

    centred, offset = values(product, "bias") - values(norm, "running_mean"), values(norm, "bias")
    rounding = 4 * max(epsilon(FLOAT32), epsilon(weight.tensor.dtype))
    for eps in _EPSILONS:
        scale = values(norm, "weight", 1.0) / np.sqrt(values(norm, "running_var") + eps)
        matrix = (weight.tensor.load().T * scale).T
        parts = {
            "weight": (matrix, np.abs(matrix).max()),
            "bias": (centred * scale + offset, (np.abs(centred * scale) + np.abs(offset)).max()),
        }
        name = f"{weight.layer} with {norm['running_var'].layer}"
        yield [
            replace(
                weight,
                name=f"{name}, {role}",
                tensor=Tensor.of(array),
                role=role,
                slack=rounding * size,
            )
            for role, (array, size) in parts.items()
        ]
