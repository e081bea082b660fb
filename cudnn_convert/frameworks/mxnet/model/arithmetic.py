"""Activations, element-wise operators, products and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from cudnn_convert.core.arrays import FLOAT_NAMES, DType, dtype_named, is_float
from cudnn_convert.frameworks.mxnet.file.params import TYPE_NAMES
from cudnn_convert.frameworks.mxnet.model.call import NodeCall
from cudnn_convert.graph import functional, shaping
from cudnn_convert.graph.expansions import apply
from cudnn_convert.graph.layers import Dropout
from cudnn_convert.graph.nodes import BOOL, INT64, ShapeError, Unsupported, Value

_Binary = Callable[[Value, Value], Value]


def _node(kind: str) -> _Binary:
    return lambda a, b: a.op(kind, b)


def _test(kind: str) -> _Binary:
    """MXNet's truth values are numbers."""
    return lambda a, b: a.op(kind, b).cast(a.dtype)


def _logic(kind: str) -> _Binary:
    return lambda a, b: a.cast(BOOL).op(kind, b.cast(BOOL)).cast(a.dtype)


BINARY: dict[str, _Binary] = {
    **{name: _node(name.title()) for name in ("add", "sub", "mul", "div")},
    "plus": _node("Add"),
    "minus": _node("Sub"),
    "power": _node("Pow"),
    "maximum": _node("Max"),
    "minimum": _node("Min"),
    "equal": _test("Equal"),
    "greater": _test("Greater"),
    "lesser": _test("Less"),
    "greater_equal": _test("GreaterOrEqual"),
    "lesser_equal": _test("LessOrEqual"),
    **{f"logical_{name}": _logic(name.title()) for name in ("and", "or", "xor")},
    "not_equal": lambda a, b: a.op("Equal", b).op("Not").cast(a.dtype),
}
"""By the middle of their names: `elemwise_add`, `broadcast_add`, `_plus_scalar`."""


def _unary(kind: str) -> Callable[[Value], Value]:
    return lambda x: x.op(kind)


_SAME_NAME = "sigmoid tanh softsign exp log sqrt abs reciprocal sign floor ceil erf sin cos"
UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: _unary(name.title()) for name in _SAME_NAME.split()},
    "relu": lambda x: x.op("Relu") if is_float(x.dtype) else x.op("Max", x.like(0)),
    "negative": lambda x: -x,
    "round": lambda x: (x.op("Abs") + 0.5).op("Floor") * x.op("Sign"),  # ONNX's rounds to even
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "log10": lambda x: x.op("Log") / math.log(10),
    "log2": lambda x: x.op("Log") / math.log(2),
    "log1p": lambda x: (x + 1).op("Log"),
    "expm1": lambda x: x.op("Exp") - 1,
    **dict.fromkeys(("fix", "trunc"), lambda x: x.op("Abs").op("Floor") * x.op("Sign")),
    "logical_not": lambda x: x.op("Equal", x.like(0)).cast(x.dtype),
    "zeros_like": lambda x: shaping.expand(x.like(0), shaping.sizes(x)),
    "ones_like": lambda x: shaping.expand(x.like(1), shaping.sizes(x)),
}


def unary(name: str) -> Callable[[NodeCall], Value]:
    return lambda call: UNARY[name](call.x)


def binary(name: str) -> Callable[[NodeCall], Value]:
    return lambda call: functools.reduce(BINARY[name], _operands(call))


def with_scalar(name: str, scalar_first: bool = False) -> Callable[[NodeCall], Value]:
    def convert(call: NodeCall) -> Value:
        (x,) = _operands(call)
        scalar = x.like(call.node.number("scalar", 1.0))
        return BINARY[name](*((scalar, x) if scalar_first else (x, scalar)))

    return convert


def _operands(call: NodeCall) -> list[Value]:
    values = call.values()
    if call.node.op.startswith("_np") and not is_float(values[0].dtype):
        raise Unsupported("NumPy's arithmetic on integers")
    return values


