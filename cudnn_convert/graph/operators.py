"""Primitives as ONNX defines them, which also gives the types and shapes of their outputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cudnn_convert.core.arrays import Array, DType
from cudnn_convert.graph.nodes import Dims, ShapeError, Value

OPSET = 17


def node_proto(
    kind: str,
    inputs: Sequence[Value | None],
    outputs: Sequence[str],
    name: str,
    attributes: Mapping[str, Any],
) -> onnx.NodeProto:
    encoded: dict[str, Any] = {
        key: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
        for key, value in attributes.items()
    }
    return helper.make_node(kind, [x.name if x else "" for x in inputs], outputs, name, **encoded)


def value_info(value: Value) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(value.name, kind, value.dims)


def opsets() -> list[onnx.OperatorSetIdProto]:
    return [helper.make_opsetid("", OPSET)]


def output_types(
    node: onnx.NodeProto, inputs: Sequence[Value], literals: Mapping[Value, Array]
) -> list[tuple[DType, Dims | None]]:
    """The dims are None where not even the rank follows."""
    types = {value.name: value_info(value).type for value in inputs}
    data = {x.name: numpy_helper.from_array(literals[x]) for x in inputs if x in literals}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            _schema(node.op_type), node, types, data, opset_imports=opsets()
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        cause = str(error).rpartition("Error] ")[2].strip()
        shapes = " and ".join(map(str, inputs))
        raise ShapeError(f"{node.op_type} cannot take {shapes}: {cause}") from None
    tensors = [found[name].tensor_type for name in node.output]
    return [(helper.tensor_dtype_to_np_dtype(t.elem_type), _dims(t)) for t in tensors]


def _dims(tensor: onnx.TypeProto.Tensor) -> Dims | None:
    if not tensor.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    ]


@functools.cache
def _schema(kind: str) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(kind, OPSET)
