"""A layout is data. `apply_layout` and `undo_layout` are the only code that moves gates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cudnn_convert.core.arrays import FLOAT64, Array, DType, cast, copy_into
from cudnn_convert.core.record import record
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import GATES, Cell, CellWeights, Stack


@dataclass(frozen=True)
class Layout:
    """How a framework stores one direction of one layer. The default is cuDNN's and torch.nn's."""

    lstm_gates: str = "ifgo"
    gru_gates: str = "rzn"
    matrices: Literal["rows", "columns", "reshaped"] = "rows"
    """rows: (G*H, n). columns: its transpose. reshaped: (n, G*H) too, but each gate's block
    holds the elements of the (H, n) matrix in their own order, as in Keras's CuDNN layers."""
    fused: bool = False
    """W and R are one matrix, which multiplies the input followed by the state."""
    biases: Literal["two", "joined", "sum"] = "two"
    """joined: one vector, the input side first. sum: one vector of both, except that the
    candidate of cuDNN's GRU keeps its recurrent bias apart, as a vector of H."""
    forget_bias: float = 0.0
    """What the framework adds to an LSTM's forget gate at run time."""

    def gates(self, cell: Cell) -> str:
        return {"lstm": self.lstm_gates, "gru": self.gru_gates}.get(cell, GATES[cell])

    @property
    def gate_axis(self) -> int:
        return 0 if self.matrices == "rows" else 1


@record
class Stored:
    """One direction of one layer as a layout stores it."""

    kernel: Tensor
    recurrent: Tensor | None = None
    """None in a fused layout."""
    bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None
    """(P, H) in a layout of rows, else (H, P)."""


def apply_layout(layout: Layout, stack: Stack, weights: CellWeights) -> Stored:
    """One of the stack's cells in a layout, at the stack's dtype. Missing biases become zeros."""
    cell, dtype = stack.cell, stack.dtype
    kernel = _store_matrix(layout, cell, weights.w.astype(dtype))
    recurrent = _store_matrix(layout, cell, weights.r.astype(dtype))
    bias, recurrent_bias = _store_biases(layout, stack, weights)
    projection = weights.projection and weights.projection.astype(dtype)
    if projection and layout.gate_axis:
        projection = projection.transpose()
    if layout.fused:
        fused = concatenate([kernel, recurrent], 1 - layout.gate_axis)
        return Stored(fused, None, bias, recurrent_bias, projection)
    return Stored(kernel, recurrent, bias, recurrent_bias, projection)


