"""The names that paddle.nn gives its weights."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_convert.checkpoint.named_layers import Naming
from cudnn_convert.graph import layers

PARTS = {
    "w": "weight_ih",
    "r": "weight_hh",
    "bw": "bias_ih",
    "br": "bias_hh",
    "projection": "weight_ho",
}
"""In the order in which a cell makes them. The projection is stored as (H, P)."""
FLAT_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")

NAMING = Naming(
    ".",
    {
        "weight": "weight",
        "bias": "bias",
        "_mean": "running_mean",
        "_variance": "running_var",
        "_weight": "weight",
        "scale": "weight",
    },
    {"_weight": layers.PReLU, "scale": layers.GroupNorm},
    transposes_linear=True,
)
CLASSES: dict[str, type[layers.Layer]] = {
    "linear": layers.Linear,
    "embedding": layers.Embedding,
    "layer_norm": layers.LayerNorm,
    "group_norm": layers.GroupNorm,
    **{f"conv{rank}d": layers.Conv for rank in (1, 2, 3)},
    **{f"conv{rank}d_transpose": layers.ConvTranspose for rank in (1, 2, 3)},
}
"""By how their tensors' own names start."""
CELL_CLASSES = {"lstm": "lstm_cell", "gru": "gru_cell", "rnn": "simple_rnn_cell"}

# nn.LSTM cannot run backwards, so we mark such a stack in its tensors' own names.
BACKWARD_CELL = "backward_cell"
UNKNOWN_DIRECTION_CELL = "either_direction_cell"


def cell_paths(depth: int, bidirectional: bool) -> list[str]:
    """Within an nn.LSTM, nn.GRU or nn.SimpleRNN, in cuDNN's order."""
    cells = ("cell_fw", "cell_bw") if bidirectional else ("cell",)
    return [f"{layer}.{cell}" for layer in range(depth) for cell in cells]


def flat_names(depth: int, bidirectional: bool, parts: Sequence[str] = FLAT_PARTS) -> list[str]:
    """The second names of such a layer's weights.

    Paddle deals them out to the cells' weights in order. So with a projection, or with a bias
    switched off, most of them stand for another weight than they say.
    """
    endings = ("", "_reverse") if bidirectional else ("",)
    return [f"{part}_l{layer}{end}" for layer in range(depth) for end in endings for part in parts]
