"""Recurrent layers and Bidirectional, with initial states, final states and masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cudnn_convert.checkpoint.builder import MISSING
from cudnn_convert.frameworks.keras.file.classes import ACTIVATION_KEYS
from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.model.calls import KerasCall, KerasTensor, LayerFunction, flat
from cudnn_convert.frameworks.keras.model.elementwise import (
    activate,
    dropped_out,
    is_activation_layer,
    number,
)
from cudnn_convert.frameworks.keras.model.masks import handed_on, zeroed
from cudnn_convert.frameworks.keras.read.stacks import halves_of, idle_half
from cudnn_convert.frameworks.keras.rewrite.old_releases import restarts
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import pack_steps, unpack_steps
from cudnn_convert.graph.layers import Dropout, UnpackSteps
from cudnn_convert.graph.nodes import ShapeError, Unsupported, Value
from cudnn_convert.rnn.stack import Stack

_IN_THE_STACK = (
    *("units", "activation", "recurrent_activation", "use_bias", "reset_after", "go_backwards"),
    *("unit_forget_bias", "dropout", "recurrent_dropout", "implementation", "use_cudnn"),
    *("enable_caching_device", "kernel", "recurrent_kernel", "bias"),
)
_DROPOUTS = ("dropout", "recurrent_dropout")


class _Direction(NamedTuple):
    """The results of one direction."""

    y: Value
    """Of its whole stack, batch first. Output t belongs to input t."""
    columns: tuple[int, int] | None
    """Its part of `y`, if the stack has two directions."""
    backwards: bool
    states: list[Value]
    last_h: Value
    initial_h: Value | None

    def own_part(self, y: Value) -> Value:
        return shaping.cut(y, 2, *self.columns) if self.columns else y


class _Padding:
    """The mask of a call, whose unmasked steps were packed to the front of each row."""

    def __init__(self, mask: Value) -> None:
        self.mask = mask
        self._with_zeros: dict[Value, Value] = {}

    def with_zeros(self, each: _Direction) -> Value:
        """Zeros at masked steps are the same for both directions, so one call serves both."""
        if each.y not in self._with_zeros:
            layer = UnpackSteps(backwards=False, repeat=False)
            self._with_zeros[each.y] = unpack_steps(layer, each.y, self.mask, None)
        return each.own_part(self._with_zeros[each.y])

    def unpacked(self, each: _Direction, repeat: bool, before: Value | None = None) -> Value:
        if not repeat and not before:
            return self.with_zeros(each)
        layer = UnpackSteps(each.backwards, repeat)
        return unpack_steps(layer, each.own_part(each.y), self.mask, before)


def _recurrent(at: KerasCall) -> list[KerasTensor]:
    wrapped = at.layer.kind == "Bidirectional"
    halves = [_part(at, layer) for layer in at.layer.layers] if wrapped else [at]
    groups = [at.layer] if at.layer.stacks or not wrapped else at.layer.layers
    if idle := idle_half(at.layer):
        if halves[0].option("return_state") or at.mask or at.keyword("initial_state"):
            raise Unsupported("states or a mask around an idle forward half")
        halves, groups = halves[1:], groups[1:]
    chains = [_stacks(at, layer) for layer in groups]
    sequences, states, time_major = (
        bool(halves[0].option(key)) for key in ("return_sequences", "return_state", "time_major")
    )
    initial = [tensor.value.cast(at.builder.dtype) for tensor in flat(at.keyword("initial_state"))]
    x, mask = at.inputs[0].value, _mask(at, bool(initial))
    if not any(inner.config.get(key) for inner in at.layer.walk() for key in _DROPOUTS):
        at.keyword("training")  # which then changes nothing
    if at.inputs[1:] or x.rank != 3 or (mask and mask.rank != 2):
        raise ShapeError(f"it takes one batch of sequences and a mask of its steps, not {x}")
    at.require_sizes(x, 2)
    if time_major and mask:
        raise Unsupported("a mask on a time-major layer")
    x, lengths = x.cast(at.builder.dtype), None
    if mask:
        x, lengths = pack_steps(x, mask)
    elif time_major:
        x = shaping.swap(x, 0, 1)
    padding = _Padding(mask) if mask else None
    middle = len(initial) // len(chains)
    shares = initial[:middle], initial[middle:]
    passes = [
        each
        for chain, share in zip(chains, shares, strict=False)
        for each in _run(at, chain, x, share, lengths)
    ]
    repeats = at.release < (2, 4) or at.layer in at.context.repeating
    outputs = [
        _output(half, each, padding, index if wrapped else None, repeats)
        for index, (half, each) in enumerate(zip(halves, passes, strict=True), 1 if idle else 0)
    ]
    if idle:  # nothing takes its output
        at.ignore("merge_mode")
        return [KerasTensor(MISSING), KerasTensor(outputs[0])]
    outputs = _merged(at, outputs) if wrapped else outputs
    kept = handed_on(at) if sequences else None
    tensors = [
        KerasTensor(shaping.swap(y, 0, 1) if time_major and sequences else y, kept) for y in outputs
    ]
    return tensors + [KerasTensor(state) for each in passes for state in each.states if states]


def _part(at: KerasCall, layer: KerasLayer) -> KerasCall:
    return KerasCall(at.context, layer, [], {})


def _stacks(at: KerasCall, layer: KerasLayer) -> list[Stack]:
    if not layer.stacks:
        causes = (cause for cause in at.builder.source.refusals if cause.startswith(layer.path))
        raise Unsupported(next(causes, "its cell is no LSTM, GRU or SimpleRNN"))
    return [at.context.stacks[stack.name] for stack in layer.stacks]


def _mask(at: KerasCall, has_initial_state: bool) -> Value | None:
    mask = at.mask
    if mask and has_initial_state and at.release >= (3,) and not flat(at.keyword("mask")):
        at.hint("it ignores its input's mask, as Keras 3 does in a call with an initial state")
        return None
    return shaping.squeeze(mask, 2) if mask and mask.shape[2:] == (1,) else mask


def _run(
    at: KerasCall, chain: Sequence[Stack], x: Value, initial: list[Value], lengths: Value | None
) -> list[_Direction]:
    """Stacks that feed each other, or one bidirectional stack. States come cell by cell."""
    counts = [stack.state_count for stack in chain]
    directions = chain[0].shape.directions
    if initial and len(initial) != sum(counts) * directions:
        raise ShapeError(f"it has {sum(counts) * directions} states, but gets {len(initial)}")
    finals: list[list[Value]] = [[] for _ in range(directions)]
    for stack, count in zip(chain, counts, strict=True):
        own, initial = initial[: count * directions], initial[count * directions :]
        runnable, activations = _with_activation_layers(at, stack)
        halves = halves_of(stack)
        dropout, recurrent_dropout = (_rate(at, stack, key) for key in _DROPOUTS)
        frozen = [index for index, half in enumerate(halves) if half.holder in at.context.frozen]
        is_frozen = len(frozen) == len(halves)
        with at.builder.scope(at.builder.current.path, trainable=not is_frozen):
            result = at.builder.stack(
                runnable,
                dropped_out(at, x, Dropout(dropout, shared_axes=[1])),
                batch_first=True,
                initial_h=own[::count],
                initial_c=own[1::2] if count == 2 else (),
                lengths=lengths,
                recurrent_dropout=recurrent_dropout,
                frozen_directions=() if is_frozen else frozen,
                stateful=_keeps_state(at, stack),
                activations=activations,
            )
        x = result.y
        for direction, states in enumerate(finals):
            states += [result.h[direction], *result.c[direction : direction + 1]]
    size = chain[-1].shape.state_size
    return [
        _Direction(
            x,
            (index * size, (index + 1) * size) if directions == 2 else None,
            chain[0].runs_backwards(index),
            states,
            result.h[index],
            own[index * count] if own else None,
        )
        for index, states in enumerate(finals)
    ]


def _keeps_state(at: KerasCall, stack: Stack) -> bool:
    is_stateful = any(half.runner.config.get("stateful") for half in halves_of(stack))
    return is_stateful and not restarts(at.layer, at.context.document, at.builder.source.facts)


def _rate(at: KerasCall, stack: Stack, key: str) -> float:
    """A dropout rate of the stack. Its two directions share one."""
    first, *others = (number(_part(at, half.holder), key, 0) for half in halves_of(stack))
    if others and others != [first]:
        at.hint(f"its directions differ in {key}; in training both have the forward one's")
    return 0.0 if at.context.never_trains else first


def _with_activation_layers(at: KerasCall, stack: Stack) -> tuple[Stack, functional.Activations]:
    """To a stack, an activation such as LeakyReLU(0.1) is opaque. A loop can apply that layer."""
    cell, variant = _part(at, halves_of(stack)[0].holder), stack.variant
    activations = {}
    for key in ACTIVATION_KEYS:
        if is_activation_layer(cell.option(key)):
            activations[key] = functools.partial(activate, cell, key=key)
            opaque = tuple(cause for cause in variant.opaque if cause != f"a custom {key}")
            changes: dict[str, Any] = {key: key, "opaque": opaque}
            variant = replace(variant, **changes)
    return replace(stack, variant=variant), activations


def _output(
    at: KerasCall, each: _Direction, padding: _Padding | None, half: int | None, repeats: bool
) -> Value:
    """What one layer gives; `half` is its place in a Bidirectional, which gives zeros at padded
    steps unless it `repeats` its latest output there.
    """
    at.ignore(*_IN_THE_STACK, "return_state", "time_major")
    sequences, zeros = at.option("return_sequences"), at.option("zero_output_for_mask")
    unrolled, stateful = at.option("unroll"), at.option("stateful")
    shows_states = each.initial_h or at.option("return_state")
    if at.layer.stacks[1:] and at.release < (2, 2, 3) and shows_states:
        raise Unsupported("the states of stacked cells, whose order changed in Keras 2.2.3")
    for cell in [_part(at, inner) for child in at.layer.layers for inner in child.walk()]:
        cell.ignore(*_IN_THE_STACK)
        cell.refuse_unread()
    if half is not None:
        at.refuse_unread()
        zeros = sequences and not repeats
    # With a mask, the last output is not the state for an empty row or where zeros stand in.
    if not sequences and not (padding and (zeros or each.initial_h or stateful)):
        return each.last_h
    if padding is None:
        y = each.own_part(each.y)
    elif zeros and unrolled and sequences and each.backwards:
        # Unrolled on TensorFlow, Keras zeroes the reversed steps by the mask that is not reversed.
        y = padding.unpacked(each, repeat=True)
        y = zeroed(y, shaping.unsqueeze(shaping.reverse(padding.mask, 1), 2))
    else:
        repeats_state = at.release < (2, 2, 5) and not unrolled
        # Zeros stand for a stateful layer's initial state, until streaming puts its input there.
        start = each.initial_h or (
            shaping.unsqueeze(at.builder.literal([0.0]), 0) if stateful else None
        )
        y = padding.unpacked(each, not zeros, start if repeats_state else None)
    if not sequences:
        return shaping.select(y, 1, 0 if each.backwards else -1)
    # A layer gives its outputs as it computes them, and Bidirectional reverses the second half.
    return shaping.reverse(y, 1) if each.backwards != (half == 1) else y


def _merged(at: KerasCall, halves: list[Value]) -> list[Value]:
    first, second = halves
    match at.option("merge_mode", "concat"):
        case "concat":
            return [shaping.concat(halves, -1)]
        case "sum":
            return [first + second]
        case "ave":
            return [(first + second) / 2]
        case "mul":
            return [first * second]
        case None:
            return halves
        case mode:
            raise Unsupported(f"the merge mode {mode}")


LAYERS: dict[str, LayerFunction] = dict.fromkeys(
    ("LSTM", "GRU", "SimpleRNN", "CuDNNLSTM", "CuDNNGRU", "RNN", "Bidirectional"), _recurrent
)
