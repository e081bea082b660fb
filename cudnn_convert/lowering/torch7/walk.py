"""Follows a model's modules as `forward` would, with ONNX values in place of tensors.

A table of time steps is held as one value with time first, so its length stays free.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import Refused
from cudnn_convert.formats.onnx import shaping
from cudnn_convert.formats.onnx.graph import INT64, Misfit, Unsupported, Value
from cudnn_convert.formats.torch7 import wiring
from cudnn_convert.formats.torch7.cudnn_layers import Context, check_settings
from cudnn_convert.formats.torch7.document import document_of, stacks_by_module
from cudnn_convert.formats.torch7.objects import Instance
from cudnn_convert.formats.torch7.sites import site_of
from cudnn_convert.lowering import layers, loops
from cudnn_convert.lowering.builder import MISSING, Builder
from cudnn_convert.notes import Note
from cudnn_convert.options import Options
from cudnn_convert.rnn.stack import Stack

Lowering: TypeAlias = Callable[["Walk", Instance, Any], Any]

_VIEWS = ("nn.View", "nn.Reshape", "nn.Squeeze", "nn.Unsqueeze", "nn.Contiguous", "nn.Replicate")
_MINDING_AXES = (
    *(name for name in _VIEWS if name != "nn.Contiguous"),
    *("nn.Transpose", "nn.Select", "nn.Narrow", "nn.SplitTable", "nn.Bottle", "nn.Collapse"),
    *("nn.Sum", "nn.Mean", "nn.Max", "nn.Min"),
)
"""These may give something else when all steps come as one batch, so they run in a Scan."""
_TAKING_IDS = ("nn.LookupTable", "nn.LookupTableMaskZero", "nn.OneHot")
_REARRANGING = ("Reshape", "Transpose", "Gather", "Slice", "Squeeze", "Unsqueeze", "Pad")
_INNER_FIELDS = {"nn.LanguageModel": "net", "nn.TemporalAdapter": "net"}


class Zipped(list[Any]):
    """A table of steps, each of which is a table: held as a table of whole sequences."""


@dataclass(frozen=True)
class Loop:
    """Inside nn.Sequencer all steps run at once, as one large batch."""

    sizes: list[shaping.Size]
    """Time and, unless the steps are lone samples, batch."""

    def fold(self, x: Value) -> Value:
        return shaping.regroup(x, 0, 2) if len(self.sizes) == 2 else x

    def unfold(self, x: Value) -> Value:
        return shaping.reshape(x, [*self.sizes, *shaping.sizes(x)[1:]])


class _Stopped(Exception):
    """A layer failed, and the builder has recorded why."""


def mapped(function: Callable[[Value], Value], x: Any) -> Any:
    return type(x)(mapped(function, part) for part in x) if isinstance(x, list) else function(x)


def _refilled(nest: Any, values: list[Value]) -> Any:
    remaining = iter(values)
    return mapped(lambda _: next(remaining), nest)


def as_tensor(x: Any) -> Value:
    if not isinstance(x, Value):
        raise Misfit("it takes a tensor, not a table")
    return x


def is_blank(x: Value, axes: Sequence[int]) -> Value:
    """Where all elements along these axes are zero, which is how Torch7 marks padding."""
    largest = x.cast(x.graph.dtype).op("Abs")
    return (layers.reduce(largest, "Max", axes) if axes else largest).op("Equal", 0.0)


class Walk:
    def __init__(
        self,
        source: Checkpoint,
        options: Options,
        table: Mapping[str, Lowering],
        strict: bool = False,
    ) -> None:
        self.builder, self.table = Builder(source, options), table
        self.strict = strict
        """Whether layers insist on a batch."""
        self.document, self.stacks = document_of(source), stacks_by_module(source)
        self.progress = 0
        """How many modules have been lowered."""
        self.loop: Loop | None = None
        self.resized: dict[Instance, Callable[[Value], Value]] = {}
        """What the nn.View modules do whose container resizes them at each call."""
        self.ids: list[Value] = []
        self._depth = 0
        self._overwritten: dict[Value, Value | None] = {}
        self._memory: dict[Value, list[Value]] = {}

    def within(self, module: Instance) -> Iterator[Instance]:
        """The module and all that it calls, short of the insides of stacks."""
        pending, seen = [module], {module}
        while pending:
            yield (module := pending.pop())
            if module in self.stacks or module in self.document.recurrent.faults:
                continue
            inner = [*module.children(), module.get(_INNER_FIELDS.get(module.name, "module"))]
            if module.name == "nn.gModule":
                inner = [data.get("module") for data in wiring.graph_nodes(module)]
            for child in reversed(inner):
                if isinstance(child, Instance) and child not in seen:
                    seen.add(child)
                    pending.append(child)

    def list_unsupported(self, model: Instance) -> None:
        """Names them all at once, whatever the input is."""
        for module in self.within(model):
            self.builder.layer(self._name(module), module.name, self._function, module)

    def run(self, model: Instance, nest: Any, ranks: Sequence[int], ids: frozenset[int]) -> None:
        builder, several = self.builder, isinstance(nest, list)

        def new_input(_: object) -> Value:
            index = len(builder.inputs)
            name = f"input{index + 1}" if several else "input"
            return builder.input(name, [None] * ranks[index], INT64 if index in ids else None)

        def whole(x: Any) -> None:
            y = self.each_step(model, x) if self._is_stepwise(model) else self.apply(model, x)
            outputs = wiring.flattened(self.current(y))
            for index, value in enumerate(outputs, 1):
                builder.output(f"output{index}" if len(outputs) > 1 else "output", value)

        builder.layer(self._name(model), model.name, whole, mapped(new_input, nest))

    def id_inputs(self) -> frozenset[int]:
        """The inputs that reach a lookup with nothing but rearranging on the way."""
        nodes = self.builder.nodes
        sources = {n.output[0]: n.input[0] for n in nodes if n.op_type in _REARRANGING}
        names = set()
        for name in (value.name for value in self.ids):
            while name in sources:
                name = sources[name]
            names.add(name)
        return frozenset(i for i, value in enumerate(self.builder.inputs) if value.name in names)

    def apply(self, module: Instance, x: Any) -> Any:
        self._depth += 1
        y = self.builder.layer(self._name(module), module.name, self._lower, module, x)
        self._depth -= 1
        if y is MISSING:
            raise _Stopped
        self.progress += 1
        return y

    def each_step(self, module: Instance, x: Any) -> Any:
        """What nn.Sequencer does."""
        if self.loop:
            raise Unsupported("a loop over steps inside another")
        first = as_tensor(wiring.flattened(x)[0])
        inner = list(self.within(module))
        names = {layer.name for layer in inner}
        lone = first.rank == 2 and names.isdisjoint(_TAKING_IDS)
        if first.rank < 2 or (lone and self.strict):
            raise Misfit(f"its input {first} is no batch of sequences")
        step = [*x] if isinstance(x, list) else x
        if names.isdisjoint(_MINDING_AXES) or any(layer in self.stacks for layer in inner):
            loop = self.loop = Loop(shaping.sizes(first)[: 2 - lone])
            y = mapped(loop.unfold, self.current(self.apply(module, mapped(loop.fold, step))))
            self.loop = None
        else:
            y = self._scanned(module, step)
        return Zipped(y) if isinstance(y, list) else y

    def _scanned(self, module: Instance, x: Any) -> Any:
        nests = []

        def step(_: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
            nests.append(self.current(self.apply(module, _refilled(x, items))))
            return [], wiring.flattened(nests[0])

        outputs = loops.scan(step, [], wiring.flattened(x))[1]
        return _refilled(nests[0], outputs)

    def axis(self, x: Value, dimension: int, sample_axes: int | None = None, extra: int = 0) -> int:
        """From 0. Torch7 counts from 1, and within a sample if it is told a sample's axes."""
        axis = dimension + x.rank + extra if dimension < 0 else dimension - 1
        if dimension > 0 and sample_axes is not None and x.rank == sample_axes + 1:
            axis += 1
        if not 0 <= axis < x.rank + extra:
            raise Misfit(f"its input {x} has no dimension {dimension}")
        if self.loop and (axis == 0 or (len(self.loop.sizes) == 1 and sample_axes is None)):
            raise Unsupported("inside nn.Sequencer, it works across the batch or without one")
        return axis

    def batched(self, x: Any, rank: int, function: Callable[[Value], Value]) -> Value:
        """For a layer that takes a batch of this rank, or one sample of it."""
        x = self.real(x)
        if x.rank == rank - 1 and not self.strict and not self.loop:
            return shaping.squeeze(function(shaping.unsqueeze(x, 0)), 0)
        if x.rank != rank:
            raise Misfit(f"it takes a batch of {rank} axes, not {x}")
        return function(x)

    def real(self, x: Any) -> Value:
        return as_tensor(x).cast(self.builder.dtype)

    def note_memory(self, module: Instance) -> None:
        message = "it carried its state from call to call; the ONNX model starts from zeros"
        self.builder.notes.append(Note("caution", self._name(module), message))

    def _name(self, module: Instance) -> str:
        return self.document.survey.name(module) or "model"

    def _function(self, module: Instance) -> Lowering:
        if module in self.document.recurrent.faults:
            fault = self.document.recurrent.faults[module]
            raise Unsupported(fault.replace(self.document.survey.label(module), "it", 1))
        if module in self.stacks:
            if site_of(self.stacks[module]).mask == "given":
                raise Unsupported("it takes a mask through setZeroMask, which is no input")
            return lambda walk, module, x: walk._stack(walk.stacks[module], x)
        if wiring.has_own_code(module) and module.name != "nn.Copy":
            raise Unsupported("it carries Lua code of its own")
        if module.flag("stochastic_inference"):
            raise Unsupported("it is random at inference too")
        if module.name not in self.table:
            raise Unsupported
        if module.name.startswith("cudnn."):
            try:
                check_settings(module, Context(self.document.survey, self.builder.notes))
            except Refused as cause:
                raise Unsupported(f"it {cause}") from None
        return self.table[module.name]

    def _lower(self, module: Instance, x: Any) -> Any:
        too_many = self.progress > 1000 + 100 * len(self.document.survey.instances)
        if self._depth > wiring.MAX_NESTING or too_many:
            raise Unsupported("its containers are nested too deeply, or contain themselves")
        x = self.current(x)
        try:
            y = self._function(module)(self, module, x)
        except wiring.Misfit as cause:
            raise Misfit(str(cause)) from None
        if module.name in wiring.WIRING or not isinstance(y, Value):
            return y
        return self._in_memory(module, wiring.flattened(x)[0], replace(y))

    def _in_memory(self, module: Instance, x: Value, y: Value) -> Value:
        """A layer that works in place also changes what other branches get."""
        if module.name in _VIEWS:
            self._memory[y] = self._memory.setdefault(x, [x])
            self._memory[y].append(y)
        elif module.flag("inplace") and not wiring.is_inert_dropout(module):
            self._overwritten |= dict.fromkeys(self._memory.pop(x, ())) | {x: y}
        elif module.flag("inplace"):
            return x
        return y

    def current(self, x: Any) -> Any:
        def latest(value: Value) -> Value:
            while value in self._overwritten:
                if (later := self._overwritten[value]) is None:
                    raise Unsupported("its input was changed in place, through a view")
                value = later
            return value

        wiring.flattened(x)  # bounds the size of the nest
        return mapped(latest, x)

    def _is_stepwise(self, model: Instance) -> bool:
        """Whether the caller was to loop: a cell takes one step, and no nn.Sequencer is there."""
        modules = list(self.within(model))
        cells = any(site_of(self.stacks[m]).stepwise for m in modules if m in self.stacks)
        if not cells or any(module.name == "nn.Sequencer" for module in modules):
            return False
        message = "it took one step a call; the ONNX model takes all steps, with time first"
        self.builder.notes.append(Note("changed", self._name(model), message))
        return True

    def _stack(self, stack: Stack, x: Any) -> Any:
        site, builder, loop = site_of(stack), self.builder, self.loop
        h, c = (
            [builder.weight(s.slice(i, i + 1).reshape(*s.shape[1:])) for i in range(s.shape[0])]
            if s
            else []
            for s in (site.initial_h, site.initial_c)
        )
        if isinstance(x, list) and site.sequencer:
            x = steps_of(x)
        elif isinstance(x, list):  # {h0, x} or {c0, h0, x}
            if stack.layout == "cudnn" or not 2 <= len(x) <= 2 + (stack.cell == "lstm"):
                raise Misfit("it takes a tensor, not this table")
            *states, x = map(self.real, x)
            if any(state.rank != 2 for state in states):
                raise Misfit("an initial state is (batch, size)")
            h, c = states[-1:], states[:-1]
        x = self.real(x)
        if site.stepwise and loop is None:
            raise Unsupported("it is called step by step, but not by an nn.Sequencer")
        if loop and not site.stepwise and not site.batch_first:
            raise Unsupported("inside nn.Sequencer, it takes the batch for a sequence")
        x = loop.unfold(x) if loop and site.stepwise else x
        lone = x.rank == 2 and bool(site.stepwise or site.sequencer) and not self.strict
        x = shaping.unsqueeze(x, 1) if lone else x
        spare = [None] * len(stack.layers) * stack.shape.directions
        y = builder.stack(
            stack,
            x,
            batch_first=site.batch_first,
            initial_h=[*h, *spare][: len(spare)],
            initial_c=[*c, *spare][: len(spare)],
            reset=is_blank(x, [-1]) if site.mask else None,
        ).y
        y = shaping.squeeze(y, 1) if lone else y
        if site.remembers:
            self.note_memory(site.module)
        if site.halves:
            size = stack.shape.state_size
            return [shaping.cut(y, -1, None, size), shaping.cut(y, -1, size)]
        return loop.fold(y) if loop and site.stepwise else y


def steps_of(x: Any) -> Any:
    """A table of steps in the form in which we hold one."""
    if isinstance(x, Value | Zipped):
        return x
    return shaping.concat([shaping.unsqueeze(as_tensor(step), 0) for step in wiring.as_list(x)], 0)
