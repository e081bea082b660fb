"""Writes a NumPy archive."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath

from cudnn_convert.checkpoint.export import Export, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.npy import write_npz
from cudnn_convert.core.arrays import FLOAT16, FLOAT32, FLOAT64
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.file.metadata import Described
from cudnn_convert.frameworks.pytorch.read.npz import FIRST_MATRIX, MARK
from cudnn_convert.frameworks.pytorch.write.state_dict import torch_state
from cudnn_convert.rnn.stack import Stack

_MAX_COMMENT_BYTES = 0xFFFF


def write(export: Export, destination: Path, options: Options) -> Written:
    export = export.limited_to((FLOAT16, FLOAT32, FLOAT64), "NumPy", options)
    state = torch_state(export, keeps_sharing=False)
    for name, tensor in state.tensors.items():
        # A name becomes a member's path, which must be harmless to whoever unzips the file.
        member = PureWindowsPath(name)
        if member.anchor or ".." in member.parts or "\0" in name:
            advice = "pass --rename /=" if name.startswith("/") else "use --rename"
            raise Refused(f"{name!r} is not safe as the name of a zip member; {advice}")
        if tensor.dtype.isbuiltin == 2:
            raise Refused(f"NumPy has no {tensor.dtype.name} for {name}; write .safetensors")
    comment = (MARK + state.metadata).encode()
    if len(comment) > _MAX_COMMENT_BYTES:
        comment = b""
    # Zipping the members again loses the comment. Then tanh or ReLU is merely unknown, but a
    # backward stack would pass for a forward one.
    remarks = {
        f"{prefix}.{FIRST_MATRIX}" if prefix else FIRST_MATRIX: _remark(stack)
        for prefix, stack in state.stacks.items()
        if not comment or Described.of(stack).go_backwards is not False
    }
    write_npz(destination, state.tensors, comment, remarks)
    return state.written


def _remark(stack: Stack) -> str:
    return MARK + metadata.encode({"": stack})
