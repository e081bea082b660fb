"""What each framework builds a whole model with: inputs, stacks, and the list of failures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT32, DType, common_dtype, holds, is_float
from cudnn_convert.core.notes import Note, counted
from cudnn_convert.errors import ConvertError, Refused, UsageError, reading
from cudnn_convert.graph.expansions import Recurrence, apply_recurrent
from cudnn_convert.graph.functional import Activations
from cudnn_convert.graph.layers import Recurrent
from cudnn_convert.graph.native import obstacles
from cudnn_convert.graph.nodes import Dims, RecurrentInputs, ShapeError, Unsupported, Value
from cudnn_convert.graph.time_axis import TimeFlow
from cudnn_convert.graph.tracing import Graph
from cudnn_convert.rnn.stack import Stack

T = TypeVar("T")


class _EarlierFailure(Exception):
    """An earlier layer failed, so nothing can be said about this one."""


class _Missing:
    """What a failed layer gives. It can be passed on, indexed and tested with `is`."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _EarlierFailure

    def __iter__(self) -> NoReturn:
        raise _EarlierFailure

    def __getitem__(self, index: object) -> _Missing:
        return self


MISSING: Any = _Missing()


class Builder(Graph):
    def __init__(self, source: Checkpoint, options: Options) -> None:
        super().__init__(options.graph_dtype)
        self.source, self.options = source, options
        self.notes: list[Note] = []
        self.failures: dict[str, Unsupported] = {}
        """By the layer's name and kind."""
        self.converted_layers = 0
        self.inlined_stacks: set[str] = set()
        """The names of those that primitives compute, without a call of `stack`."""
        self.rebuilt: Callable[[DType], Builder]
        """The same graph in another type. Whoever had it built sets this."""
        self.time_flow: TimeFlow | None = None
        """Set if the graph has states with which chunks must give what one call gives."""
        self._stacks = {stack.name for stack in source.stacks}

    def given_shape(self) -> tuple[int | None, ...] | None:
        """What --input-shape says of the next input."""
        shapes, index = self.options.input_shapes, len(self.inputs)
        return shapes[index] if index < len(shapes) else None

    def input(self, name: str, dims: Dims | None, dtype: DType | None = None) -> Value:
        """The model's next input. `dims` is what the file shows; None if not even the rank."""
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
        """Converts one layer. A failure is recorded and MISSING returned, so that one run lists
        every unsupported layer."""
        try:
            if function is None:
                raise Unsupported
            with self.scope(name):
                result = function(*arguments)
            self.converted_layers += 1
            return result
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
        initial_h: Sequence[Value | None] = (),
        initial_c: Sequence[Value | None] = (),
        lengths: Value | None = None,
        reset: Value | None = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        frozen_directions: Sequence[int] = (),
        stateful: bool = False,
        activations: Activations | None = None,
    ) -> Recurrence:
        """Runs a stack over (time, batch, input), or batch first; `y` has the same order.

        `Recurrent` and `RecurrentInputs` explain the keywords.
        """
        if stack.variant.opaque:
            raise Unsupported(f"it has {' and '.join(stack.variant.opaque)}")
        if x.rank != 3 or x.shape[2] not in (None, stack.shape.input_size):
            raise ShapeError(f"it takes sequences of {stack.shape.input_size} features, not {x}")
        zeros = [None] * stack.cell_count
        h, c = initial_h or zeros, (initial_c or zeros) if stack.cell == "lstm" else ()
        inputs = RecurrentInputs(x.cast(self.dtype), lengths, reset, h, c)
        starts_projected = stack.shape.proj_size and any(h)
        # Reading back would take a native node for one more of the source's stacks.
        is_unlisted = stack.name not in self._stacks
        layer = Recurrent(
            stack,
            batch_first,
            dropout,
            recurrent_dropout,
            frozen_directions=frozen_directions,
            stateful=stateful,
            needs_loop=bool(obstacles(stack) or reset or starts_projected or is_unlisted),
            activations=activations or {},
            name=stack.name,
        )
        return apply_recurrent(layer, inputs)

    def output(self, name: str, value: Value) -> None:
        if not self.failures:
            super().output(name, value)

    def check_complete(self) -> None:
        """Raises unless the whole model was built."""
        if self.failures:
            raise Refused("\n".join(self._failure_lines()))
        if len(self.options.input_shapes) > len(self.inputs):
            inputs = counted(len(self.inputs), "input")
            raise UsageError(f"--input-shape was given too often: the model has {inputs}")
        if not self.outputs:
            raise Refused("the model has no output; --stacks-only writes its recurrent stacks")

    def _failure_lines(self) -> list[str]:
        lines = [f"{counted(len(self.failures), 'layer')} cannot be converted:"]
        lines += [
            f"  {layer}: {str(cause) or 'this kind of layer is not supported'}"
            for layer, cause in self.failures.items()
        ]
        if any(isinstance(cause, ShapeError) for cause in self.failures.values()):
            if self.options.input_shapes:
                lines.append("Check --input-shape: it gives every axis, the batch included.")
            elif any(None in x.shape[1:] for x in self.inputs):
                lines.append("If a layer needs the size of a free axis (?), give --input-shape.")
        return [*lines, "Pass --stacks-only to write the recurrent stacks alone."]


def bare_stacks(source: Checkpoint, options: Options) -> Builder:
    """A model with one time-major input and one output for each of the source's stacks."""
    builder, stacks = Builder(source, options), source.stacks
    for index, stack in enumerate(stacks):
        prefix, suffix = (f"{stack.name}/", f"_{index}") if stacks[1:] else ("", "")
        dims: Dims = [f"time{suffix}", f"batch{suffix}", stack.shape.input_size]
        x = builder.add_input(f"{prefix}input", dims)
        result = builder.layer(stack.name, stack.cell, builder.stack, stack, x)
        if result is not MISSING:
            builder.output(f"{prefix}output", result.y)
    return builder


def widest_float(source: Checkpoint, options: Options) -> DType:
    """--dtype, or else the type that holds all of the source's weights."""
    return options.dtype or common_dtype(_float_types(source))


def dtype_notes(source: Checkpoint, options: Options, dtype: DType) -> list[Note]:
    """What it means for the source's weights that a graph holds them all in one type."""
    old = {options.dtype} if options.dtype else _float_types(source)
    if rounded := sorted(each.name for each in old if not holds(dtype, each)):
        message = f"{options.to} runs recurrent layers in nothing wider than {dtype.name}"
        return [Note("caution", "", f"{message}: {rounded[0]} is rounded to {dtype.name}")]
    widened = " and ".join(sorted(each.name for each in old - {dtype}))
    return [Note("changed", "", f"{widened} widened to {dtype.name}")] if widened else []


def _float_types(source: Checkpoint) -> set[DType]:
    others = {tensor.dtype for tensor in source.tensors.values() if is_float(tensor.dtype)}
    return others | {stack.dtype for stack in source.stacks} or {FLOAT32}
