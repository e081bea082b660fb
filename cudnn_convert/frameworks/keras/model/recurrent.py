"""Recurrent layers and Bidirectional, with initial states, final states and masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cudnn_convert.checkpoint.builder import MISSING
from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.keras.file.model import KerasLayer
from cudnn_convert.frameworks.keras.model.elementwise import (
    KERAS_ACTIVATIONS,
    activate,
    is_activation_layer,
)
from cudnn_convert.frameworks.keras.model.masks import handed_on, zeroed
from cudnn_convert.frameworks.keras.model.site import Flow, LayerFunction, Site, flat
from cudnn_convert.frameworks.keras.read.stacks import halves_of, idle_half
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.nodes import INT64, ShapeError, Unsupported, Value
from cudnn_convert.rnn.stack import Stack

_IN_THE_STACK = (
    *("units", "activation", "recurrent_activation", "use_bias", "reset_after", "go_backwards"),
    *("unit_forget_bias", "dropout", "recurrent_dropout", "implementation", "use_cudnn"),
    *("enable_caching_device", "kernel", "recurrent_kernel", "bias"),
)
_DROPOUTS = ("dropout", "recurrent_dropout")


class Pass(NamedTuple):
    """One direction's results. `y` is batch-major, and output t belongs to input t."""

    y: Value
    backwards: bool
    states: list[Value]
    start: Value | None
    """The initial h, if one was given."""


class Packing:
    """Moves each row's unmasked steps to its front, which is all that `sequence_lens` can say."""

    def __init__(self, mask: Value) -> None:
        self.mask, self._ones = mask, mask.cast(INT64)
        self._seen = self._ones.op("CumSum", 1)
        self._total = functional.reduce(self._ones, "Sum", [1], keep=True)
        self.lengths = shaping.squeeze(self._total, 1)

    def pack(self, x: Value) -> Value:
        steps = shaping.expand(functional.positions(self.mask, 1), shaping.sizes(self.mask))
        places = self.mask.op("Where", self._seen - 1, self._total + steps - self._seen)
        return _steps_at(x, steps.op("ScatterElements", places, steps, axis=1))

    def unpack(self, packed: Pass, zeros: bool, before: Value | None) -> Value:
        """A masked step gives zeros, or else the latest output, or `before` if there is none."""
        index = self._seen - self._ones if packed.backwards else self._seen - 1
        started = index.op("Less", self._total) if packed.backwards else index.op("Greater", -1)
        y = _steps_at(packed.y, zeroed(index, started))
        keep = shaping.unsqueeze(self.mask if zeros else started, 2)
        return keep.op("Where", y, shaping.unsqueeze(before, 1)) if before else zeroed(y, keep)


def _steps_at(x: Value, index: Value) -> Value:
    return x.op("GatherND", shaping.unsqueeze(index, 2), batch_dims=1, dims=x.dims)


def _recurrent(at: Site) -> list[Flow]:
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
    initial = [flow.value.cast(at.builder.dtype) for flow in flat(at.keyword("initial_state"))]
    x, mask = at.flows[0].value, _mask(at, bool(initial))
    if not any(inner.config.get(key) for inner in at.layer.walk() for key in _DROPOUTS):
        at.keyword("training")  # which then changes nothing
    if at.flows[1:] or x.rank != 3 or (mask and mask.rank != 2):
        raise ShapeError(f"it takes one batch of sequences and a mask of its steps, not {x}")
    at.require_sizes(x, 2)
    if time_major and mask:
        raise Unsupported("a mask on a time-major layer")
    packing = Packing(mask) if mask else None
    x = shaping.swap(x, 0, 1) if time_major else packing.pack(x) if packing else x
    middle = len(initial) // len(chains)
    shares = initial[:middle], initial[middle:]
    passes = [
        each
        for chain, share in zip(chains, shares, strict=False)
        for each in _run(at, chain, x, share, packing)
    ]
    repeats = at.release < (2, 4) or at.layer in at.context.repeating
    outputs = [
        _output(half, each, packing, index + bool(idle) if wrapped else None, repeats)
        for index, (half, each) in enumerate(zip(halves, passes, strict=True))
    ]
    if idle:
        at.ignore("merge_mode")
        return [Flow(MISSING), Flow(outputs[0])]  # nothing takes the idle half's output
    outputs = _merged(at, outputs) if wrapped else outputs
    kept = handed_on(at) if sequences else None
    flows = [Flow(shaping.swap(y, 0, 1) if time_major and sequences else y, kept) for y in outputs]
    return flows + [Flow(state) for each in passes for state in each.states if states]


def _part(at: Site, layer: KerasLayer) -> Site:
    return Site(at.context, layer, [], {})


