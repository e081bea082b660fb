"""Rewrites a TensorFlow model in its own form, with CPU ops in place of cuDNN's."""

from __future__ import annotations

import filecmp
import shutil
from pathlib import Path
from typing import Any, Literal

import numpy as np
from google.protobuf import text_format

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Placed, Written
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import identical, is_float
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import CheckFailed, Refused, UsageError
from cudnn_convert.frameworks.tensorflow import SAVED_MODEL_NAMES, STATE_NAME, prefix_of
from cudnn_convert.frameworks.tensorflow.file import objects
from cudnn_convert.frameworks.tensorflow.file.bundle import save, stale_parts
from cudnn_convert.frameworks.tensorflow.file.document import TensorFlowFile
from cudnn_convert.frameworks.tensorflow.file.files import beside, is_latest
from cudnn_convert.frameworks.tensorflow.file.keras_metadata import METADATA_NAME, read_metadata
from cudnn_convert.frameworks.tensorflow.file.library import CheckpointState
from cudnn_convert.frameworks.tensorflow.read.keras_stacks import EQUATIONS_KEY
from cudnn_convert.frameworks.tensorflow.rewrite import companions, variables
from cudnn_convert.frameworks.tensorflow.rewrite.edit_graph import (
    Edit,
    compare_graphs,
    lower_graphs,
)
from cudnn_convert.frameworks.tensorflow.rewrite.keras_layers import plain_layers
from cudnn_convert.frameworks.tensorflow.write import checkpoint_prefix

_VARIABLES = "variables/variables"
_ALWAYS_NEEDED = ("step", "skip_input_bias")
"""These decide which checkpoint is copied, and what a replaced op computes."""

_Job = Literal["graph", "variables", "weights"]
"""Edit the graph; edit a checkpoint that has none; or keep the weights and leave the graph out."""


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    document = source.parsed(TensorFlowFile)
    job = _job(source, document, options)
    _dismiss_facts(source, options, job)
    if job == "graph":
        written = _rewrite_graph(source, destination, options)
    else:
        written = _rewrite_checkpoint(source, destination, options, job)
    if _keeps_folder(source, options, job):
        written.notes += companions.copy_companions(source, _folder(destination), options)
    return written


def _dismiss_facts(source: Checkpoint, options: Options, job: _Job) -> None:
    """Variables that are copied are right whatever their layer computes."""
    changed = {
        stack.name
        for stack in source.stacks
        if job == "weights" or (job == "variables" and variables.is_affected(stack, options))
    }
    copied = {stack.name for stack in source.stacks} - changed
    for fact in source.facts.open:
        is_copied = fact.where in copied or not changed
        if fact.key in WEIGHT_NEUTRAL or (is_copied and fact.key not in _ALWAYS_NEEDED):
            source.facts.about(fact.where).dismiss(fact.key)


def _keeps_folder(source: Checkpoint, options: Options, job: _Job) -> bool:
    """Whether the output is a folder, as the source is."""
    files, name = source.parsed(TensorFlowFile).files, prefix_of(options.destination)
    if files.form == "SavedModel":
        return job == "graph"
    return files.in_folder and name.suffix.lower() != ".ckpt"


def _folder(destination: Path) -> Path:
    names_a_file = destination.name in (*SAVED_MODEL_NAMES, STATE_NAME)
    return destination.parent if names_a_file else destination


