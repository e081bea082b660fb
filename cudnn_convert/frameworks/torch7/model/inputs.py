"""Works out from the layers what a Torch7 file does not state: how many inputs, of what rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.ranks import Ranks, search_ranks, shapes_fit
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.model.table import MERGES
from cudnn_convert.frameworks.torch7.model.walk import Zipped
from cudnn_convert.frameworks.torch7.read.classes import CHAINS, MASKING
from cudnn_convert.frameworks.torch7.read.containers import MAX_NESTING, GraphNode, graph_nodes

_MOST_INPUTS = 64
_HOW = "with --input-shape, once per input and with the batch axis, as in --input-shape '?,?,40'"
_PASSING_ON = (*CHAINS, *MASKING, "nn.Repeater")
_DISTANCES = ("nn.CosineDistance", "nn.PairwiseDistance")


def input_nest(model: LuaInstance, given: int) -> Any:
    """None for one tensor, and a list for a table of inputs. `given` counts --input-shape."""
    nest = _nest(model, given, [], set())
    return [None] * given if nest is None and given > 1 else nest


def _nest(module: LuaInstance, given: int, outer: list[LuaInstance], seen: set[LuaInstance]) -> Any:
    if module in seen or len(outer) > MAX_NESTING:
        return None
    seen.add(module)
    name, children = module.name, module.children()

    def of(layers: list[LuaInstance]) -> list[Any]:
        return [_nest(layer, given, [*outer, module], seen) for layer in layers]

    if name == "nn.gModule":
        return _graph_nest(module, of)
    if name == "nn.Sequencer":
        step = of([module.child()])[0]
        return step and Zipped(step)
    if name == "nn.ParallelTable":
        return of(children) or None
    if name in ("nn.ConcatTable", "nn.Concat"):
        return _widest(of(children))
    if name in _PASSING_ON:
        layers = [layer for layer in children if layer.name != "nn.Identity"]
        return of(layers[:1])[0] if layers else None
    if name == "nn.SelectTable":
        return [None] * max(given, min(abs(module.integer("index")), _MOST_INPUTS))
    if name in ("nn.MM", "nn.MV", "nn.DotProduct", "nn.CSubTable", "nn.CDivTable", *_DISTANCES):
        return [None, None]
    if name in (*MERGES, "nn.JoinTable", "nn.NarrowTable") and not given:
        raise Refused(f"the model takes a table of any number of inputs; give them {_HOW}")
    return None


def _graph_nest(graph: LuaInstance, of: Callable[[list[LuaInstance]], list[Any]]) -> Any:
    """Follows the input through the nodes that split it or pass it on, to the first layers."""
    nodes = graph_nodes(graph)
    entry = next(node for node in nodes if node.is_input)
    readers: dict[GraphNode, list[GraphNode]] = {entry: []}
    nests: dict[GraphNode, Any] = {}
    for node in nodes:
        if len(node.sources) == 1 and node.sources[0] in readers and node is not entry:
            readers[node.sources[0]].append(node)
            if node.module and node.module.name != "nn.Identity":
                nests[node] = of([node.module])[0]
            else:
                readers[node] = []
    for node, after in reversed(readers.items()):
        parts = {reader.picks: nests[reader] for reader in after}
        entries = [parts.get(index + 1) for index in range(node.splits_into)]
        nests[node] = entries or _widest([nests[reader] for reader in after])
    return nests[entry]


def _widest(nests: list[Any]) -> Any:
    return max(nests, key=lambda nest: len(nest or ()), default=None)


def solve_ranks(count: int, build: Callable[[bool, Ranks], Builder]) -> tuple[Ranks, bool]:
    """The only ranks at which the model works, or else those that got furthest.

    Most layers also take a lone sample, which is tried only if no batch fits. The second result,
    like the first argument of `build`, says whether the layers insist on a batch.
    """
    if count > _MOST_INPUTS:
        raise Refused(f"the model has {count} inputs; give their shapes {_HOW}")
    for needs_batch in (True, False):
        attempts = search_ranks(count, partial(build, needs_batch))
        if sum(not builder.failures for builder in attempts.values()) > 1:
            raise Refused(f"the layers do not determine how many axes the input has; say so {_HOW}")
        ranks, best = next(iter(attempts.items()))
        if shapes_fit(best):
            break
    return ranks, needs_batch
