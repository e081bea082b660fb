"""The -symbol.json file: a graph of operators whose attributes are all text."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.containers.limits import MAX_OBJECTS, check_limit
from cudnn_convert.core.ordering import dependency_order
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.mxnet.file.aliases import ATTRIBUTES, KINDS

T = TypeVar("T")

EVIDENCE = "the symbol"
"""What shows the facts that a .params file lacks."""

_SPELLINGS = ("param", "attr", "attrs")
"""Before 0.9 an operator's own attributes were `param`; before 1.0 all were `attr`."""
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_NODE_FIELDS = {"op", "name", "inputs", "subgraphs", "backward_source_id", *_SPELLINGS}
_GRAPH_FIELDS = {"nodes", "arg_nodes", "node_row_ptr", "heads", "attrs"}


class Ref(NamedTuple):
    """One output of a node."""

    node: SymbolNode
    output: int = 0
    version: int = 0


@dataclass(eq=False, repr=False, slots=True)
class SymbolNode:
    """The accessors give their default for an attribute that is absent or "None"."""

    op: str
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[Ref] = field(default_factory=list)
    outputs: int = 1
    subgraphs: Any = None
    """Of a loop or a condition, as parsed JSON."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Its other fields, which a rewrite keeps."""
    kind: str = field(init=False)
    """The operator under one name, whichever release wrote it."""

    def __post_init__(self) -> None:
        self.kind = KINDS.get(self.op, self.op)

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    def text(self, key: str, default: str = "") -> str:
        return self._attribute(key, default, str)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._attribute(key, default, lambda text: _TRUTH[text.lower()])

    def integer(self, key: str, default: T) -> int | T:
        return self._attribute(key, default, _integer)

    def number(self, key: str, default: T) -> float | T:
        return self._attribute(key, default, float)

    def integers(self, key: str) -> tuple[int, ...]:
        return self._attribute(key, (), lambda text: tuple(map(_integer, _items(text))))

    def bounds(self, key: str) -> tuple[int | None, ...]:
        """A tuple in which None may stand for a number."""
        return self._attribute(
            key, (), lambda text: tuple(None if i == "None" else _integer(i) for i in _items(text))
        )

    def _attribute(self, key: str, default: Any, parse: Callable[[str], T]) -> T:
        other_name = ATTRIBUTES.get((self.op, key), key)
        text = self.attrs.get(other_name, self.attrs.get(key, "None")).strip()
        try:
            return default if text == "None" else parse(text)
        except (ValueError, KeyError):
            raise UnreadableSource(f"the symbol gives {self.name} the {key} {text!r}") from None


@dataclass
class Symbol:
    heads: list[Ref]
    attrs: Any = field(default_factory=lambda: {"mxnet_version": ["int", 10901]})
    spelling: str = "attrs"
    extra: dict[str, Any] = field(default_factory=dict)
    """What an application added to the file, which a rewrite keeps."""

    @cached_property
    def nodes(self) -> list[SymbolNode]:
        """Each after its inputs, in MXNet's own order."""
        return ordered(self.heads, lambda node: node.inputs)

    @cached_property
    def users(self) -> Mapping[SymbolNode, list[tuple[SymbolNode, Ref]]]:
        """Who takes which output of each node."""
        users = defaultdict(list)
        for node in self.nodes:
            for ref in node.inputs:
                users[ref.node].append((node, ref))
        return users

    @cached_property
    def variables(self) -> dict[str, SymbolNode]:
        return {node.name: node for node in self.nodes if node.is_variable}

    def users_of(self, value: Ref) -> list[SymbolNode]:
        return [user for user, ref in self.users[value.node] if ref.output == value.output]

    def variables_used_outside(self, nodes: Container[SymbolNode]) -> set[str]:
        """The names of those that any other node takes, or that are outputs."""
        refs = [*self.heads, *(ref for n in self.nodes if n not in nodes for ref in n.inputs)]
        return {ref.node.name for ref in refs if ref.node.is_variable}

    def substituted(
        self, changes: Mapping[Ref, Ref]
    ) -> tuple[Symbol, dict[SymbolNode, SymbolNode]]:
        """A copy in which each use of one output takes another instead, and each node's copy."""

        def changed(refs: Iterable[Ref]) -> list[Ref]:
            return [changes.get(ref, ref) for ref in refs]

        def copied(refs: Iterable[Ref]) -> list[Ref]:
            if any(ref.node not in copies for ref in changed(refs)):
                raise Refused("the symbol's unrolled cells feed each other within their steps")
            return [ref._replace(node=copies[ref.node]) for ref in changed(refs)]

        copies: dict[SymbolNode, SymbolNode] = {}
        for node in ordered(changed(self.heads), lambda node: changed(node.inputs)):
            copies[node] = replace(node, attrs=dict(node.attrs), inputs=copied(node.inputs))
        return replace(self, heads=copied(self.heads)), copies

    def encode(self) -> bytes:
        index = {node: position for position, node in enumerate(self.nodes)}

        def entries(refs: Iterable[Ref]) -> list[list[int]]:
            return [[index[ref.node], ref.output, ref.version] for ref in refs]

        nodes, row_starts = [], [0]
        for node in self.nodes:
            fields = {
                "op": node.op,
                "name": node.name,
                self.spelling: node.attrs or None,
                "inputs": entries(node.inputs),
                "subgraphs": node.subgraphs,
            }
            present = {key: value for key, value in fields.items() if value is not None}
            nodes.append(_json(present | node.extra))
            row_starts.append(row_starts[-1] + node.outputs)
        rest = {
            "arg_nodes": [index[node] for node in self.nodes if node.is_variable],
            "node_row_ptr": row_starts,
            "heads": entries(self.heads),
            **({"attrs": self.attrs} if self.attrs else {}),
            **self.extra,
        }
        lines = ",\n    ".join(nodes)
        tail = ",\n  ".join(f"{_json(key)}: {_json(value)}" for key, value in rest.items())
        return f'{{\n  "nodes": [\n    {lines}\n  ],\n  {tail}\n}}\n'.encode()


