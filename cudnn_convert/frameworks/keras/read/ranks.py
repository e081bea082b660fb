"""How many axes each layer's input has, as far as the config shows it."""

from __future__ import annotations

from cudnn_convert.frameworks.keras.file.call_order import calls_in_order
from cudnn_convert.frameworks.keras.file.classes import (
    ATTENTION,
    CONV_LSTM,
    ELEMENTWISE,
    MERGES,
    RECURRENT,
)
from cudnn_convert.frameworks.keras.file.model import KerasLayer, ports_in

_SAME_RANK = (
    ELEMENTWISE | MERGES | ATTENTION | {"Dense", "Masking", "Permute", "PReLU", "InputLayer"}
)


def input_ranks(model: KerasLayer) -> dict[KerasLayer, int | None]:
    """The batch counts as an axis. A layer whose rank is not known has None, or no entry."""
    ranks: dict[KerasLayer, int | None] = {}
    _follow(model, None, ranks)
    return ranks


def _follow(layer: KerasLayer, rank: int | None, ranks: dict[KerasLayer, int | None]) -> int | None:
    """Records the rank of the layer's input, and returns that of its first output."""
    shape = layer.config.get("batch_shape", layer.built_shape)
    if rank is None and isinstance(shape, list) and all(isinstance(n, int | None) for n in shape):
        rank = len(shape)
    ranks[layer] = rank if ranks.get(layer) is None else ranks[layer]
    if layer.kind == "Sequential":
        for child in layer.layers:
            rank = _follow(child, rank, ranks)
        return rank
    if layer.kind == "Functional":
        return _follow_graph(layer, ranks)
    if layer.kind == "TimeDistributed":
        inner = _follow(layer.layers[0], rank and rank - 1, ranks)
        return inner and inner + 1
    return _output_rank(layer, rank)


def _follow_graph(model: KerasLayer, ranks: dict[KerasLayer, int | None]) -> int | None:
    inputs = [layer for layer in model.layers if not layer.calls]
    known = {(layer.name, 0, 0): _follow(layer, None, ranks) for layer in inputs}
    for layer, index in calls_in_order(model):
        found = [known.get((p.layer, p.call, p.output)) for p in layer.calls[index].inputs]
        rank = found[0] if len(set(found)) == 1 else None
        known[layer.name, index, 0] = _follow(layer, rank, ranks)
    first = ports_in(model.outputs)[0]
    return known.get((first.layer, first.call, first.output))


def _output_rank(layer: KerasLayer, rank: int | None) -> int | None:
    kind, config = layer.kind, layer.config
    if kind == "Bidirectional":
        return _output_rank(layer.layers[0], rank)
    if kind in RECURRENT:
        own_axes = int(kind[-2]) if kind in CONV_LSTM else 0
        return own_axes + (3 if config.get("return_sequences") else 2)
    if kind == "Flatten" or (kind.startswith("Global") and not config.get("keepdims")):
        return 2
    if kind == "RepeatVector":
        return 3
    if kind == "Reshape":
        return 1 + len(config["target_shape"])
    if kind == "Embedding":
        return rank and rank + 1
    for axes in (1, 2, 3):  # convolution, pooling, padding, cropping and upsampling
        if f"{axes}D" in kind:
            return axes + 2
    same = kind in _SAME_RANK or kind.endswith("Normalization")
    return rank if same else None
