"""Recognises weights that only look like torch.nn's, so that they are not merely carried."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.core.notes import listed
from cudnn_convert.core.tensor import Tensor

_WRAPPED = re.compile(
    r"(weight_(ih|hh|hr)|bias_(ih|hh))(_l\d+(_reverse)?)?(_g|_v|_orig|_mask|\.original)"
)
_QUANTIZED = re.compile(r"_all_weight_values|_packed_weight_(ih|hh)|\bcell\.hgates\.")
_FOREIGN = {
    "Chainer's": re.compile(r"(^|/)(\d+/w[0-7]|lateral/W|U_[rz]/W)$"),
    "Keras's": re.compile(r"recurrent_kernel|\bcell[./]vars[./]1$"),
    "TensorFlow's": re.compile(r"opaque_kernel|(lstm|gru|rnn)_cell/(gates/)?(kernel|weights)"),
    "MXNet's": re.compile(r"h2h_weight"),
    "Flax's": re.compile(r"(^|[./])h[ifgorzn][./]kernel$"),
    "Lasagne's": re.compile(r"W_hid_to_(ingate|resetgate)"),
    "altered": re.compile(r"weight_(ih|hh)_l\d"),
}
_PADDLE_CELL = re.compile(r"(?P<stack>(.*\.)?)(?P<layer>\d+)\.cell(_fw|_bw)?\.weight_hh", re.DOTALL)
_PADDLE_NORM = ("weight", "bias", "_mean", "_variance")
_ONLY_IN_TORCH = re.compile(r"weight_hh_l\d|\.running_var$")


def stray_refusal(names: Collection[str]) -> str | None:
    """`names` are those of the tensors that belong to no stack."""
    if found := list(filter(_WRAPPED.search, names)):
        return (
            f"{listed(found)}: a recurrent weight is computed from these by a parametrization "
            "other than weight norm, spectral norm or pruning. Remove it in PyTorch "
            "(torch.nn.utils.parametrize.remove_parametrizations) and save again"
        )
    if found := list(filter(_QUANTIZED.search, names)):
        return (
            f"{listed(found)}: a recurrent layer that is quantized, or prepared for it. "
            "Convert the float checkpoint that it came from"
        )
    for whose, pattern in _FOREIGN.items():
        if found := list(filter(pattern.search, names)):
            return (
                f"{listed(found)}: recurrent weights under {whose} names. In this kind of file "
                "only torch.nn's names are read"
            )
    return None


def paddle_refusal(names: Collection[str], stated_format: str | None) -> str | None:
    """Paddle uses torch.nn's names, but stores a Linear transposed and each recurrent weight twice.

    `stated_format` is the `format` entry of a safetensors file's metadata.
    """
    signs = [
        name
        for name in names
        if name.endswith("._variance")
        and all(name.removesuffix("_variance") + leaf in names for leaf in _PADDLE_NORM)
    ]
    for cell in filter(None, map(_PADDLE_CELL.fullmatch, names)):
        if f"{cell['stack']}weight_hh_l{cell['layer']}" in names:
            signs.append(cell[0])
    if stated_format in ("pd", "paddle"):
        signs = [f"the format {stated_format!r} in its metadata"]
    if not signs:
        return None
    return (
        f"these are PaddlePaddle's weights, as shown by {listed(signs, 2)}. Their shapes are not "
        "torch.nn's: pass --from paddle, which reads one file from paddle.save"
    )


def ask_if_saved_by_paddle(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], facts: Facts
) -> None:
    """For bare cells beside square Linears, Paddle and PyTorch write the same safetensors file."""
    if not checkpoint.stacks or any(map(_ONLY_IN_TORCH.search, tensors)):
        return
    either_way_round = []
    for name, matrix in checkpoint.tensors.items():
        layer, _, leaf = name.rpartition(".")
        if leaf != "weight" or matrix.ndim != 2:
            continue
        rows, columns = matrix.shape
        if rows != columns and f"{layer}.bias" in tensors:
            return  # Paddle's reader would have claimed the file if this Linear were transposed
        if rows == columns:  # an oblong matrix would not load the wrong way round
            either_way_round.append(name)
    if not either_way_round:
        return
    found_in = (
        f"the code that saved the file, because Paddle would store {listed(either_way_round, 2)} "
        "transposed. If it calls paddle.save, pass --from paddle instead"
    )
    if facts.about("").ask("saved_by", ("pytorch",), found_in) == "paddle":
        checkpoint.refusals.append("to read PaddlePaddle's weights, pass --from paddle")
