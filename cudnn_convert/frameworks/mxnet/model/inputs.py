"""The shapes of a symbol's inputs, worked out backwards from the layers that take them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudnn_convert.frameworks.mxnet.file.symbol import Ref, SymbolNode
from cudnn_convert.frameworks.mxnet.model.arithmetic import BINARY
from cudnn_convert.frameworks.mxnet.model.call import SymbolModel
from cudnn_convert.frameworks.mxnet.model.table import SAME_SHAPE
from cudnn_convert.frameworks.mxnet.read.fused import states_of
from cudnn_convert.frameworks.mxnet.read.time_axis import axis_order

_Dims = tuple[int | str | None, ...]


@dataclass(frozen=True)
class ExpectedShape:
    dims: _Dims
    ids: bool = False
    firm: bool = True
    """False for the usual shape, where the layers would take others too."""


def expected_shapes(model: SymbolModel) -> dict[SymbolNode, ExpectedShape]:
    """For those inputs whose shape follows from the layers."""
    shapes: dict[SymbolNode, ExpectedShape] = {}
    for node in reversed(model.nodes):
        for ref, expected in _shapes_taken(model, node, shapes.get(node)):
            earlier = shapes.get(ref.node)
            fits = ref.node.op != "RNN" and expected.dims
            if fits and (earlier is None or (expected.firm and not earlier.firm)):
                shapes[ref.node] = expected
    for node in model.inputs:
        stated, found = node.integers("__shape__"), shapes.get(node)
        if stated and (found is None or len(found.dims) != len(stated)):
            sizes = (size if size > 0 else None for size in stated[1:])
            shapes[node] = ExpectedShape((None, *sizes))
        elif stated:
            shapes[node] = replace(shapes[node], firm=True)
    return shapes


def _shapes_taken(
    model: SymbolModel, node: SymbolNode, output: ExpectedShape | None
) -> Iterator[tuple[Ref, ExpectedShape]]:
    if not node.inputs:
        return
    weight = model.stored(node.inputs[1]) if node.inputs[1:] else None
    if node in model.stacks:
        shape = model.stacks[node].shape
        yield node.inputs[0], ExpectedShape(("time", "batch", shape.input_size))
        for ref, size in zip(states_of(node), (shape.state_size, shape.hidden_size), strict=False):
            yield ref, ExpectedShape((shape.num_layers * shape.directions, "batch", size))
    if node.flag("use_sequence_length") and node.inputs[1:]:
        yield node.inputs[-1], ExpectedShape(("batch",), ids=True)
    if node.kind in ("Convolution", "Deconvolution") and weight and weight.ndim > 2:
        last = node.text("layout").endswith("C")
        channels = weight.shape[-1 if last else 1] * node.integer("num_group", 1)
        channels = weight.shape[0] if node.kind == "Deconvolution" else channels
        space = (None,) * (weight.ndim - 2)
        image = (*space, channels) if last else (channels, *space)
        yield node.inputs[0], ExpectedShape(("batch", *image))
    elif node.kind == "FullyConnected" and weight and weight.ndim == 2:
        if node.flag("flatten", True):
            yield node.inputs[0], ExpectedShape(("batch", weight.shape[1]), firm=False)
        elif output:
            yield node.inputs[0], replace(output, dims=(*output.dims[:-1], weight.shape[1]))
    elif node.kind == "Embedding" and not output:
        yield node.inputs[0], ExpectedShape((None, None), ids=True, firm=False)
    elif node.kind == "Reshape" and (rank := _rank_to_reshape(node)):
        yield node.inputs[0], ExpectedShape((None,) * rank)
    elif output and node.kind.removeprefix("broadcast_") in BINARY:
        yield node.inputs[0], replace(output, dims=(None,) * len(output.dims), firm=False)
    elif output and (dims := _input_dims(node, output.dims)):
        ids = output.ids or node.kind in ("Embedding", "one_hot")
        expected = ExpectedShape(dims, ids, output.firm and node.kind != "Flatten")
        every = node.kind in ("Concat", "stack", "add_n") or node.kind.startswith("elemwise")
        yield from ((ref, expected) for ref in node.inputs[: None if every else 1])


def _input_dims(node: SymbolNode, dims: _Dims) -> _Dims | None:
    """The shape of the input, from that of the output; None where it does not follow."""
    kind, rank = node.kind, len(dims)

    def spliced(axis: int, removed: int, *added: int | None) -> _Dims | None:
        count = rank + len(added) - removed if added else rank
        if not -count <= axis < count:
            return None
        return (*dims[: axis % count], *added, *dims[axis % count + removed :])

    if kind in SAME_SHAPE or (kind == "Flatten" and "__step__" in node.attrs):
        return dims
    if kind in ("Embedding", "one_hot"):
        return dims[:-1]
    if kind in ("SwapAxis", "transpose"):
        order = axis_order(node, rank)
        return tuple(dims[order.index(axis)] for axis in range(rank)) if order else None
    if kind in ("stack", "expand_dims"):
        return spliced(node.integer("axis", 0), 1)
    if kind in ("Concat", "slice_axis"):
        return spliced(node.integer("dim" if kind == "Concat" else "axis", 1), 1, None)
    if kind == "SliceChannel" and node.flag("squeeze_axis"):
        return spliced(node.integer("axis", 1), 0, node.integer("num_outputs", None))
    if kind == "SliceChannel":
        return spliced(node.integer("axis", 1), 1, None)
    if kind == "SequenceLast":
        return spliced(node.integer("axis", 0), 0, None)
    if kind in ("sum", "mean", "max", "min") and len(axes := node.integers("axis")) == 1:
        return None if node.flag("exclude") else spliced(axes[0], node.flag("keepdims"), None)
    if kind in ("Pooling", "Pad", "slice"):
        return (None,) * rank
    return None


def _rank_to_reshape(node: SymbolNode) -> int | None:
    """If every code takes its size from the input: 0 and -4 take one axis, and -3 takes two."""
    rank, codes = 0, iter(node.integers("shape")[:: -1 if node.flag("reverse") else 1])
    for code in codes:
        if code not in (0, -3, -4):
            return None
        if code == -4:
            next(codes, None), next(codes, None)
        rank += 2 if code == -3 else 1
    return rank
