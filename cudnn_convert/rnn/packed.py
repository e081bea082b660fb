"""cuDNN's flat buffer: every cell's matrices, then every cell's biases."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from cudnn_convert.arrays import Array, copy_into
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import CellWeights, Shape, Stack
from cudnn_convert.tensor import Tensor


def packed_size(shape: Shape) -> int:
    inputs = shape.input_size + (shape.num_layers - 1) * shape.output_size
    per_layer = shape.gate_rows * (shape.state_size + 2) + shape.proj_size * shape.hidden_size
    return shape.directions * (shape.gate_rows * inputs + shape.num_layers * per_layer)


def input_size_for(length: int, shape: Shape) -> int | None:
    """The input size at which a stack of this shape packs to `length`, if there is one."""
    per_input = shape.directions * shape.gate_rows
    if per_input <= 0:
        return None
    extra, remainder = divmod(length - packed_size(shape), per_input)
    size = shape.input_size + extra
    return size if size > 0 and not remainder else None


def unpack(name: str, buffer: Tensor, shape: Shape) -> Stack:
    """The stack in a buffer of any rank, whose length must fit exactly. Loads nothing."""
    if min(shape.input_size, shape.hidden_size, shape.num_layers) < 1 or shape.proj_size < 0:
        raise Refused(f"{name}: {describe(shape)} has a size below 1")
    if buffer.size != packed_size(shape):
        raise Refused(
            f"{name} holds {buffer.size:,} values, but {describe(shape)} "
            f"takes {packed_size(shape):,}"
        )
    flat = buffer.reshape(buffer.size).once()
    parts: list[list[dict[str, Tensor]]] = [
        [{} for _ in range(shape.directions)] for _ in range(shape.num_layers)
    ]
    for layer, direction, part, start, size in _slots(shape):
        parts[layer][direction][part] = flat.slice(start, start + math.prod(size)).reshape(*size)
    return Stack.build(name, shape.cell, [[CellWeights(**cell) for cell in row] for row in parts])


def pack(stack: Stack) -> Tensor:
    """The buffer that cuDNN takes for this stack, at the stack's dtype."""
    stack.require_standard("cuDNN")

    def fill() -> Array:
        buffer = np.zeros(packed_size(stack.shape), stack.dtype)
        for layer, direction, part, start, size in _slots(stack.shape):
            if tensor := stack.layers[layer][direction].tensors().get(part):
                place = buffer[start : start + tensor.size].reshape(size)
                copy_into(place, tensor.astype(stack.dtype).load())
        return buffer

    return Tensor(stack.dtype, (packed_size(stack.shape),), fill)


def describe(shape: Shape) -> str:
    kind = f"{shape.num_layers}-layer {'bidirectional ' * shape.bidirectional}{shape.cell}"
    projection = f" projected to {shape.proj_size}" * bool(shape.proj_size)
    return f"a {kind} of {shape.hidden_size} units{projection} on {shape.input_size} inputs"


def _slots(shape: Shape) -> Iterator[tuple[int, int, str, int, tuple[int, ...]]]:
    """Layer, direction, part, offset and shape of each piece of the buffer, in order."""
    rows, offset = shape.gate_rows, 0
    for group in (("w", "r", "projection"), ("bw", "br")):
        for layer in range(shape.num_layers):
            sizes: dict[str, tuple[int, ...]] = {
                "w": (rows, shape.layer_input_size(layer)),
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
