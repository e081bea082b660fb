"""Dense, embedding, convolution and normalisation nodes as torch.nn holds them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from cudnn_convert.core.arrays import is_float
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.onnx.file.document import OnnxFile
from cudnn_convert.frameworks.onnx.read.data_flow import DataFlow, OnnxValue, Visit
from cudnn_convert.graph.layers import BatchNorm, Conv, Embedding, Layer, LayerNorm, Linear

_ATTRIBUTES = {
    "Gather": {"axis"},
    "MatMul": set(),
    "Gemm": {"alpha", "beta", "transA", "transB", "broadcast"},
    "Conv": {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"},
    "BatchNormalization": {"epsilon", "momentum", "spatial", "training_mode"},
    "LayerNormalization": {"axis", "epsilon", "stash_type"},
}
"""A node with any other attribute is no layer here, and its tensors are carried as they are."""


def other_layers(flow: DataFlow, document: OnnxFile, taken: Iterable[str]) -> list[Layer]:
    """Only from nodes whose names are still free."""
    visits = flow.visits
    has_norm = any(visit.kind.endswith("Normalization") for visit in visits)
    shapes = document.inferred_shapes() if has_norm else {}

    def is_stored(edge: OnnxValue) -> bool:
        """Whether it is all of one stored tensor, perhaps transposed."""
        tensor = edge.tensor
        if tensor is None or len(edge.stored) != 1 or not is_float(tensor.dtype):
            return False
        source = flow.stored[edge.stored[0]]
        return (source.dtype, source.size) == (tensor.dtype, tensor.size)

    biases = {
        _behind_reshapes(product): bias
        for visit in visits
        if visit.kind == "Add" and len(visit.inputs) == 2 and "axis" not in visit.attributes
        for product, bias in (visit.inputs, visit.inputs[::-1])
        if product and bias and is_stored(bias)
    }
    layers: dict[object, Layer] = {}
    names = set(taken)
    for visit in visits:
        if visit.kind not in _ATTRIBUTES or visit.attributes.keys() - _ATTRIBUTES[visit.kind]:
            continue
        weights = visit.inputs[:1] if visit.kind == "Gather" else visit.inputs[1:]
        edges = [edge for edge in weights if edge]
        if not edges or not all(map(is_stored, edges)):
            continue
        tensors = [edge.tensor for edge in edges if edge.tensor]
        bias = biases.get(visit) if visit.kind == "MatMul" else None
        if bias and bias.tensor and bias.tensor.shape == tensors[0].shape[1:]:
            edges, tensors = [*edges, bias], [*tensors, bias.tensor]
        sources = [edge.stored[0] for edge in edges]
        name = _name(visit, sources, names)
        layer = _layer(visit, tensors, _rank(visit, shapes))
        # Nodes may share their weights and still differ, as in their strides.
        if name and layer and (key := (repr(layer.settings), *sources)) not in layers:
            layers[key] = replace(layer, name=name, sources=tuple(sources))
            names.add(name)
    return list(layers.values())


def _behind_reshapes(edge: OnnxValue) -> Visit | None:
    """Exporters may restore the leading axes between a product and its bias."""
    visit = edge.producer
    source = visit.input(0) if visit and visit.kind in ("Reshape", "Squeeze") else None
    return source.producer if source else visit


def _rank(visit: Visit, shapes: Mapping[str, list[int]]) -> int | None:
    """Of a node's first input, if the graph shows it."""
    if visit.main_node and visit.main_node.input[0] in shapes:
        return len(shapes[visit.main_node.input[0]])
    before = visit.source(0)
    kernel = before.input(1) if before and before.kind == "Conv" else None
    return kernel.tensor.ndim if kernel and kernel.tensor else None


def _name(visit: Visit, sources: list[str], taken: set[str]) -> str | None:
    """PyTorch's exporter keeps the module's path in the names of the tensors it left alone."""
    paths = [name.rpartition(".")[0] for name in sources if name.endswith((".weight", ".bias"))]
    return next((name for name in (*paths, visit.name) if name and name not in taken), None)


def _layer(visit: Visit, tensors: list[Tensor], rank: int | None) -> Layer | None:
    kind, get = visit.kind, visit.attributes.get
    weight, bias = tensors[0], tensors[1] if tensors[1:] else None
    if kind == "Gather" and weight.ndim == 2 and not get("axis"):
        return Embedding(weight)
    plain = not get("transA") and get("alpha", 1) == get("beta", 1) == 1
    if kind in ("MatMul", "Gemm") and weight.ndim == 2 and plain:
        weight = weight if get("transB") else weight.transpose()
        if bias is None or bias.shape == weight.shape[:1]:
            return Linear(weight, bias)
    if kind == "Conv" and 3 <= weight.ndim <= 5 and get("auto_pad", b"NOTSET") == b"NOTSET":
        pads = tuple(get("pads", ()))
        before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        strides, dilations = (tuple(get(key, ())) for key in ("strides", "dilations"))
        if before == after:
            return Conv(weight, bias, strides, before, dilations, get("group", 1))
    if not kind.endswith("Normalization"):
        return None
    epsilon = _as_written(get("epsilon", 1e-5))
    per_channel = get("spatial", 1) and not get("training_mode")
    if kind == "BatchNormalization" and len(tensors) == 4 and per_channel and rank in (2, 3, 4, 5):
        mean, variance = tensors[2:]
        momentum = 1 - _as_written(get("momentum", 0.9))  # ONNX's is the old statistics' share
        axes = max(rank - 2, 1)
        return BatchNorm(weight, bias, mean, variance, epsilon, momentum, spatial_axes=axes)
    # nn.LayerNorm goes over the axes of its weight, whereas ONNX may broadcast the weight.
    over_weight = get("axis", -1) in (-weight.ndim, rank and rank - weight.ndim)
    if kind == "LayerNormalization" and over_weight and bias and bias.shape == weight.shape:
        return LayerNorm(weight, bias, epsilon, range(-weight.ndim, 0))
    return None


def _as_written(number: float) -> float:
    """Without the digits that rounding to float32 added."""
    return float(f"{number:.7g}")
