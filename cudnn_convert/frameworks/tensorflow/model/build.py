"""Builds a TensorFlow graph's whole model."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import Array, DType, is_float
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile, metas_of
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES, op_definition
from cudnn_convert.frameworks.tensorflow.model.call import tidy
from cudnn_convert.frameworks.tensorflow.model.ends import Ends, chosen_ends
from cudnn_convert.frameworks.tensorflow.model.joining import finished
from cudnn_convert.frameworks.tensorflow.model.patterns import dropout_ops
from cudnn_convert.frameworks.tensorflow.model.tracer import Tracer
from cudnn_convert.frameworks.tensorflow.model.translator import EarlierFailure, Translator
from cudnn_convert.frameworks.tensorflow.read.endpoints import producers, reach
from cudnn_convert.frameworks.tensorflow.read.graph import Edge, Op, origin
from cudnn_convert.frameworks.tensorflow.read.values import static_shape
from cudnn_convert.graph.nodes import BOOL, INT64, Dims, Unsupported, Value

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_CHANGES_VARIABLE = (
    "Assign",
    "Scatter",
    "ResourceScatter",
    "ResourceStridedSliceAssign",
    "CountUpTo",
)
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
    outputs: dict[str, Value] = {}
    for name, edge in ends.outputs.items():
        with suppress(EarlierFailure):
            y, dtype = translator.value(edge), _dtype(edge)
            outputs[name] = y.cast(dtype) if dtype and dtype.kind in "iu" else y
    _check_side_effects(translator, ends)
    if not graph.failures:
        graph.nodes = finished(graph, graph.nodes, list(outputs.values()))
    for name, y in outputs.items():
        graph.output(name, y)
    return graph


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


def _check_side_effects(translator: Translator, ends: Ends) -> None:
    """Only a stateful layer may change a variable that the model reads."""
    given = {edge.op for edge in (*ends.inputs.values(), *ends.constants)}
    decided = {merge.caller for merge in translator.taken}

    def earlier(op: Op) -> list[Op]:
        if op in given:
            return []
        inputs = [edge.op for edge in translator.taken.get(op, op.inputs)]
        calls = list(op.calls.values())
        if op in decided:
            branch = "then_branch" if translator.item(op.inputs[0]) else "else_branch"
            calls = [op.calls[op.attribute(branch, "func").name]]
        effects = (effect for call in calls for effect in call.effects)
        return [*inputs, *op.controls, *effects, *filter(None, [op.caller])]

    ops = sorted(
        reach((edge.op for edge in ends.outputs.values()), earlier), key=lambda op: op.number
    )
    keys = translator.document.weights.keys
    for op in ops:
        if (
            op.kind.startswith(_CHANGES_VARIABLE)
            and op not in translator.stacks.state_updates
            and keys.get(op.source(0).op) in translator.read_keys
        ):
            translator.fail(op, Unsupported("it changes a variable that the model reads"))
    if any(
        op.kind == "Assert" and "cuDNN" in str(op.source(1).op.node) for op in ops if op.inputs[1:]
    ):
        message = "as on the GPU, padding must come last. Keras checks that; this model does not"
        translator.graph.notes.append(Note("caution", "", message))
