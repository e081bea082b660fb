"""A model's graphs as one, with every call expanded, so that edges lead across functions."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from cudnn_convert.containers.limits import MAX_DEPTH, check_limit
from cudnn_convert.core.arrays import is_float
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.tensorflow.dataflow.cudnn_spec import CudnnSpec
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES, op_definition

T = TypeVar("T", bound=Hashable)

VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
ADDITIONS = ("Add", "AddV2")
SUMS = frozenset({*ADDITIONS, "BiasAdd", "AddN"})
READS_NO_VALUES = ("Shape", "Size", "Rank", "ZerosLike", "TensorArraySize")
CONCATS = ("Concat", "ConcatV2")

_PASSES_ON = frozenset(
    {"Identity", "RefIdentity", "ReadVariableOp", "Enter", "RefEnter", "Switch", "RefSwitch"}
    | {"StopGradient", "PreventGradient", "Snapshot", "EnsureShape", "CheckNumerics", "Print"}
)
_FREE_OPS, _OPS_PER_NODE = 200_000, 50


class Edge(NamedTuple):
    """One output of an op."""

    op: Op
    port: int = 0


@dataclass(eq=False, slots=True)
class Op:
    """A node at one call of its function, or an argument or result of such a call."""

    kind: str
    name: str
    node: Any = None
    home: tuple[int, str] = (0, "")
    """Which graph holds the node, and in which function; "" is the top level."""
    inputs: list[Edge] = field(default_factory=list, repr=False)
    consumers: list[Op] = field(default_factory=list, repr=False)
    lowered: CudnnSpec | None = None
    """Set where the node calls a function of ours, which is not expanded."""
    rank: int = -1
    """Its place in the order of the data flow."""
    number: int = 0
    """Its place in the file, which is the order in which the model's code made the nodes."""
    controls: list[Op] = field(default_factory=list, repr=False)
    """The ops that must run before it."""
    calls: dict[str, FunctionCall] = field(default_factory=dict, repr=False)
    """Of a call, a conditional or a loop: each function that it runs, by name."""
    caller: Op | None = field(default=None, repr=False)
    """Of an argument or result: the op that makes the call."""
    position: int = 0
    """Of an argument or result: which one it is."""
    is_given: bool = False
    """Whether the user feeds or fixes its value, so that its input says nothing about it."""

    @property
    def scope(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def label(self) -> str:
        """For messages."""
        return f"{without_calls(self.name) or self.name} ({self.kind})"

    def attribute(self, name: str, kind: str, default: Any = None) -> Any:
        """`kind` is the field of AttrValue. An attribute at its default may be left out."""
        present = self.node is not None and name in self.node.attr
        return getattr(self.node.attr[name], kind) if present else default

    def holds_floats(self, attribute: str) -> bool:
        dtype = DTYPES.get(self.attribute(attribute, "type"))
        return dtype is not None and is_float(dtype)

    def source(self, index: int) -> Edge:
        """The origin of an input."""
        if not -len(self.inputs) <= index < len(self.inputs):
            raise UnreadableSource(f"the graph is damaged: {self.name} lacks an input")
        return origin(self.inputs[index])

    def take(self, value: Edge) -> None:
        self.inputs.append(value)
        value.op.consumers.append(self)


def passed_on(value: Edge) -> Edge | None:
    """The input that this value is, if its op only passes it on."""
    op = value.op
    if op.kind in _PASSES_ON and op.inputs:
        return op.inputs[0]
    if op.kind == "IdentityN" and value.port < len(op.inputs):
        return op.inputs[value.port]
    return None


def origin(value: Edge, *, through_casts: bool = False) -> Edge:
    """Looks through the ops that only pass a value on, and perhaps casts between floats."""
    for _ in range(10 * MAX_DEPTH):
        op = value.op
        earlier = op.inputs[0] if through_casts and _casts_floats(op) else passed_on(value)
        if earlier is None or op.is_given:
            return value
        value = earlier
    raise UnreadableSource(f"the graph is damaged: {value.op.name} feeds itself")


def _casts_floats(op: Op) -> bool:
    return op.kind == "Cast" and op.holds_floats("SrcT") and op.holds_floats("DstT")


def operands(edge: Edge, *kinds: str) -> list[Edge]:
    """Empty unless the edge comes from such an op. Casts between floats are looked through."""
    op = origin(edge, through_casts=True).op
    return [origin(each, through_casts=True) for each in op.inputs] if op.kind in kinds else []


def concat_inputs(op: Op) -> tuple[list[Edge], Edge]:
    """The parts and the axis, which the older op takes first."""
    return (op.inputs[1:], op.inputs[0]) if op.kind == "Concat" else (op.inputs[:-1], op.inputs[-1])


def producers(op: Op) -> list[Op]:
    return [value.op for value in op.inputs]


def reach(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that can be reached from them."""
    found: set[T] = set()
    pending = list(starts)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += following(item)
    return found


def producer_name(reference: str) -> str:
    """The node in `node`, `node:1`, `node:output:1` or `^node`."""
    return reference.removeprefix("^").partition(":")[0]


def without_calls(name: str) -> str:
    """A frozen node's name without the scopes that inlining its functions added."""
    return re.sub(r"(\A|/)(Stateful)?PartitionedCall(_[0-9]+)?(?=/|\Z)", "", name).lstrip("/")


def functions_named_by(node: Any) -> Iterator[str]:
    yield node.op
    for name in sorted(node.attr):
        value = node.attr[name]
        if value.HasField("func"):
            yield value.func.name
        elif value.HasField("list"):
            yield from (function.name for function in value.list.func)


@dataclass
class FunctionCall:
    """One call of a function, with the ops that it was expanded to."""

    function: Any
    arguments: list[Op]
    results: list[Op]
    callers: tuple[str, ...]
    loop: bool = False
    returned: list[Edge] = field(default_factory=list)
    effects: list[Op] = field(default_factory=list)
    """The ops that run whether or not a result needs them."""


class ExpandedGraph:
    """Holds only what can run: a function that nothing calls or exports is left out."""

    def __init__(self, metas: Sequence[Any]) -> None:
        self.ops: list[Op] = []
        self.objects: dict[Op, int] = {}
        """Variables that an exported function captures, with their numbers in the object graph."""
        self._top_level: list[dict[str, list[Op]]] = [{} for _ in metas]
        self._calls: deque[FunctionCall] = deque()
        for self._number, meta in enumerate(metas):
            graph = meta.graph_def
            self._library = {f.signature.name: f for f in graph.library.function}
            self._called: set[str] = set()
            nodes = len(graph.node) + sum(len(f.node_def) for f in self._library.values())
            self._limit = len(self.ops) + max(_FREE_OPS, _OPS_PER_NODE * nodes)
            objects = meta.object_graph_def
            self._bound = {
                name: list(function.bound_inputs)
                for name, function in sorted(objects.concrete_functions.items())
            }
            self._variables = {
                n for n, node in enumerate(objects.nodes) if node.HasField("variable")
            }
            self._constants = {
                n: node.constant.operation
                for n, node in enumerate(objects.nodes)
                if node.HasField("constant")
            }
            self._add_nodes(graph.node, "", self._top_level[self._number], ())
            self._expand()
            for name in self._bound:
                if name in self._library and name not in self._called:
                    self._call_from_outside(self._library[name], ())
                    self._expand()
        for op in filter(_is_invariant, self.ops):
            op.kind = "Identity"
        self._sort()

    def tensor(self, number: int, name: str) -> Edge:
        """A top-level tensor, by the number of its graph and its name there."""
        return self._resolve(name, self._top_level[number], "the SavedModel")

    def find(self, number: int, name: str) -> Edge | None:
        """Likewise, for a name that the user gave."""
        match = re.fullmatch(r"([^:]+)(:[0-9]+)?", name)
        return self.tensor(number, name) if match and match[1] in self._top_level[number] else None

    def _new(self, kind: str, name: str, *inputs: Edge) -> Op:
        check_limit(len(self.ops), self._limit, "the number of nodes, with all calls expanded,")
        self.ops.append(Op(kind, name, number=len(self.ops)))
        for value in inputs:
            self.ops[-1].take(value)
        return self.ops[-1]

    def _call_from_outside(self, function: Any, callers: tuple[str, ...]) -> None:
        arguments = [self._new("Argument", arg.name) for arg in function.signature.input_arg]
        self._calls.append(FunctionCall(function, arguments, [], callers))

    def _bind(self, call: FunctionCall) -> None:
        """Gives a function what it captures, as `tf.saved_model.load` does."""
        bound = self._bound.get(call.function.signature.name, [])
        for op, number in zip(reversed(call.arguments), reversed(bound), strict=False):
            if number in self._variables:
                op.kind, self.objects[op] = "Argument", number
            elif number in self._constants and not op.inputs:
                op.kind = "Identity"
                op.take(self.tensor(self._number, self._constants[number]))

    def _expand(self) -> None:
        while self._calls:
            call = self._calls.popleft()
            signature = call.function.signature
            self._called.add(signature.name)
            self._bind(call)
            named = zip(signature.input_arg, call.arguments, strict=True)
            ops = {arg.name: [op] for arg, op in named}
            callers = (*call.callers, signature.name)
            check_limit(len(callers), MAX_DEPTH, "the depth of calls")
            self._add_nodes(call.function.node_def, signature.name, ops, callers)
            call.returned = [
                self._resolve(call.function.ret.get(arg.name, ""), ops, arg.name)
                for arg in signature.output_arg
            ]
            effects = sorted(call.function.control_ret.values())
            call.effects = [ops[name][0] for name in effects if name in ops]
            for index, value in enumerate(call.returned[: len(call.results)]):
                call.results[index].take(value)
                if call.loop and index < len(call.arguments):
                    variable = call.arguments[index]
                    if origin(value).op is variable:
                        variable.kind = "Identity"
                    else:
                        variable.take(value)

    def _add_nodes(
        self, nodes: Any, function: str, ops: dict[str, list[Op]], callers: tuple[str, ...]
    ) -> None:
        """`ops` gets each node's op; for a call, that is followed by one op for each result."""
        for node in nodes:
            if node.name in ops:
                raise UnreadableSource(f"the graph is damaged: two nodes are called {node.name}")
            op = self._new(node.op, node.name)
            op.node, op.home = node, (self._number, function)
            op.lowered = CudnnSpec.of_function(node.op) if node.op in self._library else None
            ops[node.name] = [op, *self._results(op, callers)]
        for node in nodes:
            op, *results = ops[node.name]
            for reference in node.input:
                if not reference.startswith("^"):
                    op.take(self._resolve(reference, ops, node.name))
                elif producer_name(reference) in ops:
                    op.controls.append(ops[producer_name(reference)][0])
                else:
                    self._resolve(reference, ops, node.name)  # raises
            for callee in self._callees(op, callers):
                self._call(op, callee, results, callers)

    def _callees(self, op: Op, callers: tuple[str, ...]) -> list[Any]:
        if not self._library or op.lowered or op.kind == "Const":
            return []
        names = dict.fromkeys(functions_named_by(op.node))
        return [self._library[n] for n in names if n in self._library and n not in callers]

    def _results(self, op: Op, callers: tuple[str, ...]) -> list[Op]:
        callees = self._callees(op, callers)
        if not callees or _skipped_inputs(op, self._library) is None:
            return []
        kind = "Exit" if op.kind.endswith("While") else "Merge" if callees[1:] else "Identity"
        return [self._new(kind, op.name) for _ in callees[0].signature.output_arg]

    def _call(self, op: Op, callee: Any, results: list[Op], callers: tuple[str, ...]) -> None:
        formal = callee.signature.input_arg
        skipped = _skipped_inputs(op, self._library)
        if skipped is None or len(op.inputs) - skipped != len(formal):
            self._call_from_outside(callee, callers)
            return
        loop = op.kind.endswith("While")
        kind = "LoopVariable" if loop else "Identity"
        given = zip(formal, op.inputs[skipped:], strict=True)
        arguments = [self._new(kind, arg.name, value) for arg, value in given]
        body = op.attribute("body", "func")
        is_body = loop and body is not None and body.name == callee.signature.name
        wanted = results if is_body or not loop else []
        for position, joint in (*enumerate(arguments), *enumerate(results)):
            joint.caller, joint.position = op, position
        op.calls[callee.signature.name] = FunctionCall(callee, arguments, wanted, callers, is_body)
        self._calls.append(op.calls[callee.signature.name])

    def _resolve(self, reference: str, ops: dict[str, list[Op]], user: str) -> Edge:
        name, *rest = reference.split(":")
        if name not in ops or (rest and not rest[-1].isdecimal()):
            raise UnreadableSource(
                f"the graph is cut off or damaged: {user} reads {reference!r}, which is not in it"
            )
        op, *results = ops[name]
        port = int(rest[-1]) if rest else 0
        if len(rest) == 2:
            function = self._library.get(op.kind)
            signature = function.signature if function else op_definition(op.kind)
            outputs = [arg.name for arg in signature.output_arg] if signature else []
            port += outputs.index(rest[0]) if rest[0] in outputs else 0
        return Edge(results[port]) if port < len(results) else Edge(op, port)

    def _sort(self) -> None:
        """Producers first, as far as loops allow."""
        ordered: list[Op] = []
        seen: set[Op] = set()
        for start in self.ops:
            pending = [(start, False)]
            while pending:
                op, finished = pending.pop()
                if finished:
                    op.rank = len(ordered)
                    ordered.append(op)
                elif op not in seen:
                    seen.add(op)
                    pending.append((op, True))
                    pending += [(value.op, False) for value in reversed(op.inputs)]
        self.ops = ordered


def _is_invariant(op: Op) -> bool:
    """Freezing turns every variable of a functional loop into a Merge, changed or not."""
    if op.kind != "Merge" or len(op.inputs) != 2 or op.inputs[1].op.kind != "NextIteration":
        return False
    return op.inputs[1].op.source(0) == Edge(op)


def _skipped_inputs(op: Op, library: dict[str, Any]) -> int | None:
    """How many inputs precede the callee's arguments; None if the op is no plain call."""
    if op.kind in library or op.kind.endswith(("PartitionedCall", "While")):
        return 0
    return 1 if op.kind in ("If", "StatelessIf", "Case", "StatelessCase") else None
