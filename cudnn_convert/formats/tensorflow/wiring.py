"""What a graph does between and around the steps of its cells."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_convert.formats.tensorflow.graph import Op, Value, origin
from cudnn_convert.formats.tensorflow.steps import SUMS, Step
from cudnn_convert.formats.tensorflow.values import scalar, small_constant

_CHOICES = {"Merge": 0, "NextIteration": 0, "LoopVariable": 0, "Select": 1, "SelectV2": 1}
"""Ops that give one of their inputs, from this one on."""
_ARITHMETIC = frozenset({*SUMS, "Sub", "Mul", "Minimum", "Maximum", "ClipByValue"})
_ELEMENT_OF = {"TensorListGetItem": 0, "TensorArrayReadV3": 2, "TensorArrayReadV2": 2}
_SEQUENCE_OF = {"TensorListFromTensor": 0, "TensorArrayScatterV3": 2, "TensorArrayScatterV2": 2}
_MOST_OPS = 200


def sources(value: Value) -> set[Value]:
    """What the value may be in inference: through loops, masks and dropout."""
    seen: set[Value] = set()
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


def _before_dropout(op: Op) -> Value | None:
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


def is_loop_state(value: Value) -> bool:
    op = origin(value).op
    fed_back = any(v.op.kind == "NextIteration" for v in op.inputs)
    return op.kind == "LoopVariable" or (op.kind == "Merge" and fed_back)


def projected(step: Step, projections: Sequence[Op]) -> Value:
    """The step's output, after its projection if it has one."""
    return next((Value(op) for op in projections if op.source(0) == step.output), step.output)


def alters_state(step: Step, output: Value) -> bool:
    """Whether a wrapper (zoneout, a clipped projection) changes what the next step gets."""
    if any(op.kind in ("Minimum", "ClipByValue") for op in output.op.consumers):
        return output != step.output
    pairs = [(step.operands[1], output), *filter(None, [step.memory])]
    return any(
        source != new and source.op.kind in _ARITHMETIC
        for old, new in pairs
        if is_loop_state(old)
        for source in sources(origin(old).op.inputs[-1])
    )


def is_bypassed(step: Step, output: Value) -> bool:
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


def loop_input(step: Step) -> Value | None:
    """The time-major sequence from which a loop reads the step's input."""
    for product in step.products:
        operand = product.source(0)
        masked = operand.op.kind in ("Mul", "Cast")
        element = operand.op.source(0).op if masked else operand.op
        if element.kind in _ELEMENT_OF:
            filled = element.source(_ELEMENT_OF[element.kind]).op
            if filled.kind in _SEQUENCE_OF:
                return filled.source(_SEQUENCE_OF[filled.kind])
    return None


def upstream(sequence: Value, time_axis: int) -> tuple[Value, bool, int]:
    """What a sequence is a rearrangement of, whether it was reversed, and that time axis."""
    backwards = False
    for _ in range(_MOST_OPS):
        sequence = origin(sequence)
        op = sequence.op
        if op.kind == "Transpose":
            order = small_constant(op.source(1))
            if order not in ([1, 0, 2], [0, 1, 2]):
                break
            time_axis = order[time_axis]
        elif _reverses(op, time_axis):
            backwards = not backwards
        elif op.kind != "Cast":
            break
        sequence = op.source(0)
    return origin(sequence), backwards, time_axis


def _reverses(op: Op, axis: int) -> bool:
    if op.kind == "ReverseSequence":
        return bool(op.attribute("seq_dim", "i") == axis)
    return op.kind == "ReverseV2" and small_constant(op.source(1)) == [axis]


def is_zero(value: Value) -> bool:
    op = origin(value).op
    for _ in range(8):
        if op.kind not in ("ExpandDims", "Cast", "Reshape", "Transpose", "Tile"):
            break
        op = op.source(0).op
    if op.kind == "Const":
        proto = op.attribute("value", "tensor")
        listed = (*proto.float_val, *proto.double_val, *proto.half_val)
        return not any(listed) and not proto.tensor_content.strip(b"\0")
    return op.kind == "ZerosLike" or (op.kind == "Fill" and scalar(op.source(1)) == 0)
