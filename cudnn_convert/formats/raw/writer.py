"""Writes one stack as cuDNN's packed buffer."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from cudnn_convert.arrays import FLOAT16, FLOAT32, FLOAT64
from cudnn_convert.containers.npy import write_npy
from cudnn_convert.errors import Refused
from cudnn_convert.export import Export, Placed, Written
from cudnn_convert.facts import set_flags
from cudnn_convert.notes import listed
from cudnn_convert.options import Options
from cudnn_convert.rnn.packed import pack


def write(export: Export, destination: Path, options: Options) -> Written:
    stacks = export.limited_to((FLOAT16, FLOAT32, FLOAT64), "NumPy", options).stacks
    stack, *others = stacks
    if others:
        names = listed([other.name for other in stacks])
        raise Refused(
            f"raw holds one stack, but the source has {names}; pick one with --stack NAME"
        )
    with destination.open("wb") as file:
        write_npy(file, pack(stack))
    # The file states nothing, so its equivalent is the description that reads it back.
    facts = asdict(stack.shape) | {"go_backwards": stack.go_backwards}
    flags = set_flags(None, {k: v for k, v in facts.items() if v or k == "bidirectional"})
    return Written([Placed(destination.stem, flags, (destination.stem,))])
