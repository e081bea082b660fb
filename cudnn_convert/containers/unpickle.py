"""An unpickler that imports nothing and calls nothing.

Each global becomes a `Global`, and each call an `Instance` that records its arguments. Readers
then interpret the few that they know, as `as_array` does for NumPy's.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

import numpy as np

from cudnn_convert.containers.archive import ViewFile
from cudnn_convert.containers.binary import Cursor
from cudnn_convert.containers.limits import MAX_DEPTH, MAX_OBJECTS, check_limit
from cudnn_convert.core.arrays import Array, DType
from cudnn_convert.errors import UnreadableSource


@dataclass(frozen=True)
class Global:
    """A class or function that the pickle names."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Instance:
    """The result of a call that was never made."""

    maker: object
    args: tuple[Any, ...]
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""

    @property
    def module(self) -> str:
        return self.maker.module if isinstance(self.maker, Global) else ""

    # The three ways in which the unpickler fills a subclass of dict, list or set.
    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append


_Opcode = Callable[[Any], None]


class InertUnpickler(pickle._Unpickler):
    """The pure-Python unpickler, because only its opcodes can be replaced."""

    stack: list[Any]
    read: Callable[[int], bytes]
    dispatch: ClassVar[dict[int, _Opcode]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: Any, **_: Any) -> None:
        # Python 2 kept array data in `str`, which only latin-1 gives back byte for byte.
        super().__init__(file, encoding="latin1", fix_imports=False)
        self._tuples: dict[int, tuple[object, int, int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        return Global(module, name)

    def _instantiate(self, maker: object, args: Iterable[Any]) -> None:
        self.stack.append(Instance(maker, tuple(args)))

    def _call(self) -> None:
        args, maker = self.stack.pop(), self.stack.pop()
        if isinstance(maker, Global) and maker.name == "_reconstructor":
            maker, args = args[0], args[2:]
        self._instantiate(maker, args)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Instance):
            raise UnreadableSource("the pickle sets the state of something that is no object")
        self.stack[-1].state = state

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def _extension(self) -> None:
        raise UnreadableSource("the pickle uses an extension registry, which no checkpoint does")

    def _measure_tuple(self) -> None:
        """Hashing a tuple walks all of it, so a few nested bytes could take forever or crash."""
        made = self.stack[-1]
        inner = [self._tuples[id(item)] for item in made if id(item) in self._tuples]
        size = len(made) + sum(entry[1] for entry in inner)
        depth = 1 + max((entry[2] for entry in inner), default=0)
        check_limit(size, MAX_OBJECTS, "the size of a nested tuple")
        check_limit(depth, MAX_DEPTH, "the depth of a nested tuple")
        self._tuples[id(made)] = made, size, depth


def _measured(step: _Opcode) -> _Opcode:
    def measured(unpickler: InertUnpickler) -> None:
        step(unpickler)
        unpickler._measure_tuple()

    return measured


InertUnpickler.dispatch.update(
    {
        pickle.REDUCE[0]: InertUnpickler._call,
        pickle.NEWOBJ[0]: InertUnpickler._call,
        pickle.NEWOBJ_EX[0]: InertUnpickler._call_with_keywords,
        pickle.BUILD[0]: InertUnpickler._build,
        pickle.BYTEARRAY8[0]: InertUnpickler._bytearray,
    }
    | {code[0]: InertUnpickler._extension for code in (pickle.EXT1, pickle.EXT2, pickle.EXT4)}
    | {
        code[0]: _measured(InertUnpickler.dispatch[code[0]])
        for code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
    }
)


class BoundedStream(io.BufferedReader):
    """Mapped bytes as a fast stream. A damaged length allocates no more than they hold."""

    def __init__(self, data: memoryview) -> None:
        super().__init__(ViewFile(data))
        self._size = len(data)

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, self._size))


def load_pickle(data: memoryview, what: str, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The first object in the data. `persistent` gives the object for a persistent id."""
    return _load(BoundedStream(data), what, persistent)


def load_pickles(data: memoryview, what: str) -> list[Any]:
    """Every object, where `pickle.dump` was called several times on one file."""
    file = BoundedStream(data)
    objects = [_load(file, what)]
    while file.peek(1):
        objects.append(_load(file, what))
    return objects


def _load(file: IO[bytes], what: str, persistent: Callable[[Any], Any] | None = None) -> Any:
    unpickler = InertUnpickler(file)
    if persistent:
        unpickler.persistent_load = persistent  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except (EOFError, pickle.UnpicklingError) as error:
        raise UnreadableSource(f"{what} is a pickle that is cut off or damaged") from error


def as_mapping(value: object) -> dict[Any, Any] | None:
    """The entries of a dict, an OrderedDict or any other subclass of dict."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Instance):
        return None
    if value.name in ("OrderedDict", "dict") and value.args:  # as Python 2 wrote it
        return dict(value.args[0]) | value.entries
    return value.entries if value.entries or value.name in ("OrderedDict", "defaultdict") else None


def as_array(value: object) -> Array | None:
    """A pickled NumPy array or scalar of numbers; None for anything else."""
    if not isinstance(value, Instance) or value.module.split(".")[0] != "numpy":
        return None
    axes = None
    if value.name == "_reconstruct":
        shape, kind, fortran, data = value.state[-4:]
    elif value.name == "_frombuffer":
        data, kind, shape, order = value.args[:4]
        fortran = order == "F"
        if order == "K":  # contiguous, but with its axes in another order
            axes = value.args[4]
    elif value.name == "scalar":
        (kind, data), shape, fortran = value.args, (), False
    else:
        return None
    dtype = _dtype(kind)
    if dtype is None:
        return None
    cursor = Cursor(memoryview(pickled_bytes(data)), "a pickled array")
    array = cursor.array(dtype, shape, fortran=bool(fortran))
    if cursor.remaining:
        raise UnreadableSource(f"a pickled array holds more data than its shape {shape} takes")
    return array if axes is None else array.transpose(axes)


def _dtype(value: Instance) -> DType | None:
    code = value.args[0]
    if not isinstance(code, str) or code[:1] not in "biufc" or not code[1:].isdigit():
        return None
    dtype: DType = np.dtype(code).newbyteorder(value.state[1])
    return dtype


def pickled_bytes(value: object) -> bytes:
    """Bytes, as any protocol of Python 2 or 3 stores them."""
    if isinstance(value, Instance):  # protocols 0 to 2 call _codecs.encode(text, "latin1")
        value = value.args[0] if value.args else b""
    if isinstance(value, str):
        return value.encode("latin1")
    if not isinstance(value, bytes):
        raise UnreadableSource("the pickle is damaged: an array holds no bytes")
    return value
