"""How containers, graphs and table modules pass values on, whatever those values are.

A Lua list of values is a Python list.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, TypeAlias

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, Table, TensorView

Apply: TypeAlias = Callable[[LuaInstance, Any], Any]

MAX_NESTING = 100
"""Of containers, where they are followed by recursion."""

_SHARING = (
    *("nn.View", "nn.Reshape", "nn.Collapse", "nn.Squeeze", "nn.Unsqueeze", "nn.Replicate"),
    *("nn.Identity", "nn.Contiguous", "nn.Convert", "nn.GradientReversal", "nn.L1Penalty"),
    *("nn.ZeroGrad", "nn.CopyGrad", "nn.NormStabilizer"),
)
_PASSING_TABLES = ("nn.Identity", "nn.ZeroGrad", "nn.CopyGrad", "nn.ReverseSequence")
_TENSOR_FROM_PARTS = (
    *("nn.Concat", "nn.DepthConcat", "nn.Parallel", "nn.LookupTable", "nn.JoinTable"),
    *(f"nn.C{merge}Table" for merge in ("Add", "Sub", "Mul", "Div", "Max", "Min")),
)
_FORWARD_METHODS = (
    *("updateOutput", "forward", "_updateOutput"),
    *("getHiddenState", "getStepModule", "createIODescriptors"),
)


class WrongInput(Exception):
    """A module cannot take the value that it was given."""


def as_list(value: Any, count: int | None = None) -> list[Any]:
    if not isinstance(value, list) or not value or count not in (None, len(value)):
        raise WrongInput(f"it takes a table of {count or 'several'} inputs")
    return value


def has_own_code(module: LuaInstance) -> bool:
    """Whether a function stored in the module stands in for its class's."""
    keeps_training = "evaluate" in module.fields and module.flag("train")
    return keeps_training or any(key in module.fields for key in _FORWARD_METHODS)


def is_inert_dropout(module: LuaInstance) -> bool:
    """The first version of dropout scales at inference, not in training."""
    if module.name != "nn.Dropout" or module.flag("stochastic_inference"):
        return False
    return module.flag("v2") or module.get("p") == 0


def _works_in_place(module: LuaInstance) -> bool:
    """cudnn.convert leaves the field in two classes that ignore it."""
    return module.flag("inplace") and module.name not in ("nn.Tanh", "nn.Sigmoid")


def overwrites_its_input(module: LuaInstance) -> bool:
    return _works_in_place(module) and not is_inert_dropout(module)


def shares_its_input(module: LuaInstance) -> bool:
    """Whether its output lies in the memory of its input."""
    # nn.Copy replaces its own code where there is no type to change.
    skips_copying = module.name == "nn.Copy" and has_own_code(module)
    return module.name in _SHARING or _works_in_place(module) or skips_copying


def gives_tensor(module: LuaInstance) -> bool:
    """Whether its output is known to be one tensor, and not a table."""
    name = module.name
    if not name.startswith(("nn.", "cudnn.")) or has_own_code(module) or name in _PASSING_TABLES:
        return False
    if name in _TENSOR_FROM_PARTS:
        return True
    is_leaf = "modules" not in module.fields and "module" not in module.fields
    return is_leaf and isinstance(module.get("output"), TensorView) and not name.endswith("Table")


def graph_nodes(graph: LuaInstance) -> list[Table]:
    """The data of an nn.gModule's nodes, each after those that feed it."""
    return [_data(graph, node) for node in graph.entries("forwardnodes")]


def graph_sources(data: Table) -> list[Table]:
    sources = data.get("mapindex")
    found = sources.sequence() if isinstance(sources, Table) else []
    return [source for source in found if isinstance(source, Table)]


def graph_entry(graph: LuaInstance) -> Table:
    return _data(graph, graph.get("innode"))


def _data(graph: LuaInstance, node: object) -> Table:
    data = node.get("data") if isinstance(node, LuaInstance) else None
    if not isinstance(data, Table):
        raise graph.damaged("a node has no data")
    return data


def run_graph(
    apply: Apply, graph: LuaInstance, x: Any, table: Callable[[Any, int], Any] = as_list
) -> Any:
    """`table` turns what a node splits into a list of so many values."""
    entry, values = graph_entry(graph), dict[Table, Any]()
    nodes = graph_nodes(graph)
    for data in nodes:
        if not all(source in values for source in graph_sources(data)):
            raise graph.damaged("a node comes before its input")
        inputs = [values[source] for source in graph_sources(data)]
        value = inputs[0] if len(inputs) == 1 else inputs
        if data is entry:
            value = x
        if data.get("selectindex"):
            value = _entry(value, data["selectindex"])
        elif isinstance(data.get("module"), LuaInstance):
            value = apply(data["module"], value)
        if isinstance(parts := data.get("nSplitOutputs"), float) and 0 < parts <= len(nodes):
            value = table(value, int(parts))
        values[data] = value
    last = _data(graph, graph.get("outnode"))
    if last not in values:
        raise graph.damaged("it has no output node")
    return values[last]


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


def _narrow(_: Apply, module: LuaInstance, x: Any) -> Any:
    start = module.integer("offset", least=1) - 1
    return as_list(x)[start : start + module.integer("length", 1, least=1)]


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


BIDIRECTIONAL_WRAPPERS = ("nn.SeqBRNN", "nn.BiSequencer", "nn.SeqBLSTM", "nn.SeqBGRU")
DEVICE_WRAPPERS = ("nn.DataParallelTable", "nn.GPU")
TRANSPARENT = (
    *BIDIRECTIONAL_WRAPPERS,
    *("nn.Recursor", "nn.ReverseUnreverse", "nn.Decorator", "nn.Serial", "nn.NaN", "nn.Profile"),
)
"""These compute what their one child does."""

WIRING: dict[str, Callable[[Apply, LuaInstance, Any], Any]] = {
    "nn.Sequential": sequential,
    "nn.gModule": run_graph,
    "nn.ConcatTable": lambda apply, module, x: [apply(layer, x) for layer in module.children()],
    "nn.ParallelTable": _parallel,
    "nn.MapTable": lambda apply, module, x: [apply(module.child(), part) for part in as_list(x)],
    "nn.SelectTable": lambda _, module, x: _entry(x, module.get("index")),
    "nn.NarrowTable": _narrow,
    "nn.FlattenTable": lambda _, __, x: flattened(as_list(x)),
    "nn.ReverseTable": lambda _, __, x: as_list(x)[::-1],
    "nn.ZipTable": _zip,
    "nn.Identity": lambda _, __, x: x,
    "nngraph.JustElement": lambda _, __, x: as_list(x, 1)[0],
    "nngraph.JustTable": lambda _, __, x: [x],
    **dict.fromkeys((*TRANSPARENT, *DEVICE_WRAPPERS), _decorator),
}
