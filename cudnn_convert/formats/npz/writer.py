"""Writes a NumPy archive."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath

from cudnn_convert.arrays import FLOAT16, FLOAT32, FLOAT64
from cudnn_convert.containers.npy import write_npz
from cudnn_convert.dialects.torch_write import torch_state
from cudnn_convert.errors import Refused
from cudnn_convert.export import Export, Written
from cudnn_convert.formats.npz.reader import COMMENT_PREFIX
from cudnn_convert.notes import Note
from cudnn_convert.options import Options

_MAX_COMMENT_BYTES = 0xFFFF


def write(export: Export, destination: Path, options: Options) -> Written:
    export = export.limited_to((FLOAT16, FLOAT32, FLOAT64), "NumPy", options)
    state = torch_state(export, keeps_sharing=False)
    for name, tensor in state.tensors.items():
        # A name becomes a member's path, which must be harmless to whoever unzips the file.
        member = PureWindowsPath(name)
        if member.anchor or ".." in member.parts or "\0" in name:
            raise Refused(f"{name!r} is not safe as the name of a zip member; use --rename")
        if tensor.dtype.isbuiltin == 2:
            raise Refused(f"NumPy has no {tensor.dtype.name} for {name}; write .safetensors")
    comment = COMMENT_PREFIX + state.metadata.encode()
    if len(comment) > _MAX_COMMENT_BYTES:
        comment = b""
        message = "too many stacks for a zip comment: ReLU and go_backwards are not recorded"
        state.written.notes.append(Note("caution", "", message))
    write_npz(destination, state.tensors, comment)
    return state.written
