"""Each primitive as a PyTorch expression."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cudnn_convert.core.arrays import is_float
from cudnn_convert.frameworks.pytorch.write.module import indexing
from cudnn_convert.frameworks.pytorch.write.module.indexing import integers, pad
from cudnn_convert.frameworks.pytorch.write.module.method_body import MethodBody, dtype_code
from cudnn_convert.frameworks.pytorch.write.syntax import Code, binary, call, literal, unary
from cudnn_convert.graph.nodes import Primitive, Unsupported

Writer = Callable[[MethodBody, Primitive], Code]

_OPERATORS = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "Div": "/",
    "Mod": "%",
    "MatMul": "@",
    "And": "&",
    "Or": "|",
    "Xor": "^",
    "Equal": "==",
    "Less": "<",
    "Greater": ">",
    "LessOrEqual": "<=",
    "GreaterOrEqual": ">=",
}
_OF_TORCH = (
    *("Abs", "Ceil", "Floor", "Round", "Sign", "Exp", "Log", "Sqrt", "Reciprocal", "Erf", "IsNaN"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    *("Tanh", "Sigmoid", "Relu"),
)
_CASTS = {"float16": "half", "float32": "float", "float64": "double", "int32": "int"}
_CASTS |= {"int64": "long", "bool": "bool"}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin", "LogSumExp": "logsumexp"}


def _x(f: MethodBody, node: Primitive) -> Code:
    return f.tensor(node.inputs[0])


def _number(node: Primitive, key: str, default: float) -> float:
    return float(node.attributes.get(key, default))


def _pair(f: MethodBody, node: Primitive) -> tuple[Code, Code]:
    """Two operands, of which at most one is a plain number."""
    a, b = node.used_values()
    if f.is_number(b, a.rank):
        return f.tensor(a), f.operand(b, a.rank)
    return f.operand(a, b.rank), f.tensor(b)


def _operator(f: MethodBody, node: Primitive) -> Code:
    if node.kind == "MatMul":
        return binary(Code(_x(f, node).operand), "@", f.tensor(node.inputs[1]))
    a, b = _pair(f, node)
    if node.kind == "Div" and not is_float(node.outputs[0].dtype):
        return call("torch.div", a, b, rounding_mode="trunc")
    return binary(a, _OPERATORS[node.kind], b)


def _not(f: MethodBody, node: Primitive) -> Code:
    x = _x(f, node)
    is_equality = (
        x.precedence < 3 and x.text.count(" == ") == 1 and not {"<", ">", "!"} & set(x.text)
    )
    return x._replace(text=x.text.replace(" == ", " != ")) if is_equality else unary("~", x)


def _extreme(f: MethodBody, node: Primitive) -> Code:
    first, *others = node.used_values()
    if f.is_number(first, others[0].rank if others else -1):
        first, others = others[0], [first, *others[1:]]
    y, is_max = f.tensor(first), node.kind == "Max"
    for other in others:
        if f.is_number(other, first.rank):
            bound = {"min" if is_max else "max": f.operand(other, first.rank)}
            y = call("torch.clamp", y, **bound)
        else:
            y = call("torch.maximum" if is_max else "torch.minimum", y, f.tensor(other))
    return y


def _where(f: MethodBody, node: Primitive) -> Code:
    condition, a, b = node.used_values()
    rank = max(condition.rank, *(v.rank for v in (a, b) if not f.is_number(v, v.rank)), 0)
    # Two plain numbers would get torch's default type.
    is_plain = f.is_number(a, rank) and f.is_number(b, rank) and a.dtype.name != "float32"
    first = f.tensor(a) if is_plain else f.operand(a, rank)
    return call("torch.where", f.tensor(condition), first, f.operand(b, rank))


def _clip(f: MethodBody, node: Primitive) -> Code:
    low, high = (v and f.operand(v) for v in (*node.inputs, None, None)[1:3])
    return _x(f, node).method("clamp", min=low, max=high) if low or high else _x(f, node)


def _cast(f: MethodBody, node: Primitive) -> Code:
    x, dtype = _x(f, node), node.outputs[0].dtype
    return (
        x.method(_CASTS[dtype.name]) if dtype.name in _CASTS else x.method("to", dtype_code(dtype))
    )


def _reduce(f: MethodBody, node: Primitive) -> Code:
    kind, x, source = node.kind.removeprefix("Reduce"), _x(f, node), node.first_input
    given = integers(f, node, 1) if node.inputs[1:] else node.attributes.get("axes")
    axes = sorted(axis % source.rank for axis in given or range(source.rank))
    keep = bool(node.attributes.get("keepdims", 1)) or None
    dim: Any = axes[0] if len(axes) == 1 else tuple(axes)
    if kind == "Prod":
        for axis in reversed(axes):
            x = call("torch.prod", x, dim=axis, keepdim=keep)
        return x
    if kind == "L2":
        return call("torch.linalg.vector_norm", x, dim=dim, keepdim=keep)
    if kind == "SumSquare":
        kind, x = "Sum", call("torch.square", x)
    if kind == "Max" and source.dtype.kind == "b":
        return x.method("any", dim=dim, keepdim=keep)
    # torch sums every kind of integer as int64.
    narrow = kind == "Sum" and not is_float(source.dtype) and source.dtype.name != "int64"
    dtype = dtype_code(source.dtype) if narrow else None
    return x.method(_REDUCTIONS[kind], dim=dim, keepdim=keep, dtype=dtype)


def _position(f: MethodBody, node: Primitive) -> Code:
    keep = bool(node.attributes.get("keepdims", 1)) or None
    return _x(f, node).method(node.kind.lower(), dim=node.attributes.get("axis", 0), keepdim=keep)


def _hardmax(f: MethodBody, node: Primitive) -> Code:
    x, axis = f.variable(node.inputs[0]), node.attributes.get("axis", -1)
    index = f.assign(x.method("argmax", dim=axis, keepdim=True), "index")
    return call("torch.scatter", call("torch.zeros_like", x), axis, index, 1)


def _cumulative_sum(f: MethodBody, node: Primitive) -> Code:
    (axis,), x = integers(f, node, 1), _x(f, node)
    if node.attributes.get("exclusive"):
        x = f.variable(node.inputs[0])
    if node.attributes.get("reverse"):
        y = call("torch.flip", call("torch.cumsum", x.method("flip", axis), axis), [axis])
    else:
        y = x.method("cumsum", dim=axis)
    return binary(y, "-", x) if node.attributes.get("exclusive") else y


def hard_sigmoid(x: Code, slope: float, offset: float = 0.5) -> Code:
    if math.isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5:
        return call("F.hardsigmoid", x)
    return call("torch.clamp", binary(binary(slope, "*", x), "+", offset), 0.0, 1.0)


def _shrink(f: MethodBody, node: Primitive) -> Code:
    threshold, bias = _number(node, "lambd", 0.5), _number(node, "bias", 0)
    if bias not in (0, threshold):
        raise Unsupported("Shrink with a bias of its own")
    return call("F.softshrink" if bias else "F.hardshrink", _x(f, node), threshold)


def _prelu(f: MethodBody, node: Primitive) -> Code:
    x = f.variable(node.inputs[0])
    return call("torch.where", binary(x, ">", 0), x, binary(f.operand(node.inputs[1]), "*", x))


def _response_norm(f: MethodBody, node: Primitive) -> Code:
    if node.attributes["size"] % 2 == 0:
        raise Unsupported("local response normalisation over an even number of channels")
    numbers = _number(node, "alpha", 1e-4), _number(node, "beta", 0.75), _number(node, "bias", 1)
    return call("F.local_response_norm", _x(f, node), node.attributes["size"], *numbers)


def _batch_norm(f: MethodBody, node: Primitive) -> Code:
    x, scale, offset, mean, variance = map(f.tensor, node.inputs)
    statistics = (code.method("detach") for code in (mean, variance))
    return call("F.batch_norm", x, *statistics, scale, offset, eps=_number(node, "epsilon", 1e-5))


def _window_pads(node: Primitive) -> list[tuple[int, int]]:
    pads = node.attributes.get("pads", [])
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _setting(node: Primitive, key: str) -> tuple[int, ...] | None:
    values = tuple(node.attributes.get(key, ()))
    return values if any(value != 1 for value in values) else None


def _convolution(f: MethodBody, node: Primitive) -> Code:
    x, *weights = map(f.tensor, node.used_values())
    name = "conv" if node.kind == "Conv" else "conv_transpose"
    groups = node.attributes.get("group", 1)
    return call(
        f"F.{name}{node.outputs[0].rank - 2}d",
        pad(x, _window_pads(node)),
        *weights,
        stride=_setting(node, "strides"),
        dilation=_setting(node, "dilations"),
        groups=groups if groups > 1 else None,
    )


def _pool(f: MethodBody, node: Primitive) -> Code:
    pads, axes = _window_pads(node), node.outputs[0].rank - 2
    window, strides = (tuple(node.attributes[key]) for key in ("kernel_shape", "strides"))
    if node.kind == "MaxPool":
        return call(f"F.max_pool{axes}d", pad(_x(f, node), pads, -math.inf), window, strides)

    def average(x: Code) -> Code:
        return call(f"F.avg_pool{axes}d", pad(x, pads), window, strides)

    if not any(map(any, pads)):
        return average(_x(f, node))
    x = f.variable(node.inputs[0])  # the padding must not count
    share = f.assign(average(call("torch.ones_like", x)), "share")
    return binary(f.assign(average(x)), "/", share)


def _with_number(function: str, key: str, default: float, *rest: float) -> Writer:
    return lambda f, node: call(function, _x(f, node), _number(node, key, default), *rest)


def _along_axis(function: str) -> Writer:
    return lambda f, node: call(function, _x(f, node), dim=node.attributes.get("axis", -1))


WRITERS: dict[str, Writer] = {
    **dict.fromkeys(_OPERATORS, _operator),
    **dict.fromkeys(_OF_TORCH, lambda f, node: call(f"torch.{node.kind.lower()}", _x(f, node))),
    **dict.fromkeys(
        ("Softplus", "Softsign", "HardSwish", "Selu"),
        lambda f, node: call(f"F.{node.kind.lower()}", _x(f, node)),
    ),
    **{f"Reduce{kind}": _reduce for kind in (*_REDUCTIONS, "Prod", "L2", "SumSquare")},
    "Neg": lambda f, node: unary("-", _x(f, node)),
    "Not": _not,
    "Pow": lambda f, node: call("torch.pow", *_pair(f, node)),
    "Max": _extreme,
    "Min": _extreme,
    "Where": _where,
    "Clip": _clip,
    "Cast": _cast,
    "ArgMax": _position,
    "ArgMin": _position,
    "Hardmax": _hardmax,
    "CumSum": _cumulative_sum,
    "Softmax": _along_axis("torch.softmax"),
    "LogSoftmax": _along_axis("torch.log_softmax"),
    "Elu": _with_number("F.elu", "alpha", 1.0),
    "LeakyRelu": _with_number("F.leaky_relu", "alpha", 0.01),
    "ThresholdedRelu": _with_number("F.threshold", "alpha", 1.0, 0.0),
    "HardSigmoid": lambda f, node: hard_sigmoid(
        _x(f, node), _number(node, "alpha", 0.2), _number(node, "beta", 0.5)
    ),
    "Shrink": _shrink,
    "PRelu": _prelu,
    "LRN": _response_norm,
    "BatchNormalization": _batch_norm,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Einsum": lambda f, node: call(
        "torch.einsum", literal(node.attributes["equation"]), *map(f.tensor, node.inputs)
    ),
    **indexing.WRITERS,
}
