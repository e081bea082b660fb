"""Products, convolutions, pooling and normalisation. Stored weights make them typed layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cudnn_convert.core.arrays import FLOAT32
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.tensorflow.model import views
from cudnn_convert.frameworks.tensorflow.model.op_call import Handler, Item, OpCall, is_known
from cudnn_convert.frameworks.tensorflow.model.tracer import dims_of
from cudnn_convert.graph import functional, windows
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import BatchNorm, Conv, Linear, Pads, Pool
from cudnn_convert.graph.nodes import LayerCall, Unsupported, Value


def _product(at: OpCall) -> Item:
    names = ("transpose_a", "transpose_b") if at.op.kind == "MatMul" else ("adj_x", "adj_y")
    x, weight = at.value(0), at.item(1)
    first, second = map(at.attribute, names)
    x = _last_two_swapped(x) if first else x
    if isinstance(weight, Tensor) and weight.ndim == 2:
        weights = at.translator.weights
        matrix = weight if second else weights.derived(weight, weight.transpose())
        # `tensordot` flattens the leading axes, which a Linear takes as they are.
        node = at.graph.made_by(x, "Reshape")
        if node and (whole := views.first_input(node)).dims[-1:] == x.dims[-1:]:
            y = weights.apply(Linear(matrix), whole)
            return views.reshape(y, [*dims_of(x)[:-1], matrix.shape[0]])
        return weights.apply(Linear(matrix), x)
    return x.op("MatMul", _last_two_swapped(at.value(1)) if second else at.value(1))


def _last_two_swapped(x: Value) -> Value:
    return views.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def with_bias(at: OpCall, y: Item, bias: Item, axis: int | None = None) -> Value | None:
    """`y + bias` as one layer, if `y` is the output of a layer that has no bias yet."""
    if not (isinstance(y, Value) and isinstance(bias, Tensor) and 0 < bias.ndim <= y.rank):
        return None
    if bias.size not in bias.shape or bias.shape.count(1) < bias.ndim - 1:
        return None
    if axis is None:
        axis = y.rank - 1 - bias.shape[::-1].index(bias.size)
    inner, order = views.untransposed(y)
    reshaped = at.graph.made_by(y, "Reshape")
    if reshaped and axis == y.rank - 1 and views.first_input(reshaped).dims[-1:] == y.dims[-1:]:
        whole = with_bias(at, views.first_input(reshaped), bias)
        return whole and views.reshape(whole, dims_of(y))
    node = at.graph.maker(inner)
    if not (isinstance(node, LayerCall) and isinstance(layer := node.layer, Linear | Conv)):
        return None
    channels = inner.rank - 1 if isinstance(layer, Linear) else 1
    if layer.bias or order[axis] != channels or bias.size != layer.weight.shape[0]:
        return None
    layer = replace(layer, bias=at.translator.weights.vector(bias))
    return views.transpose(at.translator.weights.apply(layer, views.first_input(node)), order)


def _einsum(at: OpCall) -> Item:
    values = [at.value(index) for index in range(len(at.op.inputs))]
    equation = at.attribute("equation").replace(" ", "")
    terms = equation.replace("->", ",").split(",")
    ranks = (x.rank - len(t) + 3 for x, t in zip(values, terms, strict=False) if "..." in t)
    spare = [letter for letter in "zyxwvutsrqponmlkjihgfedcba" if letter not in equation.lower()]
    batch = "".join(spare[: max(ranks, default=0)])
    sizes: dict[str, Any] = {}
    for place, x in enumerate(values):
        batch_rank = x.rank - len(terms[place].replace("...", ""))
        terms[place] = terms[place].replace("...", batch[len(batch) - batch_rank :])
        for letter, size in zip(terms[place], x.dims, strict=True):
            sizes[letter] = size if sizes.get(letter, 1) == 1 else sizes[letter]
    result = terms[-1].replace("...", batch)
    dims = [sizes[letter] for letter in result]
    return at.graph.op("Einsum", *values, equation=f"{','.join(terms[:-1])}->{result}", dims=dims)


class Window:
    """An op's input with its channels first, and the op's settings for the axes after them.

    TensorFlow has no windows of one axis, so it adds an axis of size 1. That is dropped again.
    """

    def __init__(self, at: OpCall, x: Value, sizes: Sequence[int] | None = None) -> None:
        self._at = at
        rank, layout = x.rank, at.attribute("data_format")
        is_first = layout.startswith("NC") or layout == "CHANNELS_FIRST"
        if "VECT" in layout:
            raise Unsupported(f"the layout {layout}")
        channels = 1 if is_first else rank - 1
        self._axes = [axis for axis in range(1, rank) if axis != channels]
        window = dict(zip(self._axes, sizes or self.setting("ksize"), strict=True))
        explicit = at.attribute("explicit_paddings") or [0] * 2 * rank
        pads = {axis: (explicit[2 * axis], explicit[2 * axis + 1]) for axis in self._axes}
        idle = (a for a in self._axes if x.dims[a] == window[a] == 1 and pads[a] == (0, 0))
        self._dropped = next(idle, None) if len(self._axes) > 1 else None
        self.kept = [place for place, axis in enumerate(self._axes) if axis != self._dropped]
        self.sizes = [window[self._axes[place]] for place in self.kept]
        self.pads: Pads = [pads[self._axes[place]] for place in self.kept]
        if at.attribute("padding") == "SAME":
            self.pads = "same"
        if self._dropped is not None:
            x = views.squeeze(x, self._dropped)
        self._order = list(range(x.rank)) if is_first else [0, x.rank - 1, *range(1, x.rank - 1)]
        self.x = views.transpose(x, self._order)

    def setting(self, name: str) -> list[int]:
        numbers = self._at.attribute(name) or [1] * (len(self._axes) + 2)
        if any(n != 1 for axis, n in enumerate(numbers) if axis not in self._axes):
            raise Unsupported(f"{name} across the batch or the channels")
        return [numbers[axis] for axis in self._axes]

    def kept_setting(self, name: str) -> list[int]:
        return [self.setting(name)[place] for place in self.kept]

    def restored(self, y: Value) -> Value:
        y = views.transpose(y, [self._order.index(axis) for axis in range(y.rank)])
        return y if self._dropped is None else views.unsqueeze(y, self._dropped)


def convolve(at: OpCall, x: Value, dilations: Sequence[int] = (), pads: Pads = ()) -> Value:
    """`dilations` and `pads` replace the op's own, for the axes that count."""
    kernel = at.item(1) if isinstance(at.item(1), Tensor) else at.value(1)
    *sizes, inputs, outputs = (size or 0 for size in kernel.shape)
    if x.rank != len(sizes) + 2:
        raise Unsupported("a convolution with several batch axes")
    window = Window(at, x, sizes)
    at.ignore("groups")  # the kernel's shape says the same
    if at.op.kind == "DepthwiseConv2dNative":
        inputs, outputs = 1, inputs * outputs
    settings: dict[str, Any] = {
        "strides": window.kept_setting("strides"),
        "pads": pads or window.pads,
        "dilations": dilations or window.kept_setting("dilations"),
        "groups": (window.x.shape[1] or inputs) // inputs,
    }
    shape = [*window.sizes, inputs, outputs]
    order = [len(shape) - 1, len(shape) - 2, *range(len(shape) - 2)]
    if isinstance(kernel, Value):
        computed = views.transpose(views.reshape(kernel, shape), order)
        return window.restored(windows.convolution(window.x, computed, **settings))
    weights = at.translator.weights
    stored = at.translator.once((kernel, *shape), lambda: kernel.reshape(*shape).transpose(*order))
    layer = Conv(weights.derived(kernel, stored), **settings)
    return window.restored(weights.apply(layer, window.x))


