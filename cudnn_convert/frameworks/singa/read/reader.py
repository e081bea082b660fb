"""Reads SINGA's three containers. None of them says what a layer is."""

from __future__ import annotations

from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import followed, map_file
from cudnn_convert.containers.limits import MAX_TEXT_BYTES
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.singa import SNAPSHOT_MAGIC, is_listing, weights_of
from cudnn_convert.frameworks.singa.file.pickles import read_pickle
from cudnn_convert.frameworks.singa.file.snapshot import read_snapshot
from cudnn_convert.frameworks.singa.file.states import (
    VERSION_KEY,
    SavedTensor,
    SingaFile,
    read_states,
)
from cudnn_convert.frameworks.singa.read.layers import read_layers
from cudnn_convert.frameworks.singa.read.stacks import keys_of, read_buffers, read_cpu_layers


def read(path: Path, facts: Facts) -> Checkpoint:
    document = _open(_locate(path))
    states, old = document.states, document.is_old
    tensors = {name: state.tensor for name, state in states.items()}
    checkpoint = Checkpoint(path, form=document.form, tensors=tensors, document=document)
    read_cpu_layers(checkpoint, states, facts)
    read_buffers(checkpoint, document, facts)
    position = {name: index for index, name in enumerate(states)}
    checkpoint.stacks.sort(key=lambda stack: position[keys_of(stack)[0]])
    document.slots = _optimizer_slots(checkpoint, states)
    for name in document.slots:
        del tensors[name]
    if slots := listed(list(document.slots)):
        checkpoint.export_notes.append(Note("dropped", slots, "optimizer state"))
    own = {n: t for n, t in tensors.items() if not states[n].auxiliary}
    read_layers(checkpoint, own, old=old)
    if rest := [*document.settings, *document.others]:
        checkpoint.export_notes.append(Note("dropped", "", f"{listed(rest)}, which are no weights"))
    return checkpoint


def _locate(path: Path) -> Path:
    """A snapshot may be named by its prefix or its listing."""
    if path.exists() and not is_listing(map_file(path)):
        return path
    found = weights_of(path.with_suffix("") if path.exists() else path)
    if found is None:
        raise UnreadableSource(
            f"{path} only lists a SINGA snapshot's tensors, and {path.stem}.bin is not beside it"
        )
    return followed(path.parent, found)


def _open(path: Path) -> SingaFile:
    data, what = map_file(path), str(path)
    if bytes(data[:2]) == b"PK":
        return read_states(data, what)
    if data[:4] != SNAPSHOT_MAGIC:
        return read_pickle(data, what)
    tensors = read_snapshot(data, what)
    _check_listing(path, len(tensors))
    tensors.pop(VERSION_KEY, None)
    return SingaFile("snapshot", {name: SavedTensor(tensor) for name, tensor in tensors.items()})


def _check_listing(path: Path, count: int) -> None:
    """A snapshot has no end mark, so only its listing shows that whole records are missing."""
    listing = path.with_suffix(".desc")
    if listing.is_file():
        text = bytes(map_file(followed(path.parent, listing))[:MAX_TEXT_BYTES])
        if (expected := text.count(b"parameter name:")) > count:
            raise UnreadableSource(
                f"{path} is cut off: it holds {count} tensors, and {listing.name} lists {expected}"
            )


def _optimizer_slots(checkpoint: Checkpoint, states: dict[str, SavedTensor]) -> dict[str, str]:
    """Auxiliary states whose name starts or ends with that of a stack's parameter of one shape."""
    shapes = {key: states[key].tensor.shape for s in checkpoint.stacks for key in keys_of(s)}
    slots = {}
    for name, tensor in checkpoint.tensors.items():
        if states[name].auxiliary and len(name) < 1000:
            ends = (end for cut in range(len(name)) for end in (name[cut:], name[:cut]))
            if owner := next((end for end in ends if shapes.get(end) == tensor.shape), None):
                slots[name] = owner
    return slots