def ordered(
    heads: Iterable[Ref], inputs_of: Callable[[SymbolNode], Sequence[Ref]]
) -> list[SymbolNode]:
    """All that the heads need, each after its inputs."""
    roots = (ref.node for ref in heads)
    return dependency_order(roots, lambda node: (ref.node for ref in inputs_of(node)))


def passed_through(node: SymbolNode) -> Ref | None:
    """The input that a node hands on unchanged at inference."""
    if node.op == "where" and len(node.inputs) == 3:  # as in ZoneoutCell
        return node.inputs[1] if _is_dropout_mask(node.inputs[0].node) else None
    if node.kind == "elemwise_mul" and len(node.inputs) == 2:  # as in VariationalDropoutCell
        return node.inputs[0] if _is_dropout_mask(node.inputs[1].node) else None
    idle = node.kind in ("_copy", "BlockGrad") or _is_idle_dropout(node)
    return node.inputs[0] if idle and node.inputs else None


def passed_on(ref: Ref, also: Sequence[str] = ()) -> Ref:
    """The value behind any operators that do nothing at inference, and those in `also`."""
    while ref.node.inputs and not ref.output:
        behind = ref.node.inputs[0] if ref.node.kind in also else passed_through(ref.node)
        if behind is None:
            break
        ref = behind
    return ref


def parse_symbol(source: Any, what: str) -> Symbol:
    """From the bytes of a file, or from one of a node's `subgraphs`."""
    try:
        return _parse(parse_json(source, what) if isinstance(source, bytes) else source, what)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise UnreadableSource(f"{what} is cut off, damaged or no symbol ({cause})") from None


def _parse(document: Any, what: str) -> Symbol:
    check_limit(len(document["nodes"]), MAX_OBJECTS, f"the number of nodes in {what}")
    nodes: list[SymbolNode] = []

    def refs(entries: Any) -> list[Ref]:
        for entry in entries:
            if any(type(n) is not int or n < 0 for n in entry) or entry[0] >= len(nodes):
                raise ValueError(f"{entry} is no output of an earlier node")
            if nodes[entry[0]].is_variable and any(entry[1:2]):
                raise ValueError(f"{entry} is no output of a variable")
        return [Ref(nodes[entry[0]], *entry[1:]) for entry in entries]

    for fields in document["nodes"]:
        attrs = {k: v for key in _SPELLINGS for k, v in (fields.get(key) or {}).items()}
        node = SymbolNode(fields["op"], fields["name"], attrs, refs(fields["inputs"]))
        # Joining fails on what is not text, and encoding on half a surrogate pair.
        "".join([node.op, node.name, *attrs, *attrs.values()]).encode()
        if node.is_variable and node.inputs:
            raise ValueError(f"the variable {node.name} has inputs")
        node.subgraphs = list(fields["subgraphs"]) if "subgraphs" in fields else None
        node.extra = {key: value for key, value in fields.items() if key not in _NODE_FIELDS}
        if node.extra.get("control_deps"):
            raise Refused(f"{node.name} in {what} has control_deps, as only a gradient's nodes do")
        if node.kind == "BatchNorm" and len(node.inputs) == 3:  # before 0.9 these went unsaid
            names = (f"{node.name}_moving_{moment}" for moment in ("mean", "var"))
            node.inputs += [Ref(SymbolNode("null", name), 0, 1) for name in names]
        nodes.append(node)
    starts = document.get("node_row_ptr") or []
    for node, start, stop in zip(nodes, starts, starts[1:], strict=False):
        node.outputs = int(stop - start)
    if not document["heads"]:
        raise ValueError("it has no output")
    current = any("attrs" in fields for fields in document["nodes"])
    extra = {key: value for key, value in document.items() if key not in _GRAPH_FIELDS}
    spelling = "attrs" if current else "attr"
    return Symbol(refs(document["heads"]), document.get("attrs"), spelling, extra)


def _is_idle_dropout(node: SymbolNode) -> bool:
    return node.op == "Dropout" and node.text("mode") != "always"


def _is_dropout_mask(node: SymbolNode) -> bool:
    """At inference it is all ones."""
    return _is_idle_dropout(node) and [ref.node.op for ref in node.inputs] == ["ones_like"]


def _integer(text: str) -> int:
    value = int(text.removesuffix("L"))  # Python 2 printed long integers so
    if abs(value) >= 1 << 63:
        raise ValueError
    return value


def _items(text: str) -> list[str]:
    return re.findall(r"[^\s,()\[\]]+", text)


def _json(value: object) -> str:
    # MXNet's parser knows no \u escapes.
    return json.dumps(value, ensure_ascii=False)
