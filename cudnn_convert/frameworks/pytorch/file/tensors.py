"""The tensors that the values of an inert pickle stand for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_convert.containers.binary import strided_view
from cudnn_convert.containers.unpickle import Instance, as_array, pickled_bytes
from cudnn_convert.core.arrays import Array, DType, dtype_named
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.pytorch.file.loader import load_saved
from cudnn_convert.frameworks.pytorch.file.storage import TorchStorage, storage_type

_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter")
_VIEWS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class PickledTensors:
    """Equal views of one storage give the same `Tensor`, which is how sharing is kept."""

    def __init__(self) -> None:
        self._views: dict[object, Tensor] = {}
        self._inline: dict[Instance, TorchStorage] = {}

    def tensor(self, value: object) -> Tensor | None:
        """None for a value that is no tensor. Refuses weights in any other form."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, TorchStorage):
            raise Refused("a storage without a tensor has no shape")
        if not isinstance(value, Instance):
            return None
        if value.module.split(".")[0] != "torch":
            array = None if value.name == "scalar" else as_array(value)
            return None if array is None else Tensor.of(array)
        if value.name == "ScriptObject":
            raise Refused("a packed object, such as a quantized layer's weights, is not read")
        if value.name == "_load_from_bytes":
            return self.tensor(self._storage(value))
        if is_parameter(value):
            return self.tensor(value.args[0])
        if value.name.startswith("_rebuild_from_type"):  # a subclass of Tensor
            return self.tensor(Instance(value.args[0], value.args[2]))
        if value.name in _VIEWS:
            return self._rebuilt(value.name, value.args)
        if value.name.endswith("Tensor") and isinstance(value.state, tuple):  # PyTorch 0.1
            return self._rebuilt(value.name, value.state)
        if value.name.startswith("_rebuild_"):
            kind = value.name.removeprefix("_rebuild_").replace("qtensor", "quantized tensor")
            raise Refused(f"a {kind.replace('_', ' ')} has no exact dense form")
        return None

    def view(
        self,
        storage: TorchStorage,
        type_name: str,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> Tensor:
        dtype, data = _numpy_dtype(type_name), storage.data()
        key = (data.ctypes.data, dtype, offset, tuple(shape), tuple(strides))
        if key not in self._views:
            view = strided_view(data.view(dtype), offset, shape, strides)

            def load() -> Array:
                storage.check()
                return view

            self._views[key] = Tensor(dtype, view.shape, load)
        return self._views[key]

    def _rebuilt(self, maker: str, args: tuple[Any, ...]) -> Tensor:
        if isinstance(args[-1], dict) and any(args[-1].values()):
            raise Refused("a lazily negated or conjugated tensor has no stored values")
        storage = self._storage(args[0])
        type_name = args[6].name if maker.endswith("v3") else storage.type_name
        return self.view(storage, type_name, *args[1:4])

    def _storage(self, value: object) -> TorchStorage:
        if isinstance(value, Instance):
            if value not in self._inline:
                self._inline[value] = _inline_storage(value)
            return self._inline[value]
        if not isinstance(value, TorchStorage):
            raise UnreadableSource("the file is damaged: a tensor has no storage")
        return value


def is_parameter(value: object) -> bool:
    return isinstance(value, Instance) and value.name in _PARAMETERS


def _inline_storage(value: Instance) -> TorchStorage:
    """`pickle.dump` writes each storage as a whole torch.save file, and once wrote a list."""
    if value.name.endswith("Storage"):
        type_name = storage_type(value.name)
        data = np.array(value.args[0], _numpy_dtype(type_name)).view(np.uint8)
        return TorchStorage(type_name, lambda: data)
    if value.name == "_load_from_bytes":
        found = load_saved(memoryview(pickled_bytes(value.args[0])), "a storage in the pickle")
        if isinstance(found, TorchStorage):
            return found
    raise UnreadableSource("the pickle is damaged: a tensor has no storage")


def _numpy_dtype(name: str) -> DType:
    try:
        return dtype_named(name)
    except TypeError:
        raise Refused(f"the type {name} is not supported") from None
