"""Joins the cells that TensorFlow runs one by one into stacks, once the whole graph is known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple, TypeVar

from cudnn_convert.core.ordering import dependency_order
from cudnn_convert.frameworks.tensorflow.model.tracer import Tracer
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import Loop, Node, Primitive, ShapeError, Value, all_nodes
from cudnn_convert.rnn.stack import Layers, Stack

T = TypeVar("T")


@dataclass(eq=False)
class PendingStack(Node):
    """Takes x, the lengths, each h and each c. Gives y, each h and each c."""

    class Settings(NamedTuple):
        stack: Stack
        batch_first: bool
        stateful: bool
        dropout: float

    settings: Settings
    layers: Layers
    backwards: bool


def pending_stack(
    settings: PendingStack.Settings,
    layers: Layers,
    backwards: bool,
    x: Value,
    lengths: Value | None,
    starts: Sequence[Value | None],
) -> PendingStack:
    graph, shape = x.graph, settings.stack.shape
    if x.shape[2] not in (None, width := layers[0][0].w.shape[1]):
        raise ShapeError(f"it takes sequences of {width} features, not {x}")
    y = graph.fresh("y", graph.dtype, [*x.dims[:2], len(layers[0]) * shape.state_size])
    sizes = (shape.state_size, shape.hidden_size)[: settings.stack.state_count]
    batch = x.dims[0 if settings.batch_first else 1]
    count = len(layers) * len(layers[0])
    finals = [graph.fresh("final", graph.dtype, [batch, n]) for n in sizes for _ in range(count)]
    inputs = [x, lengths, *starts]
    return PendingStack(inputs, [y, *finals], graph.current, settings, layers, backwards)


def finished(graph: Tracer, nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """The nodes that the outputs need, with a call of `Builder.stack` for each pending stack."""
    nodes = _in_order(nodes, outputs)
    while joined := _with_directions_joined(graph, nodes) or _with_layers_joined(nodes, outputs):
        nodes = _in_order(joined, outputs)
    with graph.recording() as done:
        for node in nodes:
            if isinstance(node, PendingStack):
                graph.layer(node.settings.stack.name, node.settings.stack.cell, _call, graph, node)
            elif isinstance(node, Loop):
                done.append(replace(node, body=finished(graph, node.body, node.body_outputs)))
            else:
                done.append(node)
    return done


def _in_order(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Those that the outputs come from, makers first. A later node replaces an earlier maker."""
    makers = {y: node for node in nodes for y in node.outputs}

    def inputs_of(node: Node) -> list[Node]:
        own = {y for inner in all_nodes([node]) for y in inner.outputs}  # as in a loop's body
        return [makers[x] for x in node.used_values() if x in makers and x not in own]

    return dependency_order((makers[y] for y in outputs if y in makers), inputs_of)


def _pairs(nodes: Sequence[Node]) -> Iterable[tuple[PendingStack, PendingStack]]:
    """Of one stack and with the same lengths, and neither needed for the other's initial state."""
    for a, b in permutations([node for node in nodes if isinstance(node, PendingStack)], 2):
        if (a.settings, a.inputs[1]) == (b.settings, b.inputs[1]):
            starts = filter(None, (*a.inputs[2:], *b.inputs[2:]))
            if {a, b}.isdisjoint(_in_order(nodes, starts)):
                yield a, b


def _joined(a: PendingStack, b: PendingStack, y: Value, layers: Layers) -> PendingStack:
    """One call that takes a's input, and has the states of both: a's h, b's h, a's c, b's c."""
    first, second = (len(node.layers) * len(node.layers[0]) for node in (a, b))

    def interleaved(of_a: Sequence[T], of_b: Sequence[T]) -> list[T]:
        return [*of_a[:first], *of_b[:second], *of_a[first:], *of_b[second:]]

    inputs = [*a.inputs[:2], *interleaved(a.inputs[2:], b.inputs[2:])]
    outputs = [y, *interleaved(a.outputs[1:], b.outputs[1:])]
    return replace(a, inputs=inputs, outputs=outputs, layers=layers)


def _with_directions_joined(graph: Tracer, nodes: Sequence[Node]) -> list[Node] | None:
    for ahead, behind in _pairs(nodes):
        row = (*ahead.layers[0], *behind.layers[0])
        opposed = behind.backwards and not ahead.backwards and ahead.inputs[0] is behind.inputs[0]
        if not opposed or row not in ahead.settings.stack.layers or ahead.layers[1:]:
            continue
        halves = [ahead.outputs[0], behind.outputs[0]]
        size = halves[0].shape[2] or 0
        concats = (
            node.outputs[0]
            for node in nodes
            if isinstance(node, Primitive)
            and node.kind == "Concat"
            and node.inputs == halves
            and node.attributes["axis"] == 2
        )
        y = next(concats, None) or graph.fresh("y", graph.dtype, [*halves[0].dims[:2], 2 * size])
        with graph.recording() as cuts:
            for place, half in enumerate(halves):
                _define(half, shaping.cut(y, 2, place * size, (place + 1) * size))
        return [*nodes, _joined(ahead, behind, y, (row,)), *cuts]
    return None


def _with_layers_joined(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node] | None:
    uses = Counter([*outputs, *(x for node in nodes for x in node.used_values())])
    for lower, upper in _pairs(nodes):
        layers, whole = (*lower.layers, *upper.layers), lower.settings.stack.layers
        feeds = upper.inputs[0] is lower.outputs[0] and uses[lower.outputs[0]] == 1
        is_part = any(whole[start : start + len(layers)] == layers for start in range(len(whole)))
        if feeds and is_part and lower.backwards == upper.backwards:
            return [*nodes, _joined(lower, upper, upper.outputs[0], layers)]
    return None


def _call(graph: Tracer, node: PendingStack) -> None:
    (whole, batch_first, stateful, dropout), layers = node.settings, node.layers
    shape = replace(
        whole.shape,
        input_size=layers[0][0].w.shape[1],
        num_layers=len(layers),
        bidirectional=len(layers[0]) == 2,
    )
    stack = replace(whole, shape=shape, layers=layers, go_backwards=node.backwards)
    x, lengths, *starts = node.inputs
    assert x
    result = graph.stack(
        stack,
        x,
        batch_first=batch_first,
        initial_h=starts[: stack.cell_count],
        initial_c=starts[stack.cell_count :],
        lengths=lengths,
        dropout=dropout,
        stateful=stateful,
    )
    for promised, value in zip(node.outputs, [result.y, *result.h, *result.c], strict=True):
        _define(promised, value)


def _define(promised: Value, value: Value) -> None:
    value.graph.nodes.append(Primitive([value], [promised], value.graph.current, "Identity"))
