"""The nodes that exporters put between a stored tensor and its user, evaluated lazily."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from cudnn_convert.core.arrays import Array, is_float
from cudnn_convert.core.tensor import Tensor

Attributes = Mapping[str, Any]

_MOST_PARAMETERS = 4096
_NO_BYTES = np.dtype([])
"""An array of this type has a shape and takes no memory, so moving one costs nothing."""


def _slice(x: Array, given: Attributes) -> Array:
    starts, index = given["starts"], [slice(None)] * x.ndim
    axes, steps = given.get("axes", range(len(starts))), given.get("steps", [1] * len(starts))
    for axis, *bounds in zip(axes, starts, given["ends"], steps, strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _reshape(x: Array, given: Attributes) -> Array:
    keep = not given.get("allowzero")
    return x.reshape([x.shape[i] if keep and not n else n for i, n in enumerate(given["shape"])])


def _split(x: Array, given: Attributes) -> Array:
    axis, part = given.get("axis", 0), given["part"]
    sizes = given.get("split") or [-(-x.shape[axis] // given["parts"])] * given["parts"]
    start = sum(sizes[:part])
    return _slice(x, {"starts": [start], "ends": [start + sizes[part]], "axes": [axis]})


def _gather(x: Array, given: Attributes) -> Array:
    before = [slice(None)] * (given.get("axis", 0) % x.ndim)
    return x[(*before, given["indices"], ...)]


def _expand(x: Array, given: Attributes) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, given["shape"]))


MOVES: dict[str, tuple[Callable[[Array, Attributes], Array], tuple[str, ...]]] = {
    "Slice": (_slice, ("starts", "ends", "axes", "steps")),
    "Reshape": (_reshape, ("shape",)),
    "Split": (_split, ("split",)),
    "Gather": (_gather, ("indices",)),
    "Expand": (_expand, ("shape",)),
    "Tile": (lambda x, given: np.tile(x, given["repeats"]), ("repeats",)),
    "Transpose": (lambda x, given: x.transpose(given.get("perm")), ()),
    "Flatten": (lambda x, given: x.reshape(math.prod(x.shape[: given.get("axis", 1)]), -1), ()),
    "Unsqueeze": (lambda x, given: np.expand_dims(x, tuple(given["axes"])), ("axes",)),
    "Squeeze": (lambda x, given: x.squeeze(tuple(given.get("axes", ())) or None), ("axes",)),
}
"""Each with the names of its further inputs, which were attributes in old opsets."""

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: a / b if is_float(a.dtype) else np.trunc(a / b),
    "Neg": np.negative,
}

FOLDABLE = {
    *MOVES,
    *_ARITHMETIC,
    *("Concat", "Cast", "CastLike", "Shape", "ConstantOfShape", "DequantizeLinear"),
}


def fold(kind: str, inputs: Sequence[Tensor | None], given: Attributes, count: int) -> list[Tensor]:
    """A node's outputs. NumPy's exceptions say that it is not sound, or of an unknown form."""
    x, *others = present = [tensor for tensor in inputs if tensor]
    if kind in MOVES:
        function, names = MOVES[kind]
        more = {n: _numbers(t) for n, t in zip(names, inputs[1:], strict=False) if t}
        settings = ({**given, **more, "part": part, "parts": count} for part in range(count))
        return [_moved(x, function, each) for each in settings]
    if kind in _ARITHMETIC and "axis" not in given:
        return [_computed(_ARITHMETIC[kind], present, x.dtype)]
    if kind == "Concat":
        return [_joined(present, given["axis"])]
    if kind in ("Cast", "CastLike"):
        dtype = others[0].dtype if others else helper.tensor_dtype_to_np_dtype(given["to"])
        return [_computed(lambda array: array, [x], dtype)]
    if kind == "Shape":
        return [Tensor.of(np.array(x.shape[given.get("start") : given.get("end")], np.int64))]
    if kind == "ConstantOfShape":
        return [_moved(fill_of(given), _expand, {"shape": _numbers(x)})]
    if kind == "DequantizeLinear" and not given.get("block_size"):
        spread = [-1] + [1] * (x.ndim - 1 - given.get("axis", 1) % max(x.ndim, 1))
        factors = [t.reshape(t.size, *spread[1:]) if t.size > 1 else t.reshape() for t in others]
        return [_computed(_dequantized, [x, *factors], others[0].dtype)]
    raise ValueError(kind)


def fill_of(given: Attributes) -> Tensor:
    """The number that a ConstantOfShape or ConstantFill node repeats."""
    value = given.get("value", 0.0)
    return value.reshape() if isinstance(value, Tensor) else Tensor.of(np.array(value, np.float32))


def _dequantized(x: Array, scale: Array, zero: Array | int = 0) -> Array:
    product: Array = (x.astype(np.float32) - np.asarray(zero, np.float32)) * scale
    return product


def _numbers(tensor: Tensor) -> Any:
    if tensor.size > _MOST_PARAMETERS:
        raise ValueError("too many indices")
    return tensor.load().tolist()


def _moved(x: Tensor, function: Callable[[Array, Attributes], Array], given: Attributes) -> Tensor:
    shape = function(np.empty(x.shape, _NO_BYTES), given).shape
    return x.derive(lambda array: function(array, given), shape)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Made once for as long as any view of it lives: exporters cut it into gates again."""
    alive: weakref.WeakValueDictionary[None, Array] = weakref.WeakValueDictionary()

    def load() -> Array:
        array = alive.get(None)
        if array is None:
            array = alive[None] = np.concatenate([part.load() for part in parts], axis)
        return array

    shape = np.concatenate([np.empty(part.shape, _NO_BYTES) for part in parts], axis).shape
    return Tensor(parts[0].dtype, shape, load)


def _computed(function: Callable[..., Array], inputs: Sequence[Tensor], dtype: Any) -> Tensor:
    def load() -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(*(tensor.load() for tensor in inputs))).astype(dtype)

    return Tensor(dtype, np.broadcast_shapes(*(tensor.shape for tensor in inputs)), load)
