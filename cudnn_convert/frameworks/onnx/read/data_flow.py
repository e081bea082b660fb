"""Visits every node, in subgraphs and functions too, and works out which inputs are constant."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from cudnn_convert.containers.limits import (
    FREE_EXPANSION_BYTES,
    MAX_DEPTH,
    MAX_EXPANSION,
    check_expansion,
    check_limit,
)
from cudnn_convert.core.arrays import Array, is_float
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.onnx.file.document import (
    OLD_FILL,
    STANDARD_DOMAINS,
    UNKNOWN,
    OnnxFile,
    text,
)
from cudnn_convert.frameworks.onnx.read.folding import FOLDABLE, MOVES, fill_of, fold
from cudnn_convert.graph.onnx_cells import is_weight

_LONGEST_CHAIN = 100
"""Of the nodes that make one constant. It bounds the recursion as the constant is loaded."""
_BYTES_PER_NODE = 1 << 16
"""What evaluating a node costs besides its result, as bytes that take as long to copy."""
_FREE_VISITS = 100_000


@dataclass(frozen=True, eq=False)
class OnnxValue:
    """What is known of a value."""

    tensor: Tensor | None = None
    """If it is constant."""
    stored: tuple[str, ...] = ()
    """The entries of `DataFlow.stored` that its elements come from."""
    work: int = 0
    """The bytes that loading it produces on the way."""
    chain: int = 0
    elements: Tensor | None = None
    """For a value that is not constant: a constant of which it only repeats or picks elements."""
    producer: Visit | None = None
    slot: int = 0
    """Which of the producer's outputs it is."""
    sizes: Tensor | None = None
    """For a shape, or a piece of one, of which some sizes are `UNKNOWN`."""
    carried_by: str = ""
    """The loop whose state this is, but for rearranging or masking."""


@dataclass(frozen=True, eq=False)
class Visit:
    """A node whose result is not constant."""

    name: str
    kind: str
    """With its domain, unless that is the standard one."""
    inputs: Sequence[OnnxValue | None]
    attributes: Mapping[str, Any]
    main_node: onnx.NodeProto | None = None
    """The node itself, if it lies in the main graph."""

    @property
    def moves(self) -> bool:
        """Whether its result only repeats, picks or converts elements of its first input."""
        if self.kind == "Concat":
            return len({edge and (edge.elements or edge) for edge in self.inputs}) == 1
        return self.kind in MOVES or self.kind == "Cast"

    def input(self, slot: int) -> OnnxValue | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def source(self, slot: int) -> Visit | None:
        """The node that computes an input."""
        edge = self.input(slot)
        return edge.producer if edge else None

    def integers(self, slot: int) -> list[int] | None:
        """An input that is a constant list of axes, sizes or indices."""
        edge = self.input(slot)
        tensor = edge.tensor if edge else None
        if not tensor or tensor.dtype.kind != "i" or tensor.ndim > 1:
            return None
        return [int(number) for number in tensor.load().reshape(-1)]


_Visible = ChainMap[str, OnnxValue | None]
"""The values that a node can name. None is an optional input that a function's caller left out."""


