"""The modules that compute on one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.torch7.file.objects import Instance
from cudnn_convert.frameworks.torch7.model.containers import sample_axes
from cudnn_convert.frameworks.torch7.model.walk import Lowering, Walk, as_tensor
from cudnn_convert.frameworks.torch7.read import layers as described
from cudnn_convert.frameworks.torch7.read.layers import kind_of, paddings, per_axis
from cudnn_convert.frameworks.torch7.read.wiring import flattened, is_inert_dropout
from cudnn_convert.frameworks.torch7.rewrite.cudnn_pooling import is_undefined_at
from cudnn_convert.graph import functional, shaping, windows
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value


def pointwise(function: Callable[[Instance, Value], Value]) -> Lowering:
    return lambda walk, module, x: function(module, walk.real(x))


def activation(name: str) -> Lowering:
    return pointwise(lambda _, x: functional.activation(x, name))


def linear(walk: Walk, module: Instance, x: Any) -> Value:
    weight, bias = module.tensor("weight", 2), module.optional("bias")
    return walk.batched(x, 2, lambda x: functional.dense(x, weight, bias))


def _indices(walk: Walk, ids: Value, first: int, count: int) -> Value:
    """From 0. An id that is too small fails, as in Torch7, and does not count from the end."""
    walk.ids.append(ids)
    indices = ids.cast(INT64) - first
    return indices.op("Less", 0).op("Where", count, indices)


def lookup(walk: Walk, module: Instance, x: Any) -> Value:
    weight = described.embeddings_of(module)
    if as_tensor(x).rank > 2:
        raise ShapeError(f"it takes a vector or a matrix of ids, not {x}")
    first = int(module.name == "nn.LookupTable")
    y = functional.embedding(_indices(walk, x, first, weight.shape[0]), weight)
    if not module.flag("maxNorm"):
        return y
    limit, norm = module.number("maxNorm"), _norm(y, module.number("normType", 2), 0)
    return norm.op("Greater", y.like(limit)).op("Where", y * limit / (norm + 1e-7), y)


def one_hot(walk: Walk, module: Instance, x: Any) -> Value:
    count = module.integer("outputSize", least=1)
    positions = walk.builder.op("Range", 0, count, 1, dims=[count])
    chosen = positions.op("Gather", _indices(walk, as_tensor(x), 1, count))
    return shaping.unsqueeze(chosen, -1).op("Equal", positions).cast(walk.builder.dtype)


def _norm(x: Value, p: float, epsilon: float) -> Value:
    if p == math.inf:
        return functional.reduce(x.op("Abs"), "Max", [-1], keep=True) + epsilon
    total = functional.reduce(x.op("Abs").op("Pow", x.like(p)), "Sum", [-1], keep=True)
    return (total + epsilon).op("Pow", x.like(1 / p))


def normalize(walk: Walk, module: Instance, x: Any) -> Value:
    return walk.batched(x, 2, lambda x: x / _norm(x, module.number("p"), module.number("eps")))


def convolution(walk: Walk, module: Instance, x: Any) -> Value:
    found = described.convolution_of(module)
    settings: dict[str, Any] = {"strides": found.stride, "pads": found.padding}
    settings |= {"dilations": found.dilation, "groups": found.groups}

    def convolve(x: Value) -> Value:
        if found.transposed:
            weight, extra = found.weight, found.extra
            return windows.transposed_convolution(x, weight, found.bias, extra=extra, **settings)
        return windows.convolution(x, found.weight, found.bias, **settings)

    temporal = kind_of(module) == "TemporalConvolution"
    return walk.batched(x, found.weight.ndim, _along_time(convolve) if temporal else convolve)


def _along_time(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: shaping.swap(function(shaping.swap(x, 1, 2)), 1, 2)


def temporal_max_pooling(walk: Walk, module: Instance, x: Any) -> Value:
    window, strides = [module.integer("kW", least=1)], [module.integer("dW", least=1)]
    return walk.batched(
        x, 3, _along_time(lambda x: windows.pool(x, "max", window, strides=strides))
    )


def pooling(walk: Walk, module: Instance, x: Any) -> Value:
    window, on_gpu = per_axis(module, "k", None, 1), module.name.startswith("cudnn.")
    plain = module.name == "nn.VolumetricAveragePooling"
    if on_gpu and is_undefined_at(module, as_tensor(x).shape):
        hint = "; give --input-shape" if None in x.shape[-len(window) :] else ""
        raise Unsupported(f"in ceil mode, its last window can overhang the input {x}{hint}")
    if module.flag("ceil_mode") and not plain and not any(paddings(module)):
        _refuse_empty_windows(as_tensor(x), window, per_axis(module, "d", None, 1))
    y = walk.batched(
        x,
        len(window) + 2,
        lambda x: windows.pool(
            x,
            "max" if "Max" in module.name else "average",
            window,
            strides=per_axis(module, "d", None, 1),
            pads=() if plain else paddings(module),
            ceil=module.flag("ceil_mode") and not plain,
            count_pads=on_gpu or module.flag("count_include_pad", True),
        ),
    )
    sums = module.name == "nn.SpatialAveragePooling" and not module.flag("divide")
    return y * math.prod(window) if sums else y


def _refuse_empty_windows(x: Value, window: Sequence[int], strides: Sequence[int]) -> None:
    """Without padding, ceil mode keeps a last window even if it starts past the input."""
    for size, k, d in zip(reversed(x.shape), reversed(window), reversed(strides), strict=False):
        if d > k and (size is None or -((k - size) // d) * d >= size):
            raise Unsupported("in ceil mode, its last window can be empty; give --input-shape")


def adaptive_pooling(walk: Walk, module: Instance, x: Any) -> Value:
    targets = module.integer("H", least=1), module.integer("W", least=1)
    kind = "Max" if "Max" in module.name else "Mean"

    def pooled(x: Value) -> Value:
        for axis, count in enumerate(targets, 2):
            size = x.shape[axis]
            if count > 1 and (size is None or count > 1000):
                raise Unsupported("its windows depend on the input's size; give --input-shape")
            bounds = [
                (i * size // count, -(-(i + 1) * size // count)) if size else ()
                for i in range(count)
            ]
            parts = (shaping.cut(x, axis, *ends) for ends in bounds)
            x = shaping.concat([functional.reduce(p, kind, [axis], keep=True) for p in parts], axis)
        return x

    return walk.batched(x, 4, pooled)


def batch_norm(walk: Walk, module: Instance, x: Any) -> Value:
    """nn gives a lone sample a batch axis, and leaves it there."""
    rank, x = described.BATCH_NORMS[kind_of(module)], walk.real(x)
    x = shaping.unsqueeze(x, 0) if x.rank == rank - 1 and not (walk.strict or walk.loop) else x
    mean, variance = module.tensor("running_mean", 1), described.variance_of(module)
    if x.rank != rank or x.shape[1] not in (None, mean.size):
        raise ShapeError(f"it takes {rank} axes and {mean.size} channels, not {x}")
    scale, offset = module.optional("weight"), module.optional("bias")
    return functional.batch_norm(x, scale, offset, mean, variance, module.number("eps"))


def response_norm(walk: Walk, module: Instance, x: Any) -> Value:
    size = module.integer("size", least=1)
    if size % 2 == 0:
        raise Unsupported("its window has an even size")
    settings = {key: module.number(key) for key in ("alpha", "beta")}
    bias = module.number("K", module.get("k"))
    return walk.batched(x, 4, lambda x: x.op("LRN", size=size, bias=bias, **settings))


def softmax(walk: Walk, module: Instance, x: Any) -> Value:
    """Three axes are one image, not a batch of sequences."""
    x, log, volume = walk.real(x), "Log" in module.name, "Volumetric" in module.name
    if x.rank not in ((4, 5) if volume else (1, 2, 3, 4)):
        raise ShapeError(f"it cannot take {x}")
    channels = (x.rank + 1 + volume) % 2
    walk.axis(x, 1, x.rank - channels)
    if walk.strict and not channels:
        raise ShapeError(f"it would normalise {x} across the batch")
    x = -x if module.name == "nn.SoftMin" else x
    if module.name not in ("cudnn.SoftMax", "cudnn.LogSoftMax") or x.rank <= 2:
        return functional.softmax(x, channels, log)
    whole_sample = functional.softmax(shaping.regroup(x, channels, x.rank), -1, log)
    return shaping.reshape(whole_sample, shaping.sizes(x))


def reduction(kind: str) -> Lowering:
    def lower(walk: Walk, module: Instance, x: Any) -> Value:
        x = walk.real(x)
        axis = walk.axis(x, module.integer("dimension", 1), sample_axes(module))
        keep = x.rank == 1 or not module.flag("squeeze", True)
        return functional.reduce(x, "Mean" if module.flag("sizeAverage") else kind, [axis], keep)

    return lower


def learned(key: str, operator: str) -> Lowering:
    """Broadcasts a parameter of the input's rank; otherwise it covers one flattened sample."""

    def lower(walk: Walk, module: Instance, x: Any) -> Value:
        return combined(walk.real(x), module.tensor(key))

    def combined(x: Value, weight: Tensor) -> Value:
        pairs = zip(weight.shape, x.shape, strict=False)
        if weight.size == 1:
            return x.op(operator, functional.named(x, weight.reshape(1), key))
        if weight.ndim == x.rank and all(size is None or own in (1, size) for own, size in pairs):
            return x.op(operator, functional.named(x, weight, key))
        lone = None not in x.shape and math.prod(size or 1 for size in x.shape) == weight.size
        rows = shaping.regroup(x, int(not lone), x.rank, [weight.size])
        y = rows.op(operator, functional.named(x, weight.reshape(weight.size), key))
        return shaping.reshape(y, shaping.sizes(x))

    return lower


