"""Writes one stack as cuDNN's packed buffer."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from cudnn_convert.checkpoint.buffers import shape_facts
from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.checkpoint.settings import set_flags
from cudnn_convert.containers.npy import write_npy
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import BufferShape, Stack


def write(export: Export, destination: Path, options: Options) -> Written:
    stacks = export.limited_to((FLOAT16, FLOAT32, FLOAT64), "NumPy", options).stacks
    stack, *others = stacks
    if others:
        names = listed([other.name for other in stacks])
        raise Refused(
            f"raw holds one stack, but the source has {names}; pick one with --stack NAME"
        )
    shape = _buffer_shape(stack)
    with destination.open("wb") as file:
        write_npy(file, pack(stack, shape))
    # The file states nothing, so its equivalent is the description that reads it back.
    facts = shape_facts(shape) | {"cell": stack.known_cell}
    if stack.go_backwards:
        facts["go_backwards"] = True
    packing = {"biases": shape.biases, "skip_input": shape.skip_input}
    name = destination.stem
    return Written([Placed(name, set_flags(None, facts), (name,), facts=packing)])


def _buffer_shape(stack: Stack) -> BufferShape:
    """A stack that came from a buffer keeps that buffer's bias mode and skip input."""
    shape, source = BufferShape.of(stack.shape), stack.buffer_shape
    return replace(shape, biases=source.biases, skip_input=source.skip_input) if source else shape
