"""The zip that `Model.save_states` writes: an .npz, and a JSON object that describes its arrays."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint.checkpoint import ParsedFile
from cudnn_convert.containers.archive import Archive, new_member
from cudnn_convert.containers.binary import map_file
from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.containers.npy import read_npz, write_npz
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.singa import TENSORS_MEMBER

ZIP_FORM = "save_states zip"
VERSION_KEY = "SINGA_VERSION"
"""In snapshots and pickles."""
_ATTRIBUTES_MEMBER = "states_attr.json"
_OUR_KEY = "cudnn_convert"
_OWN_ATTRIBUTES = ("state_type", "shape", "dtype", _OUR_KEY)
_DTYPE_CODES = {"float32": 0, "int32": 2, "int64": 2, "float64": 4}


@dataclass(frozen=True)
class SavedTensor:
    tensor: Tensor
    auxiliary: bool = False
    """No part of the model: `load_states` returns it to the caller."""
    described: Mapping[str, Any] | None = None
    """What we wrote about the stack that starts with this array; empty if it is none.
    SINGA reads only `state_type`, so this does not disturb it."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """What an application added to its entry in the JSON object."""


@dataclass(frozen=True)
class ZipExtras:
    """What an application added to the zip, which a rewrite keeps."""

    members: Mapping[str, memoryview] = field(default_factory=dict)
    comment: bytes = b""


@dataclass
class SingaFile(ParsedFile):
    """A zip, a snapshot or a pickle."""

    form: str
    states: dict[str, SavedTensor]
    settings: dict[str, Tensor] = field(default_factory=dict)
    """A pickle's numbers and vocabulary."""
    others: dict[str, object] = field(default_factory=dict)
    """A pickle's entries that no array can hold."""
    stated: dict[str, Any] = field(default_factory=dict)
    """What the char-rnn example says about its buffer."""
    slots: dict[str, str] = field(default_factory=dict)
    """The stacks' optimizer states, each with the name of its parameter."""

    @property
    def is_old(self) -> bool:
        """Written by SINGA 1 or 2."""
        return self.form != ZIP_FORM


def read_states(data: memoryview, what: str) -> SingaFile:
    archive = Archive(data, what)
    arrays = Archive(archive.view(TENSORS_MEMBER), f"{TENSORS_MEMBER} in {what}")
    if strays := [name for name in arrays.members if not name.endswith(".npy")]:
        raise UnreadableSource(f"{what} is damaged: {strays[0]} in {TENSORS_MEMBER} is no array")
    tensors = read_npz(arrays)
    attributes = parse_json(archive.read(_ATTRIBUTES_MEMBER), f"{_ATTRIBUTES_MEMBER} in {what}")
    if missing := [name for name in attributes if name not in tensors]:
        raise UnreadableSource(f"{what} is damaged: it lists {missing[0]}, but does not hold it")
    states = {}
    for name, tensor in tensors.items():
        own = attributes.get(name, {})
        added = {key: value for key, value in own.items() if key not in _OWN_ATTRIBUTES}
        states[name] = SavedTensor(tensor, own.get("state_type") == 1, own.get(_OUR_KEY), added)
    return SingaFile(ZIP_FORM, states)


def read_extras(path: Path) -> ZipExtras:
    archive = Archive(map_file(path), str(path))
    names = [name for name in archive.members if name not in (TENSORS_MEMBER, _ATTRIBUTES_MEMBER)]
    for name in names:
        archive.check(name)
    return ZipExtras({name: archive.view(name) for name in names}, archive.comment)


def write_states(path: Path, states: Mapping[str, SavedTensor], extras: ZipExtras) -> None:
    attributes = {
        name: {
            "state_type": int(state.auxiliary),
            "shape": state.tensor.shape,
            "dtype": _DTYPE_CODES[state.tensor.dtype.name],
            **({} if state.described is None else {_OUR_KEY: state.described}),
            **state.attributes,
        }
        for name, state in states.items()
    }
    with zipfile.ZipFile(path, "w") as archive:
        with new_member(archive, TENSORS_MEMBER) as member:
            write_npz(member, {name: state.tensor for name, state in states.items()})
        with new_member(archive, _ATTRIBUTES_MEMBER) as member:
            member.write(json.dumps(attributes).encode())
        for name, content in extras.members.items():
            with new_member(archive, name) as member:
                member.write(content)
        archive.comment = extras.comment