def _transposed_convolution(at: OpCall) -> Item:
    """The gradient of a convolution, whose input had the shape that this op is given."""
    kernel, x, (_, *wanted, channels) = at.value(1), at.value(2), at.sizes(0)
    last, padding, combine = x.rank - 1, at.attribute("padding"), at.graph.combine
    is_channels_last = at.attribute("data_format").endswith("C")
    if not is_channels_last or padding == "EXPLICIT" or channels != kernel.dims[-2]:
        raise Unsupported("it has channels first, explicit padding or groups")
    strides, dilations = (at.attribute(name)[1:last] for name in ("strides", "dilations"))
    weight = views.transpose(kernel, [last, last - 1, *range(last - 1)])
    x = views.transpose(x, [0, last, *range(1, last)])
    y = windows.transposed_convolution(x, weight, strides=strides, dilations=dilations)
    before, after = [], []
    for full, size in zip(dims_of(y)[2:], wanted, strict=True):
        excess = combine("Sub", full, size)
        cropped = combine("FloorDiv", combine("Max", excess, 0), 2) if padding == "SAME" else 0
        before.append(combine("Sub", 0, cropped))
        after.append(combine("Sub", cropped, excess))
    pads = at.graph.size_vector([0, 0, *before, 0, 0, *after])
    y = y.op("Pad", pads, y.like(0), dims=[*y.dims[:2], *wanted])
    return views.transpose(y, [0, *range(2, y.rank), 1])


