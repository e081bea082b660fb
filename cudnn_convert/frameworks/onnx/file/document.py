"""Parses a model, and leaves the data of its tensors in the files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import helper, numpy_helper

from cudnn_convert.checkpoint.checkpoint import Checkpoint, ParsedFile
from cudnn_convert.containers.binary import Cursor, inside, map_file
from cudnn_convert.containers.limits import MAX_OBJECTS, MAX_RANK, check_limit
from cudnn_convert.containers.protobuf import fields
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.onnx import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW_DATA
from cudnn_convert.graph.onnx_cells import is_weight
from cudnn_convert.rnn.stack import Cell

UNKNOWN = -1
OLD_FILL = "ConstantFill"
"""Up to opset 8 PyTorch makes zero states with this operator, which ONNX has removed."""
FIRST_RUNNABLE_OPSET = 7
"""onnxruntime has no recurrent operators for earlier ones."""
PRODUCER = "cudnn-convert"
STANDARD_DOMAINS = ("", "ai.onnx")
CELLS: dict[str, Cell] = {"LSTM": "lstm", "GRU": "gru", "RNN": "rnn_tanh"}
WEIGHT_SLOTS = {1: "W", 2: "R", 3: "B", 7: "P"}
"""Among the inputs of those nodes. The others are the input, the lengths and the initial states."""

_PLAIN_TYPES = {*range(1, 8), *range(9, 14), *range(16, 21)}
"""Those whose elements are real numbers of whole bytes."""


class OnnxFile(ParsedFile):
    def __init__(self, path: Path) -> None:
        data = map_file(path)
        self.size = len(data)
        """In bytes, with the external files that were opened."""
        self._folder = path.parent
        self._files: dict[str, memoryview] = {}
        self._initializers: list[tuple[onnx.TensorProto, memoryview | None]] = []
        try:
            self.model = self._parse(data)
        except DecodeError as error:
            raise UnreadableSource(f"{path} is damaged or nested too deeply ({error})") from None
        if not self.model.graph.node and not self._initializers:
            raise UnreadableSource(f"{path} is no ONNX model, or is cut off: it has no graph")

    @property
    def opset(self) -> int:
        """Of the standard operators. A model from before opsets has the first."""
        versions = (e.version for e in self.model.opset_import if e.domain in STANDARD_DOMAINS)
        return max(versions, default=1)

    def initializers(
        self, graph: onnx.GraphProto | None
    ) -> list[tuple[onnx.TensorProto, Tensor | None]]:
        """Of a subgraph, or for None of the main graph."""
        pairs = self._initializers if graph is None else [(p, None) for p in graph.initializer]
        return [(proto, self.tensor(proto, raw)) for proto, raw in pairs]

    def tensor(self, proto: onnx.TensorProto, raw: memoryview | None = None) -> Tensor | None:
        """None for strings, complex numbers and types of less than a byte."""
        what = f"the tensor {text(proto.name)}"
        if proto.data_type not in _PLAIN_TYPES:
            if proto.data_type not in helper.get_all_tensor_dtypes():
                raise UnreadableSource(f"{what} has the unknown type {proto.data_type}")
            return None
        dtype, shape = helper.tensor_dtype_to_np_dtype(proto.data_type), tuple(proto.dims)
        check_limit(len(shape), MAX_RANK, f"the rank of {what}")
        count = math.prod(shape)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raw = self._external(proto, count * dtype.itemsize)
        elif raw is None and proto.HasField("raw_data"):
            raw = memoryview(proto.raw_data)
        if raw is None:
            held = len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type)))
        else:
            held = len(raw) // dtype.itemsize
        if held != count or min(shape, default=0) < 0:
            raise UnreadableSource(f"{what} has the shape {list(shape)} but holds {held:,} values")
        if raw is None:
            return Tensor(dtype, shape, lambda: numpy_helper.to_array(proto))
        return Tensor.of(Cursor(raw, what).array(dtype, shape))

    def inferred_shapes(self, feeds: Mapping[str, Array] | None = None) -> dict[str, list[int]]:
        """Of the main graph's values, as far as onnx can tell, with `UNKNOWN` for other sizes."""
        graph = onnx.GraphProto(node=self.model.graph.node, input=self.model.graph.input)
        for port in graph.input:
            if feeds and port.name in feeds:
                element, shape = port.type.tensor_type.elem_type, feeds[port.name].shape
                port.type.CopyFrom(helper.make_tensor_type_proto(element, shape))
        declared = {port.name for port in graph.input}
        for proto, raw in self._initializers:
            tensor = self.tensor(proto, raw)
            if tensor and not is_weight(tensor):
                graph.initializer.append(numpy_helper.from_array(tensor.load(), text(proto.name)))
            elif proto.name not in declared:
                kind = helper.make_tensor_type_proto(proto.data_type, proto.dims)
                graph.input.add(name=text(proto.name), type=kind)
        model = helper.make_model(graph, opset_imports=self.model.opset_import)
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        return {
            port.name: [max(size.dim_value, UNKNOWN) or UNKNOWN for size in tensor_type.shape.dim]
            for port in (*graph.input, *graph.value_info)
            if (tensor_type := port.type.tensor_type).HasField("shape")
        }

    def external_files(self) -> list[str]:
        """Every file that a tensor names, wherever in the model and of whatever type."""
        pending: list[Message] = [self.model, *(proto for proto, _ in self._initializers)]
        names = set()
        while pending:
            message = pending.pop()
            if isinstance(message, onnx.TensorProto):
                if message.data_location == onnx.TensorProto.EXTERNAL:
                    names.add(Path(_place_of(message).get("location", "")).as_posix())
                continue
            for field, value in message.ListFields():
                if field.message_type:
                    pending += [value] if isinstance(value, Message) else value
        return sorted(names)

    def _external(self, proto: onnx.TensorProto, expected: int) -> memoryview:
        place = _place_of(proto)
        location = place.get("location", "")
        if location not in self._files:
            self._files[location] = map_file(inside(self._folder, location))
            self.size += len(self._files[location])
        cursor = Cursor(self._files[location], location, int(place.get("offset") or 0))
        return cursor.take(int(place.get("length") or expected))

    def _parse(self, data: memoryview) -> onnx.ModelProto:
        """The library would copy every weight, so it gets the main graph's without their data."""
        outer, graph = bytearray(), bytearray()
        for field in fields(data, "the ONNX model"):
            if field.number != MODEL_GRAPH or field.payload is None:
                outer += field.whole
                continue
            for count, entry in enumerate(fields(field.payload, "the ONNX model")):
                check_limit(count, MAX_OBJECTS, "the number of nodes and tensors")
                if entry.number == GRAPH_INITIALIZER and entry.payload is not None:
                    self._initializers.append(_without_data(entry.payload))
                else:
                    graph += entry.whole
        model = onnx.ModelProto.FromString(bytes(outer))
        model.graph.MergeFromString(bytes(graph))
        return model


def needs_upgrade(source: Checkpoint) -> bool:
    """Whether its opset, or the way it makes its initial states, is too old for onnxruntime."""
    document = source.parsed(OnnxFile)
    has_old_fill = any(node.op_type == OLD_FILL for node in document.model.graph.node)
    return bool(source.gpu_only) and (document.opset < FIRST_RUNNABLE_OPSET or has_old_fill)


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _place_of(proto: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: text(entry.value) for entry in proto.external_data}


def _without_data(message: memoryview) -> tuple[onnx.TensorProto, memoryview | None]:
    rest, raw = bytearray(), None
    for field in fields(message, "the ONNX model"):
        if field.number == TENSOR_RAW_DATA:
            raw = field.payload
        else:
            rest += field.whole
    return onnx.TensorProto.FromString(bytes(rest)), raw
