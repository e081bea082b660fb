"""Layers that rearrange the axes after the batch."""

from __future__ import annotations

from cudnn_convert.frameworks.keras.model.calls import KerasCall, LayerFunction
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import Value


def _flatten(at: KerasCall) -> Value:
    x = at.raw
    if at.option("data_format") == "channels_first" and x.rank > 2:
        x = shaping.move(x, 1, -1)
    return shaping.regroup(x, 1, x.rank)


def _reshape(at: KerasCall) -> Value:
    x, target = at.raw, [-1 if size is None else size for size in at.option("target_shape")]
    # With a -1 in front, a longer input gives more steps, as long as each step is whole.
    if target[:1] != [-1]:
        at.require_sizes(x, *range(1, x.rank))
    return shaping.regroup(x, 1, x.rank, target)


def _repeat_vector(at: KerasCall) -> Value:
    batch, features = shaping.sizes(at.raw)
    return shaping.expand(shaping.unsqueeze(at.raw, 1), [batch, int(at.option("n")), features])


LAYERS: dict[str, LayerFunction] = {
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Permute": lambda at: shaping.transpose(at.raw, [0, *at.option("dims")]),
    "RepeatVector": _repeat_vector,
}
