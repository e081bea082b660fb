"""A Keras recurrent layer's kernel, recurrent kernel and bias, to a stack and back."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.facts import ACTIVATIONS, StackFacts
from cudnn_convert.core.notes import Note
from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.layout import Layout, Stored, apply_layout, undo_layout
from cudnn_convert.rnn.stack import Cell, CellWeights, LayoutName, Stack, Variant

PLAIN = Layout(gru_gates="zrn", matrices="columns", biases="sum")
RESET_AFTER = replace(PLAIN, biases="joined")
CUDNN_LAYOUT = Layout(gru_gates="zrn", matrices="reshaped", biases="joined")

ROLES = ("kernel", "recurrent_kernel", "bias")
CUDNN_SETTINGS = {"activation": "tanh", "recurrent_activation": "sigmoid", "reset_after": True}
"""The config with which a plain layer computes what a CuDNN layer does."""
_KERAS_FUNCTIONS = r"(tf_)?keras\.(src\.)?activations|tensorflow\.python\.ops\."
_TENSORFLOW_NAMES = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}
"""Keras 2 saves TensorFlow's own functions under these names."""


@record
class Defaults:
    """What one generation of Keras does unless it is told otherwise."""

    library: str
    recurrent_activation: str
    reset_after: bool
    hard_sigmoid_slope: float = 0.2


KERAS_2_2 = Defaults("Keras up to 2.2 and TensorFlow 1", "hard_sigmoid", reset_after=False)
KERAS_2_3 = Defaults("Keras 2.3", "sigmoid", reset_after=False)
TF_2 = Defaults("TensorFlow 2", "sigmoid", reset_after=True)
KERAS_3 = Defaults("Keras 3", "sigmoid", reset_after=True, hard_sigmoid_slope=1 / 6)


def defaults_of(keras_version: str) -> Defaults:
    """By the version that a file states. TensorFlow 1.14 to 2.1 all say 2.2.4-tf."""
    release = [int(number) for number in re.findall(r"[0-9]{1,9}", keras_version)[:2]]
    if release < [2, 3]:
        return KERAS_2_2
    if release == [2, 3] and not keras_version.endswith("tf"):
        return KERAS_2_3
    return TF_2 if release < [3] else KERAS_3


def read_layer(
    name: str,
    directions: Sequence[Sequence[Tensor]],
    facts: StackFacts,
    defaults: Defaults,
    config: Mapping[str, Any] | None = None,
) -> Stack:
    """One layer from each direction's kernel, recurrent kernel and bias, if any; forward first.

    The shapes tell the cell and the layout. `config` holds what the file states of `activation`,
    `recurrent_activation`, `reset_after`, `go_backwards` and `time_major`; the rest is asked.
    """
    config = config or {}
    if len({tuple(tensor.shape for tensor in tensors) for tensors in directions}) != 1:
        raise Refused(f"{name}: its two directions differ in shape")
    cell, layout = stored_form(name, directions[0])
    if layout is CUDNN_LAYOUT:
        config = {**config, **CUDNN_SETTINGS}
    elif len(directions[0]) == 3:
        config = {**config, "reset_after": layout is RESET_AFTER}
    cell, variant = _equations(cell, config, facts, defaults)
    cells = [undo_layout(layout, cell, Stored(*tensors)) for tensors in directions]
    backwards = config.get("go_backwards")
    if backwards is None and len(directions) == 1:
        backwards = facts.ask("go_backwards", (False, True), "the layer's go_backwards argument")
    return replace(
        Stack.build(name, cell, [cells]),
        layout="cudnn" if layout is CUDNN_LAYOUT else "gemm",
        go_backwards=bool(backwards),
        batch_first=not config["time_major"] if "time_major" in config else None,
        variant=variant,
        origins=facts.origins,
    )


def stored_form(name: str, tensors: Sequence[Tensor]) -> tuple[Cell, Layout]:
    """The cell (rnn_tanh for any SimpleRNN) and layout that one direction's shapes imply."""
    shapes = [tensor.shape for tensor in tensors]
    if len(shapes) in (2, 3) and len(shapes[0]) == len(shapes[1]) == 2 and all(shapes[1]):
        units, columns = shapes[1]
        cells: dict[int, Cell] = {units: "rnn_tanh", 3 * units: "gru", 4 * units: "lstm"}
        cell, bias = cells.get(columns), shapes[2] if shapes[2:] else (columns,)
        if cell and bias == (columns,):
            return cell, PLAIN
        if cell == "gru" and bias == (2, columns):
            return cell, RESET_AFTER
        if cell in ("gru", "lstm") and bias == (2 * columns,):
            return cell, CUDNN_LAYOUT
    raise Refused(f"{name}: weights of the shapes {shapes} fit no Keras LSTM, GRU or SimpleRNN")


