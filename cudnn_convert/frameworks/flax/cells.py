"""How flax.linen's cells hold their weights: a Dense layer for each gate and side."""

from __future__ import annotations

from cudnn_convert.rnn.layout import Layout
from cudnn_convert.rnn.stack import Cell

LAYOUT = Layout(matrices="columns", biases="sum")
HARD_SIGMOID_SLOPE = 1 / 6
ACTIVATIONS = {
    **{name: f"nn.{name}" for name in ("tanh", "relu", "sigmoid", "softplus", "elu", "selu")},
    "softsign": "nn.soft_sign",
    "linear": "lambda x: x",
}
"""From their names in Keras to Flax's code."""
GATE_ACTIVATIONS = ACTIVATIONS | {"hard_sigmoid": "nn.hard_sigmoid"}
DIRECTIONS = ("forward_rnn/cell", "backward_rnn/cell")
"""Within an nn.Bidirectional."""
CANDIDATE_BIAS = "hn/bias"
"""A GRU's second bias, which the reset gate multiplies."""


def leaves(cell: Cell, gate: str) -> tuple[str, str, str]:
    """The names of a gate's input matrix, recurrent matrix and bias."""
    letter = "" if cell.startswith("rnn") else gate
    biased_side = "h" if cell == "lstm" else "i"
    return f"i{letter}/kernel", f"h{letter}/kernel", f"{biased_side}{letter}/bias"