def _repeated_pixels(at: OpCall) -> Item:
    """Resizing to the nearest neighbour, by whole factors."""
    x = at.value(0)
    at.ignore("half_pixel_centers")  # with whole factors it picks the same pixels
    for axis, size in enumerate(at.sizes(1), 1):
        factor = at.graph.quotient([size], dims_of(x)[axis : axis + 1])
        if not isinstance(factor, int):
            raise Unsupported("it resizes by a factor that is not whole")
        x = x.op("Gather", at.positions(size) / factor, axis=axis)
    return x


def _pool(at: OpCall) -> Item:
    window = Window(at, at.value(0))
    strides = window.kept_setting("strides")
    layer = Pool("max" if "Max" in at.op.kind else "average", window.sizes, strides, window.pads)
    return window.restored(apply(layer, window.x))


def _fused_batch_norm(at: OpCall) -> Item:
    x, epsilon = at.value(0), at.attribute("epsilon")
    axis = 1 if at.attribute("data_format").startswith("NC") else x.rank - 1
    at.ignore("exponential_avg_factor")  # only the running statistics depend on it
    if at.port:
        raise Unsupported("the statistics of a batch")
    if at.attribute("is_training"):  # as a layer normalisation has it too
        y = functional.standardise(x, [other for other in range(x.rank) if other != axis], epsilon)
    else:
        scale, offset, mean, variance = map(_stored, at.items()[1:5])
        if scale and offset and mean and variance:
            layer = BatchNorm(scale, offset, mean, variance, epsilon, axis=axis)
            return at.translator.weights.apply(layer, x)
        spread = (at.value(4) + epsilon).op("Sqrt")
        y = (x - functional.along(x, at.value(3), axis)) / functional.along(x, spread, axis)
    if at.graph.fill_of(at.value(1)) != 1:
        y = y * functional.along(x, at.value(1), axis)
    return y if at.graph.fill_of(at.value(2)) == 0 else y + functional.along(x, at.value(2), axis)


def _stored(item: Item) -> Tensor | None:
    if is_known(item):
        return Tensor.of(item.astype(FLOAT32))
    return item if isinstance(item, Tensor) else None


CONVOLUTIONS = ("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _product),
    **dict.fromkeys(CONVOLUTIONS, lambda at: convolve(at, at.value(0))),
    **dict.fromkeys(("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"), _pool),
    **{f"FusedBatchNorm{version}": _fused_batch_norm for version in ("", "V2", "V3")},
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _transposed_convolution),
    "ResizeNearestNeighbor": _repeated_pixels,
    "Einsum": _einsum,
}
