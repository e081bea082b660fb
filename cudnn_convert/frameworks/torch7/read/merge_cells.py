"""Merges cells into one stack where containers make layers or directions of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Table
from cudnn_convert.frameworks.torch7.read.classes import DECORATORS, has_own_code, is_inert_dropout
from cudnn_convert.frameworks.torch7.read.cpu_cells import one_cell_state, remembers
from cudnn_convert.frameworks.torch7.read.stack_site import site_of, with_site
from cudnn_convert.rnn.stack import Stack

Lookup = Callable[[LuaInstance], Stack | None]
"""The stack that a child computes, if it has no other use."""


def merged_stack(container: LuaInstance, stack_of: Lookup) -> Stack | None:
    """The one stack that the container computes, or None. Its site is still a child's."""
    name = container.name
    if name not in (*DECORATORS, "nn.Sequencer", "nn.ConcatTable", "nn.Concat", "nn.Sequential"):
        return None
    modules = container.children()
    if any(map(has_own_code, modules)):
        return None
    stacks = [stack_of(module) for module in modules]
    if name == "nn.Sequential":
        return _sequence(modules, stacks)
    if name == "nn.ConcatTable":
        return _directions(stacks, halves=True)
    if name == "nn.Concat":
        return _directions(stacks, halves=False) if container.get("dimension") == 3 else None
    inner = stacks[0] if len(stacks) == 1 else None
    if inner is None or name != "nn.Sequencer":
        return inner
    if not site_of(inner).stepwise:
        return None
    return with_site(inner, stepwise=False, sequencer=container, remembers=remembers(container))


def _sequence(modules: list[LuaInstance], stacks: list[Stack | None]) -> Stack | None:
    """Layers in a row, perhaps between two reversals or transposes; or a stack and its join."""
    if len(modules) == 2 and stacks[0] and site_of(stacks[0]).halves:
        return with_site(stacks[0], halves=False) if _joins_features(modules[1]) else None
    if len(modules) == 2 and stacks[1] and modules[0].name == "nn.ConcatTable" and not stacks[0]:
        return _with_constant_state(stacks[1], modules[0].children())
    if len(modules) < 3 or stacks[0] or stacks[-1]:
        return _layers(modules, stacks)
    ends, inner = (modules[0], modules[-1]), _layers(modules[1:-1], stacks[1:-1])
    if inner is None or (site := site_of(inner)).stepwise or site.halves:
        return None
    if all(_reverses(end, site.batch_first) for end in ends):
        turned = replace(inner, go_backwards=not inner.go_backwards)
        return with_site(turned, takes_table=ends[0].name == "nn.ReverseTable")
    if all(map(_swaps_time_and_batch, ends)) and inner.layout == "gemm":
        return with_site(inner, batch_first=not site.batch_first, sequencer=None)
    return None


def _layers(modules: list[LuaInstance], stacks: list[Stack | None]) -> Stack | None:
    """Stacks of one kind in a row, with nothing but dropout between them."""
    first = stacks[0] if stacks else None
    if first is None or stacks[-1] is None:
        return None
    if len(stacks) == 1:
        return first
    layers = [stack for stack in stacks if stack]
    between = [module for module, stack in zip(modules, stacks, strict=True) if not stack]
    site = site_of(first)
    if not all(map(is_inert_dropout, between)) or site.mask or site.halves:
        return None
    for stack in layers:
        fits = stack is first or stack.shape.input_size == first.shape.output_size
        if not fits or not _alike(first, stack) or stack.go_backwards != first.go_backwards:
            return None
    cells = tuple(layer for stack in layers for layer in stack.layers)
    merged = replace(first, layers=cells, shape=replace(first.shape, num_layers=len(cells)))
    dropout = max([site.dropout, *(module.number("p") for module in between)])
    return with_site(merged, dropout=dropout, **_last_states(layers))


def _directions(stacks: list[Stack | None], halves: bool) -> Stack | None:
    ahead, behind = stacks if len(stacks) == 2 else (None, None)
    if not ahead or not behind or not _alike(ahead, behind) or ahead.shape != behind.shape:
        return None
    if ahead.go_backwards == behind.go_backwards or ahead.cell_count > 1:
        return None
    layers = ((*ahead.layers[0], *behind.layers[0]),)
    both = replace(ahead, layers=layers, shape=replace(ahead.shape, bidirectional=True))
    takes_table = site_of(ahead).takes_table or site_of(behind).takes_table
    return with_site(both, halves=halves, takes_table=takes_table, **_last_states([ahead, behind]))


def _last_states(stacks: list[Stack]) -> dict[str, Tensor | None]:
    """Those of the stacks' last call, for the one stack that they make. Zeros fill any gap."""

    def joined(states: list[Tensor | None]) -> Tensor | None:
        known = [state for state in states if state]
        if len({(state.dtype, state.shape[1:]) for state in known}) != 1:
            return None
        dtype, shape = known[0].dtype, known[0].shape[1:]
        zeros = (Tensor.full((stack.cell_count, *shape), 0.0, dtype) for stack in stacks)
        return concatenate([state or zero for state, zero in zip(states, zeros, strict=True)])

    sites = list(map(site_of, stacks))
    return {
        "last_h": joined([site.last_h for site in sites]),
        "last_c": joined([site.last_c for site in sites]),
    }


def _alike(first: Stack, second: Stack) -> bool:
    def traits(stack: Stack) -> tuple[object, ...]:
        site = site_of(stack)
        return (
            replace(stack.shape, input_size=0, num_layers=0),
            (stack.variant, stack.dtype, stack.layout, stack.has_peepholes),
            (site.batch_first, site.stepwise, site.halves, site.mask, site.remembers),
            site.has_state,
        )

    plain = first.layout == "gemm" and not site_of(first).has_state
    return plain and traits(first) == traits(second)


def _with_constant_state(stack: Stack, parts: list[LuaInstance]) -> Stack | None:
    """nn.SeqLSTM behind the table {c0, h0, x} of two constants and the input."""
    names = [part.name for part in parts]
    if names != ["nn.Constant", "nn.Constant", "nn.Identity"] or any(map(has_own_code, parts)):
        return None
    if site_of(stack).module.name != "nn.SeqLSTM" or any(p.get("nInputDim") for p in parts):
        return None
    c, h = (one_cell_state(part.tensor("value", 2)) for part in parts[:2])
    return with_site(stack, initial_h=h, initial_c=c, remembers=False)


def _joins_features(module: LuaInstance) -> bool:
    axis = module.get("dimension"), module.get("nInputDims")
    return module.name == "nn.JoinTable" and axis in ((3, None), (3, 3), (2, 2), (-1, None))


def _reverses(module: LuaInstance, batch_first: bool) -> bool:
    if module.name == "nn.SeqReverseSequence":
        return bool(module.get("dim") == (2 if batch_first else 1))
    return module.name in ("nn.ReverseTable", "nn.ReverseSequence") and not batch_first


def _swaps_time_and_batch(module: LuaInstance) -> bool:
    swaps = [swap.sequence() for swap in module.entries("permutations") if isinstance(swap, Table)]
    is_plain = module.name == "nn.Transpose" and not module.get("numInputDims")
    return is_plain and swaps in ([[1, 2]], [[2, 1]])
