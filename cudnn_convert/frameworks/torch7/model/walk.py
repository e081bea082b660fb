"""Follows a model's modules as `forward` would, with the graph's values in place of tensors.

A table of time steps is held as one value with time first, so its length stays free.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cudnn_convert.checkpoint.builder import MISSING, Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.model.memory import Memory
from cudnn_convert.frameworks.torch7.model.uncertain_axes import UncertainAxes
from cudnn_convert.frameworks.torch7.read.classes import (
    STEP_CELLS,
    has_own_code,
    overwrites_its_input,
    shares_its_input,
)
from cudnn_convert.frameworks.torch7.read.containers import (
    MAX_NESTING,
    ROUTES,
    WrongInput,
    descendants,
    flattened,
    graph_nodes,
)
from cudnn_convert.frameworks.torch7.read.cudnn_differences import altered_setting
from cudnn_convert.frameworks.torch7.read.stack_site import Torch7Site, site_of
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import Primitive, ShapeError, Unsupported, Value

Converter: TypeAlias = Callable[["ModuleWalk", LuaInstance, Any], Any]

_REARRANGING = ("Reshape", "Transpose", "Gather", "Slice", "Squeeze", "Unsqueeze", "Pad")
_WITH_NET_FIELD = ("nn.LanguageModel", "nn.TemporalAdapter")
STACK = "a stack"
"""The key of the table's function for all modules that make one."""


class Zipped(list[Any]):
    """A table of steps, each of which is a table: held as a table of whole sequences."""


@dataclass(frozen=True)
class StepBatch:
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
    """Applies the function to each value in a nest of tables."""
    return type(x)(mapped(function, part) for part in x) if isinstance(x, list) else function(x)


def as_tensor(x: Any) -> Value:
    if not isinstance(x, Value):
        raise ShapeError("it takes a tensor, not a table")
    return x


def sample_axes(module: LuaInstance, key: str = "nInputDims") -> int | None:
    """How many axes a sample has, if the module was told."""
    return module.integer(key, least=0) if module.flag(key) else None


def is_padding(x: Value, axes: Sequence[int]) -> Value:
    """Where all elements along these axes are zero, which is how Torch7 marks padding."""
    largest = x.cast(x.graph.dtype).op("Abs")
    return (functional.reduce(largest, "Max", axes) if axes else largest).op("Equal", 0.0)


