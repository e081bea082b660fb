"""Writes safetensors."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.export import Export, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.safetensors import save
from cudnn_convert.frameworks.pytorch.file import metadata
from cudnn_convert.frameworks.pytorch.write.state_dict import torch_state


def write(export: Export, destination: Path, options: Options) -> Written:
    state = torch_state(export, keeps_sharing=False)
    kept = export.source.metadata if export.source.format == "safetensors" else {}
    save(state.tensors, destination, {**kept, metadata.KEY: state.metadata})
    return state.written
