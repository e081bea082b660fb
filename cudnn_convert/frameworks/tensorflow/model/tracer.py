"""A builder that can be asked what made a value, and that names every free size.

TensorFlow computes shapes with ops. Here a size is a number or a name, so that this arithmetic is
done while converting, and two sizes are equal if their names are.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cudnn_convert.checkpoint.builder import Builder
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.arrays import DType
from cudnn_convert.graph import shaping
from cudnn_convert.graph.nodes import Dims, Node, Operand, Primitive, Value

Size: TypeAlias = int | str

_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Max": max,
    "Min": min,
}
SIZE_ARITHMETIC = frozenset(_ON_NUMBERS)


class Tracer(Builder):
    def __init__(self, source: Checkpoint, options: Options) -> None:
        super().__init__(source, options)
        self.fills: dict[Value, Any] = {}
        """For a value that holds one number or size everywhere: that number or size."""
        self._top_level = self.nodes
        self._made: dict[object, list[Value]] = {}
        self._makers: dict[Value, Node] = {}
        self._indexed = self._size_count = 0
        self._axes: dict[str, tuple[Value, int]] = {}
        self._computed: dict[str, Value] = {}
        self._products: dict[str, tuple[int, Counter[str]]] = {}
        self._offsets: dict[str, tuple[str, int]] = {}

    def multi(self, kind: str, count: int, *inputs: Operand, **settings: Any) -> list[Value]:
        """The same primitive on the same inputs is the same value."""
        if self.nodes is not self._top_level:
            return super().multi(kind, count, *inputs, **settings)
        values = [None if operand is None else self.value(operand) for operand in inputs]
        key = kind, *values, repr(sorted(item for item in settings.items() if item[0] != "dims"))
        if key not in self._made:
            self._made[key] = super().multi(kind, count, *values, **settings)
        return self._made[key]

    def _checked(self, name: str, dtype: DType, dims: Dims | None) -> Value:
        return super()._checked(name, dtype, dims and self.named(dims))

    def named(self, dims: Dims) -> list[Size]:
        return [self._new_size() if size is None else size for size in dims]

    def maker(self, value: Value) -> Node | None:
        self._index()
        return self._makers.get(value)

    def made_by(self, value: Value | None, kind: str) -> Primitive | None:
        node = value and self.maker(value)
        return node if isinstance(node, Primitive) and node.kind == kind else None

    def numbers(self, value: Value | None) -> Any:
        """A literal as a number or a list; None for any other value."""
        return self.literals[value].tolist() if value in self.literals else None

    def fill_of(self, value: Value) -> Any:
        """The one number or size that the value holds everywhere, if that is known."""
        array = self.literals.get(value)
        if array is not None and array.size and (array == array.flat[0]).all():
            return array.flat[0].item()
        return self.fills.get(value)

    def free(self, size: Size | None) -> shaping.Size:
        """A size as `shaping` takes it."""
        assert size is not None
        if isinstance(size, int):
            return size
        self._index()
        if size in self._computed:
            return shaping.Free(self._computed[size], size)
        x, axis = self._axes[size]
        return shaping.Free(x.op("Shape", start=axis, end=axis + 1), size)

    def size_vector(self, sizes: Sequence[Size]) -> Value:
        parts = [self.free(size) for size in sizes]
        if len(parts) == 1 and isinstance(parts[0], shaping.Free):
            return parts[0].value
        return shaping.vector(self, parts)

    def size_of(self, number: Value) -> str:
        """Names an integer that is computed at run time."""
        vector = number if number.rank else shaping.unsqueeze(number, 0)
        known = next((name for name, value in self._computed.items() if value is vector), None)
        self._computed[name := known or self._new_size()] = vector
        return name

    def combine(self, kind: str, a: Size, b: Size) -> Size:
        """`kind` is one of `SIZE_ARITHMETIC`."""
        if isinstance(a, int) and isinstance(b, int):
            return _ON_NUMBERS[kind](a, b)
        if isinstance(a, int) and kind in ("Add", "Mul", "Max", "Min"):
            a, b = b, a
        self._index()
        is_axis = a in self._axes and a not in self._computed  # so it is at least 1
        neutral = {"Add": 0, "Sub": 0, "Mul": 1, "FloorDiv": 1}.get(kind, a)
        if (b == neutral and kind != "Mod") or (kind == "Max" and b in (0, 1) and is_axis):
            return a
        if kind == "Mul":
            return self._product(*self._factors(a, b))
        if kind == "FloorDiv" and (quotient := self.quotient([a], [b])) is not None:
            return quotient
        (base, offset), (other, more) = (self._offsets.get(str(s), (s, 0)) for s in (a, b))
        if kind == "Sub" and base == other:
            return offset - more
        if kind == "Add" and b == -offset:
            return base
        x, y = self.size_vector([a]), self.size_vector([b])
        name = self.size_of(floor_divide(x, y) if kind == "FloorDiv" else x.op(kind, y))
        if kind in ("Add", "Sub") and isinstance(b, int):
            self._offsets[name] = str(base), _ON_NUMBERS[kind](offset, b)
        return name

    def quotient(self, above: Sequence[Size], below: Sequence[Size]) -> Size | None:
        """Of two products of sizes; None unless the second is known to divide the first."""
        (number, names), (divisor, divisor_names) = self._factors(*above), self._factors(*below)
        if divisor_names - names or not divisor or number % divisor:
            return None
        return self._product(number // divisor, names - divisor_names)

    def _factors(self, *sizes: Size) -> tuple[int, Counter[str]]:
        """Their product, as a number and the names of free sizes."""
        number, names = 1, Counter[str]()
        for size in sizes:
            if isinstance(size, int):
                number *= size
            else:
                factor, free = self._products.get(size, (1, Counter([size])))
                number, names = number * factor, names + free
        return number, names

    def _product(self, number: int, factors: Counter[str]) -> Size:
        names = sorted(factors.elements())
        if not names or not number:
            return number
        if number == len(names) == 1:
            return names[0]
        total = shaping.product([number, *map(self.free, names)])
        assert isinstance(total, shaping.Free)
        self._products[name := self.size_of(total.value)] = number, factors
        return name

    def _new_size(self) -> str:
        self._size_count += 1
        return f"size{self._size_count}"

    def _index(self) -> None:
        """Notes the new nodes' outputs. A free size is read from the first value that has it."""
        made = {y: node for node in self._top_level[self._indexed :] for y in node.outputs}
        self._indexed = len(self._top_level)
        self._makers |= made
        for value in (*self.inputs, *made):
            for axis, size in enumerate(value.dims):
                if isinstance(size, str):
                    self._axes.setdefault(size, (value, axis))


def dims_of(x: Value) -> list[Size]:
    """A tracer's values have a name for every free axis."""
    return [size for size in x.dims if size is not None]


def floor_divide(x: Value, y: Value) -> Value:
    """Div rounds integers towards zero."""
    return (x - x.op("Mod", y)) / y if x.dtype.kind == "i" else (x / y).op("Floor")
