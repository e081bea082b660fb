"""A v2 model as one flat graph of primitives, with Blocks, aliases and Combines seen through."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cudnn_convert.containers.limits import MAX_DEPTH, MAX_OBJECTS, check_limit
from cudnn_convert.core.ordering import strong_components
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.cntk.file.ops import (
    CONSTANT,
    OP_NAMES,
    PARAMETER,
    PLACEHOLDER,
    UNKNOWN_AXES,
)
from cudnn_convert.frameworks.cntk.file.schema import Record

CUSTOM_ATTRIBUTES = "customAttributes"
BLOCK_KIND = "block_function_op_name"
BLOCK_BODY = "block_function_composite"
BLOCK_KEYS = "block_function_composite_arguments_map_keys"
BLOCK_VALUES = "block_function_composite_arguments_map_values"


def output_of(uid: str, index: int = 0) -> str:
    return f"{uid}_Output_{index}"


def producer_uid(value: str) -> str:
    """The reverse of `output_of`."""
    return value.rpartition("_Output_")[0]


def op_of(function: Record) -> str:
    if "op" not in function:
        return f"the user function {function.get('name') or function['uid']}"
    return OP_NAMES.get(function["op"], f"operation {function['op']}")


def custom_attributes(function: Record) -> object:
    """What its user stored on a function, or None."""
    attributes = function.get("attributes")
    return attributes.get(CUSTOM_ATTRIBUTES) or None if isinstance(attributes, dict) else None


def operands(function: Record) -> list[str]:
    """What a function takes from the scope that it stands in."""
    return list(function[BLOCK_VALUES if op_of(function) == "Block" else "inputs"])


@dataclass(frozen=True)
class Block:
    uid: str
    kind: str
    """`Dense`, `LSTM` or whatever the author called it. It proves nothing about the body."""
    name: str


@dataclass(frozen=True, eq=False)
class CntkNode:
    uid: str
    op: str
    name: str
    inputs: tuple[str, ...]
    """Values: each is a variable's uid or the output of another node."""
    attributes: Record
    scope: tuple[Block, ...]
    """The Blocks around it, outermost first."""

    @property
    def output(self) -> str:
        return output_of(self.uid)

    @property
    def kind(self) -> str:
        """That of the innermost Block around it, or else its operation."""
        return self.scope[-1].kind if self.scope else self.op

    @property
    def label(self) -> str:
        """The nearest name, for messages."""
        names = (self.name, *(block.name for block in reversed(self.scope)))
        return next(filter(None, names), self.scope[-1].uid if self.scope else self.uid)


def drops_time(where: CntkNode) -> bool:
    """Whether a Where picks one step of each sequence, and its result has only the batch axis."""
    if "newDynamicAxes" in where.attributes:
        return len(where.attributes["newDynamicAxes"]) == 1
    # Until a model's input is bound, the file gives only the new length as a function of the old.
    factors = (f"newSequenceAxisLength{kind}Factor" for kind in ("Scaling", "Additive"))
    return [where.attributes.get(key) for key in factors] == [0, 1]


