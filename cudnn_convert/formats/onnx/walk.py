"""Visits every node, in subgraphs and functions too, and works out which inputs are constant."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from cudnn_convert.arrays import is_float
from cudnn_convert.checkpoint import unique_name
from cudnn_convert.containers.limits import MAX_DEPTH, check_expansion, check_limit
from cudnn_convert.formats.onnx.document import Document, text
from cudnn_convert.formats.onnx.folding import FOLDABLE, MOVES, fill_of, fold
from cudnn_convert.tensor import Tensor

_MOST_STEPS = 150
"""Nodes evaluated to load one constant, which bounds the time and the recursion."""
_FREE_VISITS = 100_000


@dataclass(frozen=True, eq=False)
class Edge:
    """What is known of a value."""

    tensor: Tensor | None = None
    """If it is constant."""
    stored: tuple[str, ...] = ()
    """The entries of `Walk.stored` that its elements come from."""
    steps: int = 0
    elements: Tensor | None = None
    """For a value that is not constant: a constant of which it only repeats or picks elements."""
    producer: Visit | None = None


@dataclass(frozen=True, eq=False)
class Visit:
    """A node whose result is not constant."""

    name: str
    kind: str
    """With its domain, unless that is the standard one."""
    inputs: Sequence[Edge | None]
    attributes: Mapping[str, Any]

    @property
    def moves(self) -> bool:
        """Whether its result only repeats, picks or converts elements of its first input."""
        return self.kind in MOVES or self.kind == "Cast"

    def input(self, slot: int) -> Edge | None:
        return self.inputs[slot] if slot < len(self.inputs) else None


Scope = ChainMap[str, Edge | None]
"""None is an optional input that a function's caller left out."""