def store_cell(stack: Stack, weights: CellWeights, layout: LayoutName) -> list[Tensor]:
    """Kernel, recurrent kernel and bias (zeros where there was none) of a plain or CuDNN layer."""
    reset_after = layout == "gemm" and stack.cell == "gru" and not stack.variant.reset_before
    chosen = CUDNN_LAYOUT if layout == "cudnn" else RESET_AFTER if reset_after else PLAIN
    stored = apply_layout(chosen, stack, weights)
    assert stored.recurrent
    assert stored.bias
    bias = stored.bias.reshape(2, stack.shape.gate_rows) if reset_after else stored.bias
    return [stored.kernel, stored.recurrent, bias]


def activation_name(value: object) -> str | None:
    """The name of an activation in a config; None for a function or layer of the user's."""
    if value is None:
        return "linear"
    if isinstance(value, dict) and value.get("class_name") == "function":
        is_keras_function = re.match(_KERAS_FUNCTIONS, str(value.get("module")))
        # Keras 2 loses the module of log_softmax.
        if is_keras_function or value.get("config") == "log_softmax_v2":
            value = str(value.get("config"))
    return _TENSORFLOW_NAMES.get(value, value) if isinstance(value, str) else None


def _equations(
    cell: Cell, config: Mapping[str, Any], facts: StackFacts, defaults: Defaults
) -> tuple[Cell, Variant]:
    opaque = []

    def activation(key: str, choices: Sequence[str]) -> str:
        if key not in config:
            return facts.ask(key, list(dict.fromkeys(choices)), f"the layer's {key} argument")
        name = activation_name(config[key])
        if name is None:
            opaque.append(f"a custom {key}")
        return name or "custom"

    gates, reset_before = "sigmoid", False
    if cell == "rnn_tanh" and "activation" not in config:
        candidate = facts.plain_activation("tanh", "the layer's activation argument")
    else:
        candidate = activation("activation", ACTIVATIONS)
    if cell != "rnn_tanh":
        usual_gates = defaults.recurrent_activation, "sigmoid", "hard_sigmoid"
        gates = activation("recurrent_activation", usual_gates)
    if cell == "gru" and "reset_after" in config:
        reset_before = not config["reset_after"]
    elif cell == "gru":
        choices = defaults.reset_after, not defaults.reset_after
        reset_before = not facts.ask("reset_after", choices, "the layer's reset_after argument")
    if cell == "rnn_tanh" and candidate == "relu":
        cell, candidate = "rnn_relu", "tanh"
    return cell, Variant(
        activation=None if candidate == "tanh" else candidate,
        recurrent_activation=gates,
        hard_sigmoid_slope=defaults.hard_sigmoid_slope,
        reset_before=reset_before,
        opaque=tuple(opaque),
    )


def slots_in_layout(
    cell: Cell, slots: Sequence[Tensor], layout: LayoutName, *, averages_weights: bool = False
) -> list[Tensor]:
    """An optimizer's slots of a kernel, recurrent kernel and bias, moved as those are."""
    weights = undo_layout(stored_form("", slots)[1], cell, Stored(*slots))
    stack = Stack.build("", cell, [[weights]])
    if cell == "lstm" and not averages_weights:
        weights = shared_bias_slots(weights, stack.shape.gate_rows, summed=layout == "gemm")
    return store_cell(stack, weights, layout)


def shared_bias_slots(slots: CellWeights, rows: int, *, summed: bool) -> CellWeights:
    """For the first `rows` of the biases, where one layout has two and the other their sum.

    Both biases have the gradient that their sum has, so each has the slot of the sum.
    """
    first, second = slots.bw, slots.br
    assert first
    if summed and second:  # a layout will add the two
        halves = Tensor.of(np.where(np.arange(first.size) < rows, 0.5, 1).astype(first.dtype))
        first, second = (t.derive(lambda a: a * halves.load(), t.shape) for t in (first, second))
    elif not summed:
        rest = [second.slice(rows, second.size)] if second else []
        second = concatenate([first.slice(0, rows), *rest])
    return replace(slots, bw=first, br=second)


def bias_step_note(name: str, layout: LayoutName) -> Note:
    if layout == "gemm":
        change = (
            "moves the one bias as far as it moved each of the two, so half as far as their sum"
        )
    else:
        change = (
            "moves each of the two biases as far as it moved the one, so their sum twice as far"
        )
    return Note("changed", name, f"where two biases stand for one, a step of training {change}")
