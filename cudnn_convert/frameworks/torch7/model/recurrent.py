"""The loops over steps, and the cells in them.

A loop runs all steps at once, as one large batch, wherever its layers cannot tell the difference.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.model.walk import (
    ModuleWalk,
    StepBatch,
    Zipped,
    as_tensor,
    is_padding,
    mapped,
)
from cudnn_convert.frameworks.torch7.read.classes import LOOKUP_TABLES, STEP_CELLS
from cudnn_convert.frameworks.torch7.read.containers import as_list, flattened, unchained
from cudnn_convert.frameworks.torch7.read.cpu_cells import (
    remembers,
    start_state,
    state_shape,
    step_of,
)
from cudnn_convert.frameworks.torch7.read.cudnn_cells import refuse_packed
from cudnn_convert.frameworks.torch7.read.stack_site import by_cell, site_of
from cudnn_convert.graph import loops, shaping
from cudnn_convert.graph.nodes import BOOL, ShapeError, Unsupported, Value
from cudnn_convert.rnn.stack import Stack

LOOPS = ("nn.Sequencer", "nn.Repeater")
_DEPENDING_ON_AXES = (
    *("nn.View", "nn.Reshape", "nn.Squeeze", "nn.Unsqueeze", "nn.Replicate", "nn.Collapse"),
    *("nn.Convert", "nn.Transpose", "nn.Select", "nn.Narrow", "nn.SplitTable", "nn.Bottle"),
    *("nn.Sum", "nn.Mean", "nn.Max", "nn.Min", *LOOPS),
)
"""These may give something else when all steps come as one batch, so they run step by step."""
_TAKING_IDS = (*LOOKUP_TABLES, "nn.OneHot", "OneHot")


def steps_of(walk: ModuleWalk, x: Any) -> Any:
    """A table of steps in the form in which we hold one."""
    if isinstance(x, Value | Zipped):
        return x
    steps = [as_tensor(step) for step in as_list(x)]
    whole = shaping.concat([shaping.unsqueeze(step, 0) for step in steps], 0)
    for step in steps:
        walk.memory.part(step, whole)
    return whole


def _in_one_step(walk: ModuleWalk, modules: list[LuaInstance]) -> list[LuaInstance]:
    """All that these call, short of the insides of cells and of other loops."""
    return [inner for m in modules for inner in walk.within(m, (*LOOPS, *STEP_CELLS))]


def has_cells(walk: ModuleWalk, modules: list[LuaInstance]) -> bool:
    """Whether they carry a state from one call to the next."""
    return any(walk.is_cell(module) for module in _in_one_step(walk, modules))


def _depends_on_axes(walk: ModuleWalk, modules: list[LuaInstance]) -> bool:
    return any(
        not walk.is_cell(module) and (module in walk.stacks or module.name in _DEPENDING_ON_AXES)
        for module in _in_one_step(walk, modules)
    )


def _are_lone(walk: ModuleWalk, modules: list[LuaInstance], x: Any) -> bool:
    """Whether the steps are samples without a batch axis."""
    first = as_tensor(flattened(x)[0])
    names = {inner.name for module in modules for inner in walk.within(module)}
    return first.rank == 2 and names.isdisjoint(_TAKING_IDS)


def each_step(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    """What nn.Sequencer does."""
    if walk.loop:
        raise Unsupported("it loops over steps inside another loop that has a recurrent cell")
    first = as_tensor(flattened(x)[0])
    if first.rank < 2 or (walk.needs_batch and _are_lone(walk, [module], x)):
        raise ShapeError(f"its input {first} is no batch of sequences")
    runs = [unchained(module, walk.stacks)]
    if _depends_on_axes(walk, runs[0]):
        runs = [[*run] for _, run in itertools.groupby(runs[0], lambda m: has_cells(walk, [m]))]
    y, outer_states = [*x] if isinstance(x, list) else x, {*walk.memory.states}
    walk.repeating += 1
    for run in runs:
        if _depends_on_axes(walk, run) and not has_cells(walk, run):
            y = _step_by_step(walk, run, y)
        else:
            y = _as_one_batch(walk, run, y)
    walk.repeating -= 1
    walk.memory.states = outer_states
    return Zipped(y) if isinstance(y, list) else y


def _in_a_row(walk: ModuleWalk, modules: list[LuaInstance], x: Any) -> Any:
    for module in modules:
        x = walk.apply(module, x)
    return walk.current(x)


def _as_one_batch(walk: ModuleWalk, modules: list[LuaInstance], x: Any) -> Any:
    sizes = shaping.sizes(flattened(x)[0])
    loop = walk.loop = StepBatch(sizes[:1] if _are_lone(walk, modules, x) else sizes[:2])
    y = _in_a_row(walk, modules, mapped(lambda v: walk.memory.view(loop.fold(v), v), x))
    walk.loop = None
    return mapped(lambda v: walk.memory.view(loop.unfold(v), v), y)


def _scan(
    walk: ModuleWalk, step: Callable[[Any, list[Value]], Any], x: Any, states: list[Value]
) -> Any:
    """`step` maps one step of `x` and the states to outputs, of which the first are new states."""
    sequences, nests = flattened(x), []

    def body(before: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        for item, sequence in zip(items, sequences, strict=True):
            walk.memory.view(item, sequence)
            walk.scanned[item.name] = sequence.name
        nests.append(step(_refilled(x, items), before))
        outputs = flattened(nests[0])
        return outputs[: len(states)], outputs

    outputs = loops.scan(body, states, sequences, stateful=walk.remembering and bool(states))[1]
    for inner, outer in zip(flattened(nests[0]), outputs, strict=True):
        walk.memory.view(outer, inner)
    return _refilled(nests[0], outputs)


def _refilled(nest: Any, values: list[Value]) -> Any:
    remaining = iter(values)
    return mapped(lambda _: next(remaining), nest)


def _step_by_step(walk: ModuleWalk, modules: list[LuaInstance], x: Any) -> Any:
    return _scan(walk, lambda step, _: _in_a_row(walk, modules, step), x, [])


def sequencer(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    outer, walk.remembering = walk.remembering, remembers(module)
    if walk.remembering and has_cells(walk, [module.child()]):
        walk.check_may_remember()
    y = each_step(walk, module.child(), steps_of(walk, x))
    walk.remembering = outer
    return y


def repeater(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    count = module.integer("rho", least=1)
    steps = mapped(lambda v: shaping.expand(shaping.unsqueeze(v, 0), [count, *shaping.sizes(v)]), x)
    return each_step(walk, module.child(), steps)


def bi_sequencer_lm(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    """Step t is made from the steps before it and those after it, without its own."""
    if len(parts := module.children()) != 3:
        raise module.damaged("it has not two directions and a merge")
    x, halves = as_tensor(steps_of(walk, x)), []
    for direction, ends, pad in ((parts[0], (None, -1), (1, 0)), (parts[1], (1, None), (0, 1))):
        y = as_tensor(walk.apply(direction, shaping.cut(x, 0, *ends)))
        y = shaping.pad(y, [pad, *[(0, 0)] * (y.rank - 1)])
        halves.append(shaping.reshape(y, [*shaping.sizes(x)[:1], *shaping.sizes(y)[1:]]))
    return walk.apply(parts[2], halves)


def unknown_cell(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """A cell that makes no stack, as a loop over the modules of its step."""
    loop = walk.loop
    if loop is None:
        raise Unsupported("it is called step by step, but not by an nn.Sequencer")
    if any(start_state(module)):
        raise Unsupported("it is no known cell, and starts from a stored state")
    x, walk.loop = mapped(lambda v: walk.memory.view(loop.unfold(v), v), x), None
    if module.name == "nn.Recurrent":
        y = _with_first_step(walk, module, x)
    else:
        y = _from_zeros(walk, module, x, loop)
    walk.loop = loop
    return loop.fold(y)


def _from_zeros(walk: ModuleWalk, module: LuaInstance, x: Any, loop: StepBatch) -> Value:
    if not (sizes := state_shape(module)):
        raise Unsupported("its state is not one tensor")
    zeros = shaping.expand(walk.builder.literal(0.0), [*loop.sizes[1:], *sizes])
    count = 2 if module.name.endswith("LSTM") else 1

    def step(item: Any, states: list[Value]) -> list[Value]:
        y = _in_a_row(walk, [step_of(module)], [item, *states])
        return [as_tensor(state) for state in (as_list(y, 2) if count == 2 else [y])]

    return as_tensor(_scan(walk, step, x, [zeros] * count)[0])


def _with_first_step(walk: ModuleWalk, module: LuaInstance, x: Any) -> Value:
    """nn.Recurrent has another module for its first step."""
    initial = module.get("initialModule")
    if not isinstance(initial, LuaInstance):
        raise module.damaged("it has no initialModule")
    first = as_tensor(_in_a_row(walk, [initial], mapped(lambda v: shaping.select(v, 0, 0), x)))
    zeros, ones = (shaping.expand(first.like(fill), shaping.sizes(first)) for fill in (0, 1))

    def step(item: Any, states: list[Value]) -> list[Value]:
        state, has_started = states
        later = as_tensor(_in_a_row(walk, [step_of(module)], [item, state]))
        return [has_started.cast(BOOL).op("Where", later, first), has_started.op("Max", ones)]

    return as_tensor(_scan(walk, step, x, [zeros, zeros])[0])


def known_stack(walk: ModuleWalk, module: LuaInstance, x: Any) -> Any:
    stack = walk.stacks[module]
    site, loop = site_of(stack), walk.loop
    refuse_packed(module, walk.document.facts.about(stack.name))
    stateful = walk.remembering if site.stepwise else site.remembers
    takes_states = isinstance(x, list) and not site.sequencer
    x, h, c = _with_states(walk, stack, x)
    if stateful and takes_states and stack.cell == "lstm" and not c:
        raise Unsupported("it takes h as an input, but carries c from call to call")
    if site.stepwise and loop is None:
        raise Unsupported("it is called step by step, but not by an nn.Sequencer")
    if loop and not site.stepwise and not site.batch_first:
        raise Unsupported("inside nn.Sequencer, it takes the batch for a sequence")
    x = loop.unfold(x) if loop and site.stepwise else x
    lone = x.rank == 2 and bool(site.stepwise or site.sequencer) and not walk.needs_batch
    x = shaping.unsqueeze(x, 1) if lone else x
    spare = [None] * stack.cell_count
    if site.remembers and not site.stepwise:
        walk.check_may_remember()
    y = walk.builder.stack(
        stack,
        x,
        batch_first=site.batch_first,
        initial_h=[*h, *spare][: len(spare)],
        initial_c=[*c, *spare][: len(spare)],
        reset=is_padding(x, [-1]) if site.mask else None,
        dropout=site.dropout,
        stateful=stateful and not takes_states,
    ).y
    y = shaping.squeeze(y, 1) if lone else y
    if site.has_state:
        message = "its stored initial state is built in, and fixes the size of the batch"
        walk.builder.notes.append(Note("changed", stack.name, message))
    if site.halves:
        size = stack.shape.state_size
        return [shaping.cut(y, -1, None, size), shaping.cut(y, -1, size)]
    return loop.fold(y) if loop and site.stepwise else y


def _with_states(walk: ModuleWalk, stack: Stack, x: Any) -> tuple[Value, list[Value], list[Value]]:
    """The sequence, and the initial h and c: stored ones, or those of {h0, x} or {c0, h0, x}."""
    site = site_of(stack)
    weight = partial(walk.builder.weight, label="initial_state", trainable=False)
    if not isinstance(x, list) or site.sequencer:
        h, c = (list(map(weight, by_cell(state))) for state in (site.initial_h, site.initial_c))
        return walk.as_float(steps_of(walk, x)), h, c
    is_one_way = not stack.shape.bidirectional and not stack.go_backwards
    takes_states = stack.layout == "gemm" and is_one_way and not site.stepwise
    if not takes_states or not 2 <= len(x) <= 1 + stack.state_count:
        raise ShapeError("it takes a tensor, not this table")
    *states, sequence = map(walk.as_float, x)
    if any(state.rank != 2 for state in states):
        raise ShapeError("an initial state is (batch, size)")
    return sequence, states[-1:], states[:-1]
