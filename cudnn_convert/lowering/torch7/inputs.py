"""Works out from the layers what a Torch7 file does not state: how many inputs, of what rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from cudnn_convert.errors import Refused
from cudnn_convert.formats.torch7.objects import Instance
from cudnn_convert.formats.torch7.wiring import (
    DEVICE_WRAPPERS,
    MAX_NESTING,
    TRANSPARENT,
    graph_input_count,
)
from cudnn_convert.lowering.torch7.table import MERGES
from cudnn_convert.lowering.torch7.walk import Walk

Ranks: TypeAlias = tuple[int, ...]

_RANKS = range(1, 6)
_MOST_INPUTS = 64
_HOW = "with --input-shape, once per input and with the batch axis, as in --input-shape '?,?,40'"
_PASSING_ON = ("nn.Sequential", "nn.MaskZero", "nn.TrimZero", *TRANSPARENT, *DEVICE_WRAPPERS)


def input_nest(model: Instance, given: int) -> Any:
    """None for one tensor, and a list for a table of inputs. `given` counts --input-shape."""
    nest = _nest(model, given, [], set())
    return [None] * given if nest is None and given > 1 else nest


def _nest(module: Instance, given: int, outer: list[Instance], seen: set[Instance]) -> Any:
    if module in seen or len(outer) > MAX_NESTING:
        return None
    seen.add(module)
    name, children = module.name, module.children()

    def of(layers: list[Instance]) -> list[Any]:
        return [_nest(layer, given, [*outer, module], seen) for layer in layers]

    if name == "nn.gModule":
        count = graph_input_count(module)
        return [None] * min(count, len(module.entries("forwardnodes"))) if count > 1 else None
    if name == "nn.ParallelTable":
        return of(children) or None
    if name in ("nn.ConcatTable", "nn.Concat"):
        return max(of(children), key=lambda nest: len(nest or ()), default=None)
    if name in _PASSING_ON:
        layers = [layer for layer in children if layer.name != "nn.Identity"]
        return of(layers[:1])[0] if layers else None
    if name == "nn.SelectTable":
        return [None] * max(given, min(abs(module.integer("index")), _MOST_INPUTS))
    if name in ("nn.MM", "nn.MV", "nn.DotProduct", "nn.CSubTable", "nn.CDivTable"):
        return [None, None]
    if name in (*MERGES, "nn.JoinTable", "nn.NarrowTable") and not given:
        raise Refused(f"the model takes a table of any number of inputs; give them {_HOW}")
    return None


def solve_ranks(count: int, attempt: Callable[[Ranks, bool], Walk]) -> tuple[Ranks, Walk]:
    """The only ranks at which the model works, or else those that got furthest.

    Most layers also take a lone sample. That is tried only if no batch fits.
    """
    if count > _MOST_INPUTS:
        raise Refused(f"the model has {count} inputs; give their shapes {_HOW}")
    for strict in (True, False):
        scores: dict[Ranks, tuple[bool, int]] = {}
        best: tuple[Ranks, Walk] | None = None
        pending = [(rank,) * count for rank in _RANKS]
        while pending:
            for ranks in pending:
                walk = attempt(ranks, strict)
                scores[ranks] = not walk.builder.failures, walk.progress
                if best is None or scores[ranks] > scores[best[0]]:
                    best = ranks, walk
            assert best
            nearby = ((*best[0][:i], r, *best[0][i + 1 :]) for i in range(count) for r in _RANKS)
            pending = [ranks for ranks in nearby if ranks not in scores]
        working = sum(works for works, _ in scores.values())
        if working > 1:
            raise Refused(f"the layers do not settle how many axes the input has; say so {_HOW}")
        if working:
            break
    assert best
    return best