def _stacks(at: Site, layer: KerasLayer) -> list[Stack]:
    if not layer.stacks:
        causes = (cause for cause in at.builder.source.refusals if cause.startswith(layer.path))
        raise Unsupported(next(causes, "its cell is no LSTM, GRU or SimpleRNN"))
    return [at.context.stacks[stack.name] for stack in layer.stacks]


def _mask(at: Site, has_initial_state: bool) -> Value | None:
    mask = at.mask
    if mask and has_initial_state and at.release >= (3,) and not flat(at.keyword("mask")):
        at.hint("it ignores its input's mask, as Keras 3 does in a call with an initial state")
        return None
    return shaping.squeeze(mask, 2) if mask and mask.shape[2:] == (1,) else mask


def _run(
    at: Site, chain: Sequence[Stack], x: Value, initial: list[Value], packing: Packing | None
) -> list[Pass]:
    """Stacks that feed each other, or one bidirectional stack. States come cell by cell."""
    counts = [stack.state_count for stack in chain]
    directions = chain[0].shape.directions
    if initial and len(initial) != sum(counts) * directions:
        raise ShapeError(f"it has {sum(counts) * directions} states, but gets {len(initial)}")
    finals: list[list[Value]] = [[] for _ in range(directions)]
    for stack, count in zip(chain, counts, strict=True):
        own, initial = initial[: count * directions], initial[count * directions :]
        runnable, activations = _with_activation_layers(at, stack)
        result = at.builder.stack(
            runnable,
            x,
            batch_first=True,
            initial_h=own[::count],
            initial_c=own[1::2] if count == 2 else (),
            lengths=packing.lengths if packing else None,
            activations=activations,
        )
        x = result.y
        for direction, states in enumerate(finals):
            states += [result.h[direction], *result.c[direction : direction + 1]]
    size = chain[-1].shape.state_size
    return [
        Pass(
            shaping.cut(x, 2, index * size, (index + 1) * size) if directions == 2 else x,
            chain[0].runs_backwards(index),
            states,
            own[index * count] if own else None,
        )
        for index, states in enumerate(finals)
    ]


def _with_activation_layers(at: Site, stack: Stack) -> tuple[Stack, functional.Activations]:
    """To a stack, an activation such as LeakyReLU(0.1) is opaque. A loop can apply that layer."""
    cell, variant = _part(at, halves_of(stack)[0].holder), stack.variant
    activations = dict(KERAS_ACTIVATIONS)
    for key in ("activation", "recurrent_activation"):
        if is_activation_layer(cell.option(key)):
            activations[key] = functools.partial(activate, cell, key=key)
            opaque = tuple(cause for cause in variant.opaque if cause != f"a custom {key}")
            changes: dict[str, Any] = {key: key, "opaque": opaque}
            variant = replace(variant, **changes)
    return replace(stack, variant=variant), activations


def _output(
    at: Site, each: Pass, packing: Packing | None, half: int | None, repeats: bool
) -> Value:
    """What one layer gives; `half` is its place in a Bidirectional, which gives zeros at padded
    steps unless it `repeats` its latest output there.
    """
    at.ignore(*_IN_THE_STACK, "return_state", "time_major")
    sequences, zeros = at.option("return_sequences"), at.option("zero_output_for_mask")
    unrolled, y = at.option("unroll"), each.y
    if at.option("stateful"):
        message = "it is stateful in Keras; here every run starts from a zero state"
        at.builder.notes.append(Note("caution", at.layer.path, message))
    if at.layer.stacks[1:] and at.release < (2, 2, 3) and (each.start or at.option("return_state")):
        raise Unsupported("the states of stacked cells, whose order changed in Keras 2.2.3")
    for cell in [_part(at, inner) for child in at.layer.layers for inner in child.walk()]:
        cell.ignore(*_IN_THE_STACK)
        cell.refuse_unread()
    if half is not None:
        at.refuse_unread()
        zeros = sequences and not repeats
    if packing and zeros and unrolled and sequences and each.backwards:
        # Unrolled on TensorFlow, Keras zeroes the reversed steps by the mask that is not reversed.
        y = packing.unpack(each, zeros=False, before=None)
        y = zeroed(y, shaping.unsqueeze(shaping.reverse(packing.mask, 1), 2))
    elif packing:
        repeats_state = at.release < (2, 2, 5) and not unrolled
        y = packing.unpack(each, zeros, each.start if repeats_state else None)
    if not sequences:
        return shaping.select(y, 1, 0 if each.backwards else -1)
    # A layer gives its outputs as it computes them, and Bidirectional reverses the second half.
    return shaping.reverse(y, 1) if each.backwards != (half == 1) else y


def _merged(at: Site, halves: list[Value]) -> list[Value]:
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
