"""What a writer takes, and what it says that it wrote."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import DType, holds, is_float, nearest_dtype
from cudnn_convert.core.notes import Note
from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UsageError
from cudnn_convert.rnn.stack import Stack

if TYPE_CHECKING:
    from cudnn_convert.checkpoint.builder import Builder
    from cudnn_convert.graph.layers import Layer


@record
class Export:
    """The weights to write, with --rename, --dtype and --stacks-only already applied."""

    source: Checkpoint
    stacks: list[Stack]
    tensors: dict[str, Tensor]
    """To be written as they are; empty for a target that holds stacks alone."""
    layers: list[Layer]
    """Only for targets that take layers. Their tensors are not in `tensors`."""
    notes: list[Note] = field(default_factory=list)
    """A writer may add to these, and they are reported."""

    def converted(self, choose: Callable[[DType], DType]) -> Export:
        """With each floating-point type replaced. Tied tensors stay tied."""

        @functools.cache
        def convert(tensor: Tensor) -> Tensor:
            return tensor.astype(choose(tensor.dtype)) if is_float(tensor.dtype) else tensor

        return replace(
            self,
            stacks=[replace(stack, dtype=choose(stack.dtype)) for stack in self.stacks],
            tensors={name: convert(tensor) for name, tensor in self.tensors.items()},
            layers=[layer.with_weights(convert) for layer in self.layers],
        )

    def limited_to(self, supported: Collection[DType], target: str, options: Options) -> Export:
        """With the float types that the target lacks replaced by the nearest, and a note."""
        if options.dtype is not None and options.dtype not in supported:
            names = ", ".join(dtype.name for dtype in supported)
            raise UsageError(f"--dtype {options.dtype.name}: {target} has only {names}")

        @functools.cache
        def choose(dtype: DType) -> DType:
            nearest = nearest_dtype(dtype, supported)
            if nearest != dtype:
                verb = "widened" if holds(nearest, dtype) else "rounded"
                message = f"{target} has no {dtype.name}: {verb} to {nearest.name}"
                self.notes.append(Note("changed" if verb == "widened" else "caution", "", message))
            return nearest

        return self.converted(choose)


@record
class Placed:
    """Where one stack went."""

    target_name: str
    usage: str = ""
    """The target framework's equivalent, as code on one line."""
    parts: tuple[str, ...] | None = None
    """The stacks that the target's reader finds it as, by layer and then direction.
    If any stack has None, all cells of the output are compared with the source's in order."""
    expected: Stack | None = None
    """What to find on reading back, where an exact change of form makes it another stack."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """--set values for reading it back, besides the stack's own facts (`forget_bias`)."""


@dataclass
class Written:
    """A writer's account of its output, which reading back holds it to."""

    stacks: list[Placed]
    """One for each stack that the writer was given, in that order."""
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """What the target's reader must find in `Checkpoint.tensors`, by the reader's names."""
    notes: list[Note] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)
    """The target framework's equivalent of other layers, by their names in the output."""
    obsolete: list[str] = field(default_factory=list)
    """Names beside the destination that would be misread as part of it: an old `.meta`."""
    graph: Builder | None = None
    """What was written, if the target holds a graph."""
    was_run: bool = False
    """Whether the writer has already run the output in its real library."""


def zero_bias_notes(stack: Stack) -> list[Note]:
    """For a target whose layers always have biases."""
    if stack.has_bias:
        return []
    return [Note("changed", stack.name, "has no biases, so zeros are written")]


def state_dict_notes(stack: Stack) -> list[Note]:
    """For a target whose layers always have biases, and run forwards or both ways."""
    notes = zero_bias_notes(stack)
    if stack.go_backwards:
        message = "runs backwards: flip its input along time, and its output back"
        notes.append(Note("surroundings", stack.name, message))
    return notes
