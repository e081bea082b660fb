"""A model's inputs and outputs, in CNTK's order."""

from __future__ import annotations

from collections.abc import Container, Iterator

from cudnn_convert.formats.cntk.graph import Graph, op_of, operands
from cudnn_convert.formats.cntk.ops import DELAYS, IDENTITIES, STACK_OP, UNKNOWN_AXES
from cudnn_convert.formats.cntk.stacks import sites_of
from cudnn_convert.lowering.builder import Builder
from cudnn_convert.lowering.cntk.items import BATCH, SEQUENCE, Item
from cudnn_convert.notes import Note, listed

_TRAINER_TOTALS = ("aggregateLoss", "aggregateEvalMetric")
"""What a trainer calls the sums of its criteria."""
_SAME_SHAPE = (*IDENTITIES, "Tanh", "ReLU", "Sigmoid", "StableSigmoid", "BatchNormalization")
_UNKNOWN_RANK = (-2,)


def model_outputs(builder: Builder, graph: Graph) -> list[tuple[str, str]]:
    """Names and values. A trainer's checkpoint also puts out its losses, which are left out."""
    training: set[str] = set()
    for node in graph.nodes:
        if node.op == "ReduceElements" and node.name in _TRAINER_TOTALS:
            training |= {node.output, *node.inputs}
    named = [
        (_output_name(graph, port), value)
        for port, value in zip(graph.ports, graph.outputs, strict=True)
    ]
    kept = [(name, value) for name, value in named if value not in training]
    if kept and len(kept) < len(named):
        dropped = listed([name for name, value in named if value in training])
        builder.notes.append(Note("dropped", "", f"the outputs that only training uses: {dropped}"))
    return kept or named


def _output_name(graph: Graph, port: str) -> str:
    function = graph.function_of(port) or graph.variables[port]
    return str(function.get("name") or graph.aliases.get(graph.resolve(port)) or port)


def arguments(graph: Graph, needed: Container[str]) -> Iterator[str]:
    """The inputs in the order of Python's `model.arguments`."""
    seen: set[str] = set()
    pending = list(reversed(graph.ports))
    while pending:
        if (uid := pending.pop()) in seen:
            continue
        seen.add(uid)
        if function := graph.function_of(uid):
            swapped = op_of(function) in ("Times", "TransposeTimes")
            pending += operands(function)[:: 1 if swapped else -1]
        elif uid in needed and graph.weight(uid) is None:
            yield uid


def add_input(builder: Builder, graph: Graph, uid: str) -> Item:
    variable = graph.variables[uid]
    name, shape, axes = variable.get("name") or uid, variable["shape"], variable["dynamic_axis"]
    if shape in (_UNKNOWN_RANK, (-1,)) and (size := _size_taken(builder, graph, uid)):
        shape = (size,)
    given, times = builder.given_shape(), [axis.name for axis in axes if axis.ordered]
    if not any(axis.number == UNKNOWN_AXES for axis in axes):
        dynamic = len(axes)
    elif given is not None and shape != _UNKNOWN_RANK:
        dynamic = min(SEQUENCE, max(0, len(given) - len(shape)))
    else:  # a placeholder that was never bound
        is_start = all(n.op in DELAYS and n.inputs[0] != uid for n in graph.users[uid])
        recurrent = any(node.op in (*DELAYS, STACK_OP, "UnpackSequence") for node in graph.nodes)
        dynamic = SEQUENCE if recurrent and not is_start else BATCH
    time = "time" if times in ([], ["defaultDynamicAxis"]) else times[0]
    dims = [*["batch", time][:dynamic], *(size if size > 0 else None for size in shape[::-1])]
    return Item(builder.input(name, None if shape == _UNKNOWN_RANK else dims), min(dynamic, 2))


def _size_taken(builder: Builder, graph: Graph, value: str) -> int | None:
    """The size of the vectors that the first layer with weights takes."""
    sizes = {sites_of(stack).x: stack.shape.input_size for stack in builder.source.stacks}
    for _ in graph.nodes:
        if value in sizes or not graph.users[value]:
            break
        user = graph.users[value][0]
        if user.op == "Times" and (matrix := graph.weight(user.inputs[0])) and matrix.ndim == 2:
            return matrix.shape[0]
        if user.op not in _SAME_SHAPE:
            break
        value = user.output
    return sizes.get(value)
