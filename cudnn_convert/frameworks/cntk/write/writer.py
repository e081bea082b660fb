"""Writes stacks as a v2 model with one input and one output for each."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64, cast
from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.cntk.file.encode import encode
from cudnn_convert.frameworks.cntk.file.ops import (
    DYNAMIC_AXIS,
    INPUT,
    PARAMETER,
    RECURRENT_OP_NAMES,
)
from cudnn_convert.frameworks.cntk.file.schema import Axis
from cudnn_convert.frameworks.cntk.write.emit import Emitter, composite
from cudnn_convert.rnn.stack import Stack

FLOATS = (FLOAT16, FLOAT32, FLOAT64)


def write(export: Export, destination: Path, options: Options) -> Written:
    stacks = export.limited_to(FLOATS, "CNTK", options).stacks
    emitter, outputs, written = Emitter(), [], Written([])
    for index, stack in enumerate(stacks):
        # Inputs that share a sequence axis would have to be equally long.
        time = Axis(DYNAMIC_AXIS, f"sequence_{index}" if index else "defaultDynamicAxis", True)
        axes = time, Axis(DYNAMIC_AXIS, "defaultBatchAxis", False)
        size, name = stack.shape.input_size, f"{stack.name}_input"
        x = emitter.variable(INPUT, stack.dtype, [size], axes, name=name)
        if options.layout == "cudnn":
            outputs.append(emitter.optimized(stack, x, PARAMETER, name=stack.name))
        else:
            y = emitter.recurrences(stack, x, PARAMETER)
            outputs.append(emitter.function("NoOp", y, name=stack.name))
            written.notes += bias_notes(stack)
        written.stacks.append(placed(stack, options))
    if len(outputs) > 1:
        emitter.function("Combine", *outputs)
    document = composite(emitter.uid("CompositeFunction"), emitter.functions[-1]["uid"])
    document |= {"inputs": emitter.variables, "primitive_functions": emitter.functions}
    if len(stacks) == 1:
        document["name"] = stacks[0].name
    encode(document, destination)
    return written


def bias_notes(stack: Stack) -> list[Note]:
    summed = stack.cell != "gru" or stack.variant.reset_before
    if summed and any(weights.br for _, _, weights in stack.cells()):
        return [Note("merged", stack.name, "its two biases are summed")]
    return []


def placed(stack: Stack, options: Options) -> Placed:
    usage = _optimized_usage(stack) if options.layout == "cudnn" else _layers_usage(stack)
    expected = None
    if (clip := stack.variant.cell_clip) is not None:  # it is a constant of the stack's type
        rounded = float(cast(np.array(clip), stack.dtype))
        expected = replace(stack, variant=replace(stack.variant, cell_clip=rounded))
    # The reader joins two directions into one stack only if the forward one comes first.
    is_split = stack.go_backwards and stack.shape.bidirectional
    return Placed(stack.name, usage, None if is_split else (stack.name,), expected)


def _optimized_usage(stack: Stack) -> str:
    shape = stack.shape
    op = RECURRENT_OP_NAMES[stack.cell]
    return (
        f"C.optimized_rnnstack(x, weights, {shape.hidden_size}, {shape.num_layers}, "
        f"bidirectional={shape.bidirectional}, recurrent_op={op!r})"
    )


def _layers_usage(stack: Stack) -> str:
    """In the names of `cntk.layers`, or else how to take the stack out of the file."""
    shape, variant, activation = stack.shape, stack.variant, stack.activation
    if (
        variant.recurrent_activation != "sigmoid"
        or variant.cell_clip is not None
        or activation in ("linear", "hard_sigmoid")
        or (stack.cell == "gru" and not variant.reset_before)
    ):
        return f"C.load_model(path).find_by_name({stack.name!r}, -1)"
    arguments = [str(shape.state_size)]
    if shape.proj_size:
        arguments.append(f"cell_shape={shape.hidden_size}")
    if activation != "tanh" or stack.cell == "rnn_tanh":
        arguments.append(f"activation=C.{activation}")
    if stack.has_peepholes:
        arguments.append("use_peepholes=True")
    kind = {"lstm": "LSTM", "gru": "GRU"}.get(stack.cell, "RNNStep")
    cell = f"{kind}({', '.join(arguments)})"
    ahead, behind = f"Recurrence({cell})", f"Recurrence({cell}, go_backwards=True)"
    first, second = (behind, ahead) if stack.go_backwards else (ahead, behind)
    layer = f"Sequential([({first}, {second}), C.splice])" if shape.bidirectional else first
    return f"For(range({shape.num_layers}), lambda: {layer})" if shape.num_layers > 1 else layer
