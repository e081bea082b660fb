"""The modules that compute on one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.model.reshaping import element_count
from cudnn_convert.frameworks.torch7.model.walk import Converter, ModuleWalk, as_tensor, sample_axes
from cudnn_convert.frameworks.torch7.read.classes import is_inert_dropout
from cudnn_convert.frameworks.torch7.read.containers import flattened
from cudnn_convert.frameworks.torch7.read.cudnn_differences import is_undefined_at
from cudnn_convert.frameworks.torch7.read.layers import BATCH_NORMS, kind_of, paddings, per_axis
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Dropout, Pool, PReLU
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value


def pointwise(function: Callable[[LuaInstance, Value], Value]) -> Converter:
    return lambda walk, module, x: function(module, walk.as_float(x))


def activation(name: str) -> Converter:
    return pointwise(lambda _, x: functional.activation(x, name))


def linear(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    return walk.batched(x, 2, partial(apply, walk.document.layers.read(module)))


def _indices(walk: ModuleWalk, ids: Value, first: int) -> Value:
    """Counted from 0."""
    walk.ids.append(ids)
    whole = ids.op("Cast", to=INT64)  # even of integers, so that PyTorch code takes floats too
    return whole - first if first else whole


def _never_negative(indices: Value, count: int) -> Value:
    """An id that is too small must fail, as in Torch7. Gather would count it from the end."""
    return indices.op("Less", 0).op("Where", count, indices)


def lookup(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    layer = walk.document.layers.read(module)
    if as_tensor(x).rank > 2:
        raise ShapeError(f"it takes a vector or a matrix of ids, not {x}")
    indices = _indices(walk, x, first=1 if module.name == "nn.LookupTable" else 0)
    count = layer.weights["weight"].shape[0]
    # Only the expansion needs the guard: nn.Embedding rejects a negative index by itself.
    return walk.builder.call(
        layer, [indices], lambda: [apply(layer, _never_negative(indices, count))]
    )[0]


def one_hot(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    count = module.integer("outputSize", least=1)
    positions = walk.builder.op("Range", 0, count, 1, dims=[count])
    chosen = positions.op("Gather", _never_negative(_indices(walk, as_tensor(x), 1), count))
    return shaping.unsqueeze(chosen, -1).op("Equal", positions).cast(walk.builder.dtype)


def normalize(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    p, epsilon = module.number("p"), module.number("eps")
    return walk.batched(x, 2, lambda x: x / functional.norm(x, p, epsilon))


def convolution(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    layer = walk.document.layers.read(module)
    convolve, rank = partial(apply, layer), layer.weights["weight"].ndim
    is_temporal = kind_of(module) == "TemporalConvolution"
    return walk.batched(x, rank, _along_time(convolve) if is_temporal else convolve)


def _along_time(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: shaping.swap(function(shaping.swap(x, 1, 2)), 1, 2)


def temporal_max_pooling(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    layer = Pool("max", [module.integer("kW", least=1)], [module.integer("dW", least=1)])
    return walk.batched(x, 3, _along_time(partial(apply, layer)))


def pooling(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    x, window, strides = as_tensor(x), per_axis(module, "k"), per_axis(module, "d")
    pads, ceil = paddings(module), module.flag("ceil_mode")
    if module.name == "nn.VolumetricAveragePooling":  # it has neither
        pads, ceil = (), False
    if module.is_cudnn and is_undefined_at(module, x.shape):
        hint = "; give --input-shape" if None in x.shape[-len(window) :] else ""
        raise Unsupported(f"in ceil mode, its last window can overhang the input {x}{hint}")
    if ceil and not any(pads):
        _refuse_empty_windows(x, window, strides)
    count_pads = module.is_cudnn or module.flag("count_include_pad", True)
    layer = Pool(
        "max" if "Max" in module.name else "average", window, strides, pads, ceil, count_pads
    )
    y = walk.batched(x, len(window) + 2, partial(apply, layer))
    sums = module.name == "nn.SpatialAveragePooling" and not module.flag("divide")
    return y * math.prod(window) if sums else y


def _refuse_empty_windows(x: Value, window: Sequence[int], strides: Sequence[int]) -> None:
    """Without padding, ceil mode keeps a last window even if it starts past the input."""
    for size, k, d in zip(reversed(x.shape), reversed(window), reversed(strides), strict=False):
        if d > k and (size is None or math.ceil((size - k) / d) * d >= size):
            raise Unsupported("in ceil mode, its last window can be empty; give --input-shape")


def adaptive_pooling(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    targets = module.integer("H", least=1), module.integer("W", least=1)
    kind = "Max" if "Max" in module.name else "Mean"

    def pooled(x: Value) -> Value:
        for axis, count in enumerate(targets, 2):
            size = x.shape[axis]
            if count > 1 and (size is None or count > 1000):
                raise Unsupported("its windows depend on the input's size; give --input-shape")
            bounds = [
                (i * size // count, math.ceil((i + 1) * size / count)) if size else ()
                for i in range(count)
            ]
            parts = (shaping.cut(x, axis, *ends) for ends in bounds)
            x = shaping.concat([functional.reduce(p, kind, [axis], keep=True) for p in parts], axis)
        return x

    return walk.batched(x, 4, pooled)


def batch_norm(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """nn gives a lone sample a batch axis, and leaves it there."""
    rank, x = BATCH_NORMS[kind_of(module)], walk.as_float(x)
    x = shaping.unsqueeze(x, 0) if x.rank == rank - 1 and walk.allows_lone_sample else x
    layer = walk.document.layers.read(module)
    channels = layer.weights["running_mean"].size
    if x.rank != rank or x.shape[1] not in (None, channels):
        raise ShapeError(f"it takes {rank} axes and {channels} channels, not {x}")
    return apply(layer, x)


def response_norm(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    size = module.integer("size", least=1)
    if size % 2 == 0:
        raise Unsupported("its window has an even size")
    settings = {key: module.number(key) for key in ("alpha", "beta")}
    bias = module.number("K", module.get("k"))
    return walk.batched(x, 4, lambda x: x.op("LRN", size=size, bias=bias, **settings))


def softmax(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """Three axes are one image, not a batch of sequences."""
    x, log, volume = walk.as_float(x), "Log" in module.name, "Volumetric" in module.name
    if x.rank not in ((4, 5) if volume else (1, 2, 3, 4)):
        raise ShapeError(f"it cannot take {x}")
    is_batch = x.rank == 5 if volume else x.rank in (2, 4)
    channels = walk.axis(x, 1, sample_axes=x.rank - 1 if is_batch else x.rank)
    if walk.needs_batch and not is_batch:
        raise ShapeError(f"it would normalise {x} across the batch")
    x = -x if module.name == "nn.SoftMin" else x
    if module.name not in ("cudnn.SoftMax", "cudnn.LogSoftMax") or x.rank <= 2:
        return functional.softmax(x, channels, log)
    whole_sample = functional.softmax(shaping.regroup(x, channels, x.rank), -1, log)
    return shaping.reshape(whole_sample, shaping.sizes(x))


def reduction(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    x, kind = walk.as_float(x), "Mean" if module.flag("sizeAverage") else kind_of(module)
    axis = walk.axis(x, module.integer("dimension", 1), sample_axes(module))
    return functional.reduce(x, kind, [axis], keep=x.rank == 1 or not module.flag("squeeze", True))


def learned(key: str, operator: str, walk: ModuleWalk, module: LuaInstance, given: Any) -> Value:
    """Broadcasts a parameter of the input's rank; otherwise it covers one flattened sample."""
    x, weight = walk.as_float(given), module.tensor(key)
    if weight.size == 1:
        return x.op(operator, functional.named(x, weight.reshape(1), key))
    pairs = zip(weight.shape, x.shape, strict=False)
    if weight.ndim == x.rank and all(size is None or own in (1, size) for own, size in pairs):
        return x.op(operator, functional.named(x, weight, key))
    is_lone = element_count(x) == weight.size
    rows = shaping.regroup(x, 0 if is_lone else 1, x.rank, [weight.size])
    y = rows.op(operator, functional.named(x, weight.reshape(weight.size), key))
    return shaping.reshape(y, shaping.sizes(x))


