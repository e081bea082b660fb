"""What a graph does between and around the steps of its cells."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from cudnn_convert.core.arrays import is_float
from cudnn_convert.frameworks.tensorflow.dataflow.cell_steps import WITHIN_STEP, StepOps
from cudnn_convert.frameworks.tensorflow.dataflow.constants import (
    SUMS,
    is_zero,
    scalar,
    slice_index,
    small_constant,
)
from cudnn_convert.frameworks.tensorflow.dataflow.ops import Edge, Op, origin
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES

_CHOICES = {"Merge": 0, "NextIteration": 0, "LoopVariable": 0, "Select": 1, "SelectV2": 1}
"""Ops that give one of their inputs, from this one on."""
_ARITHMETIC = frozenset({*SUMS, "Sub", "Mul", "Minimum", "Maximum", "ClipByValue"})
_PER_STEP = WITHIN_STEP | {"MatMul", "Sub"}
_KEEPS_VALUES = ("Concat", "Cast", "Pack", "Reshape", "Transpose", "Tensor")
_ELEMENT_OF = {"TensorListGetItem": 0, "TensorArrayReadV3": 2, "TensorArrayReadV2": 2}
_SEQUENCE_OF = {"TensorListFromTensor": 0, "TensorArrayScatterV3": 2, "TensorArrayScatterV2": 2}
_STATE_PARTS = {"Split": 1, "Slice": 0}
"""A cell with `state_is_tuple=False` joins its states, and cuts them apart again."""
_MOST_OPS = 200


def sources(value: Edge) -> set[Edge]:
    """What the value may be in inference: through loops, masks and dropout."""
    seen: set[Edge] = set()
    found, pending = set(), [value]
    while pending and len(seen) < _MOST_OPS:
        value = origin(pending.pop())
        op = value.op
        if value in seen:
            continue
        seen.add(value)
        if undropped := _before_dropout(op):
            pending.append(undropped)
        elif op.kind in _CHOICES:
            pending += op.inputs[_CHOICES[op.kind] :]
        else:
            found.add(value)
    return found


def unmasked(value: Edge) -> tuple[Edge, bool]:
    """The value before dropout and before zeros replace padded steps, and whether they do."""
    found = _choices(value, of_state=False)
    live = [choice for choice in found if not is_zero(choice)]
    return (live[0], len(found) > 1) if len(live) == 1 else (origin(value), False)


def state_sources(state: Edge) -> list[Edge]:
    """What a step's state may be, or be part of. A loop's variable ends the search."""
    return _choices(state, of_state=True)


def _choices(value: Edge, of_state: bool) -> list[Edge]:
    seen: set[Edge] = set()
    found, pending = [], deque([value])
    while pending and len(seen) < _MOST_OPS:
        value = origin(pending.popleft())
        op = value.op
        if value in seen:
            continue
        seen.add(value)
        if undropped := _before_dropout(op):
            pending.append(undropped)
        elif (op.kind == "Merge" and not is_loop_state(value)) or _casts_floats(op):
            pending += op.inputs
        elif op.kind.startswith("Select") and (of_state or _compares_integers(op.source(0).op)):
            pending += op.inputs[1:]
        elif of_state and op.kind in _STATE_PARTS:
            pending.append(op.source(_STATE_PARTS[op.kind]))
        elif of_state and op.kind in ("Concat", "ConcatV2"):
            pending += op.inputs[1:] if op.kind == "Concat" else op.inputs[:-1]
        else:
            found.append(value)
    return [*found, *pending]


def _holds_floats(op: Op, attribute: str) -> bool:
    dtype = DTYPES.get(op.attribute(attribute, "type"))
    return dtype is not None and is_float(dtype)


def _casts_floats(op: Op) -> bool:
    return op.kind == "Cast" and _holds_floats(op, "SrcT") and _holds_floats(op, "DstT")


def _compares_integers(op: Op) -> bool:
    """As a step's number is compared with the lengths."""
    return op.kind.startswith(("Greater", "Less")) and not _holds_floats(op, "T")


