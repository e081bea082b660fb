"""Translates each edge of a graph once, when an output needs it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

from cudnn_convert.core.arrays import FLOAT32, is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.dataflow.constants import SMALL
from cudnn_convert.frameworks.tensorflow.dataflow.dropout import dropout_ops
from cudnn_convert.frameworks.tensorflow.dataflow.ops import (
    VARIABLES,
    Edge,
    Op,
    passed_on,
    without_calls,
)
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.model import (
    arithmetic,
    block_cells,
    branches,
    layer_ops,
    loops,
    patterns,
    reshaping,
    tensor_arrays,
)
from cudnn_convert.frameworks.tensorflow.model.op_call import Handler, Item, OpCall
from cudnn_convert.frameworks.tensorflow.model.stacks import StackCalls
from cudnn_convert.frameworks.tensorflow.model.stored_weights import StoredWeights
from cudnn_convert.frameworks.tensorflow.model.tracer import Tracer
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import Unsupported, Value

T = TypeVar("T")

_HANDLERS: dict[str, Handler] = {
    **arithmetic.HANDLERS,
    **tensor_arrays.HANDLERS,
    **block_cells.HANDLERS,
    **reshaping.HANDLERS,
    **layer_ops.HANDLERS,
}
"""Their inputs are translated first."""
_FAILED = object()


class EarlierFailure(Exception):
    """An input could not be translated, so nothing can be said about this op."""


class Translator:
    def __init__(self, document: TensorFlowFile, graph: Tracer, needed: set[Op]) -> None:
        self.document, self.graph, self.needed = document, graph, needed
        self.items: dict[Edge, Item] = {}
        self.weights = StoredWeights(document, graph)
        self.stacks = StackCalls(self)
        self.steps: dict[Value, dict[Value, Value]] = {}
        """By the counter of a loop: the step that stands for each sequence that it reads."""
        self.taken: dict[Op, list[Edge]] = {}
        """For a conditional's result: the branch that is known to be taken."""
        self._open: set[Edge] = set()
        self._once: dict[Hashable, Any] = {}

    def item(self, edge: Edge) -> Item:
        """Does not recurse over ordinary ops: an unrolled graph is thousands of ops deep."""
        if edge in self._open and edge not in self.items:
            raise Unsupported(f"{edge.op.name} depends on itself")
        pending = [edge]
        while pending:
            last = pending[-1]
            if last not in self.items:
                self._open.add(last)
                missing = [each for each in self._inputs(last) if each not in self.items]
                if missing and self._open.isdisjoint(missing):
                    pending += reversed(missing)
                    continue
                self.items[last] = self._attempt(last)
            self._open.discard(pending.pop())
        if self.items[edge] is _FAILED:
            raise EarlierFailure
        return self.items[edge]

    def value(self, edge: Edge) -> Value:
        return self.as_value(self.item(edge))

    def as_value(self, item: Item) -> Value:
        if isinstance(item, Value):
            return item
        if isinstance(item, Tensor):
            return self.weights.value(item)
        if not isinstance(item, np.ndarray):
            raise Unsupported("it takes a loop's array as a tensor")
        if item.dtype == object:
            y = self.graph.size_vector(item.ravel().tolist())
            if item.ndim != 1:
                y = shaping.reshape(y, item.shape) if item.ndim else shaping.squeeze(y, 0)
            if len(set(item.flat)) == 1:
                self.graph.fills[y] = item.flat[0]
            return y
        if item.size > SMALL and (item == item.flat[0]).all():
            y = shaping.expand(self.as_value(np.asarray(item.flat[0])), item.shape)
            self.graph.fills[y] = item.flat[0].item()
            return y
        if item.size > SMALL:
            return self.weights.value(self.once(_key_of(item), lambda: Tensor.of(item)))
        if is_float(item.dtype) and self.graph.dtype.itemsize < FLOAT32.itemsize:
            # A mask adds -1e9, which must stay finite.
            limit = float(np.finfo(self.graph.dtype).max)
            item = np.where(np.isfinite(item), np.clip(item, -limit, limit), item)
        return self.graph.literal(item, self.graph.dtype if is_float(item.dtype) else item.dtype)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._once:
            self._once[key] = make()
        return cast(T, self._once[key])

    def fail(self, op: Op, cause: Unsupported) -> None:
        self.graph.failures.setdefault(op.label, cause)

    def _forwarded(self, edge: Edge) -> Edge | None:
        """The edge that this one merely hands on."""
        op = edge.op
        if op in self.document.weights.keys:
            return None
        if op.kind in ("NextIteration", "PlaceholderWithDefault"):
            return op.inputs[0]
        return passed_on(edge) or loops.forwarded(op)

    def _inputs(self, edge: Edge) -> list[Edge]:
        """Those to translate before this edge, as far as is known by now."""
        op = edge.op
        if forwarded := self._forwarded(edge):
            return [forwarded]
        if branches.is_conditional(op):
            return branches.inputs_needed(self, op)
        if self.stacks.handler(edge) or op.kind not in _HANDLERS:
            return []
        found = dropout_ops(op)
        return [found.x, found.setting] if found else op.inputs

    def _attempt(self, edge: Edge) -> Item:
        """A failure is recorded and the search goes on, so that one run lists them all."""
        op = edge.op
        try:
            with self.graph.scope(without_calls(op.name).rpartition("/")[0]):
                return self._translate(edge)
        except Unsupported as cause:
            self.fail(op, cause)
        except EarlierFailure:
            pass
        except (ValueError, IndexError, ZeroDivisionError) as error:
            self.fail(op, Unsupported(f"its inputs do not fit it: {error}"))
        self.items[edge] = _FAILED
        for source in op.inputs if op.kind != "Exit" else ():
            if source not in self._open and not self.stacks.is_buffer(op, source):
                with suppress(EarlierFailure):
                    self.item(source)
        return _FAILED

    def _translate(self, edge: Edge) -> Item:
        op, at = edge.op, OpCall(self, edge)
        if forwarded := self._forwarded(edge):
            return self.item(forwarded)
        if op in self.document.weights.keys or op.kind in (*VARIABLES, "Const", "Argument"):
            return self.weights.item(op)
        if op.kind == "Placeholder":
            raise Unsupported(f"the outputs need it too; add --input-node {op.name}")
        if op.kind == "Exit":
            return loops.result(self, op)
        if branches.is_conditional(op):
            return branches.result(self, edge)
        if found := dropout_ops(op):
            return patterns.dropout(at, found)
        if handler := self.stacks.handler(edge) or patterns.HANDLERS.get(op.kind):
            return handler(at)
        return self.translate_op(at)

    def translate_op(self, at: OpCall) -> Item:
        """As the op that it is, and not as a part of a stack."""
        op = at.op
        if op.kind not in _HANDLERS:
            is_random = "Random" in op.kind or op.kind == "Multinomial"
            raise Unsupported("it is random" if is_random else "this op is not supported")
        items = at.items()
        y = patterns.batch_norm(at) or _HANDLERS[op.kind](at)
        at.refuse_unread()
        if not isinstance(y, Tensor):
            return y
        # Each step of an unrolled layer cuts its weights anew, and they must stay shared.
        attributes = sorted(name for name in op.node.attr if not name.startswith("_"))
        settings = ((name, op.node.attr[name].SerializeToString()) for name in attributes)
        return self.once((op.kind, at.port, *map(_key_of, items), *settings), lambda: y)


def _key_of(item: Item) -> Hashable:
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tobytes()
    return cast(Hashable, item)