class CntkGraph:
    """Only what the model's outputs depend on."""

    def __init__(self, document: Record) -> None:
        self.document = document
        self.variables = _by_uid(document["inputs"])
        self.functions = _by_uid(document["primitive_functions"])
        self.has_parameters = any(v["kind"] == PARAMETER for v in self.variables.values())
        self.outputs_of: dict[str, list[str]] = {}
        """By a function's uid, the uids of its outputs."""
        self._stands_for: dict[str, str] = {}
        """What the output of an alias or a Block, or the argument of a Block, passes on."""
        self._link()
        self.scopes = self._find_scopes()
        """The Blocks around each function, Blocks and aliases included."""
        for uid in self.scopes:
            self._bind_arguments(self.functions[uid])
        self.output_uids = self.outputs_of[document["root"]]
        self.outputs = [self.resolve(uid) for uid in self.output_uids]
        """The values that those uids stand for."""
        self.aliases: dict[str, str] = {}
        """The name that an alias gives a value."""
        self._nodes: dict[str, CntkNode] = {}
        for uid in self.scopes:
            self._add(self.functions[uid])
        self.groups = list(strong_components(self._producers(self.outputs), self.upstream))
        """In the order of the data flow: single nodes, and the nodes of each loop together."""
        self.nodes = [node for group in self.groups for node in group]
        self.users: defaultdict[str, list[CntkNode]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                self.users[value].append(node)
        self.stored_shapes: dict[str, tuple[int, ...]] = {
            self.resolve(uid): variable["shape"][::-1]
            for uid, variable in self.variables.items()
            if min(variable["shape"], default=1) > 0
        }
        """In NumPy's order. An output has one only if some placeholder stands for it."""

    def producer(self, value: str) -> CntkNode | None:
        return self._nodes.get(producer_uid(value))

    def upstream(self, node: CntkNode) -> Iterator[CntkNode]:
        """The nodes that give this one its inputs."""
        return self._producers(node.inputs)

    def function_of(self, uid: str) -> Record | None:
        """The function whose output has this uid, without seeing through anything."""
        return self.functions.get(producer_uid(uid))

    def weight(self, value: str) -> Tensor | None:
        """The values of a parameter or a constant."""
        variable = self.variables.get(value, {})
        tensor: Tensor | None = variable.get("value")
        return tensor if variable.get("kind") in (PARAMETER, CONSTANT) else None

    def is_trained(self, value: str) -> bool:
        """`clone("freeze")` makes every parameter a constant, so that a file without parameters no
        longer shows which weights were trained. There, all but single numbers count as trained.
        """
        if not self.has_parameters:
            return (weight := self.weight(value)) is not None and weight.size > 1
        variable = self.variables.get(value, {})
        return bool(variable.get("kind") == PARAMETER and variable.get("needs_gradient", True))

    def is_loop(self, group: list[CntkNode]) -> bool:
        return len(group) > 1 or group[0].output in group[0].inputs

    def timeless(self) -> set[str]:
        """The values that surely have no sequence axis."""
        found = {
            uid
            for uid, variable in self.variables.items()
            if not self.function_of(uid)
            and not any(a.ordered or a.number == UNKNOWN_AXES for a in variable["dynamic_axis"])
        }
        for node in self.nodes:
            is_gather = node.op in ("PackedIndex", "GatherPacked")  # these have their index's axes
            sources = node.inputs[1:] if is_gather else node.inputs
            kept = found.issuperset(sources) and node.op != "ToSequence"
            if kept or node.op == "UnpackSequence" or (node.op == "Where" and drops_time(node)):
                found.add(node.output)
        return found

    def resolve(self, uid: str) -> str:
        """The value that a uid stands for."""
        path: list[str] = []
        while uid in self._stands_for:
            path.append(uid)
            uid = self._stands_for[uid]
            if len(path) > len(self._stands_for):
                raise _damaged(f"{uid} stands for itself")
        self._stands_for.update(dict.fromkeys(path, uid))
        if uid not in self.variables and self.function_of(uid) is None:
            raise _damaged(f"it uses {uid}, which it does not hold")
        return uid

    def _link(self) -> None:
        for uid, variable in self.variables.items():
            if uid in self.functions:
                raise _damaged(f"it holds {uid} twice")
            stored = isinstance(variable.get("value"), Tensor)
            if stored != (variable["kind"] in (PARAMETER, CONSTANT)):
                raise _damaged(f"the values of {uid} are missing or misplaced")
        for uid, function in self.functions.items():
            op, outputs = op_of(function), [output_of(uid)]
            if op == "Combine":
                outputs = function["inputs"]
            elif op == "NoOp":
                self._stands_for[outputs[0]] = function["inputs"][0]
            elif op == "Block":
                inner = self.outputs_of.get(function[BLOCK_BODY]["root"])
                if inner is None:
                    raise _damaged(f"the body of {uid} is missing")
                outputs = [output_of(uid, index) for index in range(len(inner))]
                self._stands_for.update(zip(outputs, inner, strict=True))
                check_limit(len(self._stands_for), MAX_OBJECTS, "the number of Block outputs")
            elif op == "TopK" or (
                op == "UnpackSequence"
                and not function["attributes"].get("sequenceUnpackSuppressMaskOutput")
            ):
                outputs.append(output_of(uid, 1))
            self.outputs_of[uid] = outputs
        if self.document["root"] not in self.functions:
            raise _damaged("its root is missing")

    def _bind_arguments(self, function: Record) -> None:
        if op_of(function) != "Block":
            return
        for key, value in zip(function[BLOCK_KEYS], function[BLOCK_VALUES], strict=True):
            is_placeholder = self.variables.get(key, {}).get("kind") == PLACEHOLDER
            if not is_placeholder or self.function_of(key) or key in self._stands_for:
                raise _damaged(f"{key} cannot be an argument of {function['uid']}")
            self._stands_for[key] = value

    def _find_scopes(self) -> dict[str, tuple[Block, ...]]:
        scopes: dict[str, tuple[Block, ...]] = {}
        root = self.functions[self.document["root"]]
        pending: list[tuple[Record, tuple[Block, ...]]] = [(root, ())]
        while pending:
            function, scope = pending.pop()
            if function["uid"] in scopes:
                continue
            scopes[function["uid"]] = scope
            pending += [(f, scope) for f in map(self.function_of, operands(function)) if f]
            if op_of(function) == "Block":
                check_limit(len(scope), MAX_DEPTH, "the nesting of Blocks")
                block = Block(function["uid"], _text(function[BLOCK_KIND]), _name(function))
                pending.append((self.functions[function[BLOCK_BODY]["root"]], (*scope, block)))
        return scopes

    def _add(self, function: Record) -> None:
        uid, op, name = function["uid"], op_of(function), _name(function)
        inputs = tuple(map(self.resolve, operands(function)))
        if op not in ("NoOp", "Combine", "Block"):
            attributes = dict(function["attributes"] if "op" in function else {})
            self._nodes[uid] = CntkNode(uid, op, name, inputs, attributes, self.scopes[uid])
        elif name and inputs and op != "Block":
            self.aliases.setdefault(inputs[0], name)

    def _producers(self, values: Iterable[str]) -> Iterator[CntkNode]:
        for value in values:
            if node := self.producer(value):
                yield node
            elif self.function_of(value):
                raise _damaged(f"it uses {value}, which no function puts out")


def _by_uid(records: list[Record]) -> dict[str, Record]:
    found: dict[str, Record] = {}
    for record in records:
        if found.setdefault(_text(record["uid"]), record) is not record:
            raise _damaged(f"it holds {record['uid']} twice")
        _name(record)  # checks that it is text
    return found


def _name(record: Record) -> str:
    return _text(record.get("name", ""))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise _damaged("a name is not text")
    return value


def _damaged(cause: str) -> UnreadableSource:
    return UnreadableSource(f"the CNTK model is damaged: {cause}")