def _before_dropout(op: Op) -> Edge | None:
    if op.kind not in ("Mul", "SelectV2") or len(op.inputs) < 2:
        return None
    mask, scaled = (1, 0) if op.kind == "Mul" else (0, 1)
    layer = {op.source(mask).op}
    for _ in range(6):
        if any(found.kind == "RandomUniform" for found in layer):
            rescaled = op.source(scaled).op
            return rescaled.source(0) if rescaled.kind in ("RealDiv", "Div", "Mul") else None
        layer = {origin(v).op for found in layer if found.kind != "Shape" for v in found.inputs[:2]}
    return None


def is_loop_state(value: Edge) -> bool:
    op = origin(value).op
    fed_back = any(v.op.kind == "NextIteration" for v in op.inputs)
    return op.kind == "LoopVariable" or (op.kind == "Merge" and fed_back)


def fed_back(state: Edge) -> Edge:
    """What a loop hands to its next round as this variable."""
    value = origin(origin(state).op.inputs[-1])
    return value.op.source(0) if value.op.kind == "NextIteration" else value


def projected(step: StepOps, projections: Mapping[Edge, Op]) -> Edge:
    """The step's output, after its projection if it has one. They come by their inputs."""
    return Edge(projections[step.output]) if step.output in projections else step.output


def alters_state(steps: Sequence[StepOps], outputs: Sequence[Edge]) -> bool:
    """Whether something (zoneout, a clipped projection) changes what the next step gets."""
    clips = (op.kind in ("Minimum", "ClipByValue") for op in outputs[0].op.consumers)
    if outputs[0] != steps[0].output and any(clips):
        return True
    hidden = [(before_ones(s.operands[1], outputs), y) for s, y in zip(steps, outputs, strict=True)]
    return _altered(hidden) or _altered([step.memory for step in steps if step.memory])


def before_ones(state: Edge, outputs: Sequence[Edge]) -> Edge:
    """Keras multiplies a state by a dropout mask, which is all ones in inference."""
    op = state.op
    if op.kind != "Mul" or state in outputs or scalar(op.source(1)) is not None:
        return state
    return op.source(0) if is_loop_state(op.source(0)) or op.source(0) in outputs else state


def _altered(states: Sequence[tuple[Edge, Edge]]) -> bool:
    """Takes each step's state before and after."""
    looped = [origin(old).op.inputs[-1] for old, _ in states if is_loop_state(old)]
    later = looped or [old for old, _ in states[1:]]
    given = {source for value in later for source in sources(value)}
    computed = {new for _, new in states}

    def changes(op: Op) -> bool:
        takes_state = not computed.isdisjoint(map(origin, op.inputs))
        return op.kind in _ARITHMETIC or (takes_state and not op.kind.startswith(_KEEPS_VALUES))

    return given.isdisjoint(computed) and any(changes(source.op) for source in given)


def is_bypassed(step: StepOps, output: Edge) -> bool:
    """Whether a residual or highway connection mixes the step's input into its output."""
    inputs = sources(step.operands[0])
    layer = [output.op]
    for _ in range(4):
        layer = [user for op in layer for user in op.consumers if user.kind != "NextIteration"]
        layer = [op for op in layer if op.kind in (*SUMS, "Mul", "RealDiv", "Identity")][:_MOST_OPS]
        for op in filter(lambda op: op.kind in SUMS, layer):
            terms = [source for value in op.inputs for source in sources(value)]
            factors = [origin(v) for term in terms if term.op.kind == "Mul" for v in term.op.inputs]
            if inputs & {*terms, *factors} and output in (*terms, *factors):
                return True
    return False


