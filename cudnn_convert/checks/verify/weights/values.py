"""The weights outside the stacks, and whether two of them hold the same values."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checks.verify.flatten_order import FlattenOrder, flatten_order
from cudnn_convert.checks.verify.similarity import equal_values, fingerprint, is_number, wide_chunks
from cudnn_convert.checks.verify.swapped_layers import LayerSlot, spelling
from cudnn_convert.core.arrays import Array, chunks
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks import FORMATS

_TORCH_ROLES = ("weight", "bias", "running_mean", "running_var")
_ROLES = {
    **{role: role for role in _TORCH_ROLES},
    **dict.fromkeys(("kernel", "embeddings", "gamma", "weights", "w"), "weight"),
    **dict.fromkeys(("beta", "biases", "b"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "moving_var": "running_var",
}
"""torch.nn's name for what each framework calls the parts of a layer."""
_LAYER_AND_ROLE = re.compile(rf"(?:(.*?)[./_])??({'|'.join(_ROLES)})(?::0)?", re.I | re.S)
_COUNTER = re.compile(r"(.*[./])?(num_batches_tracked|global_step|step|epoch|iterations)", re.S)
_MOST_AXES = 5


@dataclass(frozen=True, eq=False)
class NamedWeight:
    name: str
    tensor: Tensor
    layer: str
    """Its name without the role, in one spelling for all formats."""
    role: str = ""
    """One of torch.nn's names, or empty where nothing tells."""
    in_torch_shape: bool = False
    """Whether the order of its axes is known to be torch.nn's."""
    module: str = ""
    """The kind of its layer, where the file states it: "Linear"."""
    position: int | None = None
    """Of its layer in the flow of data, where a graph gives that."""
    slack: float = 0.0
    """By how much values that were computed here may be off."""

    @property
    def key(self) -> tuple[str, str]:
        """Equal for names that correspond, as `dense/kernel` and `dense.weight` do."""
        return self.layer, self.role

    @property
    def slot(self) -> LayerSlot:
        return LayerSlot(self.layer, self.name, self.position)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The same for every order of the axes."""
        return tuple(sorted(_squeezed(self.tensor).shape))

    @functools.cached_property
    def fingerprint(self) -> Array:
        return fingerprint([self.tensor.load()])

    @functools.cached_property
    def is_constant(self) -> bool:
        """Zeros or ones are found in many layers, so they do not tell one from another."""
        values = self.tensor.load()
        return all((chunk == values.flat[0]).all() for chunk in chunks(values))


def weights_of(checkpoint: Checkpoint, left_out: Collection[str] = ()) -> list[NamedWeight]:
    """Known layers in torch.nn's shapes, then the other tensors as they are stored."""
    weights, adapted = [], set(left_out)
    for index, layer in enumerate(checkpoint.layers):
        if not any(source in left_out for source in layer.sources):
            adapted.update(layer.sources)
            name, module = spelling(layer.name), type(layer).__name__
            position = index if checkpoint.has_graph else None
            weights += [
                NamedWeight(f"{layer.name}.{role}", tensor, name, role, True, module, position)
                for role, tensor in layer.state.items()
            ]
    has_torch_names = FORMATS[checkpoint.format].is_state_dict
    for name, tensor in checkpoint.tensors.items():
        if name in adapted or not tensor.size or (tensor.size == 1 and _COUNTER.fullmatch(name)):
            continue
        if match := _LAYER_AND_ROLE.fullmatch(name):
            known = has_torch_names and name.rpartition(".")[2] in _TORCH_ROLES
            role = _ROLES.get(match[2].lower(), "")
            weights.append(NamedWeight(name, tensor, spelling(match[1] or ""), role, known))
        else:
            weights.append(NamedWeight(name, tensor, spelling(name)))
    return weights


def by_layer(weights: Iterable[NamedWeight]) -> dict[str, dict[str, NamedWeight]]:
    """Those that have a role, by layer and then role."""
    layers: dict[str, dict[str, NamedWeight]] = defaultdict(dict)
    for weight in weights:
        if weight.role:
            layers[weight.layer][weight.role] = weight
    return layers


def same_values(a: NamedWeight, b: NamedWeight, tolerance: float | None) -> bool:
    """Axes may be in another order only where the order of one side is unknown."""
    is_fixed = (a.in_torch_shape and b.in_torch_shape) or a.name == b.name
    # A product with one-hot vectors is an embedding, whose table is the other way round.
    is_fixed &= {a.module, b.module} != {"Embedding", "Linear"}
    limit = max(tolerance or 0.0, a.slack, b.slack)
    return _equal_in_some_order(a.tensor, b.tensor, limit, is_fixed)


def how_they_differ(a: NamedWeight, b: NamedWeight, tolerance: float | None) -> str:
    shapes = f"the shapes are {a.tensor.shape} and {b.tensor.shape}"
    if a.tensor.size != b.tensor.size:
        return shapes
    if not (is_number(a.tensor.dtype) and is_number(b.tensor.dtype)):
        return "the values differ"
    if _equal_in_some_order(a.tensor, b.tensor, tolerance, is_fixed=False):
        return "it is transposed. Fix: transpose it back"
    first, second = a.tensor.load(), b.tensor.load()
    for side, values, other in (("B", second, first), ("A", first, second)):
        if not _is_finite(values) and _is_finite(other):
            return f"{side} holds values that are NaN or infinite"
    if order := reordered_for_flatten(a, b):
        return (
            f"B has {order}. That is right if the port's Flatten uses that order, which only a "
            "recording of the whole model can show; --stack NAME leaves this weight out"
        )
    if equal_values(np.sort(first, axis=None), np.sort(second, axis=None), tolerance):
        return "the same values are in another order. Fix: look for a reshape that should transpose"
    if first.squeeze().shape != second.squeeze().shape:
        return "the values differ" if a.sizes == b.sizes else shapes
    gaps = (np.abs(one - other).max() for one, other in wide_chunks(first, second))
    return f"the values differ by up to {max(gaps):.2g}"


def reordered_for_flatten(a: NamedWeight, b: NamedWeight) -> FlattenOrder | None:
    """A matrix whose purpose the file does not state may have its inputs on either axis."""
    for first, second in itertools.product(_as_linear(a), _as_linear(b)):
        if order := flatten_order(first, second):
            return order
    return None


def _as_linear(weight: NamedWeight) -> list[Array]:
    matrix = weight.tensor.load()
    return [matrix] if weight.in_torch_shape else [matrix, matrix.T]


def _squeezed(tensor: Tensor) -> Tensor:
    return tensor.reshape(*(size for size in tensor.shape if size != 1))


def _is_finite(values: Array) -> bool:
    return all(np.isfinite(chunk).all() for chunk in chunks(values))


def _equal_in_some_order(a: Tensor, b: Tensor, tolerance: float | None, is_fixed: bool) -> bool:
    a, b = _squeezed(a), _squeezed(b)
    if a.size != b.size:
        return False
    first, second = a.load(), b.load()
    if is_fixed or a.ndim > _MOST_AXES:
        return a.shape == b.shape and equal_values(first, second, tolerance)
    orders = (first.transpose(axes) for axes in itertools.permutations(range(a.ndim)))
    if a.ndim != b.ndim:  # axes were joined or split, as for the heads of an attention layer
        return any(
            equal_values(one, other, tolerance) for one in orders for other in (second, second.T)
        )
    return any(equal_values(one, second, tolerance) for one in orders if one.shape == b.shape)