def prelu(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    layer = walk.document.layers.read(module)
    assert isinstance(layer, PReLU)
    return apply(layer if as_tensor(x).rank > 1 else replace(layer, axis=0), walk.as_float(x))


def gated_linear_unit(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axis = walk.axis(as_tensor(x), module.integer("dim", -1))
    value, gate = walk.builder.multi("Split", 2, walk.as_float(x), axis=axis)
    return value * gate.op("Sigmoid")


def constant(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    value = walk.builder.weight(module.tensor("value"), "value", trainable=False)
    axes = sample_axes(module, "nInputDim")
    first = as_tensor(flattened(x)[0])
    if axes is not None and first.rank > axes:
        return shaping.expand(value, [shaping.sizes(first)[0], *shaping.sizes(value)])
    if walk.loop:
        raise Unsupported("inside nn.Sequencer, it has no batch axis")
    return value


def dropout(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """The older classes scale at inference and not in training, which is dropout and a factor."""
    x, rate = walk.as_float(x), module.number("p", 0.5)
    count = {"nn.SpatialDropout": 2, "nn.VolumetricDropout": 3}.get(module.name, 0)
    shared_axes = range(-min(count, x.rank), 0)
    y = apply(Dropout(rate, shared_axes=shared_axes, name=walk.document.name(module)), x)
    return y if is_inert_dropout(module) else y * (1 - rate)


def white_noise(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    y = apply(
        Dropout(module.number("std", 0.1), "noise", name=walk.document.name(module)),
        walk.as_float(x),
    )
    return y + mean if (mean := module.number("mean", 0)) else y


def threshold(module: LuaInstance, x: Value) -> Value:
    limit, value = module.number("threshold", 0), module.number("val", 0)
    if limit == value == 0:
        return x.op("Relu")
    return x.op("LessOrEqual", x.like(limit)).op("Where", x.like(value), x)


def softplus(module: LuaInstance, x: Value) -> Value:
    beta = module.number("beta", 1)
    return x.op("Softplus") if beta == 1 else (x * beta).op("Softplus") / beta


def shrink(module: LuaInstance, x: Value) -> Value:
    limit = module.number("lambda", 0.5)
    return x.op("Shrink", lambd=limit, bias=limit if module.name == "nn.SoftShrink" else 0.0)


def add_constant(module: LuaInstance, x: Value) -> Value:
    return x + (module.optional("constant_scalar") or module.number("constant_scalar"))


def shifted(module: LuaInstance, x: Value) -> Value:
    y = x + module.number("addend")
    return -y if module.flag("negate") else y
