"""What each primitive does with the time axis of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.core.arrays import Array
from cudnn_convert.graph.nodes import Primitive, Value
from cudnn_convert.graph.shaping import measured_axes
from cudnn_convert.graph.timings import (
    Latest,
    LooksAcrossTime,
    Product,
    StepCount,
    Steps,
    Timing,
)

_MOVING = frozenset({"Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Expand", "Transpose"})
_ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf
    Exp Floor Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where
    Xor""".split()  # noqa: SIM905
)
USES_LAST_STEP = "it uses the last step at earlier ones"
_PICKS_A_STEP = "it picks a step that is not always the last"
USES_LENGTH = "it computes with the number of steps"
USES_POSITION = "it treats steps differently by their position"


def origin(value: Value, makers: Mapping[str, Primitive]) -> Value:
    """The value that this one is a reshaped or retyped form of. `makers` is by a value's name."""
    while (maker := makers.get(value.name)) and maker.kind in _MOVING:
        value = maker.first_input
    return value


class TimeRules:
    """Gives the timing of a primitive's outputs, or raises `LooksAcrossTime`."""

    def __init__(self, literals: Mapping[Value, Array]) -> None:
        self.timings: dict[str, Timing] = {}
        """By the value's name, which its aliases share."""
        self.makers: dict[str, Primitive] = {}
        self.has_repeated_constants = False
        """Whether a constant has the length of time, and the same numbers at every step."""
        self._literals = {value.name: array for value, array in literals.items()}

    def of(self, value: Value | None) -> Timing | None:
        return self.timings.get(value.name) if value else None

    def constant(self, node: Primitive, index: int) -> list[int] | None:
        """One of the node's inputs, if it is there and is a literal."""
        value = node.inputs[index] if index < len(node.inputs) else None
        array = self._literals.get(value.name) if value else None
        return None if array is None else array.ravel().tolist()

    def apply(self, node: Primitive) -> Timing | None:
        self.makers[node.outputs[0].name] = node
        found = [timing for timing in map(self.of, node.inputs) if timing]
        steps = [timing for timing in found if isinstance(timing, Steps)]
        if not found:
            return None
        if node.kind == "Shape":
            return _shape(node, steps[0]) if steps else None
        if node.kind == "Gather" and self._takes_last_step(node):
            return Latest()
        if any(isinstance(timing, StepCount) for timing in found):
            is_shaped = isinstance(self.of(node.inputs[0]), Steps)
            if not (is_shaped and node.kind in ("Reshape", "Expand", "Pad")):
                return self._from_count(node, found)
        if not steps:
            return Latest()
        if Latest() in found:
            raise LooksAcrossTime(USES_LAST_STEP)
        if node.kind not in _MOVING and any(each.holds == "positions" for each in steps):
            raise LooksAcrossTime(USES_POSITION)
        if node.kind in _ELEMENTWISE:
            return self.aligned(node, list(node.used_values()))
        if node.kind in _WITH_SEVERAL_INPUTS:
            return _WITH_SEVERAL_INPUTS[node.kind](self, node)
        rule = _reduce if node.kind.startswith("Reduce") else _WITH_ONE_INPUT.get(node.kind)
        first, x = self.of(node.inputs[0]), node.inputs[0]
        if rule is None or not x or not isinstance(first, Steps) or steps[1:]:
            raise LooksAcrossTime(f"the time axis cannot be followed through its {node.kind}")
        return rule(self, node, x, first)

    def require_uniform(self, value: Value, axis: int) -> None:
        """A value without a time axis meets one on this axis, so it must not vary along it."""
        if axis < 0 or value.dims[axis] == 1:
            return
        self.has_repeated_constants = True
        array, maker = self._literals.get(value.name), self.makers.get(value.name)
        if array is not None and (array == array.take([0], axis)).all():
            return
        if not (maker and maker.kind in ("Expand", "Tile", "Cast", "Identity")):
            raise LooksAcrossTime(USES_POSITION)
        source = maker.first_input
        self.require_uniform(source, axis - value.rank + source.rank)

    def aligned(self, node: Primitive, operands: Sequence[Value]) -> Steps:
        """For operands that broadcast against each other."""
        rank = node.outputs[0].rank
        moved = [
            replace(timing, axis=timing.axis + rank - x.rank)
            for x in operands
            if isinstance(timing := self.of(x), Steps)
        ]
        if len({each.axis for each in moved}) > 1:
            raise LooksAcrossTime("it combines each step with the others")
        for x in operands:
            if not self.of(x):
                self.require_uniform(x, moved[0].axis - rank + x.rank)
        return max(moved, key=lambda each: (each.holds, each.inner))

    def _takes_last_step(self, gather: Primitive) -> bool:
        """By -1, by the last index of a fixed axis, or by the number of steps less one."""
        table, index = gather.used_values()
        steps = self.of(table)
        if not isinstance(steps, Steps) or steps.holds != "data":
            return False
        if steps.axis != _axis(gather, table, 0):
            return False
        maker = self.makers.get(origin(index, self.makers).name)
        if maker and maker.kind == "Sub":
            return self.of(maker.inputs[0]) == StepCount() and self.constant(maker, 1) == [1]
        return self.constant(gather, 1) in ([-1], [(table.shape[steps.axis] or 0) - 1])

    def _from_count(self, node: Primitive, found: Sequence[Timing]) -> Timing | None:
        """For a node that takes the number of steps."""
        y, first = node.outputs[0], self.of(node.inputs[0])
        counts = [timing for timing in found if isinstance(timing, StepCount)]
        if Latest() in found:
            raise LooksAcrossTime(USES_LAST_STEP)
        if len(counts) < len(found):
            raise LooksAcrossTime(USES_LENGTH)
        places = frozenset().union(*(count.places for count in counts))
        is_exact = all(count.is_exact for count in counts)
        if node.kind in ("Expand", "Tile") and not first and len(places) == 1:
            source, axis = node.first_input, min(places)
            axis += y.rank - (list(node.used_values())[1].shape[0] or y.rank)
            self.require_uniform(source, axis - y.rank + source.rank)
            return Steps(axis, y.dims[axis])
        if node.kind == "Range" and is_exact and self.constant(node, 0) == [0]:
            return Steps(0, y.dims[0], holds="positions")
        if y.rank > 1 or node.kind == "Range":
            raise LooksAcrossTime(USES_LENGTH)
        if node.kind == "Concat":
            is_count = np.concatenate([self._count_mask(x) for x in node.used_values()])
        elif node.kind == "Gather" and (indices := self.constant(node, 1)) is not None:
            is_count = self._count_mask(node.first_input)[indices]
        elif node.kind == "Slice" and (cut := _cuts(self, node).get(0)):
            is_count = self._count_mask(node.first_input)[cut]
        else:
            is_exact = is_exact and node.kind in (*_MOVING, "Tile") and first is not None
            is_count = np.ones(y.shape[0] or 1 if y.rank else 1, bool)
            if all(x.dims == y.dims for x in node.used_values() if self.of(x)):
                is_count = np.isin(np.arange(is_count.size), list(places))
        return StepCount(frozenset(np.flatnonzero(is_count)), is_exact) if is_count.any() else None

    def _count_mask(self, sizes: Value) -> Array:
        """Which of these sizes come from the number of steps."""
        count = self.of(sizes)
        places = list(count.places) if isinstance(count, StepCount) else []
        return np.isin(np.arange(math.prod(size or 1 for size in sizes.shape)), places)