class ModuleWalk:
    def __init__(
        self,
        source: Checkpoint,
        options: Options,
        table: Mapping[str, Converter],
        needs_batch: bool = False,
    ) -> None:
        self.builder, self.table = Builder(source, options), table
        self.needs_batch = needs_batch
        """Whether layers insist on a batch."""
        self.document = source.parsed(Torch7File)
        # The checkpoint's stacks have the type that was asked for, unlike the document's.
        self.stacks = {s.sites.module: s for s in source.stacks if isinstance(s.sites, Torch7Site)}
        self.loop: StepBatch | None = None
        self.repeating = 0
        """How many loops are around the current module, whether as one batch or step by step."""
        self.remembering = False
        """Whether the loop around the current module keeps its cells' states between calls."""
        self.memory = Memory()
        self.axes = UncertainAxes(self.document)
        self.resized: dict[LuaInstance, Callable[[Value], Value]] = {}
        """What the nn.View modules do whose container resizes them at each call."""
        self.ids: list[Value] = []
        self.scanned: dict[str, str] = {}
        """The sequence from which each step inside a loop comes, by name."""
        self._depth = 0

    @property
    def allows_lone_sample(self) -> bool:
        return not self.needs_batch and not self.loop

    def within(self, module: LuaInstance, closed: Container[str] = ()) -> Iterator[LuaInstance]:
        """The module and all that it calls, short of the insides of stacks and `closed` classes."""

        def called(outer: LuaInstance) -> list[LuaInstance]:
            if outer in self.stacks or outer.name in closed or self._refusal(outer):
                return []
            inner = [
                *outer.children(),
                outer.get("net" if outer.name in _WITH_NET_FIELD else "module"),
            ]
            if outer.name == "nn.gModule":
                inner = [node.module for node in graph_nodes(outer)]
            # Copies for other GPUs or steps are not called.
            return [m for m in inner if isinstance(m, LuaInstance) and self.document.is_visible(m)]

        return descendants(module, called)

    def list_unsupported(self, model: LuaInstance) -> None:
        """Names them all at once, whatever the input is."""
        for module in self.within(model):
            self.builder.layer(self.document.name(module), module.name, self._function, module)

    def id_inputs(self) -> frozenset[int]:
        """The inputs that reach a lookup with nothing but rearranging on the way."""
        moves = [
            n for n in self.builder.nodes if isinstance(n, Primitive) and n.kind in _REARRANGING
        ]
        sources = {node.outputs[0].name: next(node.used_values()).name for node in moves}
        sources |= self.scanned
        names = set()
        for name in (value.name for value in self.ids):
            while name in sources:
                name = sources[name]
            names.add(name)
        return frozenset(i for i, value in enumerate(self.builder.inputs) if value.name in names)

    def apply(self, module: LuaInstance, x: Any) -> Any:
        self._depth += 1
        y = self.builder.layer(self.document.name(module), module.name, self._convert, module, x)
        self._depth -= 1
        if y is MISSING:
            raise _Stopped
        return y

    def axis(self, x: Value, dimension: int, sample_axes: int | None = None, extra: int = 0) -> int:
        """From 0. Torch7 counts from 1, and within a sample if it is told a sample's axes."""
        axis = dimension + x.rank + extra if dimension < 0 else dimension - 1
        if dimension > 0 and sample_axes is not None and x.rank == sample_axes + 1:
            axis += 1
        elif 0 < dimension < x.rank + extra:  # without its first axis, the input has one too
            self.axes.counted_from_front(x)
        if not 0 <= axis < x.rank + extra:
            raise ShapeError(f"its input {x} has no dimension {dimension}")
        if self.loop and (axis == 0 or (len(self.loop.sizes) == 1 and sample_axes is None)):
            raise Unsupported("inside nn.Sequencer, it works across the batch or without one")
        return axis

    def batched(self, x: Any, rank: int, function: Callable[[Value], Value]) -> Value:
        """For a layer that takes a batch of this rank, or one sample of it."""
        x = self.as_float(x)
        if x.rank == rank - 1 and self.allows_lone_sample:
            return shaping.squeeze(function(shaping.unsqueeze(x, 0)), 0)
        if x.rank != rank:
            raise ShapeError(f"it takes a batch of {rank} axes, not {x}")
        return function(x)

    def as_float(self, x: Any) -> Value:
        return as_tensor(x).cast(self.builder.dtype)

    def check_may_remember(self) -> None:
        """For a module that starts each call from the final state of the call before."""
        if self.repeating:
            raise Unsupported("it carries its state from one step of an outer loop to the next")

    def _refusal(self, module: LuaInstance) -> str | None:
        """Why it makes no stack, unless the modules of its step can be converted instead."""
        has_step = module.name in self.table and module.children()
        return None if has_step else self.document.recurrent.refusals.get(module)

    def _function(self, module: LuaInstance) -> Converter:
        if cause := self._refusal(module):
            raise Unsupported(cause.replace(self.document.object_map.label(module), "it", 1))
        if module in self.stacks:
            if site_of(self.stacks[module]).mask == "given":
                raise Unsupported("it takes a mask through setZeroMask, which is no input")
            return self.table[STACK]
        if has_own_code(module) and module.name != "nn.Copy":
            raise Unsupported("it carries Lua code of its own")
        if module.flag("stochastic_inference"):
            raise Unsupported("it is random at inference too")
        if module.name not in self.table:
            raise Unsupported
        if module.is_cudnn and (cause := altered_setting(module)):
            raise Unsupported(f"it {cause}")
        return self.table[module.name]

    def _convert(self, module: LuaInstance, x: Any) -> Any:
        most_calls = 1000 + 100 * len(self.document.object_map.instances)
        if self._depth > MAX_NESTING or self.builder.converted_layers > most_calls:
            raise Unsupported("its containers are nested too deeply, or contain themselves")
        x = self.current(x)
        try:
            with self.axes.inside(module, x) as outputs:
                y = self._function(module)(self, module, x)
                outputs.append(y)
        except WrongInput as cause:
            raise ShapeError(str(cause)) from None
        if module.name in ROUTES and module not in self.stacks:
            return y
        return self._in_memory(module, x, y)

    def _in_memory(self, module: LuaInstance, x: Any, y: Any) -> Any:
        """Gives the output an identity of its own, and records whose memory it lies in."""
        if module.name == "nn.SplitTable":
            return y
        memory, output = self.memory, mapped(self.builder.alias, y)
        values = flattened(output)
        if module.name == "nn.Replicate" and module.integer("nfeatures") > 1:
            memory.repeated.update(values)
        if overwrites_its_input(module):
            if flattened(x)[0] in memory.repeated and module.name != "nn.ReLU":
                raise Unsupported("it overwrites each element once for every copy of nn.Replicate")
            memory.overwrite(flattened(x)[0], values[0])
        elif shares_its_input(module) or module.name == "nn.Bottle":
            bases = flattened(y if module.name == "nn.Bottle" else x)
            for value, base in zip(values, bases, strict=False):
                memory.view(value, base)
        memory.called(module, values)
        if self.is_cell(module):
            memory.states.update(values)
        return output

    def is_cell(self, module: LuaInstance) -> bool:
        """Whether it takes one step a call."""
        stack = self.stacks.get(module)
        return site_of(stack).stepwise if stack else module.name in STEP_CELLS

    def current(self, x: Any) -> Any:
        """The values as a layer that reads them now finds them."""
        flattened(x)  # bounds the size of the nest
        return mapped(self.memory.latest, x)