class Walk:
    def __init__(self, document: Document) -> None:
        self.visits: list[Visit] = []
        self.stored: dict[str, Tensor] = {}
        """Initializers, and Constant nodes that hold weights."""
        self.unread: list[str] = []
        """Initializers of a type or form that has no array here."""
        self._document = document
        self._functions = {(f.domain, f.name, f.overload): f for f in document.model.functions}
        self._folded: dict[object, list[Edge]] = {}
        self._count = 0
        self._graph(None, ChainMap(), {}, "", 0)

    def _graph(
        self,
        subgraph: onnx.GraphProto | None,
        outer: Scope,
        passed: Mapping[str, Any],
        prefix: str,
        depth: int,
    ) -> None:
        graph = self._document.model.graph if subgraph is None else subgraph
        scope = outer.new_child({port.name: Edge() for port in graph.input})
        for name, tensor in self._document.initializers(subgraph).items():
            scope[name] = self._store(name, tensor)
        self.unread += [text(sparse.values.name) for sparse in graph.sparse_initializer]
        self._nodes(graph.node, scope, passed, prefix, depth)
        self.visits.append(Visit("", "", [scope.get(port.name) for port in graph.output], {}))

    def _store(self, name: str, tensor: Tensor | None) -> Edge:
        if tensor is None:
            self.unread.append(name)
            return Edge()
        if name in self.stored:  # subgraphs and calls may repeat a name
            name = unique_name(f"{name}_{len(self.stored)}", self.stored)
        self.stored[name] = tensor
        return Edge(tensor, (name,))

    def _nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        scope: Scope,
        passed: Mapping[str, Any],
        prefix: str,
        depth: int,
    ) -> None:
        check_limit(depth, MAX_DEPTH, "the nesting of subgraphs and functions")
        self._count += len(nodes)
        limit = _FREE_VISITS + self._document.size
        check_limit(self._count, limit, "the number of nodes, with functions expanded,")
        for node in sorted(nodes, key=lambda node: node.op_type != "Constant"):
            name = prefix + text(node.name or next(filter(None, node.output), node.op_type))
            inputs = [scope.get(source, Edge()) if source else None for source in node.input]
            attributes = self._attributes(node.attribute, passed)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                inner: Scope = ChainMap(dict(itertools.zip_longest(function.input, inputs)))
                given = self._attributes(function.attribute_proto, {}) | attributes
                self._nodes(function.node, inner, given, f"{name}/", depth + 1)
                results = [inner.get(result) or Edge() for result in function.output]
            else:
                standard = node.domain in ("", "ai.onnx")
                kind = text(node.op_type) if standard else f"{node.domain!s}.{node.op_type!s}"
                results = self._results(Visit(name, kind, inputs, attributes), node)
                for value in attributes.values():
                    if isinstance(value, onnx.GraphProto):
                        self._graph(value, scope, passed, prefix, depth + 1)
            scope.update(zip(node.output, results, strict=False))

    def _attributes(
        self, attributes: Sequence[onnx.AttributeProto], passed: Mapping[str, Any]
    ) -> dict[str, Any]:
        found = {}
        for attribute in attributes:
            if attribute.ref_attr_name:
                value = passed.get(attribute.ref_attr_name)
            elif attribute.HasField("t"):
                value = self._document.tensor(attribute.t)
            else:
                # An attribute without a type must not pass for an absent one.
                value = helper.get_attribute_value(attribute) if attribute.type else attribute
            if value is not None:
                found[text(attribute.name)] = value
        return found

    def _results(self, visit: Visit, node: onnx.NodeProto) -> list[Edge]:
        first, count = visit.input(0), len(node.output)
        if visit.kind == "Identity" and first:
            return [first]
        if visit.kind == "Constant" and count:
            return [self._constant(text(node.output[0]), visit.attributes)]
        if visit.kind in FOLDABLE and first and (results := self._fold(visit, count)):
            return results
        elements = None
        stored: tuple[str, ...] = ()
        if visit.kind == "ConstantOfShape":
            elements = fill_of(visit.attributes)
        elif first and visit.moves:
            elements, stored = first.tensor or first.elements, first.stored
        self.visits.append(visit)
        return [Edge(None, stored, elements=elements, producer=visit)] * count

    def _constant(self, name: str, attributes: Mapping[str, Any]) -> Edge:
        tensor = attributes.get("value")
        for key, dtype in (("value_int", np.int64), ("value_float", np.float32)):
            if (numbers := attributes.get(key, attributes.get(f"{key}s"))) is not None:
                tensor = Tensor.of(np.array(numbers, dtype))
        if not isinstance(tensor, Tensor):
            return Edge()
        if tensor.size > (1 if is_float(tensor.dtype) else 32):
            return self._store(name, tensor)
        content = tensor.dtype, tensor.shape, tensor.load().tobytes()
        return self._folded.setdefault(content, [Edge(tensor)])[0]

    def _fold(self, visit: Visit, count: int) -> list[Edge]:
        """Equal nodes on equal inputs give the same tensors, so that shared weights stay shared."""
        present = [edge for edge in visit.inputs if edge]
        steps = 1 + sum(edge.steps for edge in present)
        if steps > _MOST_STEPS or not all(edge.tensor for edge in present):
            return []
        settings = tuple(
            (k, v if isinstance(v, Tensor) else repr(v)) for k, v in visit.attributes.items()
        )
        key = visit.kind, count, tuple(visit.inputs), settings
        if key not in self._folded:
            inputs = [edge.tensor if edge else None for edge in visit.inputs]
            try:
                tensors = fold(visit.kind, inputs, visit.attributes, count)
            except (ValueError, TypeError, LookupError, ArithmeticError):
                return []
            stored = tuple(dict.fromkeys(name for edge in present for name in edge.stored))
            for tensor in tensors:
                check_expansion(tensor.nbytes, self._document.size, f"the constant {visit.name}")
            self._folded[key] = [Edge(tensor, stored, steps) for tensor in tensors]
        return self._folded[key]
