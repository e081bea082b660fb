"""ONNX and Keras have no projection: they hold R Q in the cell, and multiply its output by Q."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checks.verify.similarity import equal_values
from cudnn_convert.core.arrays import FLOAT64, Array
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.rnn.stack import CellWeights, Stack


@dataclass
class FoldedStacks:
    """Stacks as the other checkpoint can hold them."""

    stacks: list[Stack] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The projections that the other checkpoint lacks."""
    kernels: set[str] = field(default_factory=set)
    """Its tensors that hold the rest."""


def folded_for(stacks: list[Stack], other: Checkpoint) -> FoldedStacks:
    if not FORMATS[other.format].folds_projections:
        return FoldedStacks(stacks)
    result = FoldedStacks()
    for stack in stacks:
        if not stack.shape.proj_size:
            result.stacks.append(stack)
            continue
        for index, layer in enumerate(stack.layers):
            name = f"{stack.name}, layer {index}" if len(stack.layers) > 1 else stack.name
            built = Stack.build(name, stack.cell, [[weights.folded() for weights in layer]])
            result.stacks.append(replace(stack, name=name, shape=built.shape, layers=built.layers))
            kernels = _projection_kernels(other, layer)
            result.kernels.update(kernels)
            if not kernels:
                result.missing.append(f"the projection of {name}")
    return result


def _projection_kernels(checkpoint: Checkpoint, layer: Sequence[CellWeights]) -> list[str]:
    """As a kernel for each direction, or as one with both on its diagonal."""
    kernels = [w.projection.load().astype(FLOAT64).T for w in layer if w.projection]
    diagonal = np.block([[k if k is own else 0 * k for k in kernels] for own in kernels])
    apart = [_tensors_equal_to(checkpoint, kernel) for kernel in kernels]
    return _tensors_equal_to(checkpoint, diagonal) or [
        n for names in apart if all(apart) for n in names
    ]


def _tensors_equal_to(checkpoint: Checkpoint, expected: Array) -> list[str]:
    return [
        name
        for name, tensor in checkpoint.tensors.items()
        if tensor.shape == expected.shape and equal_values(expected, tensor.load(), 1e-7)
    ]
