"""The primitives that make, move and pick elements, as PyTorch expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudnn_convert.frameworks.pytorch.write.module.method_body import MethodBody
from cudnn_convert.frameworks.pytorch.write.syntax import Code, binary, call, literal
from cudnn_convert.graph.nodes import Dims, Primitive, Unsupported

_FAR = 2**31
"""A bound this far out means the end of the axis."""
_PAD_MODES = {"constant": None, "reflect": "reflect", "edge": "replicate"}


def integers(f: MethodBody, node: Primitive, index: int) -> list[int]:
    """An input that must be known now, such as a list of axes."""
    array = f.constant(node.inputs[index])
    if array is None:
        raise Unsupported(f"{node.kind} with axes or steps that are computed at run time")
    return [int(number) for number in array.ravel()]


def pad(x: Code, pairs: Sequence[tuple[object, object]], value: object = 0, mode: str = "") -> Code:
    """`pairs` are (before, after) for the last axes. torch.nn lists them from the last one."""
    amounts = [literal(amount) for pair in reversed(pairs) for amount in pair]
    while amounts and {amount.text for amount in amounts[-2:]} == {"0"}:
        del amounts[-2:]
    fill = None if literal(value).text in ("0", "0.0") else value
    return call("F.pad", x, tuple(amounts), mode=mode or None, value=fill) if amounts else x


def _along(x: Code, axis: int, rank: int, index: object) -> Code:
    axis %= rank
    return x.at("...", index) if axis == rank - 1 > 1 else x.at(*[":"] * axis, index)


def _transpose(f: MethodBody, node: Primitive) -> Code:
    order, x = node.attributes["perm"], f.tensor(node.first_input)
    moved = [axis for axis, source in enumerate(order) if axis != source]
    return x.method("transpose", *moved) if len(moved) == 2 else x.method("permute", *order)


def _reshape(f: MethodBody, node: Primitive) -> Code:
    source, old, new = node.first_input, node.first_input.dims, node.outputs[0].dims
    if joined := _joined_axes(old, new):
        if joined[-1] < len(old) - 1:
            return f.tensor(source).method("flatten", joined[0], joined[-1])
        return f.tensor(source).method("flatten", *([joined[0]] if joined[0] else []))
    if parts := _joined_axes(new, old):
        sizes = tuple(new[axis] for axis in parts)
        if all(isinstance(size, int) for size in sizes):
            return f.tensor(source).method("unflatten", parts[0], sizes)
    return f.tensor(source).method("reshape", *f.integers(node.inputs[1]) or [literal(())])


def _joined_axes(many: Dims, fewer: Dims) -> range | None:
    """The run of axes that is one axis in the other shape, if nothing else differs."""
    for start in range(len(fewer) if len(fewer) < len(many) else 0):
        stop = start + len(many) - len(fewer) + 1
        kept, sizes = [*many[:start], *many[stop:]], many[start:stop]
        fixed = [size for size in sizes if isinstance(size, int)]
        # If the run has the same size on both sides, so has one axis that has no name.
        is_same_size = len(fixed) == len(sizes) and math.prod(fixed) == fewer[start]
        if kept == [*fewer[:start], *fewer[start + 1 :]] and kept.count(None) <= int(is_same_size):
            return range(start, stop)
    return None


def _expand(f: MethodBody, node: Primitive) -> Code:
    x, y = node.first_input, node.outputs[0]
    shape = tuple(f.integers(node.inputs[1]))
    if f.is_number(x, y.rank):
        number = f.operand(x, y.rank)
        maker = {"0": "zeros", "1": "ones"}.get(number.text.removesuffix(".0"))
        arguments = (shape,) if maker else (shape, number)
        return call(f"torch.{maker or 'full'}", *arguments, **f.placed(y.dtype))
    # A size of 1 leaves an axis as it is in ONNX; torch says that with -1.
    padding = len(shape) - x.rank
    sizes = [
        -1 if size.text == "1" and axis >= padding else size for axis, size in enumerate(shape)
    ]
    return f.tensor(x).method("expand", *[-1] * -padding, *sizes)


def _unsqueeze(f: MethodBody, node: Primitive) -> Code:
    rank = node.outputs[0].rank
    axes = sorted(axis % rank for axis in integers(f, node, 1))
    whole, index, length = f.rows.get(node.first_input, (None, 0, 0))
    if whole and axes == [0]:
        f.kept_rows[node.outputs[0]] = whole, index, length
        if length == 1:
            return whole
    x = f.tensor(node.first_input)
    if len(axes) == 1:
        return x.method("unsqueeze", axes[0])
    return x.at(*("None" if axis in axes else ":" for axis in range(axes[-1] + 1)))


def _squeeze(f: MethodBody, node: Primitive) -> Code:
    axes = integers(f, node, 1)
    return f.tensor(node.first_input).method("squeeze", axes[0] if len(axes) == 1 else tuple(axes))


def _concat(f: MethodBody, node: Primitive) -> Code:
    rows = [f.kept_rows.get(x) for x in node.used_values()]
    if rows[0] and node.attributes["axis"] == 0:
        whole = rows[0][0]
        if rows == [(whole, index, len(rows)) for index in range(len(rows))]:
            return whole
    return call("torch.cat", [f.tensor(x) for x in node.inputs], dim=node.attributes["axis"])


def _slice(f: MethodBody, node: Primitive) -> Code:
    source = node.first_input
    starts, stops = (f.integers(node.inputs[index]) for index in (1, 2))
    axes, steps = (integers(f, node, at) if any(node.inputs[at : at + 1]) else [] for at in (3, 4))
    x = f.tensor(source)
    for start, stop, axis, step in zip(
        starts, stops, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step < 0:  # torch has no negative steps, so the axis is flipped first
            x, step = x.method("flip", axis), -step
            start, stop = (_mirrored(bound) for bound in (start, stop))
        bounds = [_bound(f, start, "0"), _bound(f, stop, str(source.shape[axis]))]
        if step > 1:
            bounds.append(str(step))
        x = _along(x, axis, source.rank, ":".join(bounds)) if any(bounds) else x
    return x


def _mirrored(bound: Code) -> Code:
    is_number = bound.text.lstrip("-").isdecimal()
    return literal(-1 - int(bound.text)) if is_number else binary(-1, "-", bound)


def _bound(f: MethodBody, bound: Code, default: str) -> str:
    if not bound.text.lstrip("-").isdecimal():
        return f.assign(bound, "bound").text
    far = abs(int(bound.text)) >= _FAR - 2
    is_default = bound.text == default or (far and bound.text.startswith("-") == (default == "0"))
    return "" if is_default else bound.text


def _gather(f: MethodBody, node: Primitive) -> Code:
    source, index = node.used_values()
    axis = node.attributes.get("axis", 0)
    row, length = f.constant(index), source.shape[0]
    if row is not None and not index.rank and axis == 0 and length and source in f.parameters:
        f.rows[node.outputs[0]] = f.tensor(source), int(row) % length, length
    position = f.operand(index)
    if len(position.text) > 30:
        position = f.variable(index)
    return _along(f.tensor(source), axis, source.rank, position)


def _gather_elements(f: MethodBody, node: Primitive) -> Code:
    source, index = node.used_values()
    positions = f.tensor(index) if index.dtype.name == "int64" else f.tensor(index).method("long")
    return call("torch.gather", f.tensor(source), node.attributes.get("axis", 0), positions)


def _gather_steps(f: MethodBody, node: Primitive) -> Code:
    """GatherND with one index for each position: a choice along the axis after the batch axes."""
    source, index = node.used_values()
    batch_axes = node.attributes.get("batch_dims", 0)
    if index.shape[-1] != 1 or batch_axes > 1:
        raise Unsupported("GatherND with indices of several axes")
    positions = f.assign(f.tensor(index).method("squeeze", -1), "index")
    if not batch_axes:
        return f.tensor(source).at(positions)
    rows = call("torch.arange", f.size(source, 0), device=Code(f"{positions}.device"))
    column = f.assign(rows, "rows").at(":", *["None"] * (index.rank - 2))
    return f.tensor(source).at(column, positions)


def _scatter(f: MethodBody, node: Primitive) -> Code:
    x, index, updates = map(f.tensor, node.inputs)
    function = {"none": "scatter", "add": "scatter_add"}[node.attributes.get("reduction", "none")]
    return call(f"torch.{function}", x, node.attributes.get("axis", 0), index, updates)


def _pad(f: MethodBody, node: Primitive) -> Code:
    amounts, rank = f.integers(node.inputs[1]), node.first_input.rank
    pairs = list(zip(amounts[:rank], amounts[rank:], strict=True))
    if mode := _PAD_MODES[node.attributes.get("mode", "constant")]:
        # These modes pad every axis after the batch and the channels, and only those.
        if rank < 3 or {amount.text for pair in pairs[:2] for amount in pair} != {"0"}:
            raise Unsupported(f"{mode} padding of the first two axes")
        every = tuple(amount for pair in reversed(pairs[2:]) for amount in pair)
        return call("F.pad", f.tensor(node.first_input), every, mode=mode)
    return pad(
        f.tensor(node.first_input), pairs, f.operand(node.inputs[2]) if node.inputs[2:] else 0
    )


def _range(f: MethodBody, node: Primitive) -> Code:
    start, stop, step = (f.operand(x) for x in node.inputs)
    arguments = [stop] if (start.text, step.text) == ("0", "1") else [start, stop, step]
    keywords = f.placed(node.outputs[0].dtype)
    if node.outputs[0].dtype.name == "int64":
        del keywords["dtype"]
    return call("torch.arange", *arguments, **keywords)


def _one_hot(f: MethodBody, node: Primitive) -> Code:
    """By comparison, so that an id out of range gives a row of the "off" value."""
    ids, depth, values = node.used_values()
    off, on = (f.tensor(values).at(index) for index in (0, 1))
    classes = call("torch.arange", *f.integers(depth), device=f.placed(ids.dtype)["device"])
    column = f.assign(call("torch.unsqueeze", f.tensor(ids).method("long"), -1), "ids")
    y = call("torch.where", binary(column, "==", f.assign(classes, "classes")), on, off)
    axis = node.attributes.get("axis", -1) % (ids.rank + 1)
    return y if axis == ids.rank else call("torch.movedim", y, -1, axis)


def _reverse_sequence(f: MethodBody, node: Primitive) -> Code:
    time_axis = node.attributes.get("time_axis", 0)
    return f.file.helper("reverse_steps", *map(f.tensor, node.inputs), time_dim=time_axis)


def split(f: MethodBody, node: Primitive) -> Code:
    """Gives a tuple, as does `top_k`."""
    x, axis = f.tensor(node.first_input), node.attributes.get("axis", 0)
    if node.inputs[1:]:
        return x.method("split", f.integers(node.inputs[1]), dim=axis)
    return x.method("chunk", len(node.outputs), dim=axis)


def top_k(f: MethodBody, node: Primitive) -> Code:
    largest = None if node.attributes.get("largest", 1) else False
    x, axis = f.tensor(node.first_input), node.attributes.get("axis", -1)
    return x.method("topk", *f.integers(node.inputs[1]), dim=axis, largest=largest)


WRITERS: dict[str, Callable[[MethodBody, Primitive], Code]] = {
    "Transpose": _transpose,
    "Reshape": _reshape,
    "Expand": _expand,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Concat": _concat,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_steps,
    "ScatterElements": _scatter,
    "Pad": _pad,
    "Tile": lambda f, node: f.tensor(node.first_input).method(
        "repeat", *f.integers(node.inputs[1])
    ),
    "Range": _range,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
}
