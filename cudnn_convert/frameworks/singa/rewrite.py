"""Changes the layout of a file's stacks. Files of SINGA 1 and 2 become the zip."""

from __future__ import annotations

import json
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Export, Placed, Written
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.frameworks.singa.file.pickles import json_code_points
from cudnn_convert.frameworks.singa.file.states import (
    SavedTensor,
    SingaFile,
    ZipExtras,
    read_extras,
)
from cudnn_convert.frameworks.singa.read.layers import current_name
from cudnn_convert.frameworks.singa.read.stacks import keys_of
from cudnn_convert.frameworks.singa.write import write_zip
from cudnn_convert.rnn.stack import Stack


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    if source.refusals and options.layout == "cudnn":
        raise Refused("; ".join(source.refusals))
    document = source.parsed(SingaFile)
    copied = [stack for stack in source.stacks if _must_be_copied(source, stack, options)]
    states = _other_states(source, options)
    kept = {key: document.states[key] for stack in copied for key in keys_of(stack)}
    tensors = {name: state.tensor.astype(options.dtype) for name, state in (kept | states).items()}
    export = Export(source, [stack for stack in source.stacks if stack not in copied], tensors, [])
    written = write_zip(export, document.states | states, _extras(source), destination, options)

    placed = iter(written.stacks)
    written.stacks = [
        Placed(stack.name, parts=(stack.name,)) if stack in copied else next(placed)
        for stack in source.stacks
    ]
    of_stacks = kept.keys() | document.slots.keys()
    written.tensors = {name: t for name, t in written.tensors.items() if name not in of_stacks}
    for stack in source.stacks:  # tanh and ReLU have the same weights in either layout
        source.facts.about(stack.name).dismiss("cell")
    for stack in copied:
        source.facts.about(stack.name).dismiss()
    written.notes += [*export.notes, *_notes(source)]
    if dropped := [name for name in document.slots if name not in states]:
        written.notes.append(Note("dropped", listed(dropped), "optimizer state of the old layout"))
    return written


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    expected, found = (
        [
            (name, state.auxiliary, state.tensor.size, json.dumps(state.attributes))
            for name, state in _other_states(side, options).items()
        ]
        for side in (source, output)
    )
    if expected != found:
        odd = sorted({name for name, *_ in set(expected) ^ set(found)})
        raise CheckFailed(f"the output's other states differ from the source's: {listed(odd)}")
    if _extras(source) != _extras(output):
        raise CheckFailed("the output's other zip members or its comment differ from the source's")


def _must_be_copied(source: Checkpoint, stack: Stack, options: Options) -> bool:
    """CPU layers that stay so, and about which our description could only guess."""
    unsure = source.facts.about(stack.name).open.keys() - {"cell"}
    return stack.layout == options.layout == "gemm" and bool(unsure)


def _extras(checkpoint: Checkpoint) -> ZipExtras:
    return ZipExtras() if checkpoint.parsed(SingaFile).is_old else read_extras(checkpoint.path)


def _other_states(checkpoint: Checkpoint, options: Options) -> dict[str, SavedTensor]:
    """All but the stacks, under the names that they have in a zip."""
    document = checkpoint.parsed(SingaFile)
    staying = {key for s in checkpoint.stacks if s.layout == options.layout for key in keys_of(s)}
    pairs = [
        (current_name(name) if document.is_old else name, state)
        for name, state in document.states.items()
        if name in checkpoint.tensors or document.slots.get(name) in staying
    ]
    texts = {name: json_code_points(name, value) for name, value in document.others.items()}
    pairs += [
        (name, SavedTensor(t, auxiliary=True)) for name, t in (document.settings | texts).items()
    ]
    states: dict[str, SavedTensor] = {}
    for name, state in pairs:
        if states.setdefault(name, state) is not state:
            raise Refused(f"two tensors would be called {name}")
    return states


def _notes(source: Checkpoint) -> list[Note]:
    document = source.parsed(SingaFile)
    if not document.is_old:
        return []
    message = f"the {document.form} became the zip that Model.load_states reads in SINGA 3.1 on"
    notes = [Note("changed", "", message)]
    for name in source.tensors:
        if current_name(name) != name:
            notes.append(Note("changed", name, f"is now {current_name(name)}"))
    if document.settings:
        message = "kept as auxiliary states, characters as code points"
        notes.append(Note("changed", listed(list(document.settings)), message))
    if document.others:
        message = "kept as auxiliary states: the code points of their JSON form"
        notes.append(Note("changed", listed(list(document.others)), message))
    return notes
