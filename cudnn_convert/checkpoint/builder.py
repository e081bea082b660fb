"""What every table of layers builds on: inputs, stacks, and the list of what is unsupported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT32, DType, is_float
from cudnn_convert.core.notes import Note, counted
from cudnn_convert.errors import ConvertError, Refused, UsageError, reading
from cudnn_convert.frameworks.onnx.write.saving import save
from cudnn_convert.graph import shaping
from cudnn_convert.graph.functional import Activations
from cudnn_convert.graph.loops import stepwise
from cudnn_convert.graph.native import NativeStacks, Recurrence, States, obstacles, runnable_dtype
from cudnn_convert.graph.tracing import Dims, Graph, Misfit, Unsupported, Value
from cudnn_convert.rnn.stack import Stack

T = TypeVar("T")


class _Upstream(Exception):
    """An earlier layer failed, so nothing can be said about this one."""


class _Missing:
    """What a failed layer gives. It can be passed on, indexed and tested with `is`."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _Upstream

    def __iter__(self) -> NoReturn:
        raise _Upstream

    def __getitem__(self, index: object) -> _Missing:
        return self


MISSING: Any = _Missing()


class Builder(Graph):
    def __init__(self, source: Checkpoint, options: Options) -> None:
        self.source, self.options = source, options
        self.notes: list[Note] = []
        self.failures: dict[str, Unsupported] = {}
        """By the layer's name and kind."""
        dtypes = {options.dtype} if options.dtype else _float_types(source)
        super().__init__(runnable_dtype(dtypes or {FLOAT32}, self.notes))
        self._native = NativeStacks(self)
        self._stacks = {stack.name for stack in source.stacks}
        self._looped: set[str] = set()

    def given_shape(self) -> tuple[int | None, ...] | None:
        """What --input-shape says of the next input."""
        shapes, index = self.options.input_shapes, len(self.inputs)
        return shapes[index] if index < len(shapes) else None

    def input(self, name: str, dims: Dims | None, dtype: DType | None = None) -> Value:
        """The model's next input. `dims` is what the file settles; None if not even the rank."""
        given = self.given_shape()
        if dims is None:
            if given is None:
                raise Refused(
                    f"the file does not state the shape of the input {name}; give it with "
                    "--input-shape, once per input, as in --input-shape batch,time,40"
                )
            dims = [None] * len(given)
        if given is not None:
            clash = (isinstance(a, int) and b not in (a, None) for a, b in zip(dims, given))  # noqa: B905
            if len(given) != len(dims) or any(clash):
                stated = ",".join(str(size) if isinstance(size, int) else "?" for size in dims)
                raise UsageError(f"--input-shape contradicts the file: {name} has {stated}")
            dims = [ours or theirs for ours, theirs in zip(given, dims, strict=True)]
        # A name lets shape inference follow a free axis through the graph.
        named = [size or f"input{len(self.inputs)}_axis{axis}" for axis, size in enumerate(dims)]
        return self.add_input(name, named, dtype)

    def layer(self, name: str, kind: str, function: Callable[..., T] | None, *arguments: Any) -> T:
        """Calls a table's function. If there is none or it fails, notes that and gives MISSING."""
        try:
            if function is None:
                raise Unsupported
            with self.scope(name):
                return function(*arguments)
        except Unsupported as cause:
            self.failures.setdefault(f"{name} ({kind})", cause)
        except ConvertError:
            raise
        except Exception:
            if not self.failures:  # otherwise it tripped over a MISSING
                with reading(f"the layer {name}"):
                    raise
        return cast(T, MISSING)

    def stack(
        self,
        stack: Stack,
        x: Value,
        *,
        batch_first: bool = False,
        initial_h: States = (),
        initial_c: States = (),
        lengths: Value | None = None,
        reset: Value | None = None,
        activations: Activations | None = None,
    ) -> Recurrence:
        """Runs a stack over (time, batch, input), or batch first; `y` has the same order.

        Initial states come by layer and then direction; each is None for zeros, or broadcasts to
        (batch, size). Past `lengths` (batch) the output is zero and the state stays. Where `reset`,
        a boolean with the first two axes of `x`, holds, the output and the states become zero.
        `activations` defines those that only the source's framework has.
        """
        if stack.variant.opaque:
            raise Unsupported(f"it has {' and '.join(stack.variant.opaque)}")
        if x.rank != 3 or x.shape[2] not in (None, stack.shape.input_size):
            raise Misfit(f"it takes sequences of {stack.shape.input_size} features, not {x}")
        x = x.cast(self.dtype)
        if batch_first:
            x, reset = shaping.swap(x, 0, 1), reset and shaping.swap(reset, 0, 1)
        projected_start = stack.shape.proj_size and any(initial_h)
        if obstacles(stack) or reset or projected_start or stack.name not in self._stacks:
            result = stepwise(stack, x, initial_h, initial_c, lengths, reset, activations or {})
            self._looped.add(stack.name)
            message = "no native node computes this, so it runs step by step in a Scan"
            self.notes.append(Note("changed", stack.name, message))
        else:
            result = self._native.add(stack, x, initial_h, initial_c, lengths)
            if stack.shape.proj_size:
                message = "the projection is folded into the recurrent matrix"
                self.notes.append(Note("merged", stack.name, message))
        return replace(result, y=shaping.swap(result.y, 0, 1)) if batch_first else result

    def output(self, name: str, value: Value) -> None:
        if not self.failures:
            super().output(name, value)

    def save(self, destination: Path) -> Written:
        self._refuse_failures()
        if len(self.options.input_shapes) > len(self.inputs):
            inputs = counted(len(self.inputs), "input")
            raise UsageError(f"--input-shape was given too often: the model has {inputs}")
        if not self.outputs:
            raise Refused("the model has no output; --stacks-only writes its recurrent stacks")
        written = save(self._native, self.source.stacks, destination)
        for stack, placed in zip(self.source.stacks, written.stacks, strict=True):
            if not placed.parts and stack.name not in self._looped:
                self.notes.append(Note("dropped", stack.name, "no output depends on it"))
        written.notes[:0] = [*self.notes, self._signature()]
        return written

    def _signature(self) -> Note:
        takes, gives = (
            ", ".join(f"{value.name} {value.dtype.name}{value}" for value in side)
            for side in (self.inputs, self.outputs)
        )
        return Note("hint", "", f"the model takes {takes or 'nothing'} and gives {gives}")

    def _refuse_failures(self) -> None:
        if not self.failures:
            return
        lines = [f"{counted(len(self.failures), 'layer')} cannot be written to ONNX:"]
        lines += [
            f"  {layer}: {str(cause) or 'this kind of layer is not supported'}"
            for layer, cause in self.failures.items()
        ]
        if any(isinstance(cause, Misfit) for cause in self.failures.values()):
            if self.options.input_shapes:
                lines.append("Check --input-shape: it gives every axis, the batch included.")
            elif any(None in x.shape[1:] for x in self.inputs):
                lines.append("If a layer needs the size of a free axis (?), give --input-shape.")
        raise Refused(
            "\n".join([*lines, "Pass --stacks-only to write the recurrent stacks alone."])
        )


def _float_types(source: Checkpoint) -> set[DType]:
    others = {tensor.dtype for tensor in source.tensors.values() if is_float(tensor.dtype)}
    return others | {stack.dtype for stack in source.stacks}
