"""The table of formats. Each framework declares its own in its `__init__`."""

from __future__ import annotations

from cudnn_convert.checkpoint.format import Format
from cudnn_convert.checkpoint.settings import KEYS, Key, Setting
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks import (
    chainer,
    cntk,
    cudnn,
    flax,
    keras,
    mxnet,
    onnx,
    paddle,
    pytorch,
    singa,
    tensorflow,
    torch7,
)

# Detection tries them in this order, so those without a magic number come last.
# Paddle and Chainer pick their own files out of the containers that later formats take whole.
FORMATS = {
    entry.name: entry
    for entry in (
        paddle.PADDLE,
        chainer.CHAINER,
        pytorch.PYTORCH,
        pytorch.SAFETENSORS,
        pytorch.NPZ,
        cudnn.RAW,
        keras.ARCHIVE,
        keras.HDF5,
        mxnet.MXNET,
        cntk.CROSSTALK,
        singa.SINGA,
        flax.FLAX,
        torch7.TORCH7,
        cntk.CNTK,
        onnx.ONNX,
        tensorflow.TENSORFLOW,
        pytorch.MODULE,
    )
}
REFERENCE = onnx.ONNX
"""Every whole model is run in this format before it is published."""


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise UsageError(f"{name!r} is not a format; choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def parse_setting(text: str) -> Setting:
    """One --set value, with the keys of every format."""
    return Setting.parse(text, fact_keys())


def fact_keys() -> dict[str, Key]:
    return KEYS | {name: key for entry in FORMATS.values() for name, key in entry.fact_keys.items()}