def _shape(node: Primitive, steps: Steps) -> StepCount | None:
    axes = measured_axes(node)
    if steps.axis not in axes:
        return None
    return StepCount(frozenset({axes.index(steps.axis)}), steps.inner == Product())


def _axis(node: Primitive, x: Value, default: int) -> int:
    return int(node.attributes.get("axis", default)) % x.rank


def _without(steps: Steps, axes: Sequence[int]) -> Steps:
    return replace(steps, axis=steps.axis - sum(axis < steps.axis for axis in axes))


def _transpose(_: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    return replace(steps, axis=list(node.attributes["perm"]).index(steps.axis))


def _unsqueeze(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    rank = node.outputs[0].rank
    new = {axis % rank for axis in rules.constant(node, 1) or ()}
    return replace(steps, axis=[axis for axis in range(rank) if axis not in new][steps.axis])


def _squeeze(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    axes = [axis % x.rank for axis in rules.constant(node, 1) or ()]
    if steps.axis in axes or not axes:
        return _reshape(rules, node, x, steps)
    return _without(steps, axes)


def _reshape(_: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    """A reshape keeps the number of elements between one step and the next."""
    dims, stride = node.outputs[0].dims, steps.inner.times(x.dims[steps.axis + 1 :])
    places = [
        replace(steps, axis=axis, inner=inner)
        for axis in range(len(dims))
        if (inner := stride.over(Product().times(dims[axis + 1 :])))
    ]
    for place in places:
        if dims[place.axis] == steps.length and place.inner == Product():
            return place
    if isinstance(steps.length, str) and steps.length in dims:
        axis = dims.index(steps.length)
        if None in (*dims[axis:], *x.dims[steps.axis + 1 :]):
            return replace(steps, axis=axis, inner=Product())
    for place in places:
        size = dims[place.axis]
        if size == 1 and steps.length != 1:
            continue
        whole = place.inner.times([steps.length])
        if not isinstance(size, int) or Product(size).over(whole):
            return place
        break
    raise LooksAcrossTime("it reshapes several steps into one")


def _expand(_: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    return replace(steps, axis=steps.axis + node.outputs[0].rank - x.rank)


def _tile(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    repeats = rules.constant(node, 1)
    if not repeats or repeats[steps.axis] != 1:
        raise LooksAcrossTime("it repeats the sequence")
    return steps


def _cuts(rules: TimeRules, node: Primitive) -> dict[int, slice | None]:
    """What a Slice takes, by axis. None where that is computed."""
    starts, stops, axes, strides = (rules.constant(node, index) for index in range(1, 5))
    x, given = list(node.used_values())[:2]
    axes = [axis % x.rank for axis in axes or range(given.shape[0] or x.rank)]
    if starts is None or stops is None:
        return dict.fromkeys(axes)
    return dict(zip(axes, map(slice, starts, stops, strides or [1] * len(axes)), strict=True))


def _slice(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    cut = _cuts(rules, node).get(steps.axis, slice(None))
    everything = range(x.shape[steps.axis] or 2**31 - 1)
    taken = everything[cut] if cut else None
    if taken == everything and not (cut and cut.step == -1):
        return steps
    if taken == everything[-1:] and steps.holds == "data" and everything[1:]:
        return Latest()
    is_reversed = cut and cut.step < 0
    raise LooksAcrossTime("it reverses time" if is_reversed else "it cuts or delays the sequence")


def _pad(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    pads = rules.constant(node, 1)
    # Padding that is computed is a convolution's, which leaves the batch axis alone.
    if any(pads[steps.axis :: x.rank]) if pads else steps.axis > 0:
        raise LooksAcrossTime("it pads or delays the sequence")
    return steps


def _reduce(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    given = node.attributes.get("axes") or rules.constant(node, 1) or range(x.rank)
    axes = [_axis(node, x, 0)] if node.kind.startswith("Arg") else [a % x.rank for a in given]
    if steps.axis in axes:
        raise LooksAcrossTime("it pools or reduces over time")
    return steps if node.attributes.get("keepdims", 1) else _without(steps, axes)


def _along_one_axis(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    axis = _axis(node, x, 0 if node.kind == "Split" else -1)
    if node.kind == "CumSum":
        axis = (rules.constant(node, 1) or [steps.axis])[0] % x.rank
    if axis == steps.axis:
        raise LooksAcrossTime(f"it has a {node.kind} over time")
    return steps


def _normalise(_: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    if steps.axis == 1:
        raise LooksAcrossTime("it takes the steps for channels")
    return steps


def _window(rules: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    _normalise(rules, node, x, steps)
    if steps.axis == 0:
        return steps
    index, count, settings = steps.axis - 2, x.rank - 2, node.attributes
    window = settings.get("kernel_shape") or list(node.used_values())[1].shape[2:]
    stride = settings.get("strides", [1] * count)[index]
    if window[index] != 1 or stride != 1 or any(settings.get("pads", [])[index::count]):
        raise LooksAcrossTime(f"it {'convolves' if 'Conv' in node.kind else 'pools'} over time")
    return steps


def _one_hot(_: TimeRules, node: Primitive, x: Value, steps: Steps) -> Timing:
    is_before_time = _axis(node, node.outputs[0], -1) <= steps.axis
    return replace(steps, axis=steps.axis + 1) if is_before_time else steps


def _concat(rules: TimeRules, node: Primitive) -> Timing:
    steps = rules.aligned(node, [x for x in node.used_values() if rules.of(x)])
    if _axis(node, node.outputs[0], 0) == steps.axis:
        raise LooksAcrossTime("it joins or delays sequences along time")
    return rules.aligned(node, list(node.used_values()))


def _gather(rules: TimeRules, node: Primitive) -> Timing:
    table, index = node.used_values()
    axis, steps, index_steps = _axis(node, table, 0), rules.of(table), rules.of(index)
    if isinstance(index_steps, Steps) and not steps:
        return replace(index_steps, axis=axis + index_steps.axis)
    if isinstance(steps, Steps) and not index_steps and steps.axis != axis:
        return replace(steps, axis=steps.axis + (index.rank - 1 if axis < steps.axis else 0))
    raise LooksAcrossTime(_PICKS_A_STEP)


def _by_elements(rules: TimeRules, node: Primitive) -> Timing:
    operands = list(node.used_values())
    steps = rules.aligned(node, operands)
    if _axis(node, operands[0], 0) == steps.axis:
        raise LooksAcrossTime(_PICKS_A_STEP)
    return steps


def _gather_nd(rules: TimeRules, node: Primitive) -> Timing:
    table, index = map(rules.of, node.inputs)
    if isinstance(index, Steps) and not table:
        return index
    batch_axes = node.attributes.get("batch_dims", 0)
    if isinstance(table, Steps) and table == index and table.axis < batch_axes:
        return table
    raise LooksAcrossTime(_PICKS_A_STEP)


def _product(rules: TimeRules, node: Primitive) -> Timing:
    """MatMul and Einsum. Time must be one letter, which the result keeps."""
    operands = list(node.used_values())
    if node.kind == "Einsum":
        given, _, result = node.attributes["equation"].replace(" ", "").partition("->")
        terms = given.split(",")
    else:
        left, right = (x.rank for x in operands)
        terms = ["...mk" if left > 1 else "k", "...kn" if right > 1 else "k"]
        result = "..." + ("m" if left > 1 else "") + ("n" if right > 1 else "")
    labels = [_labels(term, x.rank) for term, x in zip(terms, operands, strict=True)]
    kept = _labels(result, node.outputs[0].rank)
    timed = {
        own[steps.axis]: steps
        for own, x in zip(labels, operands, strict=True)
        if isinstance(steps := rules.of(x), Steps)
    }
    (label, steps), *others = timed.items()
    if others or label not in kept:
        raise LooksAcrossTime("it has attention, or another product, over time")
    for own, x in zip(labels, operands, strict=True):
        if label in own and not rules.of(x):
            rules.require_uniform(x, own.index(label))
    return replace(steps, axis=kept.index(label))


def _labels(term: str, rank: int) -> list[str | int]:
    """A label for each axis. Those that the dots stand for are numbered from the right."""
    before, _, after = term.partition("...")
    return [*before, *range(rank - len(before) - len(after), 0, -1), *after]


_WITH_ONE_INPUT: dict[str, Callable[[TimeRules, Primitive, Value, Steps], Timing]] = {
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Reshape": _reshape,
    "Expand": _expand,
    "Tile": _tile,
    "Slice": _slice,
    "Pad": _pad,
    "OneHot": _one_hot,
    **dict.fromkeys(("ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(("BatchNormalization", "LRN"), _normalise),
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool"), _window),
    **dict.fromkeys(
        ("Softmax", "LogSoftmax", "Hardmax", "CumSum", "TopK", "Split"), _along_one_axis
    ),
}
_WITH_SEVERAL_INPUTS: dict[str, Callable[[TimeRules, Primitive], Timing]] = {
    "Concat": _concat,
    "Gather": _gather,
    "GatherND": _gather_nd,
    **dict.fromkeys(("GatherElements", "ScatterElements"), _by_elements),
    **dict.fromkeys(("MatMul", "Einsum"), _product),
}
