"""Whether two cells compute the same: by their parameters, and by a seeded forward pass."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from cudnn_convert.core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    cast,
    epsilon,
    holds,
    identical,
)
from cudnn_convert.rnn.forward import can_run, run_cell
from cudnn_convert.rnn.stack import GATES, CellWeights, Stack

_TOLERANCES = {"float64": 1e-9, "float32": 5e-5, "float16": 1e-2, "bfloat16": 8e-2}
_STEPS, _BATCH = 5, 2
_PARTS = {
    "w": "input matrices",
    "r": "recurrent matrices",
    "projection": "projections",
    "peepholes": "peepholes",
}


@dataclass(frozen=True)
class StackCell:
    """One direction of one layer, with the stack that says how it runs."""

    stack: Stack
    layer: int
    direction: int

    @property
    def weights(self) -> CellWeights:
        return self.stack.layers[self.layer][self.direction]

    @property
    def backwards(self) -> bool:
        return self.stack.runs_backwards(self.direction)

    def __str__(self) -> str:
        return (
            f"{self.stack.name}, layer {self.layer}, {'backward' if self.backwards else 'forward'}"
        )


def cells_of(stacks: Iterable[Stack]) -> list[StackCell]:
    return [StackCell(stack, layer, way) for stack in stacks for layer, way, _ in stack.cells()]


def rows_of(stack: Stack) -> list[list[StackCell]]:
    """The cells by layer."""
    cells, step = cells_of([stack]), stack.shape.directions
    return [cells[start : start + step] for start in range(0, len(cells), step)]


def seeded_input(steps: int, batch: int, size: int, dtype: DType) -> Array:
    """Evenly spread between -2 and 2. Importing numpy.random would slow every small job."""
    noise = np.frombuffer(random.Random(0).randbytes(2 * steps * batch * size), "<i2")
    return np.asarray(noise.reshape(steps, batch, size) / 2**14, dtype)


def nudged(arrays: Mapping[str, Array], size: float) -> dict[str, Array]:
    """In float64, with each value off by this share, up or down: a stand-in for rounding."""
    dice = np.random.default_rng(1)
    return {
        part: array.astype(FLOAT64) * (1 + size * dice.choice([-1, 1], array.shape))
        for part, array in arrays.items()
    }


def tolerance_for(dtype: DType) -> float:
    """How far outputs may differ, by `output_error`, when weights were rounded to this type."""
    return _TOLERANCES[dtype.name]


def output_error(found: Array, expected: Array) -> float:
    """The largest difference, relative to the largest expected value where that is above 1."""
    if found.shape != expected.shape:
        return float("inf")
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(found)):
        return float("inf")
    scale = np.abs(expected[finite]).max(initial=1.0)
    return float(np.abs(found[finite] - expected[finite]).max(initial=0.0) / scale)


def cell_difference(source: StackCell, output: StackCell, same_weights: bool = False) -> str | None:
    """Why `output` is not `source` rounded to the output's dtype; None if it is.

    `same_weights` says that these very weights have been compared under another name.
    """
    first, second = source.stack, output.stack
    if first.cell != second.cell:
        return f"a {first.cell} became a {second.cell}"
    if source.backwards != output.backwards:
        return "it runs in the other direction"
    if first.variant != second.variant:
        return f"its equations changed from {first.departures()} to {second.departures()}"
    if same_weights:
        return None
    # A writer may round to the type asked for, and then widen because the target lacks that type.
    dtype = first.dtype if holds(second.dtype, first.dtype) else second.dtype
    expected = {part: tensor.load() for part, tensor in source.weights.tensors().items()}
    found = {part: tensor.load() for part, tensor in output.weights.tensors().items()}
    scale = _gate_scale(first, second)
    for part, label in _PARTS.items():
        if (part in expected) != (part in found):
            return f"only one side has {label}"
        if part in expected and not _same_matrix(expected[part], found[part], dtype, scale):
            return f"the {label} differ"
    if not _same_biases(source, expected, found, dtype, scale):
        return "the biases differ"
    return _forward_difference(source, output, expected, found, dtype)


def _gate_scale(source: Stack, output: Stack) -> Array | None:
    """By row, the factor that makes one slope of hard sigmoid compute what another did."""
    ratio = source.variant.hard_sigmoid_slope / output.variant.hard_sigmoid_slope
    if abs(ratio - 1) < 1e-6:
        return None
    variant = source.variant
    scaled = [
        (variant.activation if gate in "gnh" else variant.recurrent_activation) == "hard_sigmoid"
        for gate in GATES[source.cell]
    ]
    return (
        np.repeat(np.where(scaled, ratio, 1.0), source.shape.hidden_size) if any(scaled) else None
    )


def _same_matrix(expected: Array, found: Array, dtype: DType, scale: Array | None) -> bool:
    if scale is None or expected.shape != found.shape or len(expected) != len(scale):
        return identical(cast(expected, dtype), found)
    scaled = expected.astype(FLOAT64) * scale[:, None]
    return _close(scaled, found.astype(FLOAT64), np.abs(scaled), dtype)


def _close(expected: Array, found: Array, magnitude: Array, dtype: DType) -> bool:
    """Within the rounding of a few operations; the floor covers float16's subnormal numbers."""
    with np.errstate(invalid="ignore"):
        close = np.abs(expected - found) <= 2 * epsilon(dtype) * (magnitude + 1e-4)
    return bool((close | (expected == found) | (np.isnan(expected) & np.isnan(found))).all())


def _same_biases(
    source: StackCell,
    expected: dict[str, Array],
    found: dict[str, Array],
    dtype: DType,
    scale: Array | None,
) -> bool:
    """Only the sum of the two biases counts, except in the candidate of cuDNN's GRU."""
    stack = source.stack
    zeros = np.zeros(stack.shape.gate_rows)
    bw, br, new_bw, new_br = (
        side.get(part, zeros).astype(FLOAT64) for side in (expected, found) for part in ("bw", "br")
    )
    if scale is not None:
        bw, br = bw * scale, br * scale
    magnitude = np.abs(bw) + np.abs(br) + np.abs(new_bw) + np.abs(new_br)
    if stack.cell == "gru" and not stack.variant.reset_before:
        candidate = np.s_[-stack.shape.hidden_size :]
        if not _close(br[candidate], new_br[candidate], magnitude[candidate], dtype):
            return False
    with np.errstate(invalid="ignore"):
        return _close(bw + br, new_bw + new_br, magnitude, dtype)


def _forward_difference(
    source: StackCell,
    output: StackCell,
    expected: dict[str, Array],
    found: dict[str, Array],
    dtype: DType,
) -> str | None:
    if not can_run(source.stack.variant):
        return None
    compute = FLOAT64 if dtype == FLOAT64 else FLOAT32
    x = seeded_input(_STEPS, _BATCH, expected["w"].shape[1], compute)

    def run(cell: StackCell, arrays: dict[str, Array], precision: DType) -> Array:
        stack = cell.stack
        return run_cell(stack.cell, stack.variant, arrays, x.astype(precision), cell.backwards)

    rounded = {part: cast(array, dtype) for part, array in expected.items()}
    reference = run(source, rounded, compute)
    error = output_error(run(output, found, compute), reference)
    if error <= tolerance_for(dtype):
        return None
    # Large trained weights amplify rounding. Measure by how much before blaming the output.
    shaken = run(source, nudged(rounded, epsilon(dtype)), FLOAT64)
    sensitivity = output_error(shaken, reference.astype(FLOAT64))
    return None if error <= 100 * sensitivity else f"the outputs differ by {error:.2g}"