class DataFlow:
    def __init__(self, document: OnnxFile, shapes: Mapping[str, Sequence[int]]) -> None:
        """`shapes` tell what Shape nodes give for the main graph's values."""
        self.visits: list[Visit] = []
        self.stored: dict[str, Tensor] = {}
        """Initializers, and Constant nodes that hold weights."""
        self.unread: list[str] = []
        """Initializers and Constant nodes of a type or form that has no array here."""
        self.texts: list[str] = []
        """Those that hold strings, such as labels."""
        self._document = document
        self._shapes = shapes
        self._functions = {(f.domain, f.name, f.overload): f for f in document.model.functions}
        self._folded: dict[object, list[OnnxValue]] = {}
        self._count = 0
        self._graph(None, ChainMap(), {}, "", 0)
        self.outputs = self.visits[-1].inputs

    def _graph(
        self,
        subgraph: onnx.GraphProto | None,
        outer: _Visible,
        passed: Mapping[str, Any],
        prefix: str,
        depth: int,
        ports: Sequence[OnnxValue] = (),
    ) -> None:
        graph = self._document.model.graph if subgraph is None else subgraph
        edges = itertools.chain(ports, (OnnxValue() for _ in graph.input))
        scope = outer.new_child(dict(zip((p.name for p in graph.input), edges, strict=False)))
        for proto, tensor in self._document.initializers(subgraph):
            name = text(proto.name)
            scope[name] = self._store(name, tensor) if tensor else self._unread(name, proto)
        self.unread += [text(sparse.values.name) for sparse in graph.sparse_initializer]
        self._nodes(graph.node, scope, passed, prefix, depth)
        self.visits.append(Visit("", "", [scope.get(port.name) for port in graph.output], {}))

    def _unread(self, name: str, proto: onnx.TensorProto) -> OnnxValue:
        (self.texts if proto.data_type == onnx.TensorProto.STRING else self.unread).append(name)
        return OnnxValue()

    def _store(self, name: str, tensor: Tensor) -> OnnxValue:
        if name in self.stored:  # subgraphs and calls may repeat a name
            name = unique_name(f"{name}_{len(self.stored)}", self.stored)
        self.stored[name] = tensor
        return OnnxValue(tensor, (name,))

    def _nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        scope: _Visible,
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
            inputs = [scope.get(source, OnnxValue()) if source else None for source in node.input]
            attributes = self._attributes(node.attribute, passed)
            if node.op_type == "Shape" and not depth and node.input[0] in self._shapes:
                whole = np.array(self._shapes[node.input[0]], np.int64)
                results = [_sizes(whole[attributes.get("start") : attributes.get("end")])]
            elif function := self._functions.get((node.domain, node.op_type, node.overload)):
                inner: _Visible = ChainMap(dict(itertools.zip_longest(function.input, inputs)))
                given = self._attributes(function.attribute_proto, {}) | attributes
                self._nodes(function.node, inner, given, f"{name}/", depth + 1)
                results = [inner.get(result) or OnnxValue() for result in function.output]
            else:
                standard = node.domain in STANDARD_DOMAINS
                kind = text(node.op_type) if standard else f"{node.domain!s}.{node.op_type!s}"
                visit = Visit(name, kind, inputs, attributes, None if depth else node)
                results = self._results(visit, node)
                for value in attributes.values():
                    if isinstance(value, onnx.GraphProto):
                        self._graph(value, scope, passed, prefix, depth + 1, _loop_ports(visit))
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

    def _results(self, visit: Visit, node: onnx.NodeProto) -> list[OnnxValue]:
        first, count = visit.input(0), len(node.output)
        if visit.kind == "Identity" and first:
            return [first]
        if visit.kind == "Constant" and count:
            return [self._constant(node, visit.attributes)]
        if visit.kind in FOLDABLE and first and (results := self._fold(visit, count)):
            return results
        if visit.moves and first and first.sizes:
            numbers = replace(visit, inputs=[OnnxValue(first.sizes), *visit.inputs[1:]])
            pieces = [edge.tensor for edge in self._fold(numbers, count) if edge.tensor]
            if pieces and not any(map(is_weight, pieces)):
                return [_sizes(piece.load()) for piece in pieces]
        result = OnnxValue(producer=visit)
        if visit.kind in ("ConstantOfShape", OLD_FILL):
            result = replace(result, elements=fill_of(visit.attributes))
        elif first and visit.moves:
            result = replace(result, stored=first.stored, elements=first.tensor or first.elements)
        if visit.kind in (*MOVES, "Cast", "Concat", "Mul"):
            parts = visit.inputs[: 1 if visit.moves else None]
            loop = max((part.carried_by for part in parts if part), default="")
            result = replace(result, carried_by=loop)
        self.visits.append(visit)
        return [replace(result, slot=slot) for slot in range(count)]

    def _constant(self, node: onnx.NodeProto, attributes: Mapping[str, Any]) -> OnnxValue:
        name, tensor = text(node.output[0]), attributes.get("value")
        for key, dtype in (("value_int", np.int64), ("value_float", np.float32)):
            if (numbers := attributes.get(key, attributes.get(f"{key}s"))) is not None:
                tensor = Tensor.of(np.array(numbers, dtype))
        if not isinstance(tensor, Tensor):
            held = [a.t for a in node.attribute if a.name in ("value", "sparse_value")]
            return self._unread(name, held[0]) if held else OnnxValue()
        if tensor.size > (1 if is_float(tensor.dtype) else 32):
            return self._store(name, tensor)
        content = tensor.dtype, tensor.shape, tensor.load().tobytes()
        return self._folded.setdefault(content, [OnnxValue(tensor)])[0]

    def _fold(self, visit: Visit, count: int) -> list[OnnxValue]:
        """Equal nodes on equal inputs give the same tensors, so that shared weights stay shared."""
        present = [edge for edge in visit.inputs if edge]
        loaded = present[:1] if visit.kind in MOVES else present  # indices are read here, once
        work = _BYTES_PER_NODE + sum(edge.work for edge in loaded)
        chain = 1 + max(edge.chain for edge in loaded)
        too_costly = work > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self._document.size)
        if too_costly or chain > _LONGEST_CHAIN or not all(edge.tensor for edge in present):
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
            self._folded[key] = [OnnxValue(t, stored, work + t.nbytes, chain) for t in tensors]
        return self._folded[key]


def _sizes(numbers: Array) -> OnnxValue:
    tensor = Tensor.of(numbers)
    return OnnxValue(sizes=tensor) if UNKNOWN in numbers else OnnxValue(tensor)


def _loop_ports(visit: Visit) -> list[OnnxValue]:
    """The first inputs of a node's body, up to the last state."""
    state = OnnxValue(carried_by=visit.name)
    if visit.kind == "Loop":
        return [OnnxValue(), OnnxValue(), *(state for _ in visit.inputs[2:])]
    sequences = visit.attributes.get("num_scan_inputs", 0) if visit.kind == "Scan" else None
    return [] if sequences is None else [state for _ in visit.inputs[sequences:]]
