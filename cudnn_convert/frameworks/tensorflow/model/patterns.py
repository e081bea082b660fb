"""Layers that TensorFlow writes as several ops. Each is matched at its last op."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.dataflow.constants import scalar
from cudnn_convert.frameworks.tensorflow.dataflow.dropout import DropoutOps
from cudnn_convert.frameworks.tensorflow.dataflow.ops import ADDITIONS, Edge, operands, origin
from cudnn_convert.frameworks.tensorflow.model import views
from cudnn_convert.frameworks.tensorflow.model.layer_ops import CONVOLUTIONS, convolve
from cudnn_convert.frameworks.tensorflow.model.op_call import Item, OpCall, is_known
from cudnn_convert.frameworks.tensorflow.model.reshaping import look_up
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import BatchNorm, Dropout
from cudnn_convert.graph.nodes import Unsupported


def dropout(at: OpCall, found: DropoutOps) -> Item:
    x, setting = at.translator.item(found.x), at.translator.item(found.setting)
    name = found.setting.op.name
    if not is_known(setting):
        message = "it only sets dropout, which is left out, so the model does not use it"
        at.graph.notes.append(Note("dropped", name, message))
        return x
    rate = 1 - setting.item() if found.keeps else setting.item()
    if not rate:
        return x
    if at.translator.document.files.form != "checkpoint":
        raise Unsupported(
            f"it drops values at random in inference too; "
            f"--constant {name}={int(found.keeps)} turns that off"
        )
    at.graph.notes.append(Note("dropped", "", "the dropout of this training graph"))
    return apply(Dropout(round(rate, 6)), at.translator.as_value(x))


def batch_norm(at: OpCall) -> Item | None:
    """x * inverse + (offset - mean * inverse), where inverse = rsqrt(variance + epsilon) * scale"""
    if at.op.kind not in ADDITIONS:
        return None
    x, inverse = operands(at.op.inputs[0], "Mul") or (None, None)
    offset, shift = operands(at.op.inputs[1], "Sub") or (None, at.op.inputs[1])
    mean, again = operands(shift, "Mul") or (None, None)
    if mean and not offset:
        (mean,) = operands(mean, "Neg") or (None,)
    if not (x and mean and inverse and inverse == again):
        return None
    root, scale = operands(inverse, "Mul") or (inverse, None)
    (total,) = operands(root, "Rsqrt") or (None,)
    variance, epsilon = (total and operands(total, *ADDITIONS)) or (None, None)
    if not (variance and epsilon and (number := scalar(epsilon))):
        return None
    edges = {"weight": scale, "bias": offset, "running_mean": mean, "running_var": variance}
    items = {key: at.translator.item(edge) for key, edge in edges.items() if edge}
    if not all(isinstance(item, Tensor) for item in items.values()):
        return None
    y, first = at.translator.value(x), items["running_mean"]
    if {item.shape for item in items.values()} != {first.shape} or first.size not in first.shape:
        return None
    axis = y.rank - 1 - first.shape[::-1].index(first.size)
    if axis < 1 or first.ndim > y.rank or y.shape[axis] != first.size:
        return None
    weights = at.translator.weights
    vectors: dict[str, Any] = dict.fromkeys(edges)
    vectors |= {key: weights.vector(item) for key, item in items.items()}
    return weights.apply(BatchNorm(**vectors, epsilon=number, axis=axis), y)


def dilated_convolution(at: OpCall) -> Item:
    """A convolution between SpaceToBatchND and BatchToSpaceND."""
    squeeze = at.op.source(0).op
    is_widened = squeeze.kind == "Squeeze"
    inner = squeeze.source(0).op if is_widened else squeeze
    widen = inner.source(0).op if inner.kind in CONVOLUTIONS else inner
    spread = widen.source(0).op if is_widened and widen.kind == "ExpandDims" else widen
    if spread.kind != "SpaceToBatchND" or inner.kind not in CONVOLUTIONS:
        raise Unsupported("it is no part of a dilated convolution")
    before, call = OpCall(at.translator, Edge(spread)), OpCall(at.translator, Edge(inner))
    x, rates = before.value(0), at.constant(1)
    amounts = zip(before.sizes(2), at.sizes(2), strict=True)
    pads = [at.graph.combine("Sub", *pair) for pair in amounts]
    numbers = [amount for amount in pads if isinstance(amount, int) and amount >= 0]
    is_plain = call.attribute("padding") == "VALID" and call.attribute("data_format")[-1] == "C"
    steps = {*call.attribute("strides"), *(call.attribute("dilations") or ())}
    has_all_rates = rates == before.constant(1) and len(rates) == x.rank - 2
    if not (is_plain and has_all_rates) or steps != {1} or numbers != pads:
        raise Unsupported("a dilated convolution with unusual settings")
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    if not is_widened:
        y = convolve(call, x, rates, pairs)
    else:
        (axis,) = OpCall(at.translator, Edge(widen)).axes(1, x.rank + 1)
        if [a % (x.rank + 1) for a in squeeze.attribute("squeeze_dims", "list").i] != [axis]:
            raise Unsupported("it is no part of a dilated convolution")
        y = views.squeeze(convolve(call, views.unsqueeze(x, axis), rates, pairs), axis)
    call.refuse_unread()
    return y


def partitioned_lookup(at: OpCall) -> Item:
    """`embedding_lookup` in a table of several parts, as one lookup in the parts joined."""
    count = len(at.op.inputs) // 2
    edges = [origin(edge) for edge in at.op.inputs]
    places, lookups = edges[0].op, [edge.op for edge in edges[count:]]
    if places.kind != "DynamicPartition" or not all("Gather" in op.kind for op in lookups):
        raise Unsupported("it is no lookup in a partitioned table")
    ids, translator = lookups[0].source(1).op, at.translator
    tables = [translator.item(op.inputs[0]) for op in lookups]
    numbering = places.source(0).op
    is_lookup = (
        edges[:count] == [Edge(places, port) for port in range(count)]
        and [op.source(1) for op in lookups] == [Edge(ids, port) for port in range(count)]
        and ids.kind == "DynamicPartition"
        and ids.source(1) == places.source(1)
        and ids.attribute("num_partitions", "i") == count
        and numbering.kind == "Range"
        and [scalar(numbering.source(index)) for index in (0, 2)] == [0, 1]
        and all(op.kind != "GatherV2" or scalar(op.source(2)) == 0 for op in lookups)
        and all(isinstance(table, Tensor) for table in tables)
    )
    if not is_lookup:
        raise Unsupported("it is no lookup in a partitioned table")
    starts = at.graph.literal(np.cumsum([0, *(table.shape[0] for table in tables[:-1])]))
    rows = starts.op("Gather", translator.value(ids.inputs[1])) + translator.value(ids.inputs[0])
    whole = translator.once(tuple(tables), lambda: translator.weights.joined(tables, 0))
    return look_up(at, whole, rows)


HANDLERS = {
    "BatchToSpaceND": dilated_convolution,
    **dict.fromkeys(("DynamicStitch", "ParallelDynamicStitch"), partitioned_lookup),
}
"""These ask for the inputs that they need."""
