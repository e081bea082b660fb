"""Reads a bare packed buffer."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.buffers import read_buffer
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.npy import MAGIC, read_npy
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.rnn.infer import FIELDS


def read(path: Path, facts: Facts) -> Checkpoint:
    data = map_file(path)
    if data[: len(MAGIC)] != MAGIC:
        raise UnreadableSource(
            f"{path} is no .npy file. Bytes without a header do not state their type; wrap them: "
            "numpy.save('weights.npy', numpy.fromfile(PATH, 'float32'))"
        )
    checkpoint, name, array = Checkpoint(path), path.stem, Tensor.of(read_npy(data, str(path)))
    is_vector = is_float(array.dtype) and array.size == max(array.shape, default=0)
    if is_vector or any(facts.find(name, key) for key in FIELDS):
        read_buffer(checkpoint, name, array, facts)
        return checkpoint
    checkpoint.tensors[name] = array
    checkpoint.refusals.append(
        f"{path} holds a {array.dtype.name} array of shape {array.shape}, and a cuDNN buffer is a "
        "floating-point vector. If it is one in another shape, describe it with --set"
    )
    return checkpoint
