"""Containers, and the modules that take or give tables."""

from __future__ import annotations

import math
from typing import Any

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.model.recurrent import each_step, has_cells
from cudnn_convert.frameworks.torch7.model.walk import (
    ModuleWalk,
    Zipped,
    as_tensor,
    is_padding,
    mapped,
    sample_axes,
)
from cudnn_convert.frameworks.torch7.read.containers import (
    ROUTES,
    as_list,
    flattened,
    narrow_bounds,
    python_index,
    run_graph,
    sequential,
)
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value

_LONGEST_TABLE = 16
"""A longer one is held as one value, like a table of steps."""


def routed(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    if isinstance(x, Zipped) and not module.children() and module.name != "nn.Identity":
        raise Unsupported("it takes a table of steps that are tables")
    return ROUTES[module.name](walk.apply, module, x)


def in_a_row(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    return sequential(walk.apply, module, x)


def parallel_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    return routed(walk, module, _steps_as_list(walk, x, len(module.children())))


def graph(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    def table(value: Any, count: int) -> list[Any]:
        return as_list(_steps_as_list(walk, value, count), count)

    return run_graph(walk.apply, module, x, table)


def _steps_as_list(walk: ModuleWalk, x: Any, count: int) -> Any:
    """A table of steps one by one, now that their number is known."""
    return [_step(walk, x, index) for index in range(count)] if _is_steps(walk, x) else x


def _step(walk: ModuleWalk, steps: Any, index: int) -> Any:
    step = mapped(lambda x: walk.memory.part(shaping.select(x, 0, index), x), steps)
    return list(step) if isinstance(step, list) else step


def _is_steps(walk: ModuleWalk, x: Any) -> bool:
    """Whether a table module has been given a table of steps."""
    if isinstance(x, Value) and walk.loop:
        raise ShapeError("it takes a table, not a tensor")
    return isinstance(x, Value | Zipped)


def select_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    if not _is_steps(walk, x):
        return routed(walk, module, x)
    return _step(walk, x, python_index(module.integer("index")))


def narrow_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    if not _is_steps(walk, x):
        return routed(walk, module, x)
    start, stop = narrow_bounds(module)
    return mapped(lambda value: walk.memory.view(shaping.cut(value, 0, start, stop), value), x)


def reverse_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    if _is_steps(walk, x):
        return mapped(lambda value: walk.memory.view(shaping.reverse(value, 0), value), x)
    return as_list(x)[::-1]


def zip_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    if all(isinstance(column, Value | Zipped) for column in as_list(x)):
        return Zipped(list(column) if isinstance(column, list) else column for column in x)
    return routed(walk, module, x)


def split_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    axis = walk.axis(as_tensor(x), module.integer("dimension"), sample_axes(module))
    if x.rank < 2:
        raise ShapeError(f"its input {x} has only one axis")
    count = x.shape[axis]
    if count is not None and (walk.loop or count <= _LONGEST_TABLE):
        return [walk.memory.part(shaping.select(x, axis, index), x) for index in range(count)]
    if walk.loop:
        raise Unsupported("inside nn.Sequencer, it splits an axis of unknown size")
    return walk.memory.view(shaping.move(x, axis, 0), x)


def join_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    dimension, axes = module.integer("dimension"), sample_axes(module)
    if _is_steps(walk, x):
        axis = walk.axis(shaping.select(as_tensor(x), 0, 0), dimension, axes)
        return shaping.regroup(shaping.move(x, 0, axis), axis, axis + 2)
    return _joined(walk, as_list(x), dimension, axes)


def _joined(walk: ModuleWalk, parts: list[Any], dimension: int, axes: int | None = None) -> Value:
    values = [walk.as_float(part) for part in as_list(parts)]
    return shaping.concat(values, walk.axis(values[0], dimension, axes))


def concat(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    outputs = walk.current([walk.apply(branch, x) for branch in module.children()])
    dimension = module.integer("dimension")
    if module.name == "nn.DepthConcat":
        parts = [walk.as_float(output) for output in as_list(outputs)]
        outputs = _centred(parts, walk.axis(parts[0], dimension))
    return _joined(walk, outputs, dimension)


def _centred(parts: list[Value], joined_axis: int) -> list[Value]:
    """With zeros around them, up to the largest size along every other axis."""
    first = parts[0]
    if any(part.rank != first.rank for part in parts):
        raise ShapeError("its branches differ in their number of axes")
    columns = [set(column) for column in zip(*(part.dims for part in parts), strict=True)]
    uneven = [
        axis != joined_axis and (len(sizes) > 1 or None in sizes)
        for axis, sizes in enumerate(columns)
    ]
    if not any(uneven):
        return parts
    shapes = [part.op("Shape") for part in parts]
    largest, padded = shapes[0].op("Max", *shapes[1:]), []
    for part, shape in zip(parts, shapes, strict=True):
        missing = (largest - shape) * first.graph.literal([int(flag) for flag in uneven])
        pads = shaping.concat([missing / 2, missing - missing / 2], 0)
        dims = [
            _largest([other.shape[axis] for other in parts]) if uneven[axis] else size
            for axis, size in enumerate(part.dims)
        ]
        padded.append(part.op("Pad", pads, part.like(0), dims=dims))
    return padded


def _largest(sizes: list[int | None]) -> int | None:
    return None if None in sizes else max(size or 0 for size in sizes)


def parallel(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    axis, branches = walk.axis(as_tensor(x), module.integer("inputDimension")), module.children()
    count = min(x.shape[axis] or len(branches), len(branches))
    parts = (walk.memory.part(shaping.select(x, axis, index), x) for index in range(count))
    outputs = list(map(walk.apply, branches, parts))
    return _joined(walk, walk.current(outputs), module.integer("outputDimension"))


def merge(
    operator: str, reduction: str | None, walk: ModuleWalk, module: LuaInstance, x: Any
) -> Value:
    """Torch7 pairs elements by their order, and never broadcasts."""
    if _is_steps(walk, x):
        if reduction:
            return functional.reduce(walk.as_float(x), reduction, [0])
        x = [_step(walk, x, 0), _step(walk, x, 1)]
    first, *others = map(walk.as_float, as_list(x, None if reduction else 2))
    # That determines the rank of one input by that of another.
    has_several = len(walk.builder.inputs) > 1
    if walk.needs_batch and has_several and any(other.rank != first.rank for other in others):
        raise ShapeError("its inputs differ in their number of axes")
    total = first
    for other in others:
        is_alike = other.dims == first.dims and None not in first.dims
        total = total.op(
            operator, other if is_alike else shaping.reshape(other, shaping.sizes(first))
        )
    return total


def map_table(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    """Torch7 calls a copy for each entry, which shares no more than weights and biases."""
    layer = module.child()
    inner = list(walk.within(layer))
    has_statistics = len(module.children()) > 1 and any(m.view("running_mean") for m in inner)
    if not module.flag("shared", True) or has_statistics or has_cells(walk, [layer]):
        raise Unsupported("each of its copies has weights, statistics or a state of its own")
    if _is_steps(walk, x):
        return each_step(walk, layer, x)
    outputs = []
    for entry in as_list(x):
        outputs.append(walk.apply(layer, entry))
        walk.memory.cloned(inner)
    return outputs


def bottle(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    leading = as_tensor(x).rank - module.integer("nInputDim", least=1) + 1
    if leading <= 1:
        return walk.apply(module.child(), x)
    y = as_tensor(walk.apply(module.child(), walk.memory.view(shaping.regroup(x, 0, leading), x)))
    if y.rank != module.integer("nOutputDim"):
        raise ShapeError(f"its module gives {y}, which has not the number of axes that it states")
    sizes = [*shaping.sizes(x)[:leading], *shaping.sizes(y)[1:]]
    return walk.memory.view(shaping.reshape(y, sizes), y)


def mask_zero(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    if module.flag("v2"):
        raise Unsupported("it takes a mask through setZeroMask, which is no input")
    if module.name == "nn.TrimZero" and has_cells(walk, [module]):
        raise Unsupported("it changes the batch of a recurrent layer from step to step")
    first = as_tensor(flattened(x)[0])
    batch_axes = first.rank - module.integer("nInputDim", least=0)
    if batch_axes not in ((0, 1) if walk.allows_lone_sample else (1,)):
        raise ShapeError(f"its input {first} is no batch of what it states")
    blank = is_padding(first, range(batch_axes, first.rank))

    def cleared(y: Value) -> Value:
        return shaping.unsqueeze(blank, *range(batch_axes, y.rank)).op("Where", y.like(0), y)

    return mapped(cleared, walk.apply(module.child(), x))


def with_resized_views(
    folding: tuple[str, ...],
    unfolding: tuple[str, ...],
    walk: ModuleWalk,
    module: LuaInstance,
    x: Any,
) -> Any:
    """For the classes that fold time into the batch with views which they resize at each call."""
    if as_tensor(x).rank != (2 if module.name == "nn.LanguageModel" else 3):
        raise ShapeError(f"its input {x} is no batch of sequences")
    sizes = shaping.sizes(x)[:2]

    def fold(y: Value) -> Value:
        return shaping.regroup(shaping.regroup(y, 2, y.rank), 0, 2)

    def unfold(y: Value) -> Value:
        return shaping.reshape(y, [*sizes, shaping.product(shaping.sizes(y)[1:])])

    for key in (*folding, *unfolding):
        for view in module.entries(key) or [module.get(key)]:
            walk.resized[view] = fold if key in folding else unfold
    inner = module.get("net")
    return walk.apply(inner, x) if isinstance(inner, LuaInstance) else in_a_row(walk, module, x)


def matrix_product(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    a, b = map(walk.as_float, as_list(x, 2))
    vector = module.name == "nn.MV"
    if (
        a.rank not in (2, 3)
        or b.rank != (a.rank - 1 if vector else a.rank)
        or (walk.loop and a.rank == 2)
    ):
        raise ShapeError(f"it cannot multiply {a} and {b}")
    a = shaping.swap(a, -1, -2) if module.flag("transA") or module.flag("trans") else a
    if vector:
        return shaping.squeeze(a.op("MatMul", shaping.unsqueeze(b, -1)), -1)
    return a.op("MatMul", shaping.swap(b, -1, -2) if module.flag("transB") else b)


def _summed(walk: ModuleWalk, x: Value) -> Value:
    if x.rank > 2 or (x.rank == 1 and walk.needs_batch):
        raise ShapeError(f"it takes batches of vectors, not {x}")
    return functional.reduce(x, "Sum", [-1], keep=x.rank == 1)


def dot_product(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    return _summed(walk, merge("Mul", None, walk, module, x))


def cosine_distance(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    first, second = (dot_product(walk, module, [v, v]) + 1e-12 for v in as_list(x, 2))
    return dot_product(walk, module, x) / first.op("Sqrt") / second.op("Sqrt")


def pairwise_distance(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    distance, p = merge("Sub", None, walk, module, x).op("Abs"), module.number("norm")
    if not 0 < p < math.inf:
        raise Unsupported(f"its norm is {p:g}")
    return _summed(walk, distance.op("Pow", distance.like(p))).op("Pow", distance.like(1 / p))
