"""The Lua values that a Torch7 file holds. All but scalars are equal only to themselves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from cudnn_convert.containers.binary import strided_view
from cudnn_convert.containers.limits import MAX_RANK
from cudnn_convert.core.arrays import Array, DType
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource

_ELEMENTS: dict[DType, str] = {
    np.dtype(np.uint8): "Byte",
    np.dtype(np.int8): "Char",
    np.dtype(np.int16): "Short",
    np.dtype(np.int32): "Int",
    np.dtype(np.int64): "Long",
    np.dtype(np.float16): "Half",
    np.dtype(np.float32): "Float",
    np.dtype(np.float64): "Double",
}


@dataclass(frozen=True)
class Element:
    """What the class name of a tensor or storage says."""

    dtype: DType
    on_gpu: bool = False

    def class_name(self, noun: str) -> str:
        word = _ELEMENTS[self.dtype]
        return f"torch.{'Cuda' + word.removeprefix('Float') if self.on_gpu else word}{noun}"


_ALL_ELEMENTS = [Element(dtype, on_gpu) for dtype in _ELEMENTS for on_gpu in (False, True)]
TENSOR_CLASSES = {element.class_name("Tensor"): element for element in _ALL_ELEMENTS}
STORAGE_CLASSES = {element.class_name("Storage"): element for element in _ALL_ELEMENTS}


class AsciiNumber(float):
    """A number of an ASCII file, with the digits that it was written in."""

    text: bytes


class Table(dict[Any, Any]):
    """In the file's order. A boolean key is a tuple of one, since Python takes True for 1."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    @staticmethod
    def of(values: Iterable[object]) -> Table:
        """A Lua list."""
        return Table(enumerate(values, 1))

    def sequence(self) -> list[Any]:
        """The values under 1, 2 and so on, up to the first gap."""
        values: list[Any] = []
        while (value := self.get(len(values) + 1)) is not None:
            values.append(value)
        return values


@dataclass(eq=False, repr=False, slots=True)
class LuaFunction:
    """Lua bytecode, which is never looked into."""

    tag: int
    code: bytes
    body: list[Any] = field(default_factory=list)
    """One object: its upvalues."""


@dataclass(eq=False, repr=False, slots=True)
class Storage:
    element: Element
    data: Tensor
    version: str | None = "V 1"
    text: memoryview | None = None
    """The elements as an ASCII file wrote them."""
    windows: dict[object, Tensor] = field(default_factory=dict, init=False)
    """So that tied weights are one `Tensor`."""


@dataclass(eq=False, repr=False, slots=True)
class TensorView:
    """A Torch7 tensor: a strided window on a storage that others may share."""

    element: Element
    size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    offset: int = 1
    """Counted from 1."""
    storage: Storage | None = None
    version: str | None = "V 1"

    @property
    def count(self) -> int:
        return math.prod(self.size) if self.size else 0

    @property
    def window(self) -> tuple[object, ...]:
        """Equal for tied weights."""
        return self.storage, self.offset, self.size, self.stride

    def span(self) -> tuple[int, int] | None:
        """The part of the storage that it covers, from 0; None if it does not lie inside one."""
        if not self.storage or not self.count or min(*self.size, *self.stride, self.offset - 1) < 0:
            return None
        stop = self.offset + sum((n - 1) * s for n, s in zip(self.size, self.stride, strict=True))
        return (self.offset - 1, stop) if stop <= self.storage.data.size else None

    def tensor(self) -> Tensor:
        if self.storage is None or self.span() is None:
            raise UnreadableSource(
                f"a tensor of shape {list(self.size)}, strides {list(self.stride)} and offset "
                f"{self.offset} does not lie inside its storage"
            )

        def cut(flat: Array) -> Array:
            return strided_view(flat, self.offset - 1, self.size, self.stride)

        tensor = self.storage.data.derive(cut, self.size)
        return self.storage.windows.setdefault(self.window[1:], tensor)


