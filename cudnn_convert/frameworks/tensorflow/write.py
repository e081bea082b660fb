"""Writes a V2 checkpoint that TensorFlow 1's cells or its cuDNN layers restore by name."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.export import Export, Placed, Written, state_dict_notes
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.names import unique_name
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UsageError
from cudnn_convert.frameworks.tensorflow import prefix_of
from cudnn_convert.frameworks.tensorflow.file.bundle import save, stale_parts
from cudnn_convert.frameworks.tensorflow.file.cell_variables import (
    OPAQUE,
    cell_scope,
    find_cells,
    group_cells,
    store_stack,
)
from cudnn_convert.frameworks.tensorflow.file.library import DTYPES
from cudnn_convert.frameworks.tensorflow.file.training_state import training_state
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import PLAIN_CELL, Layers, Stack

SlotMover = Callable[[Stack, list[str], Written], dict[str, Tensor]]
"""Gives an optimizer's slots for a stack's new variables."""

_WRITABLE = frozenset(DTYPES.values())
_CUDNN_CLASSES = {
    "lstm": "LSTM",
    "gru": "GRU",
    "rnn_tanh": "RNNTanh",
    "rnn_relu": "RNNRelu",
    PLAIN_CELL: "RNN...",
}


def write(export: Export, destination: Path, options: Options) -> Written:
    prefix = checkpoint_prefix(destination)
    tensors, written = checkpoint_contents(export, options)
    save(prefix, tensors)
    written.obsolete = stale_parts(prefix_of(options.destination), prefix)
    return written


def checkpoint_prefix(destination: Path) -> Path:
    if destination.suffix.lower() in (".pb", ".pbtxt", ".meta"):
        raise UsageError(
            f"this output is a checkpoint without a graph, which TensorFlow would not load as "
            f"{destination.name}: name it {destination.stem}.ckpt"
        )
    return prefix_of(destination)


def checkpoint_contents(
    export: Export, options: Options, slots_of: SlotMover | None = None
) -> tuple[dict[str, Tensor], Written]:
    written = Written([])
    tensors = place_stacks(export.stacks, options, written, slots_of)
    add_tensors(tensors, export.tensors)
    for name, tensor in export.tensors.items():
        if tensor.dtype not in _WRITABLE or not name or "\0" in name:
            raise Refused(
                f"a checkpoint cannot hold {name!r} ({tensor.dtype.name}); pass --stacks-only"
            )
    hidden = training_state(tensors)
    written.tensors = {name: t for name, t in export.tensors.items() if name not in hidden}
    return tensors, written


def add_tensors(tensors: dict[str, Tensor], more: dict[str, Tensor]) -> None:
    if clashes := sorted(tensors.keys() & more.keys()):
        raise Refused(f"two tensors would be called {clashes[0]}; separate them with --rename")
    tensors |= more


def place_stacks(
    stacks: list[Stack], options: Options, written: Written, slots_of: SlotMover | None
) -> dict[str, Tensor]:
    """The stacks' variables by name. Says in `written` where each stack went."""
    tensors: dict[str, Tensor] = {}
    scopes: set[str] = set()
    seen: set[Layers] = set()
    forget_bias, opaque = options.target_forget_bias, options.layout == "cudnn"
    for stack in stacks:
        _require_expressible(stack, options)
        scope = unique_name(_scope(stack.name), scopes)
        scopes.add(scope)
        variables = store_stack(stack, scope, forget_bias)
        (group,) = group_cells(find_cells(variables))
        if opaque:  # a default Saver demands both copies
            variables[f"{scope}/{OPAQUE}"] = pack(stack)
        add_tensors(tensors, variables)
        if slots_of:
            add_tensors(tensors, slots_of(stack, list(variables), written))
        found_as = group.owner if opaque or group.cells[0, 0].is_canonical else group.name
        usage = _cudnn_usage(stack, scope) if opaque else _cell_usage(stack, scope, forget_bias)
        written.stacks.append(
            Placed(scope, usage, (found_as,), facts={"forget_bias": forget_bias or 0.0})
        )
        written.notes += _stack_notes(stack, options, stack.layers in seen)
        seen.add(stack.layers)
    if forget_bias is not None and not any(stack.cell == "lstm" for stack in stacks):
        written.notes.append(Note("unused", "", "--target-forget-bias had no effect: no LSTM"))
    return tensors


