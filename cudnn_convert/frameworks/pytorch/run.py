"""Weights with torch.nn's names, loaded into torch.nn's own modules."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.library import ModelInput, NotRunnable, RunnablePart
from cudnn_convert.core.arrays import FLOAT64, Array
from cudnn_convert.core.optional import require
from cudnn_convert.frameworks.pytorch.read.state_dict import PARTS, member_name
from cudnn_convert.rnn.stack import Stack

NEEDS_CPU_FORM = False
"""torch.nn takes the weights wherever they were stored."""


class TorchWeights:
    library = "torch"

    def __init__(self, checkpoint: Checkpoint, exported: bool) -> None:
        self.inputs: list[ModelInput] = []
        self._torch = require("torch", "--runtime")
        self._stacks = checkpoint.stacks
        # Others' files may hold whole pickled modules, which only our inert reader opens.
        self._state = self._open(checkpoint) if exported else None

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str] = ()) -> dict[str, Array]:
        raise NotRunnable("not run: the file holds weights, and the model around them is code")

    def parts(self) -> Iterator[RunnablePart]:
        for stack in self._stacks:
            yield RunnablePart(
                stack.name, stack.shape.input_size, functools.partial(self._run, stack)
            )

    def _open(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        state: Mapping[str, Any]
        if checkpoint.format == "pytorch":
            with checkpoint.path.open("rb") as file:
                state = self._torch.load(file, map_location="cpu", weights_only=True)
        elif checkpoint.format == "safetensors":
            from safetensors.torch import load_file

            state = load_file(checkpoint.path)
        else:
            state = np.load(checkpoint.path, allow_pickle=False)
        return state

    def _run(self, stack: Stack, x: Array) -> Array:
        torch, shape = self._torch, stack.shape
        kind, _, activation = stack.cell.partition("_")
        module = getattr(torch.nn, kind.upper())(
            shape.input_size,
            shape.hidden_size,
            shape.num_layers,
            bias=stack.has_bias,
            bidirectional=shape.bidirectional,
            dtype=torch.float64,
            **({"nonlinearity": activation} if activation else {}),
            **({"proj_size": shape.proj_size} if shape.proj_size else {}),
        )
        state = self._weights(stack, list(module.state_dict()))
        module.load_state_dict({key: torch.as_tensor(value) for key, value in state.items()})
        order = np.s_[:: -1 if stack.go_backwards else 1]
        with torch.no_grad():
            y: Array = module(torch.from_numpy(x[order].copy()))[0].numpy()
        return y[order]

    def _weights(self, stack: Stack, keys: list[str]) -> dict[str, Any]:
        if self._state is not None:
            prefix = f"{stack.name}." if f"{stack.name}.{keys[0]}" in self._state else ""
            return {key: self._state[prefix + key] for key in keys}
        return {
            member_name(PARTS[part], layer, direction): tensor.load().astype(FLOAT64)
            for layer, direction, weights in stack.cells()
            for part, tensor in weights.tensors().items()
        }


load = TorchWeights
