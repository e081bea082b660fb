"""Makes an old model run in onnxruntime, which needs opset 7 and has no ConstantFill."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import helper, shape_inference, version_converter

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.onnx.file.document import (
    CELLS,
    FIRST_RUNNABLE_OPSET,
    OLD_FILL,
    STANDARD_DOMAINS,
)

_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
_OWN_RULE = {*CELLS, OLD_FILL, "Gemm", "PRelu", *_BINARY}
"""The converter lacks some of these, needs fixed shapes for others, and misplaces an `axis`."""
_OBSOLETE = ("output_sequence", "broadcast", "axis", "consumed_inputs")
_HIDDEN = "cudnn_convert.unchanged"
"""The converter passes over the nodes of other domains."""


def upgraded(path: Path, opset: int) -> onnx.ModelProto:
    """With its external data inside it."""
    model = onnx.load_model(path, "protobuf")
    if opset < FIRST_RUNNABLE_OPSET:
        model = _in_runnable_opset(model)
    _replace_old_fills(model.graph)
    return model


def _replace_old_fills(graph: onnx.GraphProto) -> None:
    """ConstantOfShape needs opset 9, so the number is repeated with Tile."""
    names = UniqueNames(name for node in graph.node for name in (*node.input, *node.output))
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != OLD_FILL:
            continue
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if not given.get("input_as_shape") or given.get("extra_shape"):
            raise Refused(f"a {OLD_FILL} node does not take its whole shape as an input")
        (shape,), (filled,) = node.input, node.output
        number, count, flat = (names.claim(f"{filled}_{n}") for n in ("number", "count", "flat"))
        dtype = given.get("dtype", onnx.TensorProto.FLOAT)
        value = helper.make_tensor(number, dtype, [1], [given.get("value", 0)])
        graph.node[index].CopyFrom(helper.make_node("Reshape", [flat, shape], [filled]))
        graph.node.insert(index, helper.make_node("Tile", [number, count], [flat]))
        graph.node.insert(index, helper.make_node("ReduceProd", [shape], [count]))
        graph.node.insert(index, helper.make_node("Constant", [], [number], value=value))


def _in_runnable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.opset_import:
        model.opset_import.append(helper.make_opsetid("", 1))
    model.ir_version = max(model.ir_version, 3)  # the first that has opsets
    try:
        model = shape_inference.infer_shapes(model)
        for node in model.graph.node:
            if node.domain in STANDARD_DOMAINS and node.op_type in _OWN_RULE:
                node.domain = _HIDDEN
        model.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
        model = version_converter.convert_version(model, FIRST_RUNNABLE_OPSET)
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        raise Refused(f"onnx's version converter says {cause!r}") from error
    _apply_own_rule(model)
    model.opset_import.remove(helper.make_opsetid(_HIDDEN, 1))
    return model


def _apply_own_rule(model: onnx.ModelProto) -> None:
    """The hidden nodes only lose attributes, once their operands broadcast as NumPy's do."""
    graph, inserted = model.graph, 0
    names = UniqueNames(name for node in graph.node for name in (*node.input, *node.output))
    for index, node in enumerate(list(graph.node)):
        if node.domain != _HIDDEN:
            continue
        if axes := _missing_axes(node, model):
            aligned = names.claim(f"{node.input[1]}_aligned")
            unsqueeze = helper.make_node("Unsqueeze", [node.input[1]], [aligned], axes=axes)
            node.input[1] = aligned
            graph.node.insert(index + inserted, unsqueeze)
            inserted += 1
        for attribute in [each for each in node.attribute if each.name in _OBSOLETE]:
            node.attribute.remove(attribute)
        node.ClearField("domain")


def _missing_axes(node: onnx.NodeProto, model: onnx.ModelProto) -> list[int]:
    """The second operand lay at `axis` of the first. From opset 7 their last axes are aligned."""
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    axis = attributes.get("axis") if attributes.get("broadcast") else None
    if axis is None and node.op_type != "PRelu":
        return []
    first, second = map(_ranks(model).get, node.input)
    if first is None or second is None:
        raise Refused(f"the ranks of the inputs of a {node.op_type} node are unknown")
    if axis is None:  # a vector holds a slope for each channel
        return list(range(1, first - 1)) if second == 1 else []
    return list(range(second, first - axis % first))


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    """Inferred anew, because onnx can only see through the nodes that are upgraded so far."""
    graph = shape_inference.infer_shapes(model).graph
    return {tensor.name: len(tensor.dims) for tensor in graph.initializer} | {
        port.name: len(port.type.tensor_type.shape.dim)
        for port in (*graph.input, *graph.value_info, *graph.output)
        if port.type.tensor_type.HasField("shape")
    }
