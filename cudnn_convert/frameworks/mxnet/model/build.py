"""A whole MXNet symbol as a graph."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.ranks import Ranks, search_ranks, shapes_fit
from cudnn_convert.core.arrays import FLOAT32, dtype_named, is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.mxnet.file.attributes import unknown_attributes
from cudnn_convert.frameworks.mxnet.file.params import TYPE_NAMES
from cudnn_convert.frameworks.mxnet.file.symbol import Ref, SymbolNode, ordered, passed_through
from cudnn_convert.frameworks.mxnet.model.call import NodeCall, SymbolModel
from cudnn_convert.frameworks.mxnet.model.inputs import ExpectedShape, expected_shapes
from cudnn_convert.frameworks.mxnet.model.table import TABLE, needed_inputs
from cudnn_convert.frameworks.mxnet.read.layers import is_frozen
from cudnn_convert.frameworks.mxnet.read.reader import MxnetFile
from cudnn_convert.frameworks.mxnet.write.rnn_nodes import with_rnn_nodes
from cudnn_convert.graph.nodes import Unsupported, Value

_MOST_SEARCHED_INPUTS = 4
_Shapes = dict[SymbolNode, ExpectedShape]


def build(source: Checkpoint, options: Options) -> Builder:
    """A symbol does not state its inputs' ranks: its layers or --input-shape must show them."""
    model = _model(source)
    for stack in source.stacks:  # the graph itself says what runs, and how
        source.facts.about(stack.name).dismiss()
    shapes = expected_shapes(model)

    def with_ranks(inputs: Sequence[SymbolNode], ranks: Sequence[int]) -> _Shapes:
        pairs = zip(inputs, ranks, strict=False)
        return shapes | {n: ExpectedShape((None,) * rank, _is_ids(shapes, n)) for n, rank in pairs}

    shapes = with_ranks(model.inputs, [len(shape) for shape in options.input_shapes])

    def builders_that_fit(inputs: Sequence[SymbolNode]) -> dict[Ranks, Builder]:
        """By the ranks of these inputs."""
        if len(inputs) > _MOST_SEARCHED_INPUTS:
            return {}
        attempts = search_ranks(
            len(inputs), lambda ranks: _build(source, options, model, with_ranks(inputs, ranks))
        )
        return {ranks: builder for ranks, builder in attempts.items() if shapes_fit(builder)}

    unsure = [node for node in model.inputs if node not in shapes or not shapes[node].firm]
    if not unsure:
        return _build(source, options, model, shapes)
    unknown = [node for node in unsure if node not in shapes]
    fitting = builders_that_fit(unknown)
    if not fitting and unknown != unsure:  # the usual shapes do not hold
        unknown, fitting = unsure, builders_that_fit(unsure)
    if len(fitting) == 1 or (fitting and all(b.failures for b in fitting.values())):
        return next(iter(fitting.values()))
    batches_of_ids = (2,) * len(unknown)
    if batches_of_ids in fitting and all(_is_ids(shapes, node) for node in unknown):
        return fitting[batches_of_ids]
    raise Refused(
        f"the symbol does not determine the shape of {listed([n.name for n in unknown])}. Pass "
        f"--input-shape for each input in this order: {', '.join(n.name for n in model.inputs)}; "
        "as in --input-shape '?,?,40', where ? is a free axis"
    )


def _model(source: Checkpoint) -> SymbolModel:
    document = source.parsed(MxnetFile)
    assert document.symbol
    symbol, stacks = with_rnn_nodes(document.symbol, source.stacks)
    heads = list(zip(map(_output_name, document.symbol.heads), symbol.heads, strict=True))
    outputs = [(name, ref) for name, ref in heads if ref.node.kind != "MakeLoss"] or heads
    nodes = ordered((ref for _, ref in outputs), needed_inputs)
    # Some training scripts save the last batch along with the weights.
    weights = {k: t for k, t in document.weights.tensors.items() if not re.fullmatch(r"data\d*", k)}
    fed = {node.name: node for node in nodes if node.is_variable and node.name not in weights}
    inputs = [fed[name] for name in document.symbol.variables if name in fed]
    if all(re.fullmatch(r"data\d{1,3}", node.name) for node in inputs):  # Gluon's, by position
        inputs.sort(key=lambda node: int(node.name[4:]))
    losses = [ref.node.name for _, ref in heads if ref.node.kind == "MakeLoss"]
    frozen = {name for name, node in document.symbol.variables.items() if is_frozen(node)}
    dropped = [] if outputs is heads else losses
    return SymbolModel(nodes, inputs, outputs, dropped, weights, stacks, document.layers, frozen)


def _build(source: Checkpoint, options: Options, model: SymbolModel, shapes: _Shapes) -> Builder:
    builder = Builder(source, options)
    inputs = {node.name: _input(builder, model, node, shapes[node]) for node in model.inputs}
    results: dict[SymbolNode, list[Value]] = {}
    call = NodeCall(builder, model, results)
    for node in model.nodes:
        if node.is_variable and node.name in inputs:
            results[node] = [inputs[node.name]]
        elif not node.is_variable:
            y = builder.layer(node.name, node.op, _convert, call.at(node))
            results[node] = [y] if isinstance(y, Value) else y
    for name, ref in model.outputs:
        builder.output(name, builder.layer(ref.node.name, ref.node.op, call.value_of, ref))
    builder.readable_names = {node.name: node.name.removesuffix("_fwd") for node in model.nodes}
    if model.losses:
        builder.notes.append(Note("dropped", listed(model.losses), "a training loss"))
    return builder


def _convert(call: NodeCall) -> Value | list[Value]:
    if call.node.kind not in TABLE:
        raise Unsupported
    if unknown := unknown_attributes(call.node):
        raise Unsupported(f"the attribute {unknown[0]}")
    unchanged = passed_through(call.node)
    if unchanged and call.node.kind not in ("Dropout", "BlockGrad"):  # those two change training
        return call.value_of(unchanged)
    return TABLE[call.node.kind](call)


def _input(
    builder: Builder, model: SymbolModel, node: SymbolNode, expected: ExpectedShape
) -> Value:
    flag = node.integer("__dtype__", 0)
    stated = dtype_named(TYPE_NAMES[flag]) if 0 <= flag < len(TYPE_NAMES) else FLOAT32
    # MXNet's ids are floats, but float16 could not count a vocabulary.
    float_type = FLOAT32 if expected.ids else builder.dtype
    owner = f"{node.name}_" if model.inputs[1:] else ""
    dims = [owner + size if isinstance(size, str) else size for size in expected.dims]
    if not expected.firm:
        message = "has the usual shape for its layers; --input-shape gives another"
        builder.notes.append(Note("hint", node.name, message))
    return builder.input(node.name, dims, float_type if is_float(stated) else stated)


def _is_ids(shapes: _Shapes, node: SymbolNode) -> bool:
    return node in shapes and shapes[node].ids


def _output_name(ref: Ref) -> str:
    """As `list_outputs` has it."""
    node = ref.node
    if node.op == "RNN":
        return node.name + ("_output", "_state", "_state_cell")[min(ref.output, 2)]
    return f"{node.name}_output{ref.output if node.kind == 'SliceChannel' else ''}"
