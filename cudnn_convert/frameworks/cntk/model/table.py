"""From each operation to the function that adds it to the graph. A Block is its body."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from cudnn_convert.frameworks.cntk.model import arithmetic, reshaping, sequences, windows
from cudnn_convert.frameworks.cntk.model.arithmetic import elementwise, is_zero, native, over_sample
from cudnn_convert.frameworks.cntk.model.dynamic_axes import BATCH, CntkValue, spread
from cudnn_convert.graph import functional

Converter: TypeAlias = Callable[..., CntkValue | list[CntkValue]]
"""Takes the node and the values of its inputs."""

_SAME_NAME = """
    Sigmoid Tanh Exp Floor Abs Equal Less Greater
    Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Atanh
"""

TABLE: dict[str, Converter] = {
    **{op: native(op) for op in _SAME_NAME.split()},
    "Pass": lambda node, x: x,
    "Dropout": arithmetic.dropout,
    "StopGradient": elementwise(lambda x: functional.activation(x, "stop_gradient")),
    "Negate": native("Neg"),
    "StableSigmoid": native("Sigmoid"),
    "ReLU": native("Relu"),
    "ELU": native("Elu"),
    "Plus": native("Add"),
    "Minus": native("Sub"),
    "ElementTimes": native("Mul"),
    "LessEqual": native("LessOrEqual"),
    "GreaterEqual": native("GreaterOrEqual"),
    "NotEqual": elementwise(lambda x, y: x.op("Equal", y).op("Not").cast(x.dtype)),
    # Outside their domains, CNTK's root and reciprocal give zero.
    "Sqrt": elementwise(lambda x: x.op("Relu").op("Sqrt")),
    "Reciprocal": elementwise(lambda x: is_zero(x).op("Where", x, x.op("Reciprocal"))),
    "Log": elementwise(arithmetic.log),
    "Pow": elementwise(arithmetic.power),
    "LogPlus": elementwise(arithmetic.log_plus),
    "Clip": elementwise(arithmetic.clip),
    "Select": elementwise(lambda flag, yes, no: is_zero(flag).op("Where", no, yes)),
    "Cast": arithmetic.cast,
    "ConstantOp": arithmetic.constant_like,
    "Softmax": over_sample("Softmax"),
    "LogSoftmax": over_sample("LogSoftmax"),
    "Hardmax": over_sample("Hardmax"),
    "Times": arithmetic.times,
    "TransposeTimes": arithmetic.times,
    "OneHot": arithmetic.one_hot,
    "Gather": arithmetic.gather,
    "ReduceElements": arithmetic.reduce_elements,
    "TopK": arithmetic.top_k,
    "CosDistance": arithmetic.cosine,
    "BatchNormalization": arithmetic.batch_norm,
    "Convolution": windows.convolution,
    "Pooling": windows.pooling,
    "Reshape": reshaping.reshape,
    "Squeeze": reshaping.squeeze,
    "TransposeAxes": reshaping.transpose,
    "Slice": reshaping.slice_,
    "Splice": reshaping.splice,
    "Pad": reshaping.pad,
    "PastValue": sequences.delay,
    "FutureValue": sequences.delay,
    "ReconcileDynamicAxis": lambda node, x, like: spread(x, like),
    "Where": sequences.where,
    "PackedIndex": lambda node, x, index: index,
    "GatherPacked": sequences.gather_steps,
    "ScatterPacked": sequences.scatter_steps,
    "UnpackSequence": sequences.unpack,
    "ToSequence": sequences.to_sequence,
    "ToSequenceLike": sequences.to_sequence_like,
    "ConvolutionSequenceShape": sequences.convolved_lengths,
    "UnpackBatch": sequences.unpack_batch,
    "ToBatch": lambda node, x: CntkValue(x.value, BATCH),
}
