"""Builds a TensorFlow graph's whole model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import Array, DType, is_float
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks.tensorflow.dataflow.constants import static_shape
from cudnn_convert.frameworks.tensorflow.dataflow.dropout import dropout_ops
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin, producers, reach
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES, op_definition
from cudnn_convert.frameworks.tensorflow.model.ends import ModelEnds, chosen_ends
from cudnn_convert.frameworks.tensorflow.model.joining import finished
from cudnn_convert.frameworks.tensorflow.model.op_call import tidy
from cudnn_convert.frameworks.tensorflow.model.tracer import Tracer
from cudnn_convert.frameworks.tensorflow.model.translator import EarlierFailure, Translator
from cudnn_convert.frameworks.tensorflow.read.context import sites_of
from cudnn_convert.graph.layers import Recurrent
from cudnn_convert.graph.nodes import BOOL, INT64, Dims, LayerCall, Unsupported, Value, all_nodes

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_CHANGES_VARIABLE = re.compile(r"(Resource)?(Assign|Scatter|StridedSliceAssign|CountUpTo)")
_LAST_VERSION_WITHOUT_SCALARS = 21
"""Until then a placeholder's empty shape meant that it is unknown."""


def build(source: Checkpoint, options: Options) -> Builder:
    document = source.parsed(TensorFlowFile)
    ends = chosen_ends(document, source.stacks, options)
    graph = Tracer(source, options)
    translator = Translator(document, graph, ends.needed)
    translator.items |= {edge: _constant(edge, text) for edge, text in ends.constants.items()}
    for name, edge in ends.inputs.items():
        translator.items[edge] = _input(translator, name, edge)
    dtypes = {name: _dtype(edge) for name, edge in ends.outputs.items()}
    outputs: dict[str, Value] = {}
    with _given(translator, [*ends.inputs.values(), *ends.constants]):
        for name, edge in ends.outputs.items():
            with suppress(EarlierFailure):
                y, dtype = translator.value(edge), dtypes[name]
                outputs[name] = y.cast(dtype) if dtype and dtype.kind in "iu" else y
        if not graph.failures:
            graph.nodes = finished(graph, graph.nodes, list(outputs.values()))
        _check_side_effects(translator, ends)
    _note_inlined_stacks(translator)
    for name, y in outputs.items():
        graph.output(name, y)
    return graph


@contextmanager
def _given(translator: Translator, edges: Sequence[Edge]) -> Iterator[None]:
    """Keeps patterns from looking through the tensors that the user feeds or fixes."""
    translator.stacks.leave_out_steps_at({origin(edge) for edge in edges} - {*edges})
    try:
        for edge in edges:
            edge.op.is_given = True
        yield
    finally:
        for edge in edges:
            edge.op.is_given = False


def _note_inlined_stacks(translator: Translator) -> None:
    graph = translator.graph
    calls = (node.layer for node in all_nodes(graph.nodes) if isinstance(node, LayerCall))
    called = {layer.stack.name for layer in calls if isinstance(layer, Recurrent)}
    used = translator.weights.keys_used_by(graph.nodes)
    for stack in graph.source.stacks:
        if stack.name not in called and not used.isdisjoint(sites_of(stack).keys):
            graph.inlined_stacks.add(stack.name)
            message = "the graph does more than run its cell, so it is converted op by op"
            graph.notes.append(Note("changed", stack.name, message))


def _dtype(edge: Edge) -> DType | None:
    """None if it holds no numbers, or the op does not say."""
    op, port = origin(edge)
    while op.node is None and op.inputs:  # the result of a conditional or a loop
        op, port = origin(op.inputs[0])
    definition = op_definition(op.kind)
    if not (definition and definition.output_arg):
        return None
    output = definition.output_arg[min(port, len(definition.output_arg) - 1)]
    defaults = {each.name: each.default_value.type for each in definition.attr}
    return DTYPES.get(
        output.type or op.attribute(output.type_attr, "type", defaults.get(output.type_attr))
    )


def _constant(edge: Edge, text: str) -> Array:
    dtype, name = _dtype(edge), edge.op.name
    if dtype is None or static_shape(edge):
        raise UsageError(f"--constant {name}: only a single number or boolean can be fixed")
    try:
        return tidy(np.asarray(_BOOLEANS[text.lower()] if dtype == BOOL else dtype.type(text)))
    except (KeyError, ValueError, OverflowError):
        raise UsageError(f"--constant {name}: {text!r} is no {dtype.name}") from None


def _input(translator: Translator, name: str, edge: Edge) -> Value:
    """Inside the model all integers are int64, and floats have the graph's type."""
    graph, dtype = translator.graph, _dtype(edge)
    if dtype is None or dtype.kind == "c":
        raise Refused(
            f"the input {name} holds text or other things than real numbers. Name the tensor of "
            "numbers that is made from it with --input-node, or pass --stacks-only"
        )
    casts = (op for op in translator.needed if op.kind == "Cast" and op.source(0) == edge)
    holds_ids = any(not is_float(_dtype(Edge(op)) or dtype) for op in casts)
    # float16 cannot count past 2048.
    is_kept = not is_float(dtype) or (holds_ids and dtype.itemsize > graph.dtype.itemsize)
    x = graph.input(name, _input_dims(translator, edge, dtype), dtype if is_kept else None)
    return x.cast(INT64) if dtype.kind in "iu" else x


def _input_dims(translator: Translator, edge: Edge, dtype: DType) -> Dims | None:
    if (shape := static_shape(edge)) is not None:
        return shape
    stated = edge.op.attribute("shape", "shape")
    version = metas_of(translator.document.proto)[edge.op.home[0]].graph_def.versions.producer
    if stated is not None and not stated.unknown_rank and version > _LAST_VERSION_WITHOUT_SCALARS:
        return []
    settings = (found.setting.op for found in map(dropout_ops, translator.needed) if found)
    is_flag = dtype == BOOL and translator.graph.given_shape() is None
    return [] if is_flag or edge.op in reach(settings, producers) else None


def _check_side_effects(translator: Translator, ends: ModelEnds) -> None:
    """Only a stateful layer may change a variable that the model reads."""
    decided = {merge.caller for merge in translator.taken}

    def earlier(op: Op) -> list[Op]:
        if op.is_given:
            return []
        inputs = [edge.op for edge in translator.taken.get(op, op.inputs)]
        calls = list(op.calls.values())
        if op in decided:
            branch = "then_branch" if translator.item(op.inputs[0]) else "else_branch"
            calls = [op.calls[op.attribute(branch, "func").name]]
        effects = (effect for call in calls for effect in call.effects)
        return [*inputs, *op.controls, *effects, *filter(None, [op.caller])]

    ops = reach((edge.op for edge in ends.outputs.values()), earlier)
    read = set(translator.weights.loaded_keys)
    if not translator.graph.failures:
        read |= translator.weights.keys_used_by(translator.graph.nodes)
    keys = translator.document.weights.keys
    for op in sorted(ops | translator.stacks.state_updates, key=lambda op: op.number):
        if _CHANGES_VARIABLE.match(op.kind) and keys.get(op.source(0).op) in read:
            translator.fail(op, Unsupported("it changes a variable that the model reads"))