@dataclass(eq=False, repr=False, slots=True)
class LuaInstance:
    """An object of any other class. Its getters report a field of the wrong type as damage."""

    name: str
    body: list[Any] = field(default_factory=list)
    """What the class wrote: nearly always one table, its fields."""
    version: str | None = "V 1"
    """None in files older than versions."""

    @property
    def fields(self) -> Table:
        last = self.body[-1] if self.body and self.name not in COUNTED_CLASSES else None
        return last if isinstance(last, Table) else Table()

    @property
    def version_number(self) -> int:
        digits = (self.version or "").removeprefix("V ")
        return int(digits) if digits.isdecimal() else 0

    @property
    def is_cudnn(self) -> bool:
        return self.name.startswith("cudnn.")

    def get(self, key: str) -> Any:
        return self.fields.get(key)

    def flag(self, key: str, default: bool = False) -> bool:
        """By Lua's rules, in which 0 is true."""
        value = self.get(key)
        return default if value is None else value is not False

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key)
        value = default if value is None or value is False else value
        if not isinstance(value, int | float) or isinstance(value, bool) or math.isnan(value):
            raise self.damaged(f"its {key} is not a number")
        return float(value)

    def integer(self, key: str, default: int | None = None, least: int = -(2**31)) -> int:
        value = self.number(key, default)
        if not value.is_integer() or not least <= value < 2**31:
            raise self.damaged(f"its {key} is {value:g}")
        return int(value)

    def view(self, key: str) -> TensorView | None:
        """None for an empty tensor too."""
        value = self.get(key)
        return value if isinstance(value, TensorView) and value.count else None

    def optional(self, key: str) -> Tensor | None:
        view = self.view(key)
        return view.tensor() if view else None

    def tensor(self, key: str, rank: int | None = None) -> Tensor:
        tensor = self.optional(key)
        if tensor is None or rank not in (None, tensor.ndim):
            raise self.damaged(f"its {key} is missing or has the wrong rank")
        return tensor

    def is_on_gpu(self, key: str) -> bool:
        """Whether the field holds a Cuda tensor, which may be empty."""
        value = self.get(key)
        return isinstance(value, TensorView) and value.element.on_gpu

    def entries(self, key: str) -> list[Any]:
        value = self.get(key)
        return value.sequence() if isinstance(value, Table) else []

    def sizes(self, key: str) -> list[int]:
        """A shape in a torch.LongStorage; empty if there is none."""
        value = self.get(key)
        if not isinstance(value, Storage) or value.data.size > MAX_RANK:
            return []
        return value.data.load().tolist() if value.data.dtype.kind == "i" else []

    def children(self) -> list[LuaInstance]:
        modules = self.entries("modules")
        is_list = isinstance(self.get("modules"), Table | None)
        if not is_list or not all(isinstance(module, LuaInstance) for module in modules):
            raise self.damaged("it contains something that is no module")
        return modules

    def child(self) -> LuaInstance:
        """What a decorator wraps."""
        inner = next(iter(self.children()), self.get("module"))
        if not isinstance(inner, LuaInstance):
            raise self.damaged("it contains no module")
        return inner

    def damaged(self, why: str) -> UnreadableSource:
        return UnreadableSource(f"a {self.name} is damaged or of an unknown release: {why}")


STOCK_PACKAGES = ("nn.", "cudnn.", "nngraph.", "graph.")
"""The rnn packages put their classes into nn too."""
COUNTED_CLASSES = {"tds.Vec": 1, "tds.Hash": 2, "tds_hash": 2}
"""These write a count, and then so many objects for each entry."""

LuaNode: TypeAlias = Table | LuaInstance | LuaFunction | TensorView | Storage


def references(node: LuaNode) -> Iterator[Any]:
    """The values that follow a node in the file."""
    if isinstance(node, Table):
        for key, value in node.items():
            yield key[0] if type(key) is tuple else key
            yield value
    elif isinstance(node, TensorView):
        yield node.storage
    elif not isinstance(node, Storage):
        yield from node.body


@dataclass(frozen=True)
class Encoding:
    ascii: bool = False
    long_bytes: int = 8
    """4 in the binary files of Windows and 32-bit builds."""

    def __str__(self) -> str:
        if self.ascii:
            return "ASCII"
        return "binary, 4-byte longs" if self.long_bytes == 4 else "binary"


NIL, NUMBER, STRING, TABLE, INSTANCE, BOOLEAN, PLAIN_FUNCTION = range(7)
FUNCTIONS = (PLAIN_FUNCTION, 7, 8)
