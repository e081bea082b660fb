"""A model's inputs and outputs, in CNTK's order."""

from __future__ import annotations

from collections.abc import Container, Iterator

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.containers.limits import MAX_RANK
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.frameworks.cntk.file.ops import (
    ALL_AXES,
    DELAYS,
    IDENTITIES,
    STACK_OP,
    UNKNOWN_AXES,
)
from cudnn_convert.frameworks.cntk.model.arithmetic import reduced_axes
from cudnn_convert.frameworks.cntk.model.dynamic_axes import BATCH, SEQUENCE, CntkValue
from cudnn_convert.frameworks.cntk.read.graph import CntkGraph, CntkNode, op_of, operands
from cudnn_convert.frameworks.cntk.read.reader import CntkModel
from cudnn_convert.frameworks.cntk.read.stacks import site_of

_TRAINER_TOTALS = ("aggregateLoss", "aggregateEvalMetric")
"""What a trainer calls the sums of its criteria."""
_CRITERIA = (
    *("ForwardBackward", "EditDistanceError", "LatticeSequenceWithSoftmax", "LambdaRank", "NDCG"),
    *("SquaredError", "CrossEntropyWithSoftmax", "ClassificationError", "Logistic", "SumAll"),
)
_SAME_SHAPE = (
    *IDENTITIES,
    *("Tanh", "ReLU", "Sigmoid", "StableSigmoid", "BatchNormalization"),
    *("Plus", "Minus", "ElementTimes"),
)
_UNKNOWN_RANK = (-2,)


def model_outputs(builder: Builder, graph: CntkGraph) -> list[tuple[str, str]]:
    """Names and values. A trainer's checkpoint also puts out its losses, which are left out."""
    totals: set[str] = set()
    summands: set[str] = set()
    for node in graph.nodes:
        if _is_criterion(node) or not totals.isdisjoint(node.inputs):
            totals.add(node.output)
        if node.op == "ReduceElements" and node.name in _TRAINER_TOTALS:
            summands.update(node.inputs)
    named, runnable, kept = [], [], []
    counter = None
    for uid, value in zip(graph.output_uids, graph.outputs, strict=True):
        named.append(output := (_output_name(graph, uid), value))
        if value not in totals:
            runnable.append(output)
            if value not in summands and uid != counter:
                kept.append(output)
        # After a total, a trainer lists its first operand, by which it counts samples.
        function = graph.function_of(uid) if value in totals else None
        counter = function and function["inputs"][0]
    # A trainer that was given no model has only the loss of each sample to show.
    kept = kept or runnable or named
    if dropped := [name for name, _ in sorted(set(named).difference(kept))]:
        message = f"the outputs that only training uses: {listed(dropped)}"
        builder.notes.append(Note("dropped", "", message))
    return kept


def _is_criterion(node: CntkNode) -> bool:
    """Whether it gives one number for a whole minibatch."""
    if node.op != "ReduceElements":
        return node.op in _CRITERIA
    return any(axis.number == ALL_AXES for axis in reduced_axes(node))


def _output_name(graph: CntkGraph, uid: str) -> str:
    function = graph.function_of(uid) or graph.variables[uid]
    return str(function.get("name") or graph.aliases.get(graph.resolve(uid)) or uid)


def arguments(graph: CntkGraph, needed: Container[str]) -> Iterator[str]:
    """The inputs in the order of Python's `model.arguments`."""
    seen: set[str] = set()
    # An input that is also an output comes first.
    pending = sorted(graph.output_uids, key=lambda uid: bool(graph.function_of(uid)))[::-1]
    while pending:
        if (uid := pending.pop()) in seen:
            continue
        seen.add(uid)
        if function := graph.function_of(uid):
            # Python lists the operands of a product in the reverse of the file's order.
            is_product = op_of(function) in ("Times", "TransposeTimes")
            pending += operands(function) if is_product else reversed(operands(function))
        elif uid in needed and graph.weight(uid) is None:
            yield uid


def add_input(builder: Builder, graph: CntkGraph, uid: str) -> CntkValue:
    variable = graph.variables[uid]
    name, shape, axes = variable.get("name") or uid, variable["shape"], variable["dynamic_axis"]
    if shape in (_UNKNOWN_RANK, (-1,)) and (taken := _shape_taken(builder, graph, uid)):
        shape = taken if shape == _UNKNOWN_RANK or len(taken) == 1 else shape
    given, times = builder.given_shape(), [axis.name for axis in axes if axis.ordered]
    if not any(axis.number == UNKNOWN_AXES for axis in axes):
        dynamic = len(axes)
    elif given is not None and shape != _UNKNOWN_RANK:
        dynamic = min(SEQUENCE, max(0, len(given) - len(shape)))
    else:  # a placeholder that was never bound
        is_start = all(n.op in DELAYS and n.inputs[0] != uid for n in graph.users[uid])
        recurrent = any(node.op in (*DELAYS, STACK_OP, "UnpackSequence") for node in graph.nodes)
        given_time = given is not None and given[1:2] == (None,)
        dynamic = SEQUENCE if given_time or (recurrent and not is_start) else BATCH
    time = "time" if times in ([], ["defaultDynamicAxis"]) else times[0]
    dims = [*["batch", time][:dynamic], *(size if size > 0 else None for size in shape[::-1])]
    return CntkValue(
        builder.input(name, None if shape == _UNKNOWN_RANK else dims), min(dynamic, SEQUENCE)
    )


def _shape_taken(builder: Builder, graph: CntkGraph, value: str) -> tuple[int, ...] | None:
    """That of the samples which the first layer with weights takes, in the file's order."""
    model = builder.source.parsed(CntkModel)
    shapes = {site_of(stack).x: (stack.shape.input_size,) for stack in builder.source.stacks}
    for _ in graph.nodes:
        if value in shapes or not graph.users[value]:
            break
        user = graph.users[value][0]
        weight, attributes = graph.weight(user.inputs[0]), user.attributes
        if weight and user.op == "Times":
            mapped = min(max(0, attributes.get("inferInputRankToMap", 0)), MAX_RANK)
            return (*weight.shape[::-1][attributes["outputRank"] :], *[-1] * mapped)
        if weight and user.op == "Convolution" and weight.ndim > 2:
            channels = weight.shape[1] * attributes.get("groups", 1)
            return None if attributes.get("transpose") else (*[-1] * (weight.ndim - 2), channels)
        if user.op not in _SAME_SHAPE or not all(
            other == value or model.constants.get(other) for other in user.inputs
        ):
            break
        value = user.output
    return shapes.get(value)
