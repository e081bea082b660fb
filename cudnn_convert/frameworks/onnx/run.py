"""ONNX models in onnxruntime."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.library import ModelInput, NotRunnable, RunnablePart
from cudnn_convert.core.arrays import Array
from cudnn_convert.core.notes import listed
from cudnn_convert.core.optional import require
from cudnn_convert.core.ordering import dependency_order
from cudnn_convert.frameworks.onnx.file.document import (
    CELLS,
    UNKNOWN,
    WEIGHT_SLOTS,
    OnnxFile,
)

NEEDS_CPU_FORM = False
"""ONNX has no form for cuDNN. What else keeps a model from running gets its own message."""


class OnnxModel:
    library = "onnxruntime"

    def __init__(self, checkpoint: Checkpoint, exported: bool) -> None:
        self._runtime = require("onnxruntime", "--runtime")
        self._path = checkpoint.path
        if checkpoint.gpu_only:
            raise NotRunnable(
                f"not run: {listed(checkpoint.gpu_only)}; "
                "`convert --stacks-only` writes the stacks as a model that runs"
            )
        self._behind_reversals = [stack.sites for stack in checkpoint.stacks if stack.sites]
        self._session = self._start(str(checkpoint.path))
        self._our_file = OnnxFile(checkpoint.path) if exported else None
        self.inputs = [_port(port) for port in self._session.get_inputs()]

    def run(self, feeds: Mapping[str, Array], wanted: Sequence[str] = ()) -> dict[str, Array]:
        if self._our_file:
            _check_pooling_sizes(self._our_file, feeds)
        names = [port.name for port in self._session.get_outputs()]
        outputs = self._session.run(names, {k: np.array(x, order="C") for k, x in feeds.items()})
        return {
            name: y for name, y in zip(names, outputs, strict=True) if isinstance(y, np.ndarray)
        }

    def parts(self) -> Iterator[RunnablePart]:
        """Each recurrent node of the main graph, cut out with what makes its weights."""
        model = onnx.load_model(self._path, "protobuf", load_external_data=False)
        graph = model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        makers = {name: index for index, node in enumerate(graph.node) for name in node.output}

        def sources_of(name: str) -> Iterable[str]:
            return filter(None, graph.node[makers[name]].input) if name in makers else ()

        for node in graph.node:
            if node.op_type not in CELLS:
                continue
            inputs = [name if slot in WEIGHT_SLOTS else "" for slot, name in enumerate(node.input)]
            needed = dependency_order(filter(None, inputs), sources_of)
            if not all(name in stored or name in makers for name in needed):
                continue
            before = [graph.node[i] for i in sorted({makers[n] for n in needed if n in makers})]
            tensors = [stored[name] for name in needed if name in stored]
            cut = functools.partial(self._cut, model, before, tensors)
            w = cut([helper.make_node("Identity", [inputs[1]], ["cut/y"])], {})
            alone = helper.make_node(node.op_type, ["cut/x", *inputs[1:]], ["cut/y"])
            alone.attribute.extend(node.attribute)
            step = -1 if node in self._behind_reversals else 1
            run = functools.partial(_run_node, functools.partial(cut, [alone]), w.dtype, step)
            yield RunnablePart(node.name or node.op_type, w.shape[2], run)

    def _cut(
        self,
        model: onnx.ModelProto,
        before: list[onnx.NodeProto],
        tensors: list[onnx.TensorProto],
        last: list[onnx.NodeProto],
        feeds: dict[str, Array],
    ) -> Array:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        output = helper.make_empty_tensor_value_info("cut/y")
        graph = helper.make_graph([*before, *last], "cut", inputs, [output], tensors)
        part = helper.make_model(
            graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4)
        )
        y: Array = self._start(part.SerializeToString()).run(None, feeds)[0]
        return y

    def _start(self, model: str | bytes) -> Any:
        options = self._runtime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.load_model_format", "ONNX")
        if isinstance(model, bytes):
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(self._path.absolute().parent))
        # That optimizer lets a Reshape take sizes that the model as written rejects.
        return self._runtime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=["ReshapeFusion"]
        )


def _check_pooling_sizes(document: OnnxFile, feeds: Mapping[str, Array]) -> None:
    """onnxruntime makes up a result for an input below the window, which PyTorch rejects."""
    nodes = document.model.graph.node
    pools = [node for node in nodes if node.op_type in ("MaxPool", "AveragePool")]
    shapes = document.inferred_shapes(feeds) if pools else {}
    for node in pools:
        given = {attribute.name: list(attribute.ints) for attribute in node.attribute}
        window, pads = given["kernel_shape"], given.get("pads", [])
        for axis, size in enumerate(shapes.get(node.input[0], [])[2:]):
            if size != UNKNOWN and size + sum(pads[axis :: len(window)]) < window[axis]:
                raise ValueError(f"the input of {node.name} is smaller than its window")


def _run_node(run: Any, dtype: Any, step: int, x: Array) -> Array:
    y: Array = run({"cut/x": x[::step].astype(dtype, "C")})  # (time, directions, batch, hidden)
    return y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], -1)[::step]


def _port(port: Any) -> ModelInput:
    kind = port.type.removeprefix("tensor(").removesuffix(")")
    if not port.type.startswith("tensor(") or kind == "string":
        raise NotRunnable(f"not run: the model's input {port.name} is a {port.type}")
    dtype = np.dtype({"float": "float32", "double": "float64"}.get(kind, kind))
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in port.shape)
    return ModelInput(port.name, dtype, shape or None)


load = OnnxModel
