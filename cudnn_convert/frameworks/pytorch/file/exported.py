"""A .pt2 archive of torch.export as data: each program's graph, which is JSON, and its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.containers.unpickle import Global, Instance
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.pytorch import FLAT_PROGRAM
from cudnn_convert.frameworks.pytorch.file.loader import load_saved
from cudnn_convert.frameworks.pytorch.file.storage import (
    TorchStorage,
    require_little_endian,
    zip_root,
)
from cudnn_convert.frameworks.pytorch.file.tensors import PickledTensors

_TYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64"), 1)),
    **dict(enumerate(("float16", "float32", "float64", "complex32", "complex64"), 6)),
    **dict(enumerate(("complex128", "bool", "bfloat16"), 11)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2"), 28)),
    **dict(enumerate(("uint32", "uint64"), 34)),
}
_STRIDED = 7


@dataclass(frozen=True)
class Program:
    name: str
    graph_module: dict[str, Any]
    weights: Any
    """The state dict, as an inert pickle has it; a tensor that was not pickled is a `Tensor`."""
    constants: Any


def programs(archive: Archive) -> list[Program]:
    if FLAT_PROGRAM in archive.members:
        return [_flat_program(archive)]
    require_little_endian(archive)
    if found := list(_Package(archive).programs()):
        return found
    raise UnreadableSource(
        "the .pt2 archive holds no exported program. AOTInductor's packages are machine code: "
        "convert the model's state dict, or what torch.export.save writes"
    )


def _flat_program(archive: Archive) -> Program:
    """As PyTorch wrote it up to 2.7. Its torch.save files were named .json at first."""
    parts = (
        f"{stem}.pt" if f"{stem}.pt" in archive.members else f"{stem}.json"
        for stem in ("serialized_state_dict", "serialized_constants")
    )
    graph = _json(archive, FLAT_PROGRAM)["graph_module"]
    return Program("model", graph, *(_saved(archive, member) for member in parts))


def _json(archive: Archive, member: str) -> Any:
    return parse_json(archive.read(member), member)


def _saved(archive: Archive, member: str) -> Any:
    data = archive.view(member)
    archive.check(member)
    return load_saved(data, member) if data else {}


class _Package:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._folder = archive, zip_root(archive)
        self._storages: dict[str, TorchStorage] = {}
        self._tensors = PickledTensors()

    def programs(self) -> Iterator[Program]:
        start = f"{self._folder}/models/"
        for member in self._archive.members:
            if member.startswith(start) and member.endswith(".json"):
                name = member.removeprefix(start).removesuffix(".json")
                graph = _json(self._archive, member)["graph_module"]
                yield Program(name, graph, *(self._part(name, p) for p in ("weights", "constants")))

    def _part(self, program: str, part: str) -> Any:
        folder = f"{self._folder}/data/{part}"
        if f"{folder}/{program}.pt" in self._archive.members:  # PyTorch 2.8
            return _saved(self._archive, f"{folder}/{program}.pt")
        config = _json(self._archive, f"{folder}/{program}_{part}_config.json")["config"]
        return {name: self._value(folder, entry) for name, entry in config.items()}

    def _value(self, folder: str, entry: dict[str, Any]) -> Any:
        member, meta = f"{folder}/{entry['path_name']}", entry["tensor_meta"]
        if meta is None:
            return Instance(Global("torch", "ScriptObject"), ())
        if entry["use_pickle"]:
            return _saved(self._archive, member)
        if meta["layout"] != _STRIDED or meta["dtype"] not in _TYPES:
            raise Refused(f"{member} is sparse or has a type that is not supported")
        if member not in self._storages:
            self._storages[member] = TorchStorage.in_archive(self._archive, member, "uint8")
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        if 0 not in shape and not self._archive.members[member].file_size:
            raise Refused(f"{member} has no values: the model was exported without its weights")
        offset = meta["storage_offset"]["as_int"]
        type_name = _TYPES[meta["dtype"]]
        return self._tensors.view(self._storages[member], type_name, offset, shape, strides)
