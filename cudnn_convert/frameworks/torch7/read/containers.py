"""How containers, graphs and table modules pass values on.

The values may be anything: the cell recogniser's terms, or the values of a whole model's graph.
A Lua list of values is a Python list.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Table
from cudnn_convert.frameworks.torch7.read.classes import DECORATORS, DEVICE_WRAPPERS, has_own_code

Apply: TypeAlias = Callable[[LuaInstance, Any], Any]

MAX_NESTING = 100
"""Of containers, where they are followed by recursion."""


class WrongInput(Exception):
    """A module cannot take the value that it was given."""


def as_list(value: Any, count: int | None = None) -> list[Any]:
    if not isinstance(value, list) or not value or count not in (None, len(value)):
        raise WrongInput(f"it takes a table of {count or 'several'} inputs")
    return value


def descendants(
    module: LuaInstance, inside: Callable[[LuaInstance], Sequence[object]] = LuaInstance.children
) -> Iterator[LuaInstance]:
    """The module, and once each the modules that `inside` leads to, depth first."""
    pending, seen = [module], {module}
    while pending:
        yield (module := pending.pop())
        for child in reversed(inside(module)):
            if isinstance(child, LuaInstance) and child not in seen:
                seen.add(child)
                pending.append(child)


@dataclass(frozen=True, eq=False)
class GraphNode:
    """A node of an nn.gModule."""

    module: LuaInstance | None
    sources: list[GraphNode]
    picks: object
    """The number of the entry that it takes from its source's table, or None."""
    splits_into: int
    """How many entries later nodes pick from its output, or 0."""
    is_input: bool
    is_output: bool


def graph_nodes(graph: LuaInstance) -> list[GraphNode]:
    """Each comes after those that feed it."""
    first, last = (_data(graph, graph.get(key)) for key in ("innode", "outnode"))
    order = [_data(graph, node) for node in graph.entries("forwardnodes")]
    if first not in order or last not in order:
        raise graph.damaged("it has no input or no output node")
    nodes: dict[Table, GraphNode] = {}
    for data in order:
        module, inputs, count = map(data.get, ("module", "mapindex", "nSplitOutputs"))
        sources = inputs.sequence() if isinstance(inputs, Table) else []
        if not all(source in nodes for source in sources):
            raise graph.damaged("a node comes before its input")
        nodes[data] = GraphNode(
            module if isinstance(module, LuaInstance) else None,
            [nodes[source] for source in sources],
            picks=data.get("selectindex"),
            splits_into=int(count) if isinstance(count, float) and 0 < count <= len(order) else 0,
            is_input=data is first,
            is_output=data is last,
        )
    return list(nodes.values())


def _data(graph: LuaInstance, node: object) -> Table:
    data = node.get("data") if isinstance(node, LuaInstance) else None
    if not isinstance(data, Table):
        raise graph.damaged("a node has no data")
    return data


def run_graph(
    apply: Apply, graph: LuaInstance, x: Any, table: Callable[[Any, int], Any] = as_list
) -> Any:
    """`table` turns what a node splits into a list of so many values."""
    values: dict[GraphNode, Any] = {}
    for node in graph_nodes(graph):
        inputs = [x] if node.is_input else [values[source] for source in node.sources]
        value = inputs[0] if len(inputs) == 1 else inputs
        if node.picks:
            value = _entry(value, node.picks)
        elif node.module:
            value = apply(node.module, value)
        values[node] = table(value, node.splits_into) if node.splits_into else value
    return next(value for node, value in values.items() if node.is_output)


def python_index(index: int) -> int:
    """Lua counts from 1, and like Python from -1 at the end."""
    return index - 1 if index > 0 else index


def _entry(x: Any, index: object) -> Any:
    values = as_list(x)
    if not isinstance(index, int | float) or index % 1 or not 1 <= abs(index) <= len(values):
        raise WrongInput(f"a table of {len(values)} has no entry {index!r}")
    return values[python_index(int(index))]


def sequential(apply: Apply, module: LuaInstance, x: Any) -> Any:
    for layer in module.children():
        x = apply(layer, x)
    return x


def unchained(module: LuaInstance, whole: Container[LuaInstance]) -> list[LuaInstance]:
    """The modules that it calls in a row. Those in `whole` are not taken apart."""
    layers, pending, opened = [], [module], set()
    while pending:
        module = pending.pop()
        is_chain = module.name in ("nn.Recursor", "nn.Sequential") and not has_own_code(module)
        if is_chain and module not in whole and module not in opened:
            opened.add(module)
            pending += reversed(module.children())
        else:
            layers.append(module)
    return layers


def _parallel(apply: Apply, module: LuaInstance, x: Any) -> Any:
    layers = module.children()
    return [apply(layer, _entry(x, index)) for index, layer in enumerate(layers, 1)]


def narrow_bounds(module: LuaInstance) -> tuple[int, int]:
    """The start and stop of an nn.NarrowTable, counted from 0."""
    start = module.integer("offset", least=1) - 1
    return start, start + module.integer("length", 1, least=1)


def flattened(x: Any) -> list[Any]:
    """The values in a nest of tables."""
    values, pending, visits = [], [x], 0
    while pending:
        value, visits = pending.pop(), visits + 1
        if visits > 100_000:
            raise WrongInput("its tables hold too many values")
        if isinstance(value, list):
            pending += reversed(value)
        else:
            values.append(value)
    return values


def _zip(_: Apply, __: LuaInstance, x: Any) -> Any:
    count = len(as_list(as_list(x)[0]))
    return [list(row) for row in zip(*(as_list(column, count) for column in x), strict=True)]


def _decorator(apply: Apply, module: LuaInstance, x: Any) -> Any:
    return apply(module.child(), x)


ROUTES: dict[str, Callable[[Apply, LuaInstance, Any], Any]] = {
    "nn.Sequential": sequential,
    "nn.gModule": run_graph,
    "nn.ConcatTable": lambda apply, module, x: [apply(layer, x) for layer in module.children()],
    "nn.ParallelTable": _parallel,
    "nn.MapTable": lambda apply, module, x: [apply(module.child(), part) for part in as_list(x)],
    "nn.SelectTable": lambda _, module, x: _entry(x, module.get("index")),
    "nn.NarrowTable": lambda _, module, x: as_list(x)[slice(*narrow_bounds(module))],
    "nn.FlattenTable": lambda _, __, x: flattened(as_list(x)),
    "nn.ReverseTable": lambda _, __, x: as_list(x)[::-1],
    "nn.ZipTable": _zip,
    "nn.Identity": lambda _, __, x: x,
    "nngraph.JustElement": lambda _, __, x: as_list(x, 1)[0],
    "nngraph.JustTable": lambda _, __, x: [x],
    **dict.fromkeys((*DECORATORS, *DEVICE_WRAPPERS), _decorator),
}
"""What `forward` does in the classes that compute nothing themselves."""
