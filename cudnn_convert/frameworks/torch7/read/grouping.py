"""Finds the containers that only wire cells into a larger stack: layers, directions, axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cudnn_convert.frameworks.torch7.file.objects import Instance, Table
from cudnn_convert.frameworks.torch7.read.cpu_cells import one_cell_state, remembers
from cudnn_convert.frameworks.torch7.read.sites import resited, site_of
from cudnn_convert.frameworks.torch7.read.wiring import TRANSPARENT, has_own_code, is_inert_dropout
from cudnn_convert.rnn.stack import Stack

Lookup = Callable[[Instance], Stack | None]
"""The stack that a child computes, if it has no other use."""


def grouped(container: Instance, stack_of: Lookup) -> Stack | None:
    """The one stack that the container computes, or None. Its site is still a child's."""
    name = container.name
    if name not in (*TRANSPARENT, "nn.Sequencer", "nn.ConcatTable", "nn.Concat", "nn.Sequential"):
        return None
    modules = container.children()
    if any(map(has_own_code, modules)):
        return None
    stacks = [stack_of(module) for module in modules]
    if name == "nn.Sequential":
        return _sequence(modules, stacks)
    if name in ("nn.ConcatTable", "nn.Concat"):
        halves = name == "nn.ConcatTable"
        return _directions(stacks, halves) if halves or container.get("dimension") == 3 else None
    inner = stacks[0] if len(stacks) == 1 else None
    if inner is None or name != "nn.Sequencer":
        return inner
    if not site_of(inner).stepwise:
        return None
    return resited(inner, stepwise=False, sequencer=container, remembers=remembers(container))


def _sequence(modules: list[Instance], stacks: list[Stack | None]) -> Stack | None:
    if len(modules) == 2 and stacks[0] and site_of(stacks[0]).halves:
        return resited(stacks[0], halves=False) if _joins_features(modules[1]) else None
    if len(modules) == 2 and stacks[1] and modules[0].name == "nn.ConcatTable" and not stacks[0]:
        return _started(stacks[1], modules[0].children())
    if len(modules) < 3 or stacks[0] or stacks[-1]:
        return _layers(modules, stacks)
    ends, inner = (modules[0], modules[-1]), _layers(modules[1:-1], stacks[1:-1])
    if inner is None or site_of(inner).stepwise:
        return None
    site = site_of(inner)
    if all(_reverses(end, site.batch_first) for end in ends) and not site.halves:
        turned = replace(inner, go_backwards=not inner.go_backwards)
        return resited(turned, tabular=ends[0].name == "nn.ReverseTable")
    if all(map(_swaps_time_and_batch, ends)) and not site.halves and inner.layout == "gemm":
        return resited(inner, batch_first=not site.batch_first, sequencer=None)
    return None


def _layers(modules: list[Instance], stacks: list[Stack | None]) -> Stack | None:
    """Like stacks in a row, with nothing but dropout between them."""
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
    return resited(merged, dropout=max([site.dropout, *(m.number("p") for m in between)]))


def _directions(stacks: list[Stack | None], halves: bool) -> Stack | None:
    ahead, behind = stacks if len(stacks) == 2 else (None, None)
    if not ahead or not behind or not _alike(ahead, behind) or ahead.shape != behind.shape:
        return None
    if ahead.go_backwards == behind.go_backwards or len([*ahead.cells()]) > 1:
        return None
    layers = ((*ahead.layers[0], *behind.layers[0]),)
    both = replace(ahead, layers=layers, shape=replace(ahead.shape, bidirectional=True))
    return resited(both, halves=halves, tabular=site_of(ahead).tabular or site_of(behind).tabular)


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


def _started(stack: Stack, parts: list[Instance]) -> Stack | None:
    """nn.SeqLSTM behind the table {c0, h0, x} of two constants and the input."""
    names = [part.name for part in parts]
    if names != ["nn.Constant", "nn.Constant", "nn.Identity"] or any(map(has_own_code, parts)):
        return None
    if site_of(stack).module.name != "nn.SeqLSTM" or any(p.get("nInputDim") for p in parts):
        return None
    c, h = (one_cell_state(part.tensor("value", 2)) for part in parts[:2])
    return resited(stack, initial_h=h, initial_c=c, remembers=False)


def _joins_features(module: Instance) -> bool:
    axis = module.get("dimension"), module.get("nInputDims")
    return module.name == "nn.JoinTable" and axis in ((3, None), (3, 3), (2, 2), (-1, None))


def _reverses(module: Instance, batch_first: bool) -> bool:
    if module.name == "nn.SeqReverseSequence":
        return bool(module.get("dim") == 1 + batch_first)
    return module.name in ("nn.ReverseTable", "nn.ReverseSequence") and not batch_first


def _swaps_time_and_batch(module: Instance) -> bool:
    swaps = [swap.sequence() for swap in module.entries("permutations") if isinstance(swap, Table)]
    is_plain = module.name == "nn.Transpose" and not module.get("numInputDims")
    return is_plain and swaps in ([[1, 2]], [[2, 1]])
