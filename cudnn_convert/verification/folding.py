"""ONNX and Keras have no projection: they hold R Q in the cell, and multiply its output by Q."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cudnn_convert.arrays import FLOAT64, Array, epsilon, is_float
from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.rnn.stack import CellWeights, Stack

_FOLDING_FORMATS = ("onnx", "keras", "keras-h5")


def folded_for(stacks: list[Stack], other: Checkpoint) -> tuple[list[Stack], list[str]]:
    """The stacks as `other` can hold them, and the projections that it then lacks."""
    if other.format not in _FOLDING_FORMATS:
        return stacks, []
    result, missing = [], []
    for stack in stacks:
        if not stack.shape.proj_size:
            result.append(stack)
            continue
        for index, layer in enumerate(stack.layers):
            name = f"{stack.name}, layer {index}" if len(stack.layers) > 1 else stack.name
            built = Stack.build(name, stack.cell, [[weights.folded() for weights in layer]])
            result.append(replace(stack, name=name, shape=built.shape, layers=built.layers))
            if not _holds_projections(other, layer):
                missing.append(f"the projection of {name}")
    return result, missing


def _holds_projections(checkpoint: Checkpoint, layer: Sequence[CellWeights]) -> bool:
    """As a kernel for each direction, or as one with both on its diagonal."""
    kernels = [w.projection.load().astype(FLOAT64).T for w in layer if w.projection]
    diagonal = np.block([[k if k is own else 0 * k for k in kernels] for own in kernels])
    return _holds(checkpoint, diagonal) or all(_holds(checkpoint, k) for k in kernels)


def _holds(checkpoint: Checkpoint, due: Array) -> bool:
    return any(
        np.allclose(t.load().astype(FLOAT64), due, rtol=epsilon(t.dtype), atol=1e-7)
        for t in checkpoint.tensors.values()
        if t.shape == due.shape and is_float(t.dtype)
    )
