"""A tensor that is described now and loaded later."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cudnn_convert.core.arrays import Array, DType, cast, is_float
from cudnn_convert.errors import UnreadableSource, reading


@dataclass(frozen=True, eq=False)
class Tensor:
    """A dtype in native byte order, a shape and a loader. Equal only to itself.

    Nothing is cached: a loader should map its file, and give a read-only view, where it can.
    """

    dtype: DType
    shape: tuple[int, ...]
    loader: Callable[[], Array]
    transposes: dict[tuple[int, ...], Tensor] = field(default_factory=dict, repr=False)
    """Those made so far, by the order of the axes. Sharing is identity, so each exists once."""
    reshapes: dict[tuple[int, ...], Tensor] = field(default_factory=dict, repr=False)
    """Likewise, by shape."""

    @staticmethod
    def of(array: Array) -> Tensor:
        """Wraps an array that is in memory or mapped."""
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return Tensor(native, array.shape, lambda: array)

    @staticmethod
    def full(shape: tuple[int, ...], value: float, dtype: DType) -> Tensor:
        return Tensor(dtype, shape, lambda: np.full(shape, value, dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def load(self) -> Array:
        """The values; perhaps a read-only view, and perhaps not contiguous."""
        with reading("a tensor's data"):
            array = np.asarray(self.loader())
            if array.shape != self.shape:
                raise UnreadableSource(f"a tensor of shape {self.shape} holds {array.shape}")
            return array.astype(self.dtype, casting="equiv", copy=False)

    def derive(self, function: Callable[[Array], Array], shape: Sequence[int]) -> Tensor:
        """A tensor of the same dtype that is computed from this one when it is loaded."""
        return Tensor(self.dtype, tuple(shape), lambda: function(self.load()))

    def astype(self, dtype: DType | None) -> Tensor:
        """Converts a floating-point tensor; leaves any other, and all for None, as it is."""
        if dtype is None or dtype == self.dtype or not is_float(self.dtype):
            return self
        return Tensor(dtype, self.shape, lambda: cast(self.load(), dtype))

    def reshape(self, *shape: int) -> Tensor:
        if math.prod(shape) != self.size:
            raise UnreadableSource(f"a tensor of shape {self.shape} cannot have the shape {shape}")
        if shape == self.shape:
            return self
        if shape not in self.reshapes:
            self.reshapes[shape] = self.derive(lambda array: array.reshape(shape), shape)
        return self.reshapes[shape]

    def transpose(self, *axes: int) -> Tensor:
        order = tuple(axis % self.ndim for axis in axes) or tuple(reversed(range(self.ndim)))
        if order not in self.transposes:
            view = self.derive(lambda array: array.transpose(order), [self.shape[i] for i in order])
            view.transposes[tuple(np.argsort(order).tolist())] = self
            self.transposes[order] = view
        return self.transposes[order]

    def slice(self, start: int, stop: int, axis: int = 0) -> Tensor:
        if not 0 <= start <= stop <= self.shape[axis]:
            raise UnreadableSource(f"a tensor of shape {self.shape} has no part {start}:{stop}")
        shape = list(self.shape)
        shape[axis] = stop - start
        index = (*[np.s_[:]] * (axis % self.ndim), np.s_[start:stop])
        return self.derive(lambda array: array[index], shape)

    def once(self) -> Tensor:
        """Keeps the values after the first load: for a costly tensor that many are cut from."""
        kept: list[Array] = []

        def load() -> Array:
            if not kept:
                kept.append(self.load())
            return kept[0]

        return Tensor(self.dtype, self.shape, load)


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one dtype along an axis."""
    first = parts[0]
    axis %= first.ndim
    if len({(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        found = ", ".join(f"{part.dtype.name}{list(part.shape)}" for part in parts)
        raise UnreadableSource(f"tensors that belong together do not fit: {found}")
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return Tensor(first.dtype, shape, lambda: np.concatenate([p.load() for p in parts], axis))