def undo_layout(layout: Layout, cell: Cell, stored: Stored) -> CellWeights:
    """The canonical weights of one stored cell. Nothing is rounded."""
    axis, count = layout.gate_axis, len(GATES[cell])
    kernel, recurrent, projection = stored.kernel, stored.recurrent, stored.projection
    for matrix in filter(None, (kernel, recurrent)):
        if matrix.ndim != 2 or matrix.shape[axis] % count or not matrix.size:
            raise Refused(f"a matrix of shape {matrix.shape} cannot hold a {cell}'s {count} gates")
    rows = kernel.shape[axis]
    if projection and axis:
        projection = projection.transpose()
    if recurrent is None:
        width = kernel.shape[1 - axis]
        inputs = width - (projection.shape[0] if projection else rows // count)
        if inputs <= 0:
            raise Refused(f"a {cell}'s fused matrix of shape {kernel.shape} has no input part")
        kernel, recurrent = kernel.slice(0, inputs, 1 - axis), kernel.slice(inputs, width, 1 - axis)
    bw, br = _restore_biases(layout, cell, stored, rows)
    w, r = _restore_matrix(layout, cell, kernel), _restore_matrix(layout, cell, recurrent)
    return CellWeights(w, r, bw, br, projection)


def split_gates(layout: Layout, cell: Cell, tensor: Tensor) -> dict[str, Tensor]:
    """A stored matrix or bias by gate letter, for formats that keep a tensor per gate."""
    axis = layout.gate_axis if tensor.ndim == 2 else 0
    gates = layout.gates(cell)
    size = tensor.shape[axis] // len(gates)
    return {gate: tensor.slice(i * size, (i + 1) * size, axis) for i, gate in enumerate(gates)}


def join_gates(layout: Layout, cell: Cell, blocks: Mapping[str, Tensor]) -> Tensor:
    """The reverse of `split_gates`."""
    parts = [blocks[gate] for gate in layout.gates(cell)]
    if len({part.shape for part in parts}) > 1:
        raise Refused(f"the gates of one {cell} differ in shape: {[p.shape for p in parts]}")
    return concatenate(parts, layout.gate_axis if parts[0].ndim == 2 else 0)


def _reorder(array: Array, old: str, new: str, axis: int = 0) -> Array:
    if old == new:
        return array
    blocks = dict(zip(old, np.split(array, len(old), axis), strict=True))
    return np.concatenate([blocks[gate] for gate in new], axis)


def _store_matrix(layout: Layout, cell: Cell, matrix: Tensor) -> Tensor:
    canonical, gates = GATES[cell], layout.gates(cell)
    if layout.matrices == "rows":
        if gates == canonical:
            return matrix
        return matrix.derive(lambda array: _reorder(array, canonical, gates), matrix.shape)

    def store(array: Array) -> Array:
        result = np.empty(array.shape[::-1], array.dtype)
        blocks = dict(zip(canonical, np.split(array, len(gates)), strict=True))
        for gate, place in zip(gates, np.split(result, len(gates), 1), strict=True):
            block = blocks[gate]
            copy_into(
                place, block.T if layout.matrices == "columns" else block.reshape(place.shape)
            )
        return result

    return matrix.derive(store, matrix.shape[::-1])


def _restore_matrix(layout: Layout, cell: Cell, matrix: Tensor) -> Tensor:
    canonical, gates = GATES[cell], layout.gates(cell)
    if layout.matrices == "rows":
        if gates == canonical:
            return matrix
        return matrix.derive(lambda array: _reorder(array, gates, canonical), matrix.shape)
    shape = matrix.shape[::-1]
    if layout.matrices == "columns":
        return matrix.derive(lambda array: _reorder(array, gates, canonical, 1).T, shape)

    def restore(array: Array) -> Array:
        blocks = dict(zip(gates, np.split(array, len(gates), 1), strict=True))
        return np.stack([blocks[gate] for gate in canonical]).reshape(shape)

    return matrix.derive(restore, shape)


def _forget_gate(value: float, rows: int) -> Array:
    """A bias in cuDNN's order that is zero outside the LSTM's forget gate."""
    return np.repeat(np.array([0.0, value, 0.0, 0.0]), rows // 4)


def _store_biases(
    layout: Layout, stack: Stack, weights: CellWeights
) -> tuple[Tensor, Tensor | None]:
    cell, dtype = stack.cell, stack.dtype
    rows, hidden = stack.shape.gate_rows, stack.shape.hidden_size
    zeros = Tensor.full((rows,), 0.0, dtype)
    bw, br = weights.bw or zeros, weights.br or zeros
    summed = layout.biases == "sum"
    candidate_apart = summed and cell == "gru" and not stack.variant.reset_before

    def first_bias() -> Array:
        total = bw.load().astype(FLOAT64)
        second = br.load().astype(FLOAT64) if summed else np.zeros(rows)
        if candidate_apart:
            second[-hidden:] = 0.0
        if cell == "lstm":
            second -= _forget_gate(layout.forget_bias, rows)
        # Adding nothing must change nothing, not even the sign of a zero.
        np.add(total, second, out=total, where=second != 0)
        return _reorder(cast(total, dtype), GATES[cell], layout.gates(cell))

    bias = Tensor(dtype, (rows,), first_bias)
    if summed:
        return bias, br.slice(rows - hidden, rows).astype(dtype) if candidate_apart else None
    second = br.astype(dtype).derive(
        lambda array: _reorder(array, GATES[cell], layout.gates(cell)), (rows,)
    )
    return (concatenate([bias, second]), None) if layout.biases == "joined" else (bias, second)


def _restore_biases(
    layout: Layout, cell: Cell, stored: Stored, rows: int
) -> tuple[Tensor | None, Tensor | None]:
    def ordered(bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        if bias.shape != (rows,):
            raise Refused(f"a bias of shape {bias.shape} does not fit {rows} gate rows")
        if layout.gates(cell) == GATES[cell]:
            return bias
        return bias.derive(lambda array: _reorder(array, layout.gates(cell), GATES[cell]), (rows,))

    first, second = stored.bias, stored.recurrent_bias
    if layout.biases == "joined" and first:
        if first.size != 2 * rows:
            raise Refused(f"a bias of shape {first.shape} does not fit twice {rows} gate rows")
        flat = first.reshape(2 * rows)
        first, second = flat.slice(0, rows), flat.slice(rows, 2 * rows)
    bw = ordered(first)
    if layout.biases == "sum" and second:
        return bw, concatenate([Tensor.full((rows - rows // 3,), 0.0, second.dtype), second])
    br = ordered(second)
    if cell == "lstm" and layout.forget_bias:
        br = _with_forget_bias(br, layout.forget_bias, rows, stored.kernel.dtype)
    return bw, br


def _with_forget_bias(br: Tensor | None, value: float, rows: int, dtype: DType) -> Tensor:
    """The constant goes to the second bias, which is usually free, so that no sum is rounded."""
    base = br or Tensor.full((rows,), 0.0, dtype)
    return base.derive(
        lambda array: cast(array.astype(FLOAT64) + _forget_gate(value, rows), base.dtype), (rows,)
    )
