"""The parameters of SINGA's CPU layers. One layer object is one direction of one layer."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.layout import (
    Layout,
    Stored,
    apply_layout,
    join_gates,
    split_gates,
    undo_layout,
)
from cudnn_convert.rnn.stack import Cell, CellWeights, Stack

CPU_PARAMETER = re.compile(r"(?:(.*)\.)?(W[xh]|[WB][xh]_[ifog])", re.DOTALL)
"""A parameter that only a recurrent layer has, after its layer's path."""

_LSTM = Layout(lstm_gates="ifog", matrices="columns")
_RNN = Layout(matrices="columns", biases="sum")
_LSTM_PARTS = ("Wx", "Wh", "Bx", "Bh")
_RNN_PARTS = ("Wx", "Wh", "b")


def parameter(path: str, leaf: str) -> str:
    return f"{path}.{leaf}" if path else leaf


def read_layer(path: str, tensors: Mapping[str, Tensor]) -> tuple[Cell, CellWeights, list[str]]:
    """The cell, with rnn_tanh for either plain one, its weights, and the names that it took."""
    plain = any(parameter(path, leaf) in tensors for leaf in _RNN_PARTS[:2])
    gated = [f"{part}_{gate}" for part in _LSTM_PARTS for gate in _LSTM.lstm_gates]
    names = [parameter(path, leaf) for leaf in (_RNN_PARTS if plain else gated)]
    if missing := [name for name in names if name not in tensors]:
        raise Refused(f"{path or 'the file'} is no complete CPU layer: it lacks {listed(missing)}")
    if plain:
        stored = Stored(*(tensors[name] for name in names))
        return "rnn_tanh", undo_layout(_RNN, "rnn_tanh", stored), names
    if not all(tensors[name].ndim for name in names):
        raise Refused(f"{path} has a parameter without an axis")
    blocks = (
        {gate: tensors[parameter(path, f"{part}_{gate}")] for gate in _LSTM.lstm_gates}
        for part in _LSTM_PARTS
    )
    stored = Stored(*(join_gates(_LSTM, "lstm", gates) for gates in blocks))
    return "lstm", undo_layout(_LSTM, "lstm", stored), names


def store_layer(stack: Stack, weights: CellWeights) -> dict[str, Tensor]:
    """By the names that they have within their layer."""
    if stack.cell != "lstm":
        parts = vars(apply_layout(_RNN, stack, weights)).values()
        return dict(zip(_RNN_PARTS, parts, strict=False))
    # Split first, so that writing one gate does not convert all four.
    parts = vars(apply_layout(Layout(), stack, weights)).values()
    return {
        f"{leaf}_{gate}": split_gates(Layout(), "lstm", tensor)[gate].transpose()
        for leaf, tensor in zip(_LSTM_PARTS, parts, strict=False)
        for gate in _LSTM.lstm_gates
    }


def layer_paths(name: str, stack: Stack) -> list[list[str]]:
    """By layer and direction. SINGA has no convention, so this is torch.nn's."""
    if stack.cell_count == 1:
        return [[name]]
    endings = ("", "_reverse")[: stack.shape.directions]
    return [[f"{name}_l{layer}{end}" for end in endings] for layer in range(stack.shape.num_layers)]