def _rewrite_graph(source: Checkpoint, destination: Path, options: Options) -> Written:
    document = source.parsed(TensorFlowFile)
    if document.obstacles and options.layout == "gemm":
        raise Refused("; ".join(document.obstacles[:3]))
    changes = options.layout == "gemm" and bool(source.gpu_only)
    edit = lower_graphs(document) if changes else Edit(document.proto)
    if not changes and options.layout == "gemm":
        edit.notes.append(Note("carried", "", "the model already runs on a CPU, and is unchanged"))
    written = Written(
        [Placed(stack.name, parts=(stack.name,)) for stack in source.stacks],
        {name: tensor for name, tensor in source.tensors.items() if name not in edit.dropped},
        edit.notes,
    )
    text = document.files.text
    if document.files.form == "frozen graph":
        suffix = destination.suffix.lower()
        text = suffix == ".pbtxt" or (text and suffix != ".pb")
        _write_proto(edit.proto, destination, text)
    elif document.files.form == "SavedModel":
        _write_saved_model(document, edit, destination, options, written)
    else:
        if destination.suffix.lower() in (".pb", ".pbtxt"):
            raise UsageError(f"a checkpoint stays a checkpoint: name it {destination.stem}.ckpt")
        assert document.bundle
        prefix = _prefix(document, destination, options)
        document.bundle.copy_to(prefix)
        _write_proto(edit.proto, beside(prefix, ".meta"))
        written.obsolete = _stale(prefix, destination, options)
    return written


def _job(source: Checkpoint, document: TensorFlowFile, options: Options) -> _Job:
    if not document.proto:
        return "variables"
    floats = {t.dtype for t in document.weights.tensors.values() if is_float(t.dtype)}
    in_cudnn = all(stack.layout == "cudnn" for stack in source.stacks)
    flags = {
        "--layout cudnn": options.layout == "cudnn" and not in_cudnn,
        "--dtype": options.dtype is not None and bool(floats - {options.dtype}),
        "--target-forget-bias": options.target_forget_bias is not None,
    }
    flag = next((flag for flag, is_given in flags.items() if is_given), None)
    is_checkpoint = document.files.form == "checkpoint"
    names_checkpoint = options.destination.suffix.lower() == ".ckpt"
    if (flag and is_checkpoint) or (names_checkpoint and not is_checkpoint):
        return "weights"
    if flag:
        raise Refused(
            f"{flag} cannot be applied to the graph of a {document.files.form}; "
            "to write its weights as a checkpoint, name the output NAME.ckpt"
        )
    return "graph"


def _rewrite_checkpoint(
    source: Checkpoint, destination: Path, options: Options, job: _Job
) -> Written:
    document = source.parsed(TensorFlowFile)
    prefix = _prefix(document, destination, options)
    checkpoint_prefix(destination)
    if job == "weights":
        tensors, written = variables.variables_without_graph(source, document, options)
    else:
        tensors, written = variables.rewritten_variables(source, document, options)
    changes_stacks = any(variables.is_affected(stack, options) for stack in source.stacks)
    if job == "weights" or options.dtype or changes_stacks:
        save(prefix, tensors)
    else:
        assert document.bundle
        document.bundle.copy_to(prefix)
        message = f"already in the {options.layout} layout, and unchanged"
        written.notes = [Note("carried", "", message)]
    written.obsolete = _stale(prefix, destination, options)
    return written


def _prefix(document: TensorFlowFile, destination: Path, options: Options) -> Path:
    """Also writes the file `checkpoint`: for a training folder, which stays a folder, and for the
    latest of the checkpoints that --out-dir converts one by one."""
    files, prefix = document.files, prefix_of(destination)
    if files.prefix and files.in_folder and prefix.suffix.lower() != ".ckpt":
        _folder(destination).mkdir(exist_ok=True)
        prefix = _folder(destination) / files.prefix.name
    elif not (options.makes_folder and files.prefix and is_latest(files.prefix)):
        return prefix
    state = CheckpointState(
        model_checkpoint_path=prefix.name, all_model_checkpoint_paths=[prefix.name]
    )
    _write_proto(state, prefix.parent / STATE_NAME, text=True)
    return prefix


def _stale(prefix: Path, destination: Path, options: Options) -> list[str]:
    relative = prefix.relative_to(destination.parent)
    names = stale_parts(options.destination.parent / relative, prefix)
    return [str(relative.parent / name) for name in names]


def _write_proto(proto: Any, path: Path, text: bool = False) -> None:
    if text:
        path.write_bytes(text_format.MessageToBytes(proto))
    else:
        path.write_bytes(proto.SerializeToString(deterministic=True))