def _require_expressible(stack: Stack, options: Options) -> None:
    if options.layout == "cudnn":
        stack.require_standard("TensorFlow's cuDNN buffer", projection=False)
        return
    # The names of the variables show these two departures; no other would survive in the file.
    layers = tuple(tuple(replace(cell, peepholes=None) for cell in row) for row in stack.layers)
    named = replace(stack, layers=layers, variant=replace(stack.variant, reset_before=False))
    named.require_standard("a TensorFlow checkpoint")


def _scope(name: str) -> str:
    """A name that `tf.variable_scope` accepts."""
    scope = re.sub(r"[^A-Za-z0-9_./-]", "_", "/".join(filter(None, name.split("/"))))
    return scope.lstrip("_-/") or "rnn"


def _stack_notes(stack: Stack, options: Options, shared: bool) -> list[Note]:
    notes = []
    two_biases = any(weights.bw and weights.br for _, _, weights in stack.cells())
    if two_biases and options.layout != "cudnn":
        keeps_candidates = stack.cell == "gru" and not stack.variant.reset_before
        apart = ", except the candidate's" if keeps_candidates else ""
        notes.append(Note("merged", stack.name, f"its two biases are summed{apart}"))
    if (shift := options.target_forget_bias) and stack.cell == "lstm":
        message = f"{shift:g} is taken off its forget bias, for the cell to add"
        notes.append(Note("changed", stack.name, message))
    notes += state_dict_notes(stack)
    if shared:
        message = "shares another stack's weights; a checkpoint holds a copy for each"
        notes.append(Note("changed", stack.name, message))
    return notes


def _cudnn_usage(stack: Stack, scope: str) -> str:
    shape = stack.shape
    direction = ", direction='bidirectional'" if shape.bidirectional else ""
    dtype = "" if stack.dtype.name == "float32" else f", dtype=tf.{stack.dtype.name}"
    arguments = f"{shape.num_layers}, {shape.hidden_size}{direction}{dtype}, name={scope!r}"
    return f"tf.contrib.cudnn_rnn.Cudnn{_CUDNN_CLASSES[stack.known_cell]}({arguments})"


def _cell_usage(stack: Stack, scope: str, forget_bias: float | None) -> str:
    cells = f"[{_cell(stack, forget_bias)} for _ in range({stack.shape.num_layers})]"
    rest = f"x, dtype=tf.{stack.dtype.name}" + ("" if stack.batch_first else ", time_major=True")
    if stack.shape.bidirectional:
        rest += f", scope={scope + '/stack_bidirectional_rnn'!r}"
        return f"tf.contrib.rnn.stack_bidirectional_dynamic_rnn({cells}, {cells}, {rest})"
    rest += f", scope={scope + '/rnn'!r}"
    return f"tf.nn.dynamic_rnn(tf.nn.rnn_cell.MultiRNNCell({cells}), {rest})"


def _cell(stack: Stack, forget_bias: float | None) -> str:
    units, name = stack.shape.hidden_size, cell_scope(stack, forget_bias)
    if name == "basic_rnn_cell":
        activation = {"rnn_relu": ", tf.nn.relu", PLAIN_CELL: ", activation=..."}
        return f"tf.nn.rnn_cell.BasicRNNCell({units}{activation.get(stack.known_cell, '')})"
    if name == "gru_cell":
        return f"tf.nn.rnn_cell.GRUCell({units})"
    if name == "basic_lstm_cell":
        return f"tf.nn.rnn_cell.BasicLSTMCell({units}, forget_bias={forget_bias!r})"
    extras = ", use_peepholes=True" if stack.has_peepholes else ""
    extras += f", num_proj={stack.shape.proj_size}" if stack.shape.proj_size else ""
    # CudnnCompatibleLSTMCell is a fused op that has no float64.
    if stack.cell == "gru" or not (extras or stack.dtype.name == "float64"):
        return f"tf.contrib.cudnn_rnn.CudnnCompatible{stack.cell.upper()}Cell({units})"
    extras += f", forget_bias={forget_bias or 0.0!r}, name={name!r}"
    return f"tf.nn.rnn_cell.LSTMCell({units}{extras})"
