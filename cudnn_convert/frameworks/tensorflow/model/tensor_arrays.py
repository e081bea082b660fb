"""TensorArrays and TensorLists, through which a loop reads and writes sequences."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cudnn_convert.frameworks.tensorflow.model.op_call import (
    Handler,
    Item,
    OpCall,
    is_known,
    sizes_item,
)
from cudnn_convert.frameworks.tensorflow.model.tracer import Size, dims_of
from cudnn_convert.graph.nodes import Unsupported, Value


@dataclass(frozen=True)
class TensorArray:
    size: Size | None
    """None if it grows as it is written."""
    content: Value | None = None
    """All its elements, along axis 0."""


def _new(at: OpCall) -> Item:
    at.ignore("element_shape", "clear_after_read", "identical_element_shapes", "tensor_array_name")
    if at.op.kind == "TensorListReserve":
        return TensorArray(at.sizes(1)[0])
    size = at.sizes(0)[0]
    return TensorArray(None if at.attribute("dynamic_size") and size == 0 else size)


def _array(at: OpCall) -> TensorArray:
    """A TensorArray's content is followed along its flow, which is the last input."""
    found = (item for item in reversed(at.items()) if isinstance(item, TensorArray))
    if (array := next(found, None)) is None:
        raise Unsupported("its array is not one that a loop reads or writes step by step")
    return array


def _content(at: OpCall) -> Value:
    at.ignore("element_shape", "num_elements")
    if (content := _array(at).content) is None:
        raise Unsupported("it reads an array that nothing fills")
    return content


def _require_all_positions(at: OpCall, x: Value) -> None:
    indices = at.item(1)
    if is_known(indices):
        is_all = len(indices) == x.dims[0] and np.array_equal(indices, range(len(indices)))
    else:
        node = at.graph.made_by(at.value(1), "Range")
        bounds = [at.graph.numbers(bound) for bound in node.inputs[::2]] if node else []
        is_all = bounds == [0, 1] and at.value(1).dims[0] == x.dims[0]
    if not is_all:
        raise Unsupported("it takes only some of the array's elements")


def _filled(at: OpCall) -> Item:
    is_list = at.op.kind == "TensorListFromTensor"
    x = at.value(0 if is_list else 2)
    if not is_list:
        _require_all_positions(at, x)
    return TensorArray(dims_of(x)[0], x)


def _gathered(at: OpCall) -> Item:
    if at.op.kind != "TensorListStack":
        _require_all_positions(at, _content(at))
    return _content(at)


def _element(at: OpCall) -> Item:
    x, index = _content(at), at.value(1)
    steps = at.translator.steps.get(index)
    if steps is None:
        return x.op("Gather", index, axis=0)
    if x not in steps:
        steps[x] = at.graph.fresh("step", x.dtype, x.dims[1:])
    return steps[x]


def _size(at: OpCall) -> Item:
    return sizes_item(_array(at).size or 0)


_BY_NAME: dict[str, Handler] = {
    "": _new,
    "Scatter": _filled,
    "Gather": _gathered,
    "Read": _element,
    "Size": _size,
}
HANDLERS: dict[str, Handler] = {
    **{
        f"TensorArray{name}{version}": handler
        for name, handler in _BY_NAME.items()
        for version in ("", "V2", "V3")
    },
    "TensorListReserve": _new,
    "TensorListFromTensor": _filled,
    "TensorListStack": _gathered,
    "TensorListGetItem": _element,
    "TensorListLength": _size,
}
