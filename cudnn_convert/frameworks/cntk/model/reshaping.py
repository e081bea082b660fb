"""Operations that move the elements of one sample."""

from __future__ import annotations

from cudnn_convert.frameworks.cntk.file.ops import NEW_AXIS
from cudnn_convert.frameworks.cntk.model.dynamic_axes import CntkValue, aligned
from cudnn_convert.frameworks.cntk.read.constants import reshape_span
from cudnn_convert.frameworks.cntk.read.graph import CntkNode
from cudnn_convert.graph import shaping

_PAD_MODES = ("constant", "reflect", "symmetric")


def reshape(node: CntkNode, x: CntkValue) -> CntkValue:
    start, stop, sizes = reshape_span(node.attributes, x.rank)
    return x.holding(shaping.regroup(x.value, start + x.dynamic, stop + x.dynamic, sizes))


def squeeze(node: CntkNode, x: CntkValue) -> CntkValue:
    listed = node.attributes.get("axisVec")
    ones = [x.dynamic + axis for axis, size in enumerate(x.shape) if size == 1]
    return x.holding(shaping.squeeze(x.value, *(map(x.axis, listed) if listed else ones)))


def transpose(node: CntkNode, x: CntkValue) -> CntkValue:
    if (order := node.attributes.get("axisVec")) is not None:
        axes = [*range(x.dynamic), *map(x.axis, reversed(order))]
        return x.holding(shaping.transpose(x.value, axes))
    pair = node.attributes["axis1"], node.attributes["axis2"]
    x = x.widened(1 + max(axis.number for axis in pair))
    return x.holding(shaping.swap(x.value, *map(x.axis, pair)))


def slice_(node: CntkNode, x: CntkValue) -> CntkValue:
    attributes, y = node.attributes, x.value
    axes, begins, ends = (
        attributes.get(f"{key}Vec") or [attributes[key]]
        for key in ("axis", "beginIndex", "endIndex")
    )
    steps = attributes.get("sliceStridesVec") or [attributes.get("sliceStrides", 1)] * len(axes)
    for axis, begin, end, step in zip(map(x.axis, axes), begins, ends, steps, strict=True):
        y = shaping.cut(y, axis, begin, end or None, max(step, 1))
        if step < 0:  # the bounds are those of a forward slice
            y = shaping.cut(y, axis, step=step)
    return x.holding(y)


def splice(node: CntkNode, *items: CntkValue) -> CntkValue:
    along = node.attributes["axis"]
    if along.number == NEW_AXIS:
        along = along._replace(number=max(item.rank for item in items))
    parts = aligned(items, along.number + 1)
    axis = parts[0].axis(along)
    values = [part.value for part in parts]
    # Along every other axis, CNTK broadcasts the parts.
    columns = zip(*map(shaping.sizes, values), strict=True)
    full = [next((size for size in column if size != 1), 1) for column in columns]
    for index, value in enumerate(values):
        own = shaping.sizes(value)
        if any(size == 1 != full[at] for at, size in enumerate(own) if at != axis):
            values[index] = shaping.expand(value, [*full[:axis], own[axis], *full[axis + 1 :]])
    return parts[0].holding(shaping.concat(values, axis))


def pad(node: CntkNode, x: CntkValue) -> CntkValue:
    attributes, y = node.attributes, x.value
    pads = list(zip(attributes["paddingHead"], attributes["paddingFoot"], strict=True))[::-1]
    mode = _PAD_MODES[attributes["paddingMode"]]
    if mode != "symmetric":
        return x.holding(shaping.pad(y, pads, attributes["paddingConstantValue"], mode))
    for axis, (before, after) in enumerate(pads, y.rank - len(pads)):
        head = [shaping.reverse(shaping.cut(y, axis, 0, before), axis)] if before else []
        foot = [shaping.reverse(shaping.cut(y, axis, -after), axis)] if after else []
        y = shaping.concat([*head, y, *foot], axis)
    return x.holding(y)