def _write_saved_model(
    document: TensorFlowFile, edit: Edit, destination: Path, options: Options, written: Written
) -> None:
    graph = document.files.graph
    assert graph
    folder, name = destination, graph.name
    if destination.name in SAVED_MODEL_NAMES:
        folder, name = destination.parent, destination.name
    elif destination.suffix.lower() in (".pb", ".pbtxt"):
        raise UsageError(
            f"a SavedModel stays a SavedModel: name a folder, such as {destination.stem}"
        )
    folder.mkdir(exist_ok=True)
    if document.bundle:
        (folder / "variables").mkdir(exist_ok=True)
    if plain := plain_layers(document) if options.layout == "gemm" else None:
        edit.proto.meta_graphs[0].object_graph_def.CopyFrom(plain.saved_objects)
        save(folder / _VARIABLES, plain.variables)
        if plain.metadata:
            _write_proto(plain.metadata, folder / METADATA_NAME)
        message = (
            "for Keras's load_model, its CuDNN layers are plain ones with copies of the weights"
        )
        written.notes.append(Note("changed", "", message))
    else:
        # A fingerprint would describe the old graph.
        kept = [companions.FINGERPRINT] if edit.proto is document.proto else []
        for relative in companions.files_in(graph.parent, [METADATA_NAME, *kept]):
            shutil.copyfile(graph.parent / relative, folder / relative)
        if document.bundle:
            document.bundle.copy_to(folder / _VARIABLES)
    _write_proto(edit.proto, folder / name, text=name.endswith("txt"))
    stale = _stale(folder / _VARIABLES, destination, options) if document.bundle else []
    copied = {path.parts[0] for path in companions.files_in(graph.parent, companions.MODEL_FOLDERS)}
    own = (*companions.MODEL_FOLDERS, *companions.MODEL_FILES)
    place = folder.relative_to(destination.parent)
    written.obsolete = [
        str(place / entry)
        for entry in own
        if entry not in copied
        and not (folder / entry).exists()
        and (options.destination.parent / place / entry).exists()
    ] + stale


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    before, after = source.parsed(TensorFlowFile), output.parsed(TensorFlowFile)
    job = _job(source, before, options)
    if _keeps_folder(source, options, job):
        companions.compare_companions(source, _folder(output.path), options)
    if job == "graph":
        _compare_models(before, after, options)
        return
    kept = source.tensors if job == "weights" else variables.kept_variables(source, before, options)
    kept = {key: tensor.astype(options.dtype) for key, tensor in kept.items()}
    if job == "variables" and before.bundle:
        rewritten = (objects.OBJECT_GRAPH_KEY, EQUATIONS_KEY)
        kept |= {key: text for key, text in before.bundle.strings().items() if key not in rewritten}
    _compare_variables(kept, after)


def _compare_models(before: TensorFlowFile, after: TensorFlowFile, options: Options) -> None:
    plain = plain_layers(before) if options.layout == "gemm" else None
    if options.layout == "gemm":
        compare_graphs(before, after, plain and plain.saved_objects)
    elif before.proto != after.proto:
        raise CheckFailed("the graph changed")
    if before.files.form == "SavedModel":
        metadata = plain.metadata if plain else read_metadata(before)
        if metadata != read_metadata(after):
            raise CheckFailed(f"{METADATA_NAME} changed")
    old, new = (document.bundle.files if document.bundle else {} for document in (before, after))
    if plain:
        _compare_variables(plain.variables, after)
    elif old.keys() != new.keys() or not all(filecmp.cmp(old[k], new[k], False) for k in old):
        raise CheckFailed("the variables' files changed")


def _compare_variables(expected: dict[str, Tensor], output: TensorFlowFile) -> None:
    found = output.bundle.tensors | output.bundle.strings() if output.bundle else {}
    for key, tensor in expected.items():
        same = np.array_equal if tensor.dtype == object else identical
        if key not in found or not same(tensor.load(), found[key].load()):
            raise CheckFailed(f"the rewrite changed {key}")
