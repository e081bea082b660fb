"""The RNN operator, and those that work along time with or without lengths."""

from __future__ import annotations

from cudnn_convert.core.arrays import identical
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.frameworks.mxnet.file.symbol import Ref, passed_on
from cudnn_convert.frameworks.mxnet.model.call import NodeCall
from cudnn_convert.frameworks.mxnet.read.arrays import site_of
from cudnn_convert.frameworks.mxnet.read.fused import states_of
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value


def rnn(call: NodeCall) -> list[Value]:
    stack = call.model.stacks.get(call.node)
    if stack is None:
        raise Unsupported("; ".join(call.builder.source.refusals))
    count, lengths = stack.cell_count, _lengths(call)
    states = [_initial(call, ref, count) for ref in states_of(call.node)]
    h, c = states if stack.cell == "lstm" else (states[0], [])
    # The node itself runs forwards, between two reversals; the stack stands for all three.
    x = _reversed(call, call.x, lengths) if stack.go_backwards else call.x
    is_frozen = call.model.frozen.issuperset(site_of(stack).arrays)
    with call.builder.scope(call.node.name, trainable=not is_frozen):
        result = call.builder.stack(
            stack, x, initial_h=h, initial_c=c, lengths=lengths, dropout=call.node.number("p", 0.0)
        )
    y = _reversed(call, result.y, lengths) if stack.go_backwards else result.y
    finals = (result.h, result.c)[: stack.state_count]
    return [y, *(call.steps.concat([call.steps.unsqueeze(s, 0) for s in own], 0) for own in finals)]


def is_zeros(ref: Ref) -> bool:
    """Such a state's shape, with whatever batch size was written into it, does not matter."""
    return passed_on(ref).node.op in ("_zeros", "zeros_like")


def _initial(call: NodeCall, ref: Ref, count: int) -> list[Value | None]:
    if is_zeros(ref):
        return []
    stored = _stored_states(call, ref)
    if stored and stored.ndim == 3 and stored.size:
        # Module saves a state that nobody feeds as a weight, with the batch size of training.
        values = stored.load()
        if not values.any():
            return []
        if identical(values[:, 1:], values[:, :-1]):
            stored = stored.slice(0, 1, axis=1)
    state = call.builder.weight(stored, "state") if stored else call.value_of(ref)
    if state.rank != 3 or state.shape[0] not in (None, count):
        raise ShapeError(f"it takes {count} initial states, not {state}")
    return list(call.steps.unstack(state, 0, count))


def _stored_states(call: NodeCall, ref: Ref) -> Tensor | None:
    """Unrolled cells have a variable each, which a `stack` node joins."""
    if ref.node.op != "stack" or ref.node.integer("axis", 0) != 0:
        return call.model.stored(ref)
    parts = [part for part in map(call.model.stored, ref.node.inputs) if part]
    if len(parts) < len(ref.node.inputs) or len({(p.dtype, p.shape) for p in parts}) != 1:
        return None
    return concatenate([part.reshape(1, *part.shape) for part in parts])


def sequence_last(call: NodeCall) -> Value:
    axis, lengths = _time_axis(call), _lengths(call)
    if lengths is None:
        return shaping.select(call.x, axis, -1)
    rows, last = shaping.swap(call.x, axis, 1), shaping.unsqueeze(lengths - 1, 1)
    return rows.op("GatherND", last, batch_dims=1, dims=[rows.dims[0], *rows.dims[2:]])


def sequence_mask(call: NodeCall) -> Value:
    x, axis, lengths = call.x, _time_axis(call), _lengths(call)
    if lengths is None:
        return x
    valid = functional.positions(x, axis).op("Less", functional.along(x, lengths, 1 - axis))
    return valid.op("Where", x, x.like(call.node.number("value", 0.0)), dims=x.dims)


def sequence_reverse(call: NodeCall) -> Value:
    if _time_axis(call):
        raise Unsupported("an axis other than 0")
    return _reversed(call, call.x, _lengths(call))


def reverse(call: NodeCall) -> Value:
    x = call.x
    for axis in call.node.integers("axis"):
        x = shaping.reverse(x, axis) if axis else _reversed(call, x, None)
    return x


def _reversed(call: NodeCall, x: Value, lengths: Value | None) -> Value:
    if lengths:
        return x.op("ReverseSequence", lengths, time_axis=0, batch_axis=1)
    return call.steps.reverse(x)


def _time_axis(call: NodeCall) -> int:
    if call.x.rank < 2 or call.node.integer("axis", 0) not in (0, 1):
        raise ShapeError(f"its input {call.x} is no batch of sequences")
    return call.node.integer("axis", 0)


def _lengths(call: NodeCall) -> Value | None:
    if not call.node.flag("use_sequence_length"):
        return None
    lengths = call.value(-1)
    if lengths.rank != 1:
        raise ShapeError(f"it takes one length for each row, not {lengths}")
    return lengths.cast(INT64)
