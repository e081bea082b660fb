"""Reads SINGA's three containers. None of them says what a layer is."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint, ParsedFile
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import followed, map_file
from cudnn_convert.containers.limits import MAX_TEXT_BYTES
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.singa import SNAPSHOT_MAGIC, is_listing, weights_of
from cudnn_convert.frameworks.singa.file.pickles import read_pickle
from cudnn_convert.frameworks.singa.file.snapshot import read_snapshot
from cudnn_convert.frameworks.singa.file.states import SavedTensor, read_states
from cudnn_convert.frameworks.singa.read.layers import read_layers
from cudnn_convert.frameworks.singa.read.stacks import keys_of, read_cpu_layers, read_flat

ZIP_FORM = "save_states zip"
_VERSION_KEY = "SINGA_VERSION"


@dataclass
class SingaFile(ParsedFile):
    form: str
    states: dict[str, SavedTensor]
    settings: dict[str, Tensor] = field(default_factory=dict)
    """A pickle's numbers and vocabulary."""
    others: dict[str, object] = field(default_factory=dict)
    """A pickle's entries that no array can hold."""
    stated: dict[str, Any] = field(default_factory=dict)
    slots: dict[str, str] = field(default_factory=dict)
    """The stacks' optimizer states, each with the name of its parameter."""

    @property
    def is_old(self) -> bool:
        """Written by SINGA 1 or 2."""
        return self.form != ZIP_FORM


def read(path: Path, facts: Facts) -> Checkpoint:
    document = _open(_locate(path))
    states, old = document.states, document.is_old
    tensors = {name: state.tensor for name, state in states.items()}
    checkpoint = Checkpoint(path, form=document.form, tensors=tensors, document=document)
    read_cpu_layers(checkpoint, states, facts)
    read_flat(checkpoint, states, facts, document.stated, old=old)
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
        return SingaFile(ZIP_FORM, read_states(data, what))
    if data[:4] == SNAPSHOT_MAGIC:
        tensors = read_snapshot(data, what)
        _check_listing(path, len(tensors))
        tensors.pop(_VERSION_KEY, None)
        return SingaFile(
            "snapshot", {name: SavedTensor(tensor) for name, tensor in tensors.items()}
        )
    found = read_pickle(data, what)
    found.settings.pop(_VERSION_KEY, None)
    states = {name: SavedTensor(tensor) for name, tensor in found.tensors.items()}
    return SingaFile("pickle", states, found.settings, found.others, found.stated)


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
    """An auxiliary state that is named after a stack's parameter, and has its shape."""
    shapes = {key: states[key].tensor.shape for s in checkpoint.stacks for key in keys_of(s)}
    slots = {}
    for name, tensor in checkpoint.tensors.items():
        ends = (
            [cut for n in range(len(name)) for cut in (name[n:], name[:n])]
            if states[name].auxiliary and len(name) < 1000
            else []
        )
        if owners := [end for end in ends if shapes.get(end) == tensor.shape]:
            slots[name] = owners[0]
    return slots
