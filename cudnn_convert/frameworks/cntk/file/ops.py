"""The numbers by which a v2 file names its operations."""

from __future__ import annotations

from cudnn_convert.rnn.layout import Layout
from cudnn_convert.rnn.stack import Cell

_NAMES = """
    Negate Sigmoid Tanh ReLU Exp Log Sqrt Floor Abs Reciprocal
    Softmax Hardmax TransposeAxes Where Slice Dropout Reshape Pooling SumAll Plus
    Minus ElementTimes Equal NotEqual Less LessEqual Greater GreaterEqual PackedIndex GatherPacked
    ScatterPacked Times TransposeTimes Convolution SquaredError
    CrossEntropyWithSoftmax ClassificationError PastValue FutureValue ReduceElements
    BatchNormalization Clip Select Splice Combine
    RandomSample RandomSampleInclusionFrequency ROIPooling Logistic OptimizedRNNStack
    ReconcileDynamicAxis LogSoftmax LogPlus CosDistance Sin Cos Pass Block Unpooling LambdaRank
    NDCG EditDistanceError NoOp LabelsToGraph StopGradient
    ELU ForwardBackward CosDistanceWithNegativeSamples OneHot Pow
    ToSequence ToSequenceLike UnpackSequence Assign Gather
    StableSigmoid RandomDistribution Sinh Cosh UnpackBatch
    ToBatch Asin Acos Pad Crop Atanh Asinh TopK Squeeze ConstantOp
    LatticeSequenceWithSoftmax Cast EyeLikeOp CustomProxyOp StraightThrough
    Tan Atan ConvolutionSequenceShape
"""
OP_NAMES = dict(enumerate(_NAMES.split()))
OP_CODES = {name: code for code, name in OP_NAMES.items()}

STACK_OP = "OptimizedRNNStack"
DELAYS = ("PastValue", "FutureValue")
IDENTITIES = ("Dropout", "StopGradient", "Pass")
"""These change only training."""

RECURRENT_OPS: dict[str, Cell] = {
    "lstm": "lstm",
    "gru": "gru",
    "rnnTanh": "rnn_tanh",
    "rnnReLU": "rnn_relu",
}
RECURRENT_OP_NAMES = {cell: op for op, cell in RECURRENT_OPS.items()}

INPUT, PARAMETER, CONSTANT, PLACEHOLDER = 0, 2, 3, 4
# The numbers of the axes that are not static.
DYNAMIC_AXIS, ALL_STATIC_AXES, UNKNOWN_AXES, NEW_AXIS, ALL_AXES = (2**31 - n for n in range(1, 6))
SUM_OVER_TIME = -2
"""The `inferInputRankToMap` of a Times that also sums over the sequence."""

LOG_THRESHOLD, LOG_FLOOR = 1e-37, -85.1
"""CNTK's logarithm of anything below the first is the second."""

LAYERS_LAYOUT = Layout(lstm_gates="igfo", gru_gates="zrn", matrices="columns", biases="sum")
"""How the cells of `cntk.layers` hold their parameters."""

ACTIVATIONS = {
    "Sigmoid": "sigmoid",
    "StableSigmoid": "sigmoid",
    "Tanh": "tanh",
    "ReLU": "relu",
    "ELU": "elu",
}
