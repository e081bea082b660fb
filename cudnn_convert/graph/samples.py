"""Seeded inputs that a graph accepts, for running it before it is published."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cudnn_convert.core.arrays import Array, is_float
from cudnn_convert.graph.layers import Recurrent
from cudnn_convert.graph.nodes import LayerCall, Loop, Node, Primitive, Value, all_nodes
from cudnn_convert.graph.tracing import Graph

_SIZES = (6, 9, 12, 16, 24, 32, 48, 64, 96, 128, 224, 256, 512, 1024, 4096, 16384)
"""Small ones first. Strides and pooling need larger ones, and reshaping needs round ones."""
_MOST_ELEMENTS = 1 << 24
_BROADCASTING = frozenset({"Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Where", "And", "Or"})
_FORGETTING = frozenset({"Shape", "ArgMax", "ArgMin", "TopK"})
"""A bound on their outputs is none on their inputs."""
_SHORTEST = _SIZES[0]
_Dim = int | str | None


def samples(graph: Graph) -> Iterator[list[Array]]:
    """Inputs of ever other sizes, likeliest first. The graph may reject some of them."""
    fixed, groups = _free_axes(graph)
    ids = _id_ranges(graph)
    count = len(set(groups.values()))
    # Which free axis is the batch is not always known, but it is one of the first two.
    plans = itertools.chain(
        ([2 + index % 2] + [size] * count for index, size in enumerate(_SIZES)),
        ([size] * (count + 1) for size in range(1, 129)),
        ([1] + [size] * count for size in range(1, 129)),
        # An image that is flattened for a dense layer may have to be oblong.
        ([2] * (count - 2) + list(pair) for pair in itertools.product(range(1, 33), repeat=2)),
    )
    seen = set()
    for plan in plans:
        order = dict(zip(dict.fromkeys(groups.values()), plan, strict=False))
        sizes = {name: order[group] for name, group in groups.items()} | fixed
        shapes = tuple(tuple(int(sizes.get(d, d) or 1) for d in x.dims) for x in graph.inputs)
        if shapes not in seen and sum(map(math.prod, shapes)) <= _MOST_ELEMENTS:
            seen.add(shapes)
            dice = np.random.default_rng(len(seen))
            yield [
                _filled(x, shape, ids.get(x), dice)
                for x, shape in zip(graph.inputs, shapes, strict=True)
            ]


def _filled(x: Value, sizes: Sequence[int], ids: range | None, dice: np.random.Generator) -> Array:
    if ids is not None:
        return dice.integers(ids.start, ids.stop, sizes).astype(x.dtype)
    if is_float(x.dtype):
        return np.asarray(dice.standard_normal(sizes), x.dtype)
    if x.dtype.kind == "b":
        return np.asarray(dice.random(sizes) < 0.8)
    return np.ones(sizes, x.dtype)  # valid as a length, a count or an index


def _id_ranges(graph: Graph) -> dict[Value, range]:
    """For inputs that become ids or lengths: values that are valid, counted from 0 or from 1."""
    limits: dict[Value, int] = {}
    for node in reversed(list(all_nodes(graph.nodes))):
        for value, limit in _limits_set_by(node, limits):
            limits[value] = min(limit, limits.get(value, limit))
    return {x: range(1, max(2, limits[x] - 1)) for x in graph.inputs if x in limits}


def _limits_set_by(node: Node, limits: Mapping[Value, int]) -> list[tuple[Value, int]]:
    """The bounds that a node puts on its inputs, given those on its outputs."""
    inputs = list(filter(None, node.inputs))
    if isinstance(node, Loop):
        pairs = zip(inputs, node.body_inputs, strict=True)
        return [(sequence, limits[step]) for sequence, step in pairs if step in limits]
    if isinstance(node, LayerCall) and isinstance(node.layer, Recurrent):
        return [(lengths, _SHORTEST) for lengths in node.inputs[1:2] if lengths]
    kind = node.kind if isinstance(node, Primitive) else ""
    if kind == "ReverseSequence":
        return [(inputs[1], _SHORTEST)]
    inherited = [limits[y] for y in node.outputs if y in limits and kind not in _FORGETTING]
    found = [(x, min(inherited)) for x in inputs if inherited and x.dtype.kind != "b"]
    if isinstance(node, Primitive) and kind == "Gather":
        found.append((inputs[1], inputs[0].shape[node.attributes.get("axis", 0)] or 2))
    return found


def _free_axes(graph: Graph) -> tuple[dict[_Dim, int], dict[_Dim, _Dim]]:
    """The sizes that layers require of the inputs' free axes, and which others must be equal."""
    leaders: dict[_Dim, _Dim] = {}

    def leader(dim: _Dim) -> _Dim:
        while dim in leaders:
            dim = leaders[dim]
        return dim

    for node in all_nodes(graph.nodes):
        for a, b in (map(leader, pair) for pair in _equal_dims(node)):
            free, other = (a, b) if isinstance(a, str) else (b, a)
            if isinstance(free, str) and other is not None and other != free:
                leaders[free] = other
    found = {dim: leader(dim) for x in graph.inputs for dim in x.dims if isinstance(dim, str)}
    fixed: dict[_Dim, int] = {dim: size for dim, size in found.items() if isinstance(size, int)}
    return fixed, {dim: group for dim, group in found.items() if dim not in fixed}


def _equal_dims(node: Node) -> Iterator[tuple[_Dim, _Dim]]:
    inputs = list(node.used_values())
    if isinstance(node, LayerCall) and isinstance(node.layer, Recurrent):
        x, lengths = inputs[0], node.inputs[1]
        yield x.dims[2], node.layer.stack.shape.input_size
        if lengths:
            yield x.dims[0 if node.layer.batch_first else 1], lengths.dims[0]
    if not isinstance(node, Primitive) or len(inputs) < 2:
        return
    x, other = inputs[:2]
    if node.kind == "MatMul":
        yield x.dims[-1], other.dims[-min(2, other.rank)]
    elif node.kind == "Conv":
        yield x.dims[1], (other.shape[1] or 0) * node.attributes.get("group", 1)
    elif node.kind in ("ConvTranspose", "BatchNormalization"):
        yield x.dims[1], other.dims[0]
    elif node.kind == "Concat":
        for axis in set(range(x.rank)) - {node.attributes["axis"] % x.rank}:
            yield from ((x.dims[axis], part.dims[axis]) for part in inputs[1:])
    elif node.kind in _BROADCASTING:
        for part in inputs[1:]:
            pairs = zip(reversed(x.dims), reversed(part.dims), strict=False)
            yield from (pair for pair in pairs if 1 not in pair)
