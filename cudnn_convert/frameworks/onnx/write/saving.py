"""Checks a graph and writes it, one weight at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import helper

from cudnn_convert.containers.protobuf import field_header
from cudnn_convert.core.arrays import as_bytes
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.onnx import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW_DATA
from cudnn_convert.frameworks.onnx.file.document import PRODUCER
from cudnn_convert.graph.nodes import Value
from cudnn_convert.graph.operators import opsets, value_info

MAX_MESSAGE_BYTES = 2**31 - 2**20
"""Protobuf's limit, less a margin for framing."""

_IR_VERSION = 8
_ALIGNMENT = 1 << 16
"""Of large external tensors, so that a runtime can map them on any system."""


def save(
    nodes: list[onnx.NodeProto],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    weights: Mapping[Value, Tensor],
    destination: Path,
) -> list[Note]:
    # The checker sees the weights as inputs, which spares loading them.
    onnx.checker.check_model(_model(nodes, [*inputs, *weights], outputs), full_check=True)
    named = {value.name: tensor for value, tensor in weights.items()}
    return _write(_model(nodes, inputs, outputs), named, destination)


def graph_proto(
    name: str, nodes: list[onnx.NodeProto], inputs: Sequence[Value], outputs: Sequence[Value]
) -> onnx.GraphProto:
    takes, gives = (list(map(value_info, side)) for side in (inputs, outputs))
    return helper.make_graph(nodes, name, takes, gives)


def _model(
    nodes: list[onnx.NodeProto], inputs: Sequence[Value], outputs: Sequence[Value]
) -> onnx.ModelProto:
    return helper.make_model(
        graph_proto("model", nodes, inputs, outputs),
        opset_imports=opsets(),
        ir_version=_IR_VERSION,
        producer_name=PRODUCER,
    )


def _write(model: onnx.ModelProto, weights: Mapping[str, Tensor], destination: Path) -> list[Note]:
    protos = [
        onnx.TensorProto(
            name=name, dims=t.shape, data_type=helper.np_dtype_to_tensor_dtype(t.dtype)
        )
        for name, t in weights.items()
    ]
    pairs = list(zip(protos, weights.values(), strict=True))
    size = model.ByteSize() + sum(proto.ByteSize() + t.nbytes + 16 for proto, t in pairs)
    if size <= MAX_MESSAGE_BYTES:
        _write_inline(model, pairs, destination)
        return []
    # onnxruntime takes any ".." in a location for a way out of the folder.
    name = destination.name.encode(errors="replace").decode().replace("..", "__") + ".data"
    _write_external(pairs, destination.with_name(name))
    model.graph.initializer.extend(protos)
    destination.write_bytes(model.SerializeToString())
    return [Note("hint", "", f"the weights pass 2 GB and lie in {name}: keep it beside the model")]


def _write_inline(
    model: onnx.ModelProto, weights: list[tuple[onnx.TensorProto, Tensor]], destination: Path
) -> None:
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    starts = []
    for proto, tensor in weights:
        start = proto.SerializeToString() + field_header(TENSOR_RAW_DATA, tensor.nbytes)
        starts.append(field_header(GRAPH_INITIALIZER, len(start) + tensor.nbytes) + start)
    length = len(graph) + sum(map(len, starts)) + sum(tensor.nbytes for _, tensor in weights)
    with destination.open("wb") as file:
        file.write(model.SerializeToString() + field_header(MODEL_GRAPH, length) + graph)
        for start, (_, tensor) in zip(starts, weights, strict=True):
            file.write(start)
            file.write(as_bytes(tensor.load()))


def _write_external(weights: list[tuple[onnx.TensorProto, Tensor]], path: Path) -> None:
    with path.open("wb") as file:
        for proto, tensor in weights:
            file.write(bytes(-file.tell() % (_ALIGNMENT if tensor.nbytes > 1 << 20 else 64)))
            place = {"location": path.name, "offset": file.tell(), "length": tensor.nbytes}
            proto.data_location = onnx.TensorProto.EXTERNAL
            for key, value in place.items():
                proto.external_data.add(key=key, value=str(value))
            file.write(as_bytes(tensor.load()))
