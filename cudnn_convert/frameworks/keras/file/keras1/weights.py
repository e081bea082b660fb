"""Keras 1's weights, such as `lstm_1_W_i`, under the names and in the shapes of Keras 2."""

from __future__ import annotations

import re
from itertools import groupby

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CONVOLUTIONS
from cudnn_convert.frameworks.keras.file.keras1 import WEIGHT_NAME
from cudnn_convert.frameworks.keras.file.legacy import units_of
from cudnn_convert.frameworks.keras.file.model import KerasLayer, KerasWeight
from cudnn_convert.frameworks.keras.read.cells import PLAIN, ROLES
from cudnn_convert.rnn.layout import join_gates
from cudnn_convert.rnn.stack import Cell

_GATES: dict[Cell, dict[str, str]] = {
    "lstm": {"i": "i", "c": "g", "f": "f", "o": "o"},
    "gru": {"z": "z", "r": "r", "h": "n"},
}
"""Keras 1's letters in the order of its weights, each with ours."""
_OTHER_ROLES = {"W": "kernel", "b": "bias", "alphas": "alpha", "gamma": "gamma", "beta": "beta"} | {
    "running_mean": "moving_mean",
    "running_std": "moving_variance",
}


def backend_of(stored: KerasLayer) -> str:
    """Keras 1 does not state it, but TensorFlow ends every name in `:0`."""
    has_endings = any(weight.name.endswith(":0") for weight in stored.all_weights())
    return "tensorflow" if has_endings else "theano"


def translate_weights(stored: KerasLayer, model: KerasLayer) -> None:
    """Changes the stored groups. Without a config, only what names and shapes make certain."""
    described = {
        inner.name: (unit, inner)
        for top in model.layers
        for unit in units_of(top)
        for inner in unit.walk()
    }
    for group in stored.layers:
        weights = []
        for owner, members in groupby(group.weights, _owner):
            unit, layer = described.get(re.sub(r"^(for|back)ward_", "", owner), (None, None))
            unit, layer = described.get(owner, (unit, layer))
            own = list(members)
            tensors = _translated(own, layer) if owner and (layer or not described) else None
            outer = unit.name if unit else group.name
            scope = owner if owner == outer else f"{outer}/{owner}"
            named = [(f"{scope}/{role}:0", tensor) for role, tensor in (tensors or {}).items()]
            weights += named or [(weight.name, weight.tensor) for weight in own]
        group.weights = [
            KerasWeight(name, t, name, index) for index, (name, t) in enumerate(weights)
        ]


def _owner(weight: KerasWeight) -> str:
    match = re.fullmatch(WEIGHT_NAME, weight.name)
    return match[1] if match else ""


def _translated(weights: list[KerasWeight], layer: KerasLayer | None) -> dict[str, Tensor] | None:
    tensors = {re.sub(WEIGHT_NAME, r"\2", weight.name): weight.tensor for weight in weights}
    if len(tensors) < len(weights) or (layer and not layer.builtin):
        return None
    if layer is None:
        return _recurrent(tensors) or _undescribed(tensors, _owner(weights[0]))
    if layer.kind in CELL_OF:
        return _recurrent(tensors)
    if layer.kind == "Embedding":
        return {"embeddings": tensors["W"]} if list(tensors) == ["W"] else None
    if layer.kind in CONVOLUTIONS and "W" in tensors:
        tensors["W"] = _convolution_kernel(tensors["W"], layer)
    return {_OTHER_ROLES.get(role, role): tensor for role, tensor in tensors.items()}


def _recurrent(tensors: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """With consume_less="gpu" the gates are already joined, in the order of Keras 2."""
    if list(tensors) == ["W", "U", "b"]:
        return dict(zip(ROLES, tensors.values(), strict=True))
    for cell, gates in _GATES.items():
        if list(tensors) == [f"{part}_{gate}" for gate in gates for part in "WUb"]:
            return {
                role: join_gates(PLAIN, cell, {gates[g]: tensors[f"{part}_{g}"] for g in gates})
                for role, part in zip(ROLES, "WUb", strict=True)
            }
    return None


def _undescribed(tensors: dict[str, Tensor], owner: str) -> dict[str, Tensor] | None:
    """A convolution's axes and the meaning of `running_std` are known only from a config."""
    ranks = {role: tensor.ndim for role, tensor in tensors.items()}
    if ranks == {"W": 2} and re.fullmatch(r"embedding_[0-9]+", owner):
        return {"embeddings": tensors["W"]}
    is_dense = ranks == {"W": 2, "b": 1} and tensors["W"].shape[1:] == tensors["b"].shape
    return {"kernel": tensors["W"], "bias": tensors["b"]} if is_dense else None


def _convolution_kernel(kernel: Tensor, layer: KerasLayer) -> Tensor:
    """To (*window, inputs, filters), from (filters, inputs, *window) where that was the order."""
    filters_first = layer.config.get("data_format") == "channels_first"
    if layer.kind == "Conv1D":  # it ran in two dimensions, and changed its order in Keras 1.1
        expected = (*layer.config["kernel_size"], 1, layer.config["filters"])
        filters_first = (*kernel.shape[:2], kernel.shape[-1]) != expected
    if filters_first:
        kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
    return kernel.reshape(kernel.shape[0], *kernel.shape[2:]) if layer.kind == "Conv1D" else kernel