def identity(call: NodeCall) -> Value:
    return call.x


def dropout(call: NodeCall) -> Value:
    node = call.node
    if node.text("mode") == "always":
        raise Unsupported("it drops values at inference too")
    layer = Dropout(node.number("p", 0.5), shared_axes=node.integers("axes"), name=node.name)
    return apply(layer, call.x) if layer.shared_axes else call.along_last_axis(layer, call.x)


def block_gradient(call: NodeCall) -> Value:
    """On an output it only says that the output is no loss, and the user may well train on it."""
    is_output = any(ref.node is call.node for _, ref in call.model.outputs)
    return call.x if is_output else functional.activation(call.x, "stop_gradient")


def activation(call: NodeCall) -> Value:
    name = call.node.text("act_type")
    return functional.activation(call.x, "softplus" if name == "softrelu" else name)


def leaky_relu(call: NodeCall) -> Value:
    node, kind = call.node, call.node.text("act_type", "leaky")
    slope = node.number("slope", 0.25)
    if kind == "rrelu":
        slope = (node.number("lower_bound", 0.125) + node.number("upper_bound", 0.334)) / 2
    if kind in ("leaky", "rrelu", "elu"):
        return call.x.op("Elu" if kind == "elu" else "LeakyRelu", alpha=slope)
    if kind != "prelu":
        return functional.activation(call.x, kind)
    if call.layer and call.x.rank > 1:
        return apply(call.layer, call.x)
    x, gamma = call.x, call.value(1)
    return x.op("PRelu", functional.along(x, gamma, 1) if gamma.rank == 1 < x.rank else gamma)


def hard_sigmoid(call: NodeCall) -> Value:
    node = call.node
    return call.x.op("HardSigmoid", alpha=node.number("alpha", 0.2), beta=node.number("beta", 0.5))


def clip(call: NodeCall) -> Value:
    low, high = call.node.number("a_min", None), call.node.number("a_max", None)
    if low is not None and high is not None and low > high:
        raise Unsupported("an a_min above its a_max")
    return functional.clip(call.x, low, high)


def softmax(call: NodeCall) -> Value:
    node, x = call.node, call.x
    _require_float_result(call)
    axis, temperature = node.integer("axis", -1), node.number("temperature", 1.0)
    if temperature != 1 or node.op == "softmin":
        x /= -temperature if node.op == "softmin" else temperature
    if not node.flag("use_length"):
        return functional.softmax(x, axis, log=node.op == "log_softmax")
    if node.op == "log_softmax":
        raise Unsupported("use_length")
    lengths = shaping.unsqueeze(call.value(1).cast(INT64), shaping.axis_of(x, axis))
    valid = functional.positions(x, axis).op("Less", lengths)
    y = functional.softmax(valid.op("Where", x, x.like(-math.inf)), axis)
    return valid.op("Where", y, x.like(0))


def softmax_output(call: NodeCall) -> Value:
    """SoftmaxOutput's default is over all that follows the first axis at once."""
    node, x = call.node, call.x
    if node.flag("multi_output") or node.text("mode") == "channel":
        return functional.softmax(x, 1)
    if node.flag("preserve_shape") or node.op == "SoftmaxActivation" or x.rank == 2:
        return functional.softmax(x)
    return shaping.reshape(functional.softmax(shaping.regroup(x, 1, x.rank)), shaping.sizes(x))


def where(call: NodeCall) -> Value:
    condition, chosen, other = (call.value(index) for index in range(3))
    by_row = shaping.unsqueeze(condition, *range(condition.rank, chosen.rank))
    return by_row.cast(BOOL).op("Where", chosen, other.cast(chosen.dtype))


def cast(call: NodeCall) -> Value:
    """A narrower float still rounds, unless --dtype chose the precision."""
    x, dtype, stated = call.x, dtype_of(call), dtype_named(call.node.text("dtype", "float32"))
    if stated.itemsize < dtype.itemsize and call.builder.options.dtype is None:
        x = x.cast(stated)
    return x.cast(dtype)


