"""The weights outside stacks, and the typed layers of those whose kind is known."""

from __future__ import annotations

import math
import re
from typing import Any

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.keras.read.layers import adapt_layer, class_by_roles
from cudnn_convert.frameworks.tensorflow.dataflow.constants import small_constant, static_shape
from cudnn_convert.frameworks.tensorflow.dataflow.ops import SUMS, Op, origin
from cudnn_convert.frameworks.tensorflow.read.context import ReadContext
from cudnn_convert.graph.layers import Embedding, Layer, Linear

_MATRIX_NAMES = ("kernel", "weights", "weight", "W", "w", "embeddings")
_CONVOLUTIONS = {
    **dict.fromkeys(("Conv", "Conv2D", "Conv3D"), ""),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), "Transpose"),
}
_USES_WEIGHTS = (
    *("MatMul", "BatchMatMul", "Conv", "DepthwiseConv", "Gather", "ResourceGather"),
    *("FusedBatchNorm", "Mul"),
)
_DEFAULT_NAME = re.compile(r"(depthwise_)?conv[123]d(_transpose)?(_[0-9]+)?")


def other_weights(
    context: ReadContext, configs: dict[str, dict[str, Any]]
) -> tuple[dict[str, Tensor], list[Layer]]:
    tensors = context.document.unclaimed()
    layers = _by_roles(context, tensors, configs)
    adapted = {name for layer in layers for name in layer.sources}
    taken = {layer.name for layer in layers}
    for layer in _by_use(context, {n: t for n, t in tensors.items() if n not in adapted}):
        if layer.name not in taken and adapted.isdisjoint(layer.sources):
            layers.append(layer)
            taken.add(layer.name)
            adapted.update(layer.sources)
    return tensors, _in_order_of_use(context, layers)


def _in_order_of_use(context: ReadContext, layers: list[Layer]) -> list[Layer]:
    """A checkpoint lists its variables by name, which says nothing of the flow of data."""
    document = context.document
    first_use: dict[str, int] = {}
    for op in sorted(document.graph.ops, key=lambda op: op.number):
        for value in op.inputs if op.kind.startswith(_USES_WEIGHTS) else ():
            for key in document.weights.roots(value) or ():
                first_use.setdefault(key, op.number)

    def place(layer: Layer) -> float:
        keys = (document.keys[name] for name in layer.sources)
        return min((first_use[key] for key in keys if key in first_use), default=math.inf)

    return sorted(layers, key=place)


def _by_roles(
    context: ReadContext, tensors: dict[str, Tensor], configs: dict[str, dict[str, Any]]
) -> list[Layer]:
    """Keras and tf.layers name a layer's variables by their roles."""
    scopes: dict[str, dict[str, str]] = {}
    for name in tensors:
        scope, _, role = name.rpartition("/")
        scopes.setdefault(scope, {})[role] = name
    layers = []
    for scope, sources in scopes.items():
        roles = {role: tensors[name] for role, name in sources.items()}
        described = configs.get(scope, {})
        kind, config = described.get("class_name"), described.get("config") or {}
        if not kind:
            kind, config = _without_config(context, scope, sources, roles)
        built = described.get("build_input_shape") or {}
        rank = len(built.get("items", ())) if isinstance(built, dict) else 0
        if scope and kind:
            layers += adapt_layer(scope, kind, config, roles, sources, input_rank=rank or None)
    return layers


def _without_config(
    context: ReadContext, scope: str, sources: dict[str, str], roles: dict[str, Tensor]
) -> tuple[str | None, dict[str, Any]]:
    """A layer's class, and its groups: None for a convolution whose input's size is not known."""
    kernel, bias = roles.get("kernel"), roles.get("bias")
    if roles.keys() - {"bias"} != {"kernel"} or not kernel or not 3 <= kernel.ndim <= 5:
        return class_by_roles(roles), {}
    plain, key = f"Conv{kernel.ndim - 2}D", context.document.keys[sources["kernel"]]
    weights, objects = context.document.weights, context.document.objects
    # A convolution, a transposed one and others can have the same shapes. Their ops differ.
    if key in weights.keys.values():
        ops = (op for op in context.document.graph.ops if op.kind in _CONVOLUTIONS)
        users = [op for op in ops if weights.roots(op.source(1)) == [key]]
        # The gradient of either is the other, and comes later.
        first = min(users, key=lambda op: op.number, default=None)
        if first is None:
            return None, {}
        is_first = first.attribute("data_format", "s", b"").startswith((b"NC", b"CHANNELS_FIRST"))
        shape = static_shape(first.inputs[0]) or [None]
        channels = shape[1] if is_first and shape[1:] else shape[-1]
        return plain + _CONVOLUTIONS[first.kind], {
            "groups": channels and channels // kernel.shape[-2]
        }
    label = objects.labels.get(key, "") if objects else f"{scope}/kernel"
    name = label.rpartition("/")[0].rpartition("/")[2]
    bias_shows_class = bias is not None and kernel.shape[-1] != kernel.shape[-2]
    is_known = bias_shows_class or _DEFAULT_NAME.fullmatch(name)
    return class_by_roles(roles, name) if is_known else None, {"groups": None}


def _by_use(context: ReadContext, tensors: dict[str, Tensor]) -> list[Layer]:
    """Variables with names of the user's: a table that is looked up, a matrix that multiplies."""
    weights = context.document.weights
    layers: list[Layer] = []
    lookups = (op for op in context.document.graph.ops if op.kind.endswith(("Gather", "GatherV2")))
    tables = {weights.keys.get(op.source(0).op) for op in lookups}
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 2}
    for name, tensor in matrices.items():
        key = context.document.keys[name]
        scope, _, leaf = name.rpartition("/")
        label = scope if scope and leaf in _MATRIX_NAMES else name
        products = context.cells.products.get(key, [])
        if key in tables and not products:
            layers.append(Embedding(tensor, name=label, sources=(name,)))
        elif key not in tables and products and _is_whole(context, products[0]):
            found = context.names.get(_bias_key(context, products[0]) or "", "")
            fits = found in tensors and tensors[found].shape == tensor.shape[1:]
            bias = tensors[found] if fits else None
            sources = (name, found) if bias else (name,)
            layers.append(Linear(tensor.transpose(), bias, name=label, sources=sources))
    return layers


def _is_whole(context: ReadContext, product: Op) -> bool:
    """Whether the product takes its weight as it is; `tensordot` only pretends to rearrange it."""
    weights, value = context.document.weights, product.source(1)
    used = weights.fold(value)
    for kind in ("Reshape", "Transpose", "Cast"):
        op = value.op
        if op.kind == kind and (kind != "Transpose" or small_constant(op.source(1)) == [0, 1]):
            value = op.source(0)
    stored = weights.tensors.get(weights.keys.get(value.op, ""))
    return bool(used and stored and used.shape == stored.shape)


def _bias_key(context: ReadContext, product: Op) -> str | None:
    layer = [product, *(op for op in product.consumers if op.kind == "Reshape")]
    sums = (user for op in layer for user in op.consumers if user.kind in SUMS)
    terms = (origin(value).op for op in sums for value in op.inputs)
    return next(filter(None, map(context.document.weights.keys.get, terms)), None)
