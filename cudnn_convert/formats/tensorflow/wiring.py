"""What a graph does between and around the steps of its cells."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from cudnn_convert.formats.tensorflow.graph import Op, Value, origin
from cudnn_convert.formats.tensorflow.steps import WITHIN_STEP, Step
from cudnn_convert.formats.tensorflow.values import SUMS, scalar, small_constant

_CHOICES = {"Merge": 0, "NextIteration": 0, "LoopVariable": 0, "Select": 1, "SelectV2": 1}
"""Ops that give one of their inputs, from this one on."""
_ARITHMETIC = frozenset({*SUMS, "Sub", "Mul", "Minimum", "Maximum", "ClipByValue"})
_PER_STEP = WITHIN_STEP | {"MatMul", "Sub"}
_KEEPS_VALUES = ("Concat", "Cast", "Pack", "Reshape", "Transpose", "Tensor")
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


def alters_state(steps: Sequence[Step], outputs: Sequence[Value]) -> bool:
    """Whether something (zoneout, a clipped projection) changes what the next step gets."""
    clips = (op.kind in ("Minimum", "ClipByValue") for op in outputs[0].op.consumers)
    if outputs[0] != steps[0].output and any(clips):
        return True
    hidden = [(_unmasked(s.operands[1], outputs), y) for s, y in zip(steps, outputs, strict=True)]
    return _altered(hidden) or _altered([step.memory for step in steps if step.memory])


def _unmasked(state: Value, outputs: Sequence[Value]) -> Value:
    """Keras multiplies a state by a dropout mask, which is all ones in inference."""
    op = state.op
    if op.kind != "Mul" or state in outputs or scalar(op.source(1)) is not None:
        return state
    return op.source(0) if is_loop_state(op.source(0)) or op.source(0) in outputs else state


def _altered(states: Sequence[tuple[Value, Value]]) -> bool:
    """Takes each step's state before and after."""
    looped = [origin(old).op.inputs[-1] for old, _ in states if is_loop_state(old)]
    later = looped or [old for old, _ in states[1:]]
    given = {source for value in later for source in sources(value)}
    computed = {new for _, new in states}

    def changes(op: Op) -> bool:
        takes_state = not computed.isdisjoint(map(origin, op.inputs))
        return op.kind in _ARITHMETIC or (takes_state and not op.kind.startswith(_KEEPS_VALUES))

    return given.isdisjoint(computed) and any(changes(source.op) for source in given)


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


def reading_order(first: Step) -> tuple[bool, int] | None:
    """Whether a layer reads its sequence from the end, and which of its axes is time."""
    # The input may be masked or cast on its way, or pass through other cells in the same loop.
    pending = deque(product.source(0) for product in first.products)
    seen: set[Value] = set()
    while pending and len(seen) < 5 * _MOST_OPS:
        if (value := pending.popleft()) in seen or is_loop_state(value):
            continue
        seen.add(value)
        if reading := _sequence_of(value):
            return reading[1:]
        if value.op.kind in _PER_STEP:
            pending += map(origin, value.op.inputs)
    return None


def reads_backwards(first: Step) -> bool:
    """For a fused cell. Reversing a recurrent output is taken to undo an earlier reversal."""
    for sequence, backwards, _ in _inputs_of(first):
        is_output = sequence.op.kind.startswith(("TensorArrayGather", "BlockLSTM", "Pack"))
        if backwards and not is_output:
            return True
    return False


def reads_both_directions(first: Step) -> bool:
    """Whether a fused cell's input is a joined output as it is, with no other layer between."""
    given = {source for sequence, _, _ in _inputs_of(first) for source in sources(sequence)}
    return any(source.op.kind.startswith(_KEEPS_VALUES) for source in given)


def _inputs_of(step: Step) -> list[tuple[Value, bool, int]]:
    x = step.operands[0]
    if step.product.kind.startswith("BlockLSTM"):  # takes the whole sequence
        return [upstream(x, 0)]
    return [_sequence_of(element) or (element, False, 0) for element in sources(x)]


def _sequence_of(element: Value) -> tuple[Value, bool, int] | None:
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


def reads_state(product: Op, outputs: Sequence[Value]) -> bool:
    """Whether it multiplies a loop's state or, in an unrolled graph, one of these outputs."""
    operand = _unmasked(product.source(0), outputs)
    parts = operand.op.inputs if "Concat" in operand.op.kind else [operand]
    return operand in outputs or any(map(is_loop_state, parts))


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