def prelu(walk: Walk, module: Instance, x: Any) -> Value:
    y = walk.real(x)
    return y.op("PRelu", functional.along(y, module.tensor("weight", 1), min(1, y.rank - 1)))


def gated_linear_unit(walk: Walk, module: Instance, x: Any) -> Value:
    axis = walk.axis(as_tensor(x), module.integer("dim", -1))
    value, gate = walk.builder.multi("Split", 2, walk.real(x), axis=axis)
    return value * gate.op("Sigmoid")


def constant(walk: Walk, module: Instance, x: Any) -> Value:
    value, axes = walk.builder.weight(module.tensor("value")), sample_axes(module, "nInputDim")
    first = as_tensor(flattened(x)[0])
    if axes is not None and first.rank > axes:
        return shaping.expand(value, [shaping.sizes(first)[0], *shaping.sizes(value)])
    if walk.loop:
        raise Unsupported("inside nn.Sequencer, it has no batch axis")
    return value


def dropout(module: Instance, x: Value) -> Value:
    return x if is_inert_dropout(module) else x * (1 - module.number("p"))


def threshold(module: Instance, x: Value) -> Value:
    limit, value = module.number("threshold", 0), module.number("val", 0)
    if limit == value == 0:
        return x.op("Relu")
    return x.op("LessOrEqual", x.like(limit)).op("Where", x.like(value), x)


def softplus(module: Instance, x: Value) -> Value:
    beta = module.number("beta", 1)
    return (x * beta).op("Softplus") / beta


def shrink(module: Instance, x: Value) -> Value:
    limit = module.number("lambda", 0.5)
    return x.op("Shrink", lambd=limit, bias=limit * (module.name == "nn.SoftShrink"))


def add_constant(module: Instance, x: Value) -> Value:
    return x + (module.optional("constant_scalar") or module.number("constant_scalar"))


def shifted(module: Instance, x: Value) -> Value:
    y = x + module.number("addend")
    return -y if module.flag("negate") else y