def reading_order(first: StepOps) -> tuple[bool, int] | None:
    """Whether a layer reads its sequence from the end, and which of its axes is time."""
    # The input may be masked or cast on its way, or pass through other cells in the same loop.
    pending = deque(product.source(0) for product in first.products)
    seen: set[Edge] = set()
    while pending and len(seen) < 5 * _MOST_OPS:
        if (value := pending.popleft()) in seen or is_loop_state(value):
            continue
        seen.add(value)
        if reading := _sequence_of(value):
            return reading[1:]
        if value.op.kind in _PER_STEP:
            pending += map(origin, value.op.inputs)
    return None


def _sequence_of(element: Edge) -> tuple[Edge, bool, int] | None:
    """`upstream` of the sequence that a first step's input was taken from."""
    op = element.op
    if op.kind == "Unpack":  # unrolled
        sequence, backwards, axis = upstream(op.source(0), op.attribute("axis", "i", 0) % 3)
        from_the_end = 0 < element.port == op.attribute("num", "i", 0) - 1
        return sequence, backwards != from_the_end, axis
    filled = op.source(_ELEMENT_OF[op.kind]).op if op.kind in _ELEMENT_OF else op
    if filled.kind in _SEQUENCE_OF:
        return upstream(filled.source(_SEQUENCE_OF[filled.kind]), 0)
    return None


def reads_state(product: Op, outputs: Sequence[Edge]) -> bool:
    """Whether it multiplies a loop's state or, in an unrolled graph, one of these outputs."""
    operand = before_ones(product.source(0), outputs)
    parts = operand.op.inputs if "Concat" in operand.op.kind else [operand]
    return operand in outputs or any(map(is_loop_state, parts))


def upstream(sequence: Edge, time_axis: int) -> tuple[Edge, bool, int]:
    """What a sequence is a rearrangement of, whether it was reversed, and that time axis."""
    backwards = False
    for _ in range(_MOST_OPS):
        sequence = origin(sequence)
        op = sequence.op
        if change := moved(op, time_axis):
            time_axis, backwards = change[0], backwards != change[1]
        elif op.kind != "Cast":
            break
        sequence = op.source(0)
    return origin(sequence), backwards, time_axis


def moved(op: Op, time_axis: int) -> tuple[int, bool] | None:
    """If the op only swaps batch and time, or reverses time: its input's time axis, and which."""
    if op.kind == "Transpose":
        order = _permutation(op.source(1))
        return (order[time_axis], False) if order in ([1, 0, 2], [0, 1, 2]) else None
    reversed_axes = _reversed_axes(op)
    return (time_axis, bool(reversed_axes)) if reversed_axes in ([], [time_axis]) else None


def _permutation(value: Edge) -> Any:
    op = value.op
    if op.kind == "ConcatV2" and len(op.inputs) == 3 and op.source(1).op.kind == "Range":
        # `dynamic_rnn` writes it as [1, 0] followed by range(2, rank).
        return [1, 0, 2] if small_constant(op.source(0)) == [1, 0] else None
    return small_constant(value)


def _reversed_axes(op: Op) -> list[int] | None:
    """Of a tensor of rank 3; None if the op does anything else to it."""
    if op.kind == "ReverseSequence":
        return [op.attribute("seq_dim", "i") % 3]
    if op.kind in ("Reverse", "ReverseV2"):
        axes = small_constant(op.source(1))
        if not isinstance(axes, list):
            return None
        marked = [axis for axis, flag in enumerate(axes) if flag]  # TensorFlow 0.12's form
        return marked if op.kind == "Reverse" else [axis % 3 for axis in axes]
    index = list(slice_index(op)) if op.kind == "StridedSlice" else []
    if ... in index:
        at = index.index(...)
        index[at : at + 1] = [slice(None, None, 1)] * (4 - len(index))
    forwards = (slice(None, None, 1), slice(0, None, 1))
    backwards = (slice(None, None, -1), slice(-1, None, -1))
    if not index or any(item not in (*forwards, *backwards) for item in index):
        return None
    return [axis for axis, item in enumerate(index) if item in backwards]
