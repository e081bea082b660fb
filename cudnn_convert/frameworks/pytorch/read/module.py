"""Reads back the weights of a module that we wrote. Its source is no checkpoint."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.safetensors import read_tensors


def weights_file(module: Path) -> Path:
    return module.with_suffix(".safetensors")


def read(path: Path, facts: Facts) -> Checkpoint:
    tensors = read_tensors(weights_file(path), {})
    return Checkpoint(path, tensors=tensors)
