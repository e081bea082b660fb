"""ONNX to ONNX. Its recurrent nodes need no cuDNN, so a model that runs is kept byte for byte."""

from __future__ import annotations

import filecmp
import shutil
from pathlib import Path

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.checkpoint.library import in_library
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.binary import inside
from cudnn_convert.core.arrays import identical, is_float
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.frameworks.onnx.file.document import (
    FIRST_RUNNABLE_OPSET,
    OLD_FILL,
    OnnxFile,
    needs_upgrade,
    text,
)
from cudnn_convert.frameworks.onnx.read.reader import read
from cudnn_convert.frameworks.onnx.run import OnnxModel

_ADVICE = "--stacks-only writes its stacks as a model that runs"


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    if source.gpu_only and not needs_upgrade(source):
        raise Refused(f"a copy of the model would not run: {listed(source.gpu_only)}. {_ADVICE}")
    if options.dtype is not None:
        cells = (weights for stack in source.stacks for _, _, weights in stack.cells())
        tensors = [*source.tensors.values(), *(weights.r for weights in cells)]
        if any(is_float(t.dtype) and t.dtype != options.dtype for t in tensors):
            raise Refused(f"--dtype cannot change the types in a whole ONNX graph. {_ADVICE}")
    write = _upgrade if needs_upgrade(source) else _copy
    notes = [write(source, destination)]
    if options.input_shapes:
        notes.append(Note("unused", "", "--input-shape had no effect: the model states its own"))
    placed = [Placed(stack.name, parts=(stack.name,)) for stack in source.stacks]
    return Written(placed, notes=notes, was_run=needs_upgrade(source))


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    if needs_upgrade(source):
        _check_upgrade(source, output)
        return
    for original, copy in _files(source, output.path):
        if not filecmp.cmp(original, copy, shallow=False):
            raise CheckFailed(f"the copy of {original} differs from it")


def _copy(source: Checkpoint, destination: Path) -> Note:
    for original, copy in _files(source, destination):
        if copy.exists():
            raise UsageError(f"{copy.name} is the name of the model's external data")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    return Note("carried", "", "an ONNX model needs no cuDNN, so it is copied as it is")


def _upgrade(source: Checkpoint, destination: Path) -> Note:
    from cudnn_convert.frameworks.onnx.upgrade import upgraded

    opset = source.parsed(OnnxFile).opset
    _files(source, destination)  # refuses external data that lies outside the model's folder
    try:
        destination.write_bytes(upgraded(source.path, opset).SerializeToString())
        _run(read(destination, Facts()))
    except (Refused, CheckFailed) as error:
        raise Refused(
            f"onnxruntime does not run this model of opset {opset}, and the upgrade fails: "
            f"{error}. {_ADVICE}"
        ) from error
    if opset < FIRST_RUNNABLE_OPSET:
        change = f"upgraded from opset {opset} to {FIRST_RUNNABLE_OPSET}"
    else:
        change = f"{OLD_FILL} was replaced"
    return Note("changed", "", f"{change}, and run in onnxruntime")


def _run(output: Checkpoint) -> None:
    """On ones, which are valid as ids and lengths too. Raises unless some size of input works."""
    if output.gpu_only:
        raise Refused(listed(output.gpu_only))
    with in_library("onnxruntime"):
        model = OnnxModel(output, exported=False)
    failures = []
    for free in dict.fromkeys([1, 16, *(stack.shape.input_size for stack in output.stacks)]):
        feeds = {
            port.name: np.ones([size or free for size in port.shape or ()], port.dtype)
            for port in model.inputs
        }
        try:
            with in_library("onnxruntime"):
                model.run(feeds)
        except CheckFailed as failure:
            failures.append(failure)
        else:
            return
    raise failures[0]


def _check_upgrade(source: Checkpoint, output: Checkpoint) -> None:
    found = output.parsed(OnnxFile)
    stored = {proto.name: tensor for proto, tensor in found.initializers(None)}
    for proto, tensor in source.parsed(OnnxFile).initializers(None):
        copy = stored.get(proto.name)
        if tensor and not (copy and identical(tensor.load(), copy.load())):
            raise CheckFailed(f"the upgrade changed the tensor {text(proto.name)}")
    if _ends(source) != _ends(output):
        raise CheckFailed("the upgrade changed the model's inputs or outputs")


def _ends(checkpoint: Checkpoint) -> list[str]:
    document = checkpoint.parsed(OnnxFile)
    stored = {proto.name for proto, _ in document.initializers(None)}
    graph = document.model.graph
    return [port.name for port in (*graph.input, *graph.output) if port.name not in stored]


def _files(source: Checkpoint, destination: Path) -> list[tuple[Path, Path]]:
    """The model and its external data, each with its place in the output."""
    return [(source.path, destination)] + [
        (inside(source.path.parent, name), destination.parent / name)
        for name in source.parsed(OnnxFile).external_files()
    ]
