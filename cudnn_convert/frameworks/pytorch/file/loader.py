"""Opens a PyTorch file through torch, which is given an unpickler that calls nothing."""

from __future__ import annotations

import functools
import pickle
import tarfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import map_file, strided_view
from cudnn_convert.containers.unpickle import InertUnpickler, Instance, as_array
from cudnn_convert.core.arrays import Array, DType, dtype_named
from cudnn_convert.core.optional import require
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource

_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter")
_VIEWS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class TorchFile:
    """The pickled object, and the tensors in it."""

    def __init__(self, path: Path) -> None:
        data = map_file(path)
        self._size = len(data)
        self._archive = Archive(data, str(path)) if bytes(data[:2]) == b"PK" else None
        self._views: dict[object, Tensor] = {}
        self._announced: set[str] = set()
        self._last_pickle: Any = None
        self.form = "zip" if self._archive else "legacy"
        self._refuse_other_loaders(path)
        self._torch = require("torch", "reading a PyTorch file")
        self.root = self._load(path)

    def tensor(self, value: object) -> Tensor | None:
        """The tensor that a pickled value stands for. Equal views give the same object."""
        if self._torch.is_storage(value):
            raise Refused("a storage without a tensor has no shape")
        if not isinstance(value, Instance):
            return None
        if value.module.split(".")[0] != "torch":
            array = as_array(value)
            return Tensor.of(array) if array is not None and array.ndim else None
        if value.name == "ScriptObject":
            raise Refused("a packed object, such as a quantized layer's weights, is not read")
        if value.name in _WRAPPERS:
            return self.tensor(value.args[0])
        if value.name.startswith("_rebuild_from_type"):  # a subclass of Tensor
            return self.tensor(Instance(value.args[0], value.args[2]))
        if value.name in _VIEWS:
            return self._view(value.name, value.args)
        if value.name.endswith("Tensor") and isinstance(value.state, tuple):  # PyTorch 0.1
            return self._view(value.name, value.state)
        if value.name.startswith("_rebuild_"):
            kind = value.name.removeprefix("_rebuild_").replace("qtensor", "quantized tensor")
            raise Refused(f"a {kind.replace('_', ' ')} has no exact dense form")
        return None

    def _refuse_other_loaders(self, path: Path) -> None:
        """torch.load hands these to code that our unpickler does not guard."""
        names = [name.partition("/")[2] for name in self._archive.members] if self._archive else []
        if "constants.pkl" in names:
            raise UnreadableSource(
                f"{path} is a TorchScript archive, which holds code and is never opened. If you "
                "trust it, save its weights: torch.save(torch.jit.load(PATH).state_dict(), NEW)"
            )
        if not self._archive and tarfile.is_tarfile(path):
            raise UnreadableSource(f"{path} is a tar archive: unpack it first")

    def _load(self, path: Path) -> Any:
        members = self._archive.members.values() if self._archive else ()
        # With mmap, torch takes a compressed member's bytes for its values.
        mappable = bool(members) and all(m.compress_type == zipfile.ZIP_STORED for m in members)
        inert = SimpleNamespace(__name__="inert", Unpickler=self._unpickler(), load=self._pickle)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                root = self._load_unnamed(path, inert, mappable)
        except (EOFError, pickle.UnpicklingError, RuntimeError) as fault:
            cause = str(fault).partition("\n")[0][:200] or "it ends early"
            raise UnreadableSource(f"{path} is cut off or damaged ({cause})") from fault
        # A legacy storage that the last pickle does not list is left as uninitialised memory.
        if not self._archive and not self._announced <= set(self._last_pickle):
            raise UnreadableSource(f"{path} is damaged: a tensor's storage is not in the file")
        return root

    def _load_unnamed(self, path: Path, inert: SimpleNamespace, mappable: bool) -> Any:
        load = functools.partial(self._torch.load, map_location="cpu", weights_only=False)
        # Given a path that ends in .safetensors, torch.load goes by the name, not the content.
        if mappable and path.suffix != ".safetensors":
            return load(path, pickle_module=inert, mmap=True)
        with path.open("rb") as file:
            return load(file, pickle_module=inert, mmap=False)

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
        held = self._member_size(key) if self._archive else self._size
        if not 0 <= count * kind.dtype.itemsize <= held:
            raise UnreadableSource(f"the file is cut off or damaged: storage {key} is too short")
        self._announced.add(key)
        return load(("storage", kind, key, "cpu", count, *rest))

    def _member_size(self, key: str) -> int:
        members = self._archive.members if self._archive else {}
        root = next(iter(members)).partition("/")[0]
        return members[f"{root}/data/{key}"].file_size

    def _view(self, maker: str, args: tuple[Any, ...]) -> Tensor:
        storage, offset, shape, strides = args[:4]
        dtype = _numpy_dtype(args[6].name if maker.endswith("v3") else str(storage.dtype))
        if isinstance(args[-1], dict) and any(args[-1].values()):
            raise Refused("a lazily negated or conjugated tensor has no stored values")
        raw = storage._untyped_storage
        key = (raw.data_ptr(), dtype, offset, tuple(shape), tuple(strides))
        if key not in self._views:
            flat = self._torch.empty(0, dtype=self._torch.uint8).set_(raw).numpy().view(dtype)
            view = strided_view(flat, offset, shape, strides)
            self._views[key] = Tensor(dtype, view.shape, functools.partial(self._checked, view))
        return self._views[key]

    def _checked(self, view: Array) -> Array:
        """torch ignores the zip's checksums; it also may have been told not to write them."""
        archive, self._archive = self._archive, None
        for name, member in archive.members.items() if archive else ():
            if archive and member.CRC:
                archive.check(name)
        return view


def _numpy_dtype(torch_name: str) -> DType:
    name = torch_name.removeprefix("torch.")
    try:
        return dtype_named(name)
    except TypeError:
        raise Refused(f"the type {name} is not supported") from None