def dtype_of(call: NodeCall) -> DType:
    """The node's `dtype`. The graph has only one floating-point type."""
    name = call.node.text("dtype", "float32")
    if name not in TYPE_NAMES:
        raise Unsupported(f"the type {name}")
    return call.builder.dtype if name in FLOAT_NAMES else dtype_named(name)


def dot(call: NodeCall) -> Value:
    """Sums over the last axis of one and the first of the other, unless they are transposed."""
    a, b = call.values()
    a = shaping.move(a, 0, -1) if call.node.flag("transpose_a") else a
    b = shaping.move(b, -1, 0) if call.node.flag("transpose_b") else b
    if b.rank > 2:
        y = a.op("MatMul", shaping.regroup(b, 1, b.rank))
        return shaping.reshape(y, [*shaping.sizes(a)[:-1], *shaping.sizes(b)[1:]])
    return at_least_vector(a.op("MatMul", b))


def batch_dot(call: NodeCall) -> Value:
    if call.node.integer("axis", -2) not in (-2, call.x.rank - 2):
        raise Unsupported("matrices whose rows are not the last axis but one")
    a, b = (
        shaping.swap(value, -1, -2) if call.node.flag(key) else value
        for value, key in zip(call.values(), ("transpose_a", "transpose_b"), strict=True)
    )
    if a.rank != b.rank or a.rank < (3 if call.node.op == "batch_dot" else 2):
        raise ShapeError(f"{a} and {b} are no batches of matrices")
    y, alpha = a.op("MatMul", b), call.node.number("alpha", 1.0)
    return y if alpha == 1 else y * alpha


def divide_by_sqrt_width(call: NodeCall) -> Value:
    return call.x / call.x.op("Shape", start=-1).cast(call.x.dtype).op("Sqrt")


def reduction(kind: str) -> Callable[[NodeCall], Value]:
    def convert(call: NodeCall) -> Value:
        node, x = call.node, call.x
        _require_float_result(call)
        if not is_float(x.dtype) and (kind == "norm" or node.op == "_npi_mean"):
            raise Unsupported("an input of integers")
        axes = [shaping.axis_of(x, axis) for axis in node.integers("axis")]
        if not axes or node.flag("exclude"):
            axes = [axis for axis in range(x.rank) if axis not in axes]
        own = f"L{node.integer('ord', 2)}" if kind == "norm" else kind
        return at_least_vector(functional.reduce(x, own, axes, node.flag("keepdims")))

    return convert


def _require_float_result(call: NodeCall) -> None:
    name = call.node.text("dtype") or call.node.text("out_dtype")
    if name and (name not in FLOAT_NAMES or not is_float(call.x.dtype)):
        raise Unsupported(f"a result of the type {name}")


def arg_extreme(call: NodeCall) -> Value:
    node = call.node
    axis = 1 if node.op == "argmax_channel" else node.integer("axis", None)
    if axis is None:
        raise Unsupported("it has no axis")
    kind, keep = "ArgMin" if node.op == "argmin" else "ArgMax", int(node.flag("keepdims"))
    indices = call.x.op(kind, axis=shaping.axis_of(call.x, axis), keepdims=keep)
    return at_least_vector(indices).cast(call.x.dtype)


def top_k(call: NodeCall) -> list[Value]:
    node, x = call.node, call.x
    count, wanted = node.integer("k", 1), node.text("ret_typ", "indices")
    if count < 1 or wanted == "mask" or node.attrs.get("axis") == "None":
        raise Unsupported("a mask, a k below 1, or no axis")
    axis, largest = shaping.axis_of(x, node.integer("axis", -1)), int(not node.flag("is_ascend"))
    values, indices = call.builder.multi("TopK", 2, x, [count], axis=axis, largest=largest)
    indices = indices.cast(dtype_of(call))
    return [indices] if wanted == "indices" else [values, indices]


def at_least_vector(x: Value) -> Value:
    """MXNet has no values without an axis."""
    return x if x.rank else shaping.unsqueeze(x, 0)
