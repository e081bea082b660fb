"""The modules that move, cut or pad elements."""

from __future__ import annotations

import math
from typing import Any

from cudnn_convert.core.arrays import is_float
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Table, TensorView
from cudnn_convert.frameworks.torch7.model.uncertain_axes import Question
from cudnn_convert.frameworks.torch7.model.walk import ModuleWalk, as_tensor, sample_axes
from cudnn_convert.frameworks.torch7.read.containers import python_index
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value

_BATCH_FOUND_IN = "whether this layer gets several samples at once, or give all of --input-shape"
_SIZE_FOUND_IN = "whether this nn.Squeeze finds a free axis of size 1, or give all of --input-shape"


def element_count(x: Value, start: int = 0) -> int | None:
    """In the axes from `start` on, if none of those is free."""
    sizes = x.shape[start:]
    return None if None in sizes else math.prod(size or 1 for size in sizes)


def _target(module: LuaInstance) -> list[int]:
    if not (sizes := module.sizes("size")):
        raise module.damaged("it has no size")
    return sizes


def view(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """Whatever the sizes leave over becomes a batch axis."""
    x = as_tensor(x)
    if module in walk.resized:
        return walk.resized[module](x)
    size, axes = _target(module), sample_axes(module, "numInputDims")
    leading = 0 if axes is None else x.rank - axes
    if leading < 0:
        raise ShapeError(f"its input {x} has fewer than {axes} axes")
    if -1 in size or element_count(x, leading) == math.prod(size):
        y = shaping.regroup(x, leading, x.rank, size)
        return shaping.regroup(y, 0, leading) if leading > 1 else y
    is_one_sample = element_count(x, 1) == math.prod(size)
    if leading == 0 and element_count(x) is None:
        # Torch7 adds no batch axis where it would have the size 1.
        question = Question(module, "adds_batch_axis", True, _BATCH_FOUND_IN)
        adds, last = walk.axes.answer(question), module.view("output")
        may_include_batch = not is_one_sample and (len(size) > 1 or axes is not None)
        if adds is None and last and (may_include_batch or len(last.size) > len(size)):
            adds = len(last.size) > len(size)
        if adds is False:
            return shaping.reshape(x, size)
        if adds is None:
            ask = walk.axes.ask if may_include_batch else walk.axes.ask_if_it_matters
            ask(question)
    return shaping.regroup(x, 1, x.rank, size) if is_one_sample else shaping.reshape(x, [-1, *size])


def convert(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """Between orders of axes that letters name, as from "bhwc" to "bchw" or to "bf"."""
    old, new = str(module.get("inputShape")), str(module.get("outputShape"))
    if old == new == "b*":
        return walk.as_float(x)
    if as_tensor(x).rank != len(old) or "b" not in old:
        raise ShapeError(f"it takes the axes {old}, not {x}")
    if sorted(old) == sorted(new) and len({*old}) == len(old):
        return shaping.transpose(walk.as_float(x), [old.index(letter) for letter in new])
    if new != "bf":
        raise Unsupported(f"it turns the axes {old} into {new}")
    return shaping.regroup(shaping.swap(walk.as_float(x), 0, old.index("b")), 1, len(old))


def copy(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """Its output has the type that it converts to."""
    output = module.get("output")
    if not isinstance(output, TensorView) or is_float(output.element.dtype):
        return as_tensor(x)
    if output.element.dtype.itemsize < 4:
        raise Unsupported(f"it converts to {output.element.dtype.name}")
    return as_tensor(x).cast(INT64)


def reshape(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    size = _target(module)
    x, batched = as_tensor(x), module.get("batchMode")
    if batched is None:
        batched = x.shape[0] == 1 or not _takes_whole(walk, module, x, size)
    if batched is False:
        return shaping.regroup(x, 0, x.rank, size)
    return shaping.regroup(x, 1, x.rank, size)


def _takes_whole(walk: ModuleWalk, module: LuaInstance, x: Value, size: list[int]) -> bool:
    """Whether the sizes of an nn.Reshape account for its whole input, and not for one sample."""
    if element_count(x) is not None or element_count(x, 1) == math.prod(size) or -1 in size:
        return element_count(x) == math.prod(size)
    question = Question(module, "adds_batch_axis", True, _BATCH_FOUND_IN)
    if (adds := walk.axes.answer(question)) is not None:
        return not adds
    if last := module.view("output"):
        return len(last.size) == len(size)
    if x.shape[0] or len(size) > 1:  # otherwise it flattens each sample of a free batch
        walk.axes.ask(question)
    return False


def collapse(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    is_batch = as_tensor(x).rank > module.integer("nInputDim")
    return shaping.regroup(x, 1 if is_batch else 0, x.rank)


def transpose(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axes = sample_axes(module, "numInputDims")
    order, offset = list(range(as_tensor(x).rank)), 0 if axes is None else x.rank - axes
    for pair in module.entries("permutations"):
        if not isinstance(pair, Table):
            raise module.damaged("a permutation is no pair")
        first, second = (walk.axis(x, int(pair[side]) + offset) for side in (1, 2))
        order[first], order[second] = order[second], order[first]
    return shaping.transpose(x, order)


def select(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axis, index = walk.axis(as_tensor(x), module.integer("dimension")), module.integer("index")
    if x.rank < 2:
        raise ShapeError(f"its input {x} has only one axis")
    return shaping.select(x, axis, python_index(index))


def narrow(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axis = walk.axis(as_tensor(x), module.integer("dimension"))
    index, length = module.integer("index"), module.integer("length", 1)
    if index < 0:  # not from the end, as one would think: nn.Narrow then cuts the end off
        return shaping.cut(x, axis, None, -length if length > 0 else index - length - 2)
    stop = index - 1 + length if length >= 0 else length + 1 or None
    if stop and stop > (x.shape[axis] or stop):
        raise ShapeError(f"its input {x} is too short")
    return shaping.cut(x, axis, index - 1, stop)


def squeeze(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """Torch7 removes an axis only if it has one element, but a value of the graph has one rank."""
    x, axes = as_tensor(x), sample_axes(module, "numInputDims")
    if module.flag("dim"):
        axis = walk.axis(x, module.integer("dim"), axes)
        size = x.shape[axis]
        removes = x.rank > 1 and (size == 1 if size else _removes(walk, module, x, axis))
        return shaping.squeeze(x, axis) if removes else x
    if None in x.shape[1:]:
        raise Unsupported("which axes it removes depends on their sizes; give --input-shape")
    first = 1 if axes == x.rank - 1 else 0
    ones = [axis for axis in range(first, x.rank) if x.shape[axis] == 1]
    if not first and x.shape[0] is None:
        question = Question(module, "removes_axis", False, _SIZE_FOUND_IN)
        if (removes_batch := walk.axes.answer(question)) is None:
            walk.axes.ask_if_it_matters(question)
        ones = [0, *ones] if removes_batch else ones
    return shaping.squeeze(x, *(ones[1:] if len(ones) == x.rank else ones))


def _removes(walk: ModuleWalk, module: LuaInstance, x: Value, axis: int) -> bool:
    """Whether a free axis has one element. The layer before may still hold its last output."""
    question = Question(module, "removes_axis", True, _SIZE_FOUND_IN)
    if (answer := walk.axes.answer(question)) is not None:
        return answer
    feeder = walk.document.flow.feeder(module)
    last = feeder and feeder.view("output")
    if last and len(last.size) == x.rank:
        return last.size[axis] == 1
    walk.axes.ask(question)
    return True


def unsqueeze(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axes = sample_axes(module, "numInputDims")
    offset = 0 if axes is None else as_tensor(x).rank - axes
    if offset < 0:
        raise ShapeError(f"its input {x} has fewer than {axes} axes")
    return shaping.unsqueeze(x, walk.axis(as_tensor(x), module.integer("pos") + offset, extra=1))


def replicate(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axes = sample_axes(module, "ndim")
    offset = 1 if axes is not None and as_tensor(x).rank > axes else 0
    axis = walk.axis(as_tensor(x), module.integer("dim", 1) + offset, extra=1)
    sizes = shaping.sizes(x)
    sizes.insert(axis, module.integer("nfeatures", least=1))
    return shaping.expand(shaping.unsqueeze(x, axis), sizes)


def reverse_sequence(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    return shaping.reverse(x, walk.axis(as_tensor(x), module.integer("dim")))


def padding(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axes = sample_axes(module, "nInputDim")
    offset = 0 if axes in (None, as_tensor(x).rank) else 1
    axis = walk.axis(as_tensor(x), module.integer("dim") + offset)
    amount, inset = module.integer("pad"), module.integer("index", 1, 1) - 1
    pads = [(max(-amount, 0), max(amount, 0)), *[(0, 0)] * (x.rank - axis - 1)]
    fill = module.number("value", 0)
    if not inset:
        return shaping.pad(x, pads, fill)
    at = -inset if amount > 0 else inset
    head, tail = shaping.cut(x, axis, None, at), shaping.cut(x, axis, at)
    if amount < 0:
        return shaping.concat([head, shaping.pad(tail, pads, fill)], axis)
    return shaping.concat([shaping.pad(head, pads, fill), tail], axis)


def spatial_padding(mode: str, walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    top, bottom, left, right = (module.integer(f"pad_{side}") for side in "tblr")
    if mode != "constant" and min(top, bottom, left, right) < 0:
        raise Unsupported("it crops")
    pads = [(top, bottom), (left, right)]
    return walk.batched(x, 4, lambda x: shaping.pad(x, pads, mode=mode))


def upsample(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    factor = module.integer("scale_factor", least=1)

    def repeated(x: Value) -> Value:
        batch, channels, height, width = shaping.sizes(x)
        sizes = [batch, channels, height, factor, width, factor]
        wide = shaping.expand(shaping.unsqueeze(x, 3, 5), sizes)
        return shaping.regroup(shaping.regroup(wide, 4, 6), 2, 4)

    return walk.batched(x, 4, repeated)
