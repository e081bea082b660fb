"""Runs a file in its real library. That catches what our own reader would misread the same way."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Written
from cudnn_convert.checkpoint.library import (
    Model,
    ModelInput,
    NotRunnable,
    RunnablePart,
    in_library,
)
from cudnn_convert.checks.guessed_input import run_on_guessed_input
from cudnn_convert.checks.reference import Reference
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks import FORMATS
from cudnn_convert.rnn.stack import Stack


def check_runtime(
    stacks: Sequence[Stack],
    written: Written,
    output: Checkpoint,
    notes: list[Note],
    *,
    exported: bool = False,
) -> bool:
    """Compares a conversion's output with its source. False, with a note, if nothing ran."""
    try:
        with in_library("running the output"):
            model = _load(output, exported)
            if exported and model.inputs:
                is_batch_major = not FORMATS[output.format].parts.write_model
                _check_export(model, stacks, is_batch_major)
                return True
            placed = zip(stacks, written.stacks, strict=True)
            notes += _check_model(model, [p.expected or stack for stack, p in placed])
    except NotRunnable as reason:
        notes.append(Note("caution", "", str(reason)))
        return False
    return True


def check_file(checkpoint: Checkpoint) -> list[Note]:
    """Compares what a file's library computes with what we read in it."""
    with in_library(f"running {checkpoint.path}"):
        return _check_model(_load(checkpoint), checkpoint.stacks)


def run_model(
    checkpoint: Checkpoint, given: Sequence[tuple[str, Array]], wanted: Sequence[str]
) -> dict[str, Array]:
    """A whole model's outputs. Inputs go by their names if all have one, else by position."""
    with in_library(f"running {checkpoint.path}"):
        model = _load(checkpoint)
        ports = {port.name: port for port in model.inputs}
        if len(given) != len(ports):
            takes = listed([_label(port) for port in model.inputs]) or "no input"
            raise UsageError(f"the model takes {takes}, but --inputs gives {len(given)}")
        names = [name for name, _ in given]
        order = names if set(names) == set(ports) else list(ports)
        feeds = {name: _fed(ports[name], x) for name, (_, x) in zip(order, given, strict=True)}
        return model.run(feeds, wanted)


def _load(checkpoint: Checkpoint, exported: bool = False) -> Model:
    format = FORMATS[checkpoint.format]
    if not format.parts.run:
        raise NotRunnable(
            f"not run: --runtime has no library for {checkpoint.format}. It runs torch.nn's "
            "weights, Keras, TensorFlow and ONNX, so convert to one of those to run the model"
        )
    runner = format.runner()
    if checkpoint.needs_cudnn and runner.NEEDS_CPU_FORM:
        raise NotRunnable("not run: the model needs cuDNN, and --runtime uses the CPU")
    return runner.load(checkpoint, exported)


def _check_export(model: Model, stacks: Sequence[Stack], batch_major: bool) -> None:
    """A model that we built has one input and one output for each stack, and runs end to end."""
    axes = (1, 0, 2) if batch_major else (0, 1, 2)
    references = [Reference([stack]) for stack in stacks]
    feeds = {
        port.name: Reference.input(stack.shape.input_size).transpose(axes).astype(port.dtype)
        for port, stack in zip(model.inputs, stacks, strict=True)
    }
    outputs = model.run(feeds).values()
    for stack, reference, y in zip(stacks, references, outputs, strict=True):
        part = RunnablePart(stack.name, stack.shape.input_size, lambda _, y=y: y.transpose(axes))  # type: ignore[misc]
        if not reference.check(part, model.library, whole=True):
            raise NotRunnable(
                f"not compared in {model.library}: nothing here computes {stack.name}"
            )


def _check_model(model: Model, stacks: Sequence[Stack]) -> list[Note]:
    """Each recurrent part on its own, because nothing here can run the rest of the source."""
    reference = Reference(stacks)
    notes: list[Note] = []
    compared = [reference.check(part, model.library) for part in model.parts()]
    ran_whole = False
    if model.inputs:
        try:
            run_on_guessed_input(model, [stack.shape.input_size for stack in stacks])
            ran_whole = True
        except NotRunnable as reason:
            notes.append(Note("caution", "", f"the whole model was not run: {reason}"))
    if not any(compared) and (stacks or not ran_whole):
        cause = "no stack in it can be run on its own" if stacks else "it has no recurrent stack"
        reasons = [f"not compared in {model.library}: {cause}", *map(str, notes)]
        if model.inputs:
            reasons.append("`verify --runtime --inputs X --expect Y` runs the model")
        raise NotRunnable("; ".join(reasons))
    if missed := reference.missed():
        notes.append(Note("caution", "", f"{model.library} did not run {listed(missed)}"))
    if ran_whole:
        message = (
            f"the whole model ran in {model.library}, and its stacks were compared one by one; "
            "`verify --runtime --inputs X --expect Y` compares the rest"
        )
        notes.append(Note("hint", "", message))
    return notes


def _fed(port: ModelInput, x: Array) -> Array:
    fits = port.shape is None or (
        len(port.shape) == x.ndim
        and all(
            expected in (None, size) for expected, size in zip(port.shape, x.shape, strict=True)
        )
    )
    fed = x.astype(port.dtype)
    if not fits or (port.dtype.kind in "biu" and not np.array_equal(fed, x)):
        raise UsageError(f"the model takes {_label(port)}, not {x.dtype.name} {list(x.shape)}")
    return fed


def _label(port: ModelInput) -> str:
    axes = ", ".join(str(size or "?") for size in port.shape or ())
    return f"{port.name} ({port.dtype.name} [{axes}])"
