"""The attention layers that sit on top of recurrent ones."""

from __future__ import annotations

import functools
import math

from cudnn_convert.frameworks.keras.model.calls import KerasCall, KerasTensor, LayerFunction
from cudnn_convert.frameworks.keras.model.elementwise import dropped_out, masked_softmax, number
from cudnn_convert.frameworks.keras.model.masks import zeroed
from cudnn_convert.frameworks.keras.read.layers import ATTENTION_PARTS
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Dropout
from cudnn_convert.graph.nodes import BOOL, ShapeError, Unsupported, Value

_STRIPS_MASKS = (3, 8)
"""From then, MultiHeadAttention takes the masks off its inputs, and ignores `query_mask`."""


def _attention(at: KerasCall) -> list[KerasTensor]:
    query, value, *rest = (tensor.value.cast(at.builder.dtype) for tensor in at.inputs)
    if query.rank != 3 or value.rank != 3:
        raise ShapeError(f"it takes two batches of sequences, not {query} and {value}")
    query_mask, value_mask = (None if at.is_mask_off else tensor.mask for tensor in at.inputs[:2])
    if given := at.keyword("mask"):
        query_mask, value_mask = (tensor and tensor.value.cast(BOOL) for tensor in given[:2])
    scores = _scores(at, query, rest[0] if rest else value)
    allowed = value_mask and shaping.unsqueeze(value_mask, 1)
    if any([at.option("causal"), at.keyword("use_causal_mask")]):
        allowed = allowed.op("And", _causal(query, value)) if allowed else _causal(query, value)
    strict = at.release >= (3, 16)
    weights = masked_softmax(scores, allowed, [-1], replace=strict)
    weights = zeroed(weights, allowed) if allowed and strict else weights
    weights = dropped_out(at, weights, Dropout(number(at, "dropout", 0)))
    y = weights.op("MatMul", value)
    y = zeroed(y, shaping.unsqueeze(query_mask, 2)) if query_mask else y
    result = KerasTensor(y, query_mask if at.onward_follows_argument else at.inputs[0].mask)
    return [result, KerasTensor(weights)] if at.keyword("return_attention_scores") else [result]


def _scores(at: KerasCall, query: Value, key: Value) -> Value:
    additive, mode = at.layer.kind == "AdditiveAttention", at.option("score_mode", "dot")
    has_scale = at.option("use_scale", additive)

    def scaled(x: Value) -> Value:
        return x * at.builder.weight(at.weight("scale"), "scale") if has_scale else x

    if mode == "dot" and not additive:
        return scaled(query.op("MatMul", shaping.swap(key, 1, 2)))
    pairs = shaping.unsqueeze(query, 2) + shaping.unsqueeze(key, 1)
    if additive:
        return functional.reduce(scaled(pairs.op("Tanh")), "Sum", [-1])
    if mode != "concat":
        raise Unsupported(f"the score mode {mode}")
    factor = at.builder.weight(at.weight("concat_score_weight"), "score_scale")
    return functional.reduce(scaled(pairs).op("Tanh"), "Sum", [-1]) * factor


def _causal(query: Value, value: Value) -> Value:
    """(query steps, value steps): where the value is not later than the query."""
    return functional.positions(value, 1, 2).op("LessOrEqual", functional.positions(query, 1, 3))


def _multi_head(at: KerasCall) -> list[KerasTensor]:
    at.ignore("num_heads", "value_dim", "dropout", "output_shape", "flash_attention")
    at.ignore("query_shape", "key_shape", "value_shape")
    query, value, key = at.inputs[0], at.keyword("value"), at.keyword("key")
    x = query.value
    if x.rank != 3 or value.value.rank != 3 or at.option("attention_axes") not in (None, 1, [1]):
        raise Unsupported("attention over other axes than time")
    onward = query.mask if at.release >= (2, 10) else None
    allowed = _padding_masks(at, [query, value, key])
    if given := at.keyword("attention_mask"):
        allowed.append(given.value.cast(BOOL))
    if at.keyword("use_causal_mask"):
        allowed.append(_causal(x, value.value))
    by_head = [shaping.unsqueeze(mask, -3) if mask.rank < 4 else mask for mask in allowed]
    mask = functools.reduce(lambda a, b: a.op("And", b), by_head) if by_head else None
    keys = shaping.swap(_heads(at, "key", (key or value).value), 2, 3)
    scores = (_heads(at, "query", x) / math.sqrt(at.option("key_dim"))).op("MatMul", keys)
    weights = masked_softmax(scores, mask, [-1], replace=at.release >= (3,))
    shown = at.keyword("return_attention_scores")
    # Keras 3's Softmax zeroes what is masked, but a fused path without dropout does not use it.
    if mask and at.release >= (3, 10) and (shown or at.option("dropout")):
        weights = zeroed(weights, mask)
    kept = dropped_out(at, weights, Dropout(number(at, "dropout", 0)))
    joined = shaping.swap(kept.op("MatMul", _heads(at, "value", value.value)), 1, 2)
    y = _projected(at, "output", shaping.regroup(joined, 2, 4), 2)
    return [KerasTensor(y, onward), KerasTensor(weights)] if shown else [KerasTensor(y, onward)]


def _padding_masks(at: KerasCall, tensors: list[KerasTensor | None]) -> list[Value]:
    """Those of the query, the value and the key, to broadcast to (batch, query, value)."""
    masks = []
    for role, tensor in zip(("query", "value", "key"), tensors, strict=True):
        mask = tensor.mask if tensor and at.release >= (2, 10) else None
        given = at.keyword(f"{role}_mask")
        if given and not (role == "query" and at.release >= _STRIPS_MASKS):
            mask = given.value
        if mask:
            masks.append(shaping.unsqueeze(mask.cast(BOOL), 2 if role == "query" else 1))
    if at.release >= _STRIPS_MASKS:
        for tensor in filter(None, tensors):
            tensor.mask = None
    return masks


def _heads(at: KerasCall, role: str, x: Value) -> Value:
    """(batch, heads, steps, size)"""
    return shaping.swap(_projected(at, role, x.cast(at.builder.dtype), 1), 1, 2)


def _projected(at: KerasCall, role: str, x: Value, input_axes: int) -> Value:
    at.require_sizes(x, 2)
    y = apply(at.take_records("use_bias")[ATTENTION_PARTS.index(role)], x)
    outputs = at.weight(f"{role}_dense/kernel").shape[input_axes:]
    return shaping.regroup(y, 2, 3, outputs) if outputs[1:] else y


LAYERS: dict[str, LayerFunction] = {
    "Attention": _attention,
    "AdditiveAttention": _attention,
    "MultiHeadAttention": _multi_head,
}
