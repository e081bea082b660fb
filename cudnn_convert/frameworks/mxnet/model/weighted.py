"""Dense, embedding, convolution, pooling and normalisation layers.

A layer whose weights are stored comes from the reader. The graph may also compute them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from cudnn_convert.frameworks.mxnet.model.call import NodeCall
from cudnn_convert.frameworks.mxnet.read.layers import normalisation, window_settings
from cudnn_convert.graph import functional, shaping, windows
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Pool
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value


def fully_connected(call: NodeCall) -> Value:
    x = call.x.cast(call.builder.dtype)
    if call.node.flag("flatten", True) and x.rank != 2:
        features = call.value(1).shape[1] or -1
        if x.rank > 2 and None not in x.shape[1:]:
            x = shaping.regroup(x, 1, x.rank, [features])
        elif features % math.prod(size or 1 for size in x.shape[1:]) or x.rank < 2 < features:
            raise ShapeError(f"it takes {features} features, not {x}")
        else:
            x = shaping.reshape(x, [shaping.sizes(x)[0], features])
    if call.layer:
        return call.along_last_axis(call.layer, x)
    y = x.op("MatMul", shaping.swap(call.value(1), 0, 1))
    return y + bias if (bias := _bias(call)) else y


def _bias(call: NodeCall) -> Value | None:
    return call.value(2) if call.node.inputs[2:] else None


def embedding(call: NodeCall) -> Value:
    """MXNet clips ids to the table, so a padding id of -1 gives the first row."""
    table = call.value(1)
    ids = functional.clip(call.x.cast(INT64), 0, (table.shape[0] or 0) - 1)
    return apply(call.layer, ids) if call.layer else functional.embedding(ids, table)


def channels_first(function: Callable[[NodeCall, Value], Value]) -> Callable[[NodeCall], Value]:
    def convert(call: NodeCall) -> Value:
        if not call.node.text("layout").endswith("C"):
            return function(call, call.x)
        return shaping.move(function(call, shaping.move(call.x, -1, 1)), 1, -1)

    return convert


@channels_first
def convolution(call: NodeCall, x: Value) -> Value:
    if call.layer:
        return apply(call.layer, x)
    node, weight = call.node, call.value(1)
    if any(node.integers("target_shape")):
        raise Unsupported("a target_shape")
    if node.text("layout").endswith("C"):
        weight = shaping.move(weight, -1, 1)
    settings = window_settings(node, weight.rank - 2)
    if node.kind == "Convolution":
        return windows.convolution(x, weight, _bias(call), **settings)
    return windows.transposed_convolution(x, weight, _bias(call), **settings)


@channels_first
def pooling(call: NodeCall, x: Value) -> Value:
    node, kind = call.node, call.node.text("pool_type", "max")
    window, convention = node.integers("kernel"), node.text("pooling_convention", "valid")
    if kind not in ("max", "avg", "sum") or (kind == "sum" and convention != "valid"):
        raise Unsupported(f"{kind} pooling with the convention {convention}")
    if node.flag("global_pool"):
        if x.rank < 3:
            raise ShapeError(f"its input {x} has no spatial axis")
        reduction = {"max": "Max", "avg": "Mean", "sum": "Sum"}[kind]
        return functional.reduce(x, reduction, range(2, x.rank), keep=True)
    strides = node.integers("stride")[: len(window)] or (1,) * len(window)
    pads = node.integers("pad")[: len(window)] or (0,) * len(window)
    for size, span, stride, pad in zip(x.shape[2:], window, strides, pads, strict=False):
        overhang = (span - size - 2 * pad) % max(stride, 1) if size else stride - 1
        if convention == "full" and overhang + pad >= span:
            raise Unsupported("its last window may hold nothing but padding; try --input-shape")
    if node.op == "Pooling_v1" and kind == "max" and any(pads):
        raise Unsupported("padding, which counts as zeros on a CPU and as nothing with cuDNN")
    layer = Pool(
        "max" if kind == "max" else "average",
        window,
        strides=strides,
        pads=[(0, span - 1) for span in window] if convention == "same" else pads,
        ceil=convention == "full",
        count_pads=kind == "sum" or node.flag("count_include_pad", True),
    )
    y = apply(layer, x)
    return y * math.prod(window) if kind == "sum" else y


def adaptive_pooling(call: NodeCall) -> Value:
    if set(call.node.integers("output_size")) - {1}:
        raise Unsupported("an output_size other than 1")
    return functional.reduce(call.image, "Mean", (2, 3), keep=True)


def batch_norm(call: NodeCall) -> Value:
    if call.layer is None:
        call.values()  # names an array that the file lacks
        raise Unsupported("parameters that the graph computes")
    return apply(call.layer, call.x)


def normalised(call: NodeCall) -> Value:
    """MXNet 1.x's GroupNorm has a scale for each group, and 2.0's one for each channel."""
    if call.layer:
        return apply(call.layer, call.x)
    node, (x, scale, offset) = call.node, call.values()
    count = scale.shape[0] or 0
    y = apply(normalisation(node, None, None, count), x)
    axis = node.integer("axis", -1) if node.kind == "LayerNorm" else 1
    if is_by_group := node.kind == "GroupNorm" and count == node.integer("num_groups", 1):
        y = shaping.regroup(y, 1, 2, [count, -1])
    y = y * functional.along(y, scale, axis) + functional.along(y, offset, axis)
    return shaping.regroup(y, 1, 3) if is_by_group else y


def l2_normalization(call: NodeCall) -> Value:
    x, mode = call.x, call.node.text("mode", "instance")
    axes = {"instance": range(1, x.rank), "channel": [1], "spatial": range(2, x.rank)}[mode]
    squares = functional.reduce(x, "SumSquare", axes, keep=True)
    return x / (squares + call.node.number("eps", 1e-10)).op("Sqrt")


def local_response_norm(call: NodeCall) -> Value:
    node = call.node
    alpha, beta = node.number("alpha", 1e-4), node.number("beta", 0.75)
    size, bias = node.integer("nsize", 1), node.number("knorm", 2.0)
    return call.image.op("LRN", size=size, bias=bias, alpha=alpha, beta=beta)
