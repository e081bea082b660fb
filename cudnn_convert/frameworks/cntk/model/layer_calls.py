"""Calls the layers that the reader found, in place of their operations."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.frameworks.cntk.model import arithmetic, windows
from cudnn_convert.frameworks.cntk.model.dynamic_axes import CntkValue
from cudnn_convert.frameworks.cntk.read.graph import CntkNode
from cudnn_convert.frameworks.cntk.read.layers import FoundLayer
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import BatchNorm, Conv, ConvTranspose, Embedding, Layer, Linear


def call_layer(found: FoundLayer, node: CntkNode, *items: CntkValue) -> CntkValue:
    """Takes the node's inputs. The result includes the bias only if `found.plus` is set."""
    layer = found.layer
    if isinstance(layer, Linear | Conv | ConvTranspose) and not found.plus:
        layer = replace(layer, bias=None)
    match layer:
        case BatchNorm():
            return arithmetic.batch_norm(node, *items, layer=layer)
        case Conv() | ConvTranspose():
            return _convolution(layer, node, *items)
        case Embedding() if node.op == "Gather":
            return items[0].holding(apply(layer, items[0].value))
        case Embedding():  # its input is one-hot vectors, or any others
            layer = Linear(layer.weight.transpose(), name=layer.name, frozen=layer.frozen)
    return _product(layer, node, *items)


def look_up(
    found: FoundLayer | None, node: CntkNode, table: CntkValue, ids: CntkValue
) -> CntkValue:
    """A product with one-hot vectors, which are zero for an id outside the table."""
    wanted, count = arithmetic.classes(ids), table.shape[0] or 0
    inside = functional.clip(wanted, 0, count - 1)
    if found and isinstance(found.layer, Embedding):
        rows = apply(found.layer, inside)
    else:
        rows = functional.embedding(inside, table.value)
    is_valid = shaping.unsqueeze(inside.op("Equal", wanted), wanted.rank)
    return ids.holding(rows * is_valid.cast(rows.dtype))


def _product(layer: Layer, node: CntkNode, matrix: CntkValue, x: CntkValue) -> CntkValue:
    """The stored matrix may have several axes on either side."""
    kept = node.attributes["outputRank"]
    summed = matrix.rank - kept
    x = x.widened(summed)
    rank = x.value.rank
    y = apply(layer, shaping.regroup(x.value, rank - summed, rank) if summed > 1 else x.value)
    if kept > 1:
        y = shaping.regroup(y, y.rank - 1, y.rank, [size or 0 for size in matrix.shape[summed:]])
    return x.holding(y)


def _convolution(
    layer: Conv | ConvTranspose, node: CntkNode, kernel: CntkValue, x: CntkValue
) -> CntkValue:
    if kernel.rank == x.rank + 1:
        return windows.convolution(node, kernel, x, layer)
    # The file did not show the input's rank, and the kernel turns out to have no axis of outputs.
    y = windows.convolution(node, kernel, x)
    if layer.bias is None:
        return y
    return y.holding(y.value + layer.bias.reshape(layer.bias.size, *[1] * (kernel.rank - 2)))
