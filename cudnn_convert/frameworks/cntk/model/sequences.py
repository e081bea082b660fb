"""Operations along the time axis. `cntk.sequence` builds all of its functions from these."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.core.arrays import FLOAT32
from cudnn_convert.frameworks.cntk.model.dynamic_axes import (
    BATCH,
    SEQUENCE,
    STATIC,
    CntkValue,
    aligned,
)
from cudnn_convert.frameworks.cntk.read.graph import CntkNode, drops_time
from cudnn_convert.frameworks.cntk.read.window_axes import per_axis
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported


def start_state(initial: CntkValue, backwards: bool) -> CntkValue:
    """A sequence stands for its last step, or in a backward recurrence for its first."""
    return initial.edge(last=not backwards) if initial.dynamic == SEQUENCE else initial


def delay(node: CntkNode, x: CntkValue, initial: CntkValue) -> CntkValue:
    offset, backwards = node.attributes["offset"], node.op == "FutureValue"
    if initial.dynamic == SEQUENCE and offset > 1:
        raise Unsupported("it looks several steps into another sequence")
    if not offset:
        return x
    x, start = aligned([x, start_state(initial, backwards)])
    value = x.sequence()
    batch, _, *sample = shaping.sizes(value)
    filler = shaping.expand(start.value, [batch, offset, *sample])
    longer = shaping.concat([value, filler] if backwards else [filler, value], 1)
    bounds = ([offset], [shaping.END]) if backwards else ([0], [-offset])
    moved = longer.op("Slice", *bounds, [1], [1], dims=value.dims)
    if backwards and x.lengths:  # each sequence has an end of its own
        moved = x.live(value.rank, offset).op("Where", moved, start.value)
    return x.holding(moved)


def where(node: CntkNode, condition: CntkValue) -> CntkValue:
    """Each step's index, as often as the condition's running sum passes a whole number there."""
    weights = condition.holding(condition.flat()).padded(0)
    if condition.dynamic != SEQUENCE or weights.shape[2] != 1:
        raise ShapeError(f"its condition {condition.value} is no sequence of scalars")
    totals = shaping.squeeze(weights, 2).cast(FLOAT32).op("CumSum", 1).op("Ceil").cast(INT64)
    lengths = shaping.select(totals, 1, -1)
    # The step at place j is the number of steps whose total is j or less.
    width = shaping.Free(functional.reduce(lengths, "Max", [0], keep=True) + 1)
    zeros = shaping.expand(totals.like(0), [shaping.sizes(totals)[0], width])
    ones = shaping.expand(totals.like(1), shaping.sizes(totals))
    counts = zeros.op("ScatterElements", totals, ones, axis=1, reduction="add")
    index = shaping.cut(counts.op("CumSum", 1), 1, 0, -1).op("Min", totals.op("Shape", start=1) - 1)
    if drops_time(node):
        return CntkValue(shaping.select(index, 1, 0), BATCH)
    # A slice takes the same steps of equally long sequences.
    even = "newSequenceAxisLengthScalingFactor" in node.attributes and not condition.lengths
    return CntkValue(index, SEQUENCE, None if even else lengths)


def gather_steps(node: CntkNode, x: CntkValue, index: CntkValue) -> CntkValue:
    steps = x.steps(index.widened(dynamic=SEQUENCE).value)
    return index.holding(steps if index.dynamic == SEQUENCE else shaping.squeeze(steps, 1))


def slice_steps(steps: slice, node: CntkNode, x: CntkValue, index: CntkValue) -> CntkValue:
    """A gather whose index is known to list these steps of each sequence."""
    if index.lengths:
        return gather_steps(node, x, index)
    return CntkValue(shaping.cut(x.sequence(), 1, steps.start, steps.stop), SEQUENCE)


def scatter_steps(node: CntkNode, x: CntkValue, index: CntkValue, like: CntkValue) -> CntkValue:
    """Each step of x goes to the place that the index lists; other places are zero."""
    listed = index.widened(dynamic=SEQUENCE).padded(-1)
    places = functional.positions(like.sequence(), 1, 3)
    hits = shaping.unsqueeze(listed.cast(INT64), 1).op("Equal", places)
    source = x.widened(dynamic=SEQUENCE)
    rows = hits.cast(x.value.dtype).op("MatMul", source.holding(source.padded(0)).flat())
    sizes = [*shaping.sizes(like.value)[:2], *shaping.sizes(source.value)[2:]]
    return like.holding(shaping.reshape(rows, sizes))


def unpack(node: CntkNode, x: CntkValue) -> list[CntkValue]:
    values = x.padded(node.attributes["sequenceUnpackPaddingValue"])
    mask = shaping.expand(x.live(2).cast(values.dtype), shaping.sizes(values)[:2])
    return [CntkValue(values, BATCH), CntkValue(mask, BATCH)]


def to_sequence(node: CntkNode, x: CntkValue, lengths: CntkValue | None = None) -> CntkValue:
    if x.dynamic != BATCH or not x.rank:
        raise ShapeError(f"its input {x.value} is no batch of tensors")
    if lengths is None or lengths.dynamic == STATIC:
        return CntkValue(x.value, SEQUENCE)
    return CntkValue(x.value, SEQUENCE, shaping.select(lengths.flat(), 1, 0).cast(INT64))


def to_sequence_like(node: CntkNode, x: CntkValue, like: CntkValue) -> CntkValue:
    return replace(to_sequence(node, x), lengths=like.lengths)


def convolved_lengths(node: CntkNode, kernel: CntkValue, x: CntkValue) -> CntkValue:
    """For `to_sequence`, which takes a value without a batch to mean whole sequences."""
    if x.lengths is None:
        return kernel
    size, stride, dilation, padded = (
        per_axis(node.attributes[key], x.rank + 1)[1]
        for key in ("kernelShape", "strides", "dilation", "autoPadding")
    )
    return CntkValue((x.lengths - (1 if padded else (size - 1) * dilation + 1)) / stride + 1, BATCH)


def unpack_batch(node: CntkNode, x: CntkValue) -> CntkValue:
    if x.dynamic != BATCH:
        raise ShapeError(f"its input {x.value} is no batch of tensors")
    return CntkValue(x.value, STATIC)
