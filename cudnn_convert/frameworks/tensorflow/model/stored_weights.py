"""The graph's variables and constants as stored tensors, with their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.frameworks.tensorflow.dataflow.constants import SMALL, constant_tensor, is_zero
from cudnn_convert.frameworks.tensorflow.dataflow.ops import VARIABLES, Edge, Op, without_calls
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.file.library import VariableDef
from cudnn_convert.frameworks.tensorflow.model.op_call import Item, tidy
from cudnn_convert.frameworks.tensorflow.model.tracer import Tracer
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Layer
from cudnn_convert.graph.nodes import LayerCall, Node, Unsupported, Value, all_nodes

_READ = re.compile(
    r"(/(Read(VariableOp)?|read|resource|Cast|MatMul|Tensordot|BiasAdd)(_[0-9]+)?)+\Z"
)


class StoredWeights:
    def __init__(self, document: TensorFlowFile, graph: Tracer) -> None:
        self._document, self._graph = document, graph
        tensors = document.weights.tensors
        self._names = {tensors[key]: name for name, key in document.keys.items()}
        self._frozen = {tensors[key] for key in _frozen_keys(document)}
        self._wholes: dict[tuple[Tensor, ...], Tensor] = {}
        """Each partitioned variable, by its parts."""
        self.loaded_keys: set[str] = set()
        """Of the variables that became constants, such as counters."""
        self._keys = {tensor: {key} for key, tensor in tensors.items()}
        """The stored tensors that each one is made from."""
        self._vectors: dict[Tensor, Tensor] = {}

    def item(self, op: Op) -> Item:
        """A variable or a constant. One that is no weight is loaded if it is small."""
        key = self._document.weights.keys.get(op)
        tensor = self._document.weights.tensors[key] if key else constant_tensor(op)
        if tensor is None or tensor.dtype.kind == "c":
            lacks = "the file does not hold its values; pass the checkpoint or the frozen graph"
            raise Unsupported("its values are not real numbers" if op.kind == "Const" else lacks)
        if key and self._document.weights.is_partition(op):
            return self._partition(op, key)
        is_large_or_named = tensor.size > SMALL or tensor in self._names
        is_weight = op.kind != "Const" or (is_large_or_named and not _is_zeros(op, tensor))
        if is_float(tensor.dtype) and is_weight:
            return tensor
        self.loaded_keys |= self._keys.get(tensor, set())
        return tidy(tensor.load())

    def keys_used_by(self, nodes: Sequence[Node]) -> set[str]:
        values = {x for node in all_nodes(nodes) for x in node.used_values()}
        weights = (weight.tensor for x, weight in self._graph.weights.items() if x in values)
        layers = (node.layer for node in all_nodes(nodes) if isinstance(node, LayerCall))
        tensors = (*weights, *(tensor for layer in layers for tensor in layer.weights.values()))
        return {key for tensor in tensors for key in self._keys.get(tensor, ())}

    def derived(self, source: Tensor, tensor: Tensor) -> Tensor:
        """A rearranged weight keeps its name."""
        self._keys.setdefault(tensor, set()).update(self._keys.get(source, ()))
        if source in self._names:
            self._names.setdefault(tensor, self._names[source])
        if source in self._frozen:
            self._frozen.add(tensor)
        return tensor

    def vector(self, tensor: Tensor) -> Tensor:
        """A weight without the axes that were added for broadcasting."""
        if tensor not in self._vectors:
            self._vectors[tensor] = self.derived(tensor, tensor.reshape(tensor.size))
        return tensor if tensor.ndim == 1 else self._vectors[tensor]

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        whole = self._wholes.get(tuple(parts))
        joined = concatenate(parts, axis)
        for part in parts:
            self.derived(part, joined)
        return whole if whole and whole.shape == joined.shape else joined

    def value(self, tensor: Tensor) -> Value:
        scope, _, label = self._name(tensor).rpartition("/")
        with self._graph.scope(scope):
            return self._graph.weight(tensor, label or "constant", trainable=self._trains(tensor))

    def apply(self, layer: Layer, x: Value) -> Value:
        """Calls a layer, under the name of its weights' scope."""
        first = next(iter(layer.weights.values()))
        name = self._name(first)
        name = name.rpartition("/")[0] or name or self._graph.current.path
        with self._graph.scope(name):
            return apply(replace(layer, name=name, trainable=self._trains(first)), x)

    def _name(self, tensor: Tensor) -> str:
        name = without_calls(self._names.get(tensor, ""))
        return _READ.sub("/weight", name)  # freezing names a weight after the op that read it

    def _trains(self, tensor: Tensor) -> bool:
        return tensor in self._names and tensor not in self._frozen

    def _partition(self, op: Op, key: str) -> Tensor:
        whole, parts = self._document.weights.tensors[key], self._document.weights.partitions(key)
        if not parts:
            raise Unsupported("a variable that is partitioned along several axes")
        self._wholes[tuple(parts.values())] = whole
        return self.derived(whole, parts[op.name])


def _is_zeros(op: Op, tensor: Tensor) -> bool:
    """A constant that the code wrote, such as a state of zeros. A frozen variable has content."""
    has_content = bool(op.attribute("value", "tensor").tensor_content)
    return not has_content and tensor.size > 1 and is_zero(Edge(op))


def _frozen_keys(document: TensorFlowFile) -> set[str]:
    """Of the variables that training leaves alone."""
    keys, frozen = document.weights.keys, set()
    for meta in metas_of(document.proto):
        nodes = meta.object_graph_def.nodes
        frozen |= {
            keys[op]
            for op, number in document.graph.objects.items()
            if op in keys and number < len(nodes) and not nodes[number].variable.trainable
        }
        collections = getattr(meta, "collection_def", {})
        if "trainable_variables" in collections and not nodes:
            entries = collections["trainable_variables"].bytes_list.value
            names = {VariableDef.FromString(entry).variable_name for entry in entries}
            frozen |= {
                k for op, k in keys.items() if op.kind in VARIABLES and f"{op.name}:0" not in names
            }
    return frozen
