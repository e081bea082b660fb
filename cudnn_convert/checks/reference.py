"""Compares what a library computes with our own forward pass of the source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cudnn_convert.checkpoint.library import RunnablePart
from cudnn_convert.core.arrays import FLOAT32, FLOAT64, Array, cast, epsilon
from cudnn_convert.errors import CheckFailed
from cudnn_convert.rnn.compare import (
    StackCell,
    cells_of,
    nudged,
    output_error,
    rows_of,
    seeded_input,
    tolerance_for,
)
from cudnn_convert.rnn.forward import can_run, run_cell
from cudnn_convert.rnn.stack import Stack

_STEPS, _BATCH = 6, 2
_LOOSEST = 0.2


@dataclass(eq=False)
class _SourcePart:
    """A stack, a layer or a cell of the source: a library may run any of them as one part."""

    rows: list[list[StackCell]]

    @cached_property
    def output(self) -> Array:
        return self._forward(0.0)

    @property
    def tolerance(self) -> float:
        return max(tolerance_for(self.rows[0][0].stack.dtype), tolerance_for(FLOAT32))

    @cached_property
    def allowance(self) -> float:
        """Large trained weights amplify a library's rounding; this measures by how much."""
        noise = max(epsilon(self.rows[0][0].stack.dtype), epsilon(FLOAT32))
        return min(20 * output_error(self._forward(noise), self.output), _LOOSEST)

    def _forward(self, noise: float) -> Array:
        x = Reference.input(self.rows[0][0].weights.w.shape[1])
        for row in self.rows:
            halves = []
            for cell in row:
                stack, tensors = cell.stack, cell.weights.tensors()
                arrays = {part: cast(t.load(), stack.dtype) for part, t in tensors.items()}
                arrays = nudged(arrays, noise) if noise else arrays
                halves.append(run_cell(stack.cell, stack.variant, arrays, x, cell.backwards))
            x = np.concatenate(halves, axis=2)
        return x


class Reference:
    """Parts are matched by what they compute, so no library's naming has to be known."""

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self._stacks = stacks
        self._ran: set[StackCell] = set()
        self._pieces: dict[tuple[int, int], list[_SourcePart]] = defaultdict(list)
        self._unknown = {s.shape.input_size for s in stacks if not can_run(s.variant)}
        self._unknown |= {s.shape.output_size for s in stacks if not can_run(s.variant)}
        for stack in (stack for stack in stacks if can_run(stack.variant)):
            rows = rows_of(stack)
            pieces = [[[cell]] for row in rows for cell in row] + [[r] for r in rows if len(r) > 1]
            for piece in pieces + [rows] * (len(rows) > 1):
                widths = piece[0][0].weights.w.shape[1], len(piece[-1]) * stack.shape.state_size
                self._pieces[widths].append(_SourcePart(piece))

    @staticmethod
    def input(size: int) -> Array:
        """Exact in every float type."""
        x: Array = (seeded_input(_STEPS, _BATCH, size, FLOAT64) * 32).round() / 32
        return x

    def check(self, part: RunnablePart, library: str, whole: bool = False) -> bool:
        """Fails unless the part computes what some piece does; False if we cannot run its like."""
        found = np.asarray(part.run(self.input(part.input_size)))
        # Under mixed precision a library computes in a narrower type than that of the weights.
        coarse, found = tolerance_for(found.dtype), found.astype(FLOAT64)
        pieces = self._pieces[part.input_size, found.shape[-1]]
        if whole:
            count = len(cells_of(self._stacks))
            pieces = [piece for piece in pieces if sum(map(len, piece.rows)) == count]
        errors = {}
        for piece in sorted(pieces, key=lambda piece: piece.rows[-1][-1] in self._ran):
            errors[piece] = output_error(found, piece.output)
            if errors[piece] <= max(piece.tolerance, coarse):
                break
        best = min(errors, key=errors.__getitem__, default=None)
        if best and (errors[best] <= max(best.tolerance, coarse) or errors[best] <= best.allowance):
            self._ran.update(cell for row in best.rows for cell in row)
            return True
        if part.input_size in self._unknown:
            return False
        how = f"is off by {errors[best]:.2g}" if best else f"gives the shape {found.shape}"
        raise CheckFailed(f"in {library}, {part.label} does not compute what it should: it {how}")

    def missed(self) -> list[str]:
        ran = {(cell.weights, cell.backwards) for cell in self._ran}
        cells = (c for c in cells_of(self._stacks) if (c.weights, c.backwards) not in ran)
        return list(dict.fromkeys(cell.stack.name for cell in cells))
