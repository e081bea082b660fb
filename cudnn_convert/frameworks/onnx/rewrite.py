"""ONNX to ONNX. Its recurrent nodes need no cuDNN, so the whole model is kept byte for byte."""

from __future__ import annotations

import filecmp
import shutil
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.binary import inside
from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.frameworks.onnx.file.document import OnnxFile


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    if source.gpu_only:
        raise Refused(
            f"a copy of the model would not run: {listed(source.gpu_only)}. "
            "--stacks-only writes its stacks as a model that does"
        )
    if options.dtype is not None:
        cells = (weights for stack in source.stacks for _, _, weights in stack.cells())
        tensors = [*source.tensors.values(), *(weights.r for weights in cells)]
        if any(is_float(t.dtype) and t.dtype != options.dtype for t in tensors):
            raise Refused("--dtype cannot retype a whole ONNX graph; --stacks-only can its stacks")
    for original, copy in _files(source, destination):
        if copy.exists():
            raise UsageError(f"{copy.name} is the name of the model's external data")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    notes = [Note("carried", "", "an ONNX model needs no cuDNN, so it is copied as it is")]
    if options.input_shapes:
        notes.append(Note("unused", "", "--input-shape had no effect: the model states its own"))
    placed = [Placed(stack.name, parts=(stack.name,)) for stack in source.stacks]
    return Written(placed, notes=notes)


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    for original, copy in _files(source, output.path):
        if not filecmp.cmp(original, copy, shallow=False):
            raise CheckFailed(f"the copy of {original} differs from it")


def _files(source: Checkpoint, destination: Path) -> list[tuple[Path, Path]]:
    """The model and its external data, each with its place in the output."""
    assert isinstance(source.document, OnnxFile)
    return [(source.path, destination)] + [
        (inside(source.path.parent, name), destination.parent / name)
        for name in source.document.external_files()
    ]
