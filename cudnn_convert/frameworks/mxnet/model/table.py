"""Each operator's function, under the name that `SymbolNode.kind` gives it."""

from __future__ import annotations

from collections.abc import Callable

from cudnn_convert.frameworks.mxnet.file.symbol import Ref, SymbolNode, passed_through
from cudnn_convert.frameworks.mxnet.model import arithmetic, reshaping, sequences, weighted
from cudnn_convert.frameworks.mxnet.model.arithmetic import (
    BINARY,
    UNARY,
    binary,
    unary,
    with_scalar,
)
from cudnn_convert.frameworks.mxnet.model.call import NodeCall
from cudnn_convert.frameworks.mxnet.read.fused import states_of
from cudnn_convert.graph.nodes import Value

_Table = dict[str, Callable[[NodeCall], Value | list[Value]]]

_LOSSES: _Table = {
    "SoftmaxOutput": arithmetic.softmax_output,
    "WarpCTC": arithmetic.softmax_output,
    "LogisticRegressionOutput": unary("sigmoid"),
    "LinearRegressionOutput": arithmetic.identity,
    "MAERegressionOutput": arithmetic.identity,
    "SVMOutput": arithmetic.identity,
}
"""At inference these ignore their labels."""

_NORMALISATIONS: _Table = {
    "BatchNorm": weighted.batch_norm,
    "_contrib_BatchNormWithReLU": lambda call: weighted.batch_norm(call).op("Relu"),
    "LayerNorm": weighted.normalised,
    "InstanceNorm": weighted.normalised,
    "GroupNorm": weighted.normalised,
    "LeakyReLU": arithmetic.leaky_relu,
}

_WITH_WEIGHTS: _Table = {
    **_NORMALISATIONS,
    "FullyConnected": weighted.fully_connected,
    "Embedding": weighted.embedding,
    "Convolution": weighted.convolution,
    "Deconvolution": weighted.convolution,
}

SAME_SHAPE: _Table = {
    **_LOSSES,
    **_NORMALISATIONS,
    **{name: unary(name) for name in UNARY},
    **{f"elemwise_{name}": binary(name) for name in ("add", "sub", "mul", "div")},
    **{f"_{name}": binary(name) for name in BINARY},
    **{f"_{name}_scalar": with_scalar(name) for name in BINARY},
    **{f"_r{name}_scalar": with_scalar(name, True) for name in ("minus", "div", "power")},
    **dict.fromkeys(("_copy", "MakeLoss"), arithmetic.identity),
    "BlockGrad": arithmetic.block_gradient,
    "Dropout": arithmetic.dropout,
    **dict.fromkeys(("softmax", "log_softmax", "softmin"), arithmetic.softmax),
    "add_n": binary("add"),
    "Activation": arithmetic.activation,
    "SoftmaxActivation": arithmetic.softmax_output,
    "hard_sigmoid": arithmetic.hard_sigmoid,
    "clip": arithmetic.clip,
    "Cast": arithmetic.cast,
    "_contrib_div_sqrt_dim": arithmetic.divide_by_sqrt_width,
    "L2Normalization": weighted.l2_normalization,
    "LRN": weighted.local_response_norm,
    "SequenceMask": sequences.sequence_mask,
    "SequenceReverse": sequences.sequence_reverse,
    "reverse": sequences.reverse,
}
"""Their output has the shape of their first input."""

TABLE: _Table = {
    **SAME_SHAPE,
    **_WITH_WEIGHTS,
    **{f"broadcast_{name}": binary(name) for name in BINARY},
    **{name: arithmetic.reduction(name.title()) for name in ("sum", "mean", "max", "min", "prod")},
    **dict.fromkeys(("argmax", "argmin", "argmax_channel"), arithmetic.arg_extreme),
    **dict.fromkeys(("batch_dot", "_linalg_gemm2"), arithmetic.batch_dot),
    **dict.fromkeys(("broadcast_to", "broadcast_axis", "broadcast_like"), reshaping.broadcast),
    **dict.fromkeys(("_zeros", "_ones", "_full"), reshaping.constant),
    "_arange": reshaping.arange,
    "_contrib_arange_like": reshaping.arange_like,
    "RNN": sequences.rnn,
    "SequenceLast": sequences.sequence_last,
    "Pooling": weighted.pooling,
    "_contrib_AdaptiveAvgPooling2D": weighted.adaptive_pooling,
    "UpSampling": reshaping.upsample,
    "norm": arithmetic.reduction("norm"),
    "topk": arithmetic.top_k,
    "dot": arithmetic.dot,
    "where": arithmetic.where,
    "amp_multicast": NodeCall.values,
    "Reshape": reshaping.reshape,
    "reshape_like": reshaping.reshape_like,
    "Flatten": reshaping.flatten,
    "transpose": reshaping.transpose,
    "SwapAxis": reshaping.swap_axes,
    "expand_dims": reshaping.expand_dims,
    "squeeze": reshaping.squeeze,
    "slice": reshaping.slice_,
    "slice_axis": reshaping.slice_axis,
    "slice_like": reshaping.slice_like,
    "SliceChannel": reshaping.split,
    "_split_v2": reshaping.split_at,
    "Concat": reshaping.concat,
    "stack": reshaping.stack,
    "Pad": reshaping.pad,
    "tile": reshaping.tile,
    "repeat": reshaping.repeat,
    "take": reshaping.take,
    "pick": reshaping.pick,
    "one_hot": reshaping.one_hot,
}


def needed_inputs(node: SymbolNode) -> list[Ref]:
    """Those that must be computed or fed: no labels, packed vectors or a layer's own weights."""
    if node.op == "RNN":
        states = [ref for ref in states_of(node) if not sequences.is_zeros(ref)]
        return [node.inputs[0], *states, *node.inputs[2 + len(states_of(node)) :]]
    if node.kind in _WITH_WEIGHTS:
        return [*node.inputs[:1], *(ref for ref in node.inputs[1:] if not ref.node.is_variable)]
    if node.kind in _LOSSES:
        return node.inputs[:1]
    ref = passed_through(node)
    return [ref] if ref else node.inputs
