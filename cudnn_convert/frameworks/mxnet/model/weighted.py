"""Dense, embedding, convolution, pooling and normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Callable

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.mxnet.model.call import Call
from cudnn_convert.graph import functional, shaping, windows
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value


def fully_connected(call: Call) -> Value:
    weight, bias, x = call.weight(1), call.bias(), call.x.cast(call.builder.dtype)
    if call.node.flag("flatten", True) and x.rank != 2:
        features = weight.shape[1] or -1
        if x.rank > 2 and None not in x.shape[1:]:
            x = shaping.regroup(x, 1, x.rank, [features])
        elif features % math.prod(size or 1 for size in x.shape[1:]) or x.rank < 2 < features:
            raise ShapeError(f"it takes {features} features, not {x}")
        else:
            x = shaping.reshape(x, [shaping.sizes(x)[0], features])
    if isinstance(weight, Tensor):
        return functional.dense(x, weight, bias)
    y = x.op("MatMul", shaping.swap(weight, 0, 1))
    return y + bias if bias else y


def embedding(call: Call) -> Value:
    """MXNet clips ids to the table, where ONNX would wrap a padding id of -1 around."""
    weight = call.weight(1)
    return functional.embedding(
        functional.clip(call.x.cast(INT64), 0, (weight.shape[0] or 0) - 1), weight
    )


def channels_first(function: Callable[[Call, Value], Value]) -> Callable[[Call], Value]:
    def lowered(call: Call) -> Value:
        if not call.node.text("layout").endswith("C"):
            return function(call, call.x)
        return shaping.move(function(call, shaping.move(call.x, -1, 1)), 1, -1)

    return lowered


@channels_first
def convolution(call: Call, x: Value) -> Value:
    node, weight = call.node, functional.named(x, call.weight(1), "kernel")
    if node.text("layout").endswith("C"):
        weight = shaping.move(weight, -1, 1)
    count = weight.rank - 2
    strides, pads, dilations = (node.integers(key)[:count] for key in ("stride", "pad", "dilate"))
    groups = node.integer("num_group", 1)
    if node.kind == "Convolution":
        return windows.convolution(
            x, weight, call.bias(), strides=strides, pads=pads, dilations=dilations, groups=groups
        )
    if any(node.integers("target_shape")):
        raise Unsupported("a target_shape")
    return windows.transposed_convolution(
        x,
        weight,
        call.bias(),
        strides=strides,
        pads=pads,
        dilations=dilations,
        groups=groups,
        extra=node.integers("adj")[:count],
    )


@channels_first
def pooling(call: Call, x: Value) -> Value:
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
    y = windows.pool(
        x,
        "max" if kind == "max" else "average",
        window,
        strides=strides,
        pads=[(0, span - 1) for span in window] if convention == "same" else pads,
        ceil=convention == "full",
        count_pads=kind == "sum" or node.flag("count_include_pad", True),
    )
    return y * math.prod(window) if kind == "sum" else y


def adaptive_pooling(call: Call) -> Value:
    if set(call.node.integers("output_size")) - {1}:
        raise Unsupported("an output_size other than 1")
    if call.x.rank != 4:
        raise ShapeError(f"it takes 4 axes, not {call.x}")
    return functional.reduce(call.x, "Mean", (2, 3), keep=True)


def batch_norm(call: Call) -> Value:
    """`fix_gamma` is the symbol API's default, and ignores the stored scale."""
    node = call.node
    scale = None if node.flag("fix_gamma", True) else _stored(call, 1)
    offset, mean, variance = (_stored(call, index) for index in (2, 3, 4))
    eps, axis = node.number("eps", 1e-3), node.integer("axis", 1)
    return functional.batch_norm(call.x, scale, offset, mean, variance, eps, axis)


def layer_norm(call: Call) -> Value:
    axis = call.node.integer("axis", -1)
    return _scaled(
        call, functional.standardise(call.x, [axis], call.node.number("eps", 1e-5)), axis
    )


def instance_norm(call: Call) -> Value:
    y = functional.standardise(call.x, range(2, call.x.rank), call.node.number("eps", 1e-3))
    return _scaled(call, y, 1)


def group_norm(call: Call) -> Value:
    """MXNet 1.x has a scale for each group, and 2.0 one for each channel."""
    x, groups = call.x, call.node.integer("num_groups", 1)
    grouped = shaping.regroup(x, 1, 2, [groups, -1])
    y = functional.standardise(grouped, range(2, grouped.rank), call.node.number("eps", 1e-5))
    if call.weight(1).shape == (groups,):
        return shaping.regroup(_scaled(call, y, 1), 1, 3)
    return _scaled(call, shaping.regroup(y, 1, 3), 1)


def l2_normalization(call: Call) -> Value:
    x, mode = call.x, call.node.text("mode", "instance")
    axes = {"instance": range(1, x.rank), "channel": [1], "spatial": range(2, x.rank)}[mode]
    squares = functional.reduce(x, "SumSquare", axes, keep=True)
    return x / (squares + call.node.number("eps", 1e-10)).op("Sqrt")


def local_response_norm(call: Call) -> Value:
    node = call.node
    if call.x.rank != 4:
        raise ShapeError(f"it takes 4 axes, not {call.x}")
    settings = {"alpha": node.number("alpha", 1e-4), "beta": node.number("beta", 0.75)}
    return call.x.op(
        "LRN", size=node.integer("nsize", 1), bias=node.number("knorm", 2.0), **settings
    )


def _scaled(call: Call, y: Value, axis: int) -> Value:
    scale, offset = (functional.along(y, call.weight(index), axis) for index in (1, 2))
    return y * scale + offset


def _stored(call: Call, index: int) -> Tensor:
    weight = call.weight(index)
    if not isinstance(weight, Tensor):
        raise Unsupported("parameters that the graph computes")
    return weight
