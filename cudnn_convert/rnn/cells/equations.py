"""A recognised cell, and its weights in cuDNN's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cudnn_convert.core.arrays import FLOAT64, Array, cast, common_dtype, is_float
from cudnn_convert.core.tensor import Tensor, concatenate
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.cells.terms import Part
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack, Variant


class Gate(NamedTuple):
    """W x + R h, and the constants that are added on each side."""

    w: Part
    r: Part
    bw: tuple[Part, ...] = ()
    br: tuple[Part, ...] = ()
    peephole: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Equations:
    """What a step computes, and from which weights. Equal for all steps of one cell."""

    cell: Cell
    variant: Variant
    gates: tuple[Gate, ...]
    """In cuDNN's order."""
    projection: Part | None = None

    @property
    def parts(self) -> list[Part]:
        found = [p for g in self.gates for p in (g.w, *g.bw, g.r, *g.br, *g.peephole)]
        return [*found, self.projection] if self.projection else found

    @property
    def weights(self) -> list[Any]:
        return list(dict.fromkeys(part.weight for part in self.parts if part.weight is not None))

    @property
    def forget_bias(self) -> float:
        """The number that an LSTM adds to its forget gate, besides any weights."""
        biases = (*self.gates[1].bw, *self.gates[1].br) if self.cell == "lstm" else ()
        return float(sum(part.scale for part in biases if part.weight is None))

    def build(self, tensor_of: Callable[[Any], Tensor] = lambda tensor: tensor) -> CellWeights:
        """Raises `Refused` if the tensors do not have the shapes of a cell."""
        return _Assembly(self, {weight: tensor_of(weight) for weight in self.weights}).weights()


class _Assembly:
    def __init__(self, equations: Equations, tensors: dict[Any, Tensor]) -> None:
        if not all(is_float(tensor.dtype) and tensor.size for tensor in tensors.values()):
            raise Refused("a cell's weights are empty or not floating-point")
        self.equations, self.tensors = equations, tensors
        self.dtype = common_dtype({tensor.dtype for tensor in tensors.values()})
        first = equations.gates[0].r
        self.hidden = len(_rows(first, self._matrix(first)))

    def weights(self) -> CellWeights:
        gates, last = self.equations.gates, self.equations.projection
        projection = self._matrices([last]) if last else None
        state_size = projection.shape[0] if projection else self.hidden
        weights = CellWeights(
            self._matrices([gate.w for gate in gates], -state_size),
            self._matrices([gate.r for gate in gates], state_size),
            self._vectors([gate.bw for gate in gates]),
            self._vectors([gate.br for gate in gates]),
            projection,
            self._peepholes(gates),
        )
        Stack.build("a cell", self.equations.cell, [[weights]])
        return weights

    def _matrix(self, part: Part) -> Tensor:
        matrix = self.tensors[part.weight]
        if matrix.ndim != 2:
            raise Refused(f"a tensor of shape {matrix.shape} is no cell's matrix")
        return matrix.transpose() if part.transposed else matrix

    def _matrices(self, parts: Sequence[Part], share: int = 0) -> Tensor:
        """`share` is how many inputs of a fused matrix they take; if negative, all but so many."""
        blocks = []
        for part in parts:
            matrix = self._matrix(part)
            rows, width = _rows(part, matrix), matrix.shape[1]
            is_too_narrow = part.half is not None and abs(share) >= width
            if share and (len(rows) != self.hidden or is_too_narrow):
                raise Refused(f"a matrix of shape {matrix.shape} does not fit the other gates")
            if part.half is not None:
                taken = share % width
                matrix = matrix.slice(*((width - taken, width) if part.half else (0, taken)), 1)
            blocks.append((matrix, rows, part.scale))
        if len({matrix.shape[1] for matrix, _, _ in blocks}) > 1:
            raise Refused("the gates of a cell take inputs of different sizes")
        return self._joined([[block] for block in blocks])

    def _vectors(self, sums: Sequence[Sequence[Part]]) -> Tensor | None:
        if not any(sums):
            return None
        return self._joined([[self._vector(p) for p in parts or [Part(None, 0)]] for parts in sums])

    def _vector(self, part: Part) -> tuple[Tensor, range, float]:
        tensor = self.tensors.get(part.weight) or Tensor.full((), 1.0, self.dtype)
        if tensor.size == 1:
            spread = tensor.derive(lambda one: np.full(self.hidden, one.flat[0]), (self.hidden,))
            return spread, range(self.hidden), part.scale
        flat = tensor if tensor.ndim == 1 else tensor.reshape(tensor.size)
        if tensor.size != tensor.shape[-1] or len(_rows(part, flat)) != self.hidden:
            raise Refused(f"a vector of shape {tensor.shape} does not fit {self.hidden} units")
        return flat, _rows(part, flat), part.scale

    def _peepholes(self, gates: Sequence[Gate]) -> Tensor | None:
        if not any(gate.peephole for gate in gates):
            return None
        i, f, _, o = gates
        joined = self._vectors([i.peephole, f.peephole, o.peephole])
        return joined and joined.reshape(3, self.hidden)

    def _joined(self, sums: Sequence[Sequence[tuple[Tensor, range, float]]]) -> Tensor:
        """One gate after another. A tensor that already has them in this order is kept as it is."""
        whole = sums[0][0][0]
        size = whole.shape[0] // len(sums)
        in_order = [[(whole, range(at * size, (at + 1) * size), 1)] for at in range(len(sums))]
        if sums == in_order and size * len(sums) == whole.shape[0]:
            return whole
        return concatenate([self._total(terms) for terms in sums])

    def _total(self, terms: Sequence[tuple[Tensor, range, float]]) -> Tensor:
        pieces = [(tensor.slice(rows.start, rows.stop), scale) for tensor, rows, scale in terms]
        first, first_scale = pieces[0]
        if len(pieces) == 1 and first_scale == 1:
            return first.astype(self.dtype)

        def load() -> Array:
            with np.errstate(all="ignore"):
                total = sum(piece.load().astype(FLOAT64) * scale for piece, scale in pieces)
            return cast(np.asarray(total), self.dtype)

        return Tensor(self.dtype, first.shape, load)


def _rows(part: Part, tensor: Tensor) -> range:
    rows = range(tensor.shape[0])
    for cut in part.cuts:
        rows = cut.of(rows)
    if not rows:
        raise Refused(f"a gate takes no rows of a tensor of shape {tensor.shape}")
    return rows
