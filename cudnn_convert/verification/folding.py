"""ONNX has no projection, so it holds R Q in the node and multiplies the output by Q."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cudnn_convert.arrays import FLOAT64, epsilon
from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.rnn.stack import CellWeights, Stack
from cudnn_convert.tensor import Tensor


def folded_for(stacks: list[Stack], other: Checkpoint) -> tuple[list[Stack], list[str]]:
    """The stacks as `other` can hold them, and the projections that it then lacks."""
    if other.format != "onnx":
        return stacks, []
    result, missing = [], []
    for stack in stacks:
        if not stack.shape.proj_size:
            result.append(stack)
            continue
        for index, layer in enumerate(stack.layers):
            name = f"{stack.name}, layer {index}" if len(stack.layers) > 1 else stack.name
            built = Stack.build(name, stack.cell, [[_folded(weights) for weights in layer]])
            result.append(replace(stack, name=name, shape=built.shape, layers=built.layers))
            if not all(_holds(other, w.projection) for w in layer if w.projection):
                missing.append(f"the projection of {name}")
    return result, missing


def _folded(weights: CellWeights) -> CellWeights:
    assert weights.projection
    r, q = (tensor.load().astype(FLOAT64) for tensor in (weights.r, weights.projection))
    return replace(weights, r=Tensor.of(r @ q), projection=None)


def _holds(checkpoint: Checkpoint, projection: Tensor) -> bool:
    due = projection.load().astype(FLOAT64).T
    return any(
        np.allclose(t.load().astype(FLOAT64), due, rtol=epsilon(t.dtype), atol=1e-7)
        for t in checkpoint.tensors.values()
        if t.shape == due.shape and t.dtype.kind in "fV"
    )
