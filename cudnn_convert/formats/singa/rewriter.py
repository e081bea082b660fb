"""Changes the layout of a file's stacks. Files of SINGA 1 and 2 become the zip."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint import Checkpoint
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.export import Export, Written
from cudnn_convert.formats.singa.layers import current_name
from cudnn_convert.formats.singa.reader import document_of
from cudnn_convert.formats.singa.states import State
from cudnn_convert.formats.singa.writer import write_zip
from cudnn_convert.notes import Note, listed
from cudnn_convert.options import Options


def rewrite(source: Checkpoint, destination: Path, options: Options) -> Written:
    if source.refusals and options.layout == "cudnn":
        raise Refused("; ".join(source.refusals))
    states = _other_states(source)
    tensors = {name: state.tensor.astype(options.dtype) for name, state in states.items()}
    export = Export(source, source.stacks, tensors, [])
    written = write_zip(export, states, destination, options)
    written.notes += [*export.notes, *_notes(source)]
    return written


def check_structure(source: Checkpoint, output: Checkpoint, options: Options) -> None:
    due, found = (
        [(name, state.auxiliary, state.tensor.size) for name, state in _other_states(side).items()]
        for side in (source, output)
    )
    if due != found:
        odd = sorted({name for name, *_ in set(due) ^ set(found)})
        raise CheckFailed(f"the output's other states differ from the source's: {listed(odd)}")


def _other_states(checkpoint: Checkpoint) -> dict[str, State]:
    """All but the stacks, under the names that they have in a zip."""
    document = document_of(checkpoint)
    pairs = [
        (current_name(name) if document.is_old else name, document.states[name])
        for name in checkpoint.tensors
    ]
    pairs += [(name, State(tensor, auxiliary=True)) for name, tensor in document.settings.items()]
    states: dict[str, State] = {}
    for name, state in pairs:
        if states.setdefault(name, state) is not state:
            raise Refused(f"two tensors would be called {name}")
    return states


def _notes(source: Checkpoint) -> list[Note]:
    document = document_of(source)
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
        notes.append(Note("dropped", listed(document.others), "the zip holds only arrays"))
    return notes
