"""Opens what torch.save wrote through torch, which is given an unpickler that calls nothing."""

from __future__ import annotations

import os
import pickle
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.unpickle import BoundedStream, InertUnpickler
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.optional import require
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.pytorch import is_legacy, is_torchscript
from cudnn_convert.frameworks.pytorch.file.storage import TorchStorage, check_member, zip_root


def load_saved(data: memoryview, what: str, path: Path | None = None) -> Any:
    """The saved object, with a `TorchStorage` for each storage. `path` lets torch map the file."""
    return _SavedFile(data, what).load(path)


class _SavedFile:
    def __init__(self, data: memoryview, what: str) -> None:
        self._data, self._what = data, what
        head = bytes(data[:32])
        self._archive = Archive(data, what) if head.startswith(b"PK\x03\x04") else None
        # torch.load hands TorchScript to code that our unpickler does not guard. It would do so
        # with a tar file too, but only if given a legacy file's path or descriptor.
        if is_torchscript(self._archive.members) if self._archive else not is_legacy(head):
            raise UnreadableSource(f"{what} was not written by torch.save")
        self._storage_keys: set[str] = set()
        self._last_pickle: Any = None
        self._torch = require("torch", "reading a PyTorch file")

    def load(self, path: Path | None) -> Any:
        inert = SimpleNamespace(__name__="inert", Unpickler=self._unpickler(), load=self._pickle)
        mapped = path is not None and self._can_map(path)
        try:
            with warnings.catch_warnings(action="ignore"):
                root = self._torch.load(
                    path if mapped else BoundedStream(self._data),
                    map_location="cpu",
                    pickle_module=inert,
                    weights_only=False,
                    mmap=mapped,
                )
        except (EOFError, pickle.UnpicklingError, RuntimeError) as error:
            cause = str(error).partition("\n")[0][:200] or "it ends early"
            raise UnreadableSource(f"{self._what} is cut off or damaged ({cause})") from error
        # A legacy storage that the last pickle does not list is left as uninitialised memory.
        if not self._archive and not self._storage_keys <= set(self._last_pickle):
            raise UnreadableSource(f"{self._what} is damaged: a tensor's storage is not in it")
        return root

    def _can_map(self, path: Path) -> bool:
        if not self._archive or path.suffix == ".safetensors":  # torch would go by that name
            return False
        if str(path).encode(errors="replace") != os.fsencode(path):  # torch takes only UTF-8
            return False
        # torch would take a compressed member's bytes for its values.
        return all(m.compress_type == zipfile.ZIP_STORED for m in self._archive.members.values())

    def _pickle(self, file: Any, **_: Any) -> Any:
        self._last_pickle = InertUnpickler(file).load()
        return self._last_pickle

    def _unpickler(self) -> type[InertUnpickler]:
        screen = self._persistent

        class Unpickler(InertUnpickler):
            def load(self) -> Any:
                loader = self.persistent_load  # torch has just put its own here
                self.persistent_load = lambda pid: screen(pid, loader)  # type: ignore[method-assign]
                return super().load()

        return Unpickler

    def _persistent(self, saved: tuple[Any, ...], load: Callable[[Any], Any]) -> Any:
        if saved[0] == "module":  # torch would look up the class's source, and may write a patch
            return saved[1]
        _, kind, key, _, count, *rest = saved
        if not hasattr(kind, "dtype"):  # an untyped storage, which counts bytes
            kind = SimpleNamespace(dtype=self._torch.uint8)
        if not 0 <= count * kind.dtype.itemsize <= self._room_for(key):
            raise UnreadableSource(f"the file is cut off or damaged: storage {key} is too short")
        self._storage_keys.add(key)
        storage = load(("storage", kind, key, "cpu", count, *rest))
        type_name = str(kind.dtype).removeprefix("torch.")
        return TorchStorage(type_name, lambda: self._bytes_of(storage), lambda: self._check(key))

    def _room_for(self, key: str) -> int:
        if not self._archive:
            return len(self._data)
        return self._archive.members[f"{zip_root(self._archive)}/data/{key}"].file_size

    def _bytes_of(self, storage: Any) -> Array:
        empty = self._torch.empty(0, dtype=self._torch.uint8)
        data: Array = empty.set_(storage._untyped_storage).numpy()
        return data

    def _check(self, key: str) -> None:
        if self._archive:
            for member in ("data.pkl", f"data/{key}"):
                check_member(self._archive, f"{zip_root(self._archive)}/{member}")
