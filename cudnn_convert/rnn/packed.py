"""cuDNN's flat buffer: every cell's matrices, then every cell's biases."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cudnn_convert.core.arrays import Array, copy_into
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import BIAS_MODES, GATES, BufferShape, CellWeights, Shape, Stack


def packed_size(shape: Shape) -> int:
    """A plain `Shape` is packed with both biases and every matrix."""
    shape = BufferShape.of(shape)
    inputs = (shape.num_layers - 1) * shape.output_size
    if shape.has_first_matrices:
        inputs += shape.input_size
    columns = shape.state_size + len(BIAS_MODES[shape.biases])
    per_layer = shape.gate_rows * columns + shape.proj_size * shape.hidden_size
    return shape.directions * (shape.gate_rows * inputs + shape.num_layers * per_layer)


def input_size_for(length: int, shape: Shape) -> int | None:
    """The input size at which a stack of this shape packs to `length`, if there is one."""
    if BufferShape.of(shape).skip_input:
        fits = packed_size(replace(shape, input_size=shape.hidden_size)) == length
        return shape.hidden_size if fits else None
    per_input = shape.directions * shape.gate_rows
    if per_input <= 0:
        return None
    extra, remainder = divmod(length - packed_size(shape), per_input)
    size = shape.input_size + extra
    return size if size > 0 and not remainder else None


def unpack(name: str, buffer: Tensor, shape: Shape) -> Stack:
    """The stack in a buffer of any rank, whose length must fit exactly. Loads nothing."""
    shape = BufferShape.of(shape)
    if min(shape.input_size, shape.hidden_size, shape.num_layers) < 1 or shape.proj_size < 0:
        raise Refused(f"{name}: {describe(shape)} has a size below 1")
    if shape.skip_input and shape.input_size != shape.hidden_size:
        raise Refused(f"{name}: skip input needs as many inputs as units, unlike {describe(shape)}")
    if buffer.size != packed_size(shape):
        raise Refused(
            f"{name} holds {buffer.size:,} values, but {describe(shape)} "
            f"takes {packed_size(shape):,}"
        )
    flat = buffer.reshape(buffer.size).once()
    parts: list[list[dict[str, Tensor]]] = [
        [{} for _ in range(shape.directions)] for _ in range(shape.num_layers)
    ]
    for layer, direction, part, start, size in slots(shape):
        parts[layer][direction][part] = flat.slice(start, start + math.prod(size)).reshape(*size)
    if shape.skip_input:
        for cell in parts[0]:
            cell["w"] = _identities(shape, buffer.dtype)
    stack = Stack.build(name, shape.cell, [[CellWeights(**cell) for cell in row] for row in parts])
    return replace(stack, buffer_shape=shape)


def pack(stack: Stack, shape: BufferShape | None = None) -> Tensor:
    """The buffer that cuDNN takes for this stack, at the stack's dtype.

    It has both biases and every matrix, unless `shape` is the one that the stack was unpacked from.
    """
    stack.require_standard("cuDNN")
    shape = shape or BufferShape.of(stack.shape)

    def fill() -> Array:
        buffer = np.zeros(packed_size(shape), stack.dtype)
        for layer, direction, part, start, size in slots(shape):
            if tensor := stack.layers[layer][direction].tensors().get(part):
                place = buffer[start : start + tensor.size].reshape(size)
                copy_into(place, tensor.astype(stack.dtype).load())
        return buffer

    return Tensor(stack.dtype, (packed_size(shape),), fill)


def describe(shape: Shape) -> str:
    shape = BufferShape.of(shape)
    kind = f"{shape.num_layers}-layer {'bidirectional ' * shape.bidirectional}{shape.cell}"
    projection = f" projected to {shape.proj_size}" if shape.proj_size else ""
    biases = {"both": "", "none": " without biases"}.get(
        shape.biases, f" with only the {shape.biases} biases"
    )
    skipped = " (skip input)" if shape.skip_input else ""
    return (
        f"a {kind} of {shape.hidden_size} units{projection} on {shape.input_size} inputs"
        f"{skipped}{biases}"
    )


def _identities(shape: Shape, dtype: np.dtype) -> Tensor:
    """With skip input the first layer passes its input to every gate, as these matrices do."""
    hidden, gates = shape.hidden_size, len(GATES[shape.cell])
    return Tensor(
        dtype, (gates * hidden, hidden), lambda: np.tile(np.eye(hidden, dtype=dtype), (gates, 1))
    )


def slots(shape: BufferShape) -> Iterator[tuple[int, int, str, int, tuple[int, ...]]]:
    """Layer, direction, part, offset and shape of each piece of the buffer, in order."""
    rows, offset = shape.gate_rows, 0
    for group in (("w", "r", "projection"), BIAS_MODES[shape.biases]):
        for layer in range(shape.num_layers):
            inputs = shape.layer_input_size(layer) if layer or shape.has_first_matrices else 0
            sizes: dict[str, tuple[int, ...]] = {
                "w": (rows, inputs),
                "r": (rows, shape.state_size),
                "projection": (shape.proj_size, shape.hidden_size),
                "bw": (rows,),
                "br": (rows,),
            }
            for direction in range(shape.directions):
                for part in group:
                    if count := math.prod(sizes[part]):
                        yield layer, direction, part, offset, sizes[part]
                        offset += count
