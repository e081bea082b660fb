"""Remembers which values are steps of one sequence, so that joining them gives it back.

An unrolled symbol cuts each sequence into steps, and joins them again before each recurrent layer.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import Value


class _StepOf(NamedTuple):
    whole: Value
    """With the steps on its first axis."""
    position: int


class TimeSteps:
    """Every method gives the plain result. Values that end up unused are not written."""

    def __init__(self) -> None:
        self._origins: dict[Value, _StepOf] = {}
        self._with_axis: dict[Value, tuple[Value, int]] = {}
        """For a value with an added axis of size 1: the value without it, and the axis."""
        self._stacked: dict[tuple[Value, int], Sequence[Value]] = {}
        """The steps that a value was made of along an axis."""
        self._wholes: dict[Hashable, Value] = {}
        self._reverses: dict[Value, Value] = {}

    def reverse(self, x: Value) -> Value:
        """Along the first axis. Two reversals cancel."""
        if x not in self._reverses:
            y = shaping.reverse(x, 0)
            self._reverses |= {x: y, y: x}
        return self._reverses[x]

    def unstack(self, x: Value, axis: int, count: int) -> Sequence[Value]:
        """All positions of an axis that has this size."""
        if (x, axis) not in self._stacked:
            whole = shaping.move(x, axis, 0)
            steps = [shaping.select(x, axis, position) for position in range(count)]
            self._origins |= {step: _StepOf(whole, position) for position, step in enumerate(steps)}
            self._stacked[x, axis] = steps
        return self._stacked[x, axis]

    def unsqueeze(self, x: Value, axis: int) -> Value:
        y = shaping.unsqueeze(x, axis)
        self._with_axis[y] = x, shaping.axis_of(y, axis)
        return y

    def without_axis(self, x: Value, axis: int) -> Value | None:
        """The value that this axis was added to, if it was."""
        inner, added = self._with_axis.get(x, (None, None))
        return inner if added == axis else None

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis = shaping.axis_of(parts[0], axis)
        steps = [step for part in parts if (step := self.without_axis(part, axis))]
        if len(steps) == len(parts):
            whole = self._whole_of(steps)
            y = shaping.move(whole, 0, axis) if whole else shaping.concat(parts, axis)
            self._stacked[y, axis] = steps
            return y
        if axis == 0 and (whole := self._whole_of(parts)):
            return shaping.regroup(whole, 0, 2)
        y = shaping.concat(parts, axis)
        self.each_step(y, parts, axis, lambda *wholes: shaping.concat(wholes, axis + 1))
        return y

    def each_step(
        self, y: Value, inputs: Sequence[Value], key: Hashable, on_wholes: Callable[..., Value]
    ) -> None:
        """Says that `y` is one step of what `on_wholes` gives for the sequences of the inputs."""
        pieces = [self._origins[x] for x in inputs if x in self._origins]
        places = {(piece.position, piece.whole.shape[0]) for piece in pieces}
        if len(pieces) == len(inputs) and len(places) == 1:
            wholes = [piece.whole for piece in pieces]
            if (key := (key, *wholes)) not in self._wholes:
                self._wholes[key] = on_wholes(*wholes)
            self._origins[y] = _StepOf(self._wholes[key], pieces[0].position)

    def _whole_of(self, steps: Sequence[Value]) -> Value | None:
        """The sequence whose steps these are, forwards or backwards."""
        pieces = [self._origins.get(step) for step in steps]
        whole = pieces[0] and pieces[0].whole
        if not whole or whole.shape[0] != len(steps):
            return None
        forwards = [_StepOf(whole, position) for position in range(len(steps))]
        if pieces == forwards:
            return whole
        return self.reverse(whole) if pieces == forwards[::-1] else None
