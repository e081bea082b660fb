"""The layers and functions that surround recurrences."""

import cntk as C
import numpy as np
from cntk import layers as L
from cntk import sequence as S

from .parts import STEPS, both_ways, model, random, steps, weight


@model
def tagger():
    return L.Sequential(
        [
            L.Embedding(4, name="embed"),
            L.BatchNormalization(name="norm"),
            L.Recurrence(L.LSTM(3, name="encoder")),
            L.Dropout(0.5),
            L.Dense(2, name="tags"),
        ]
    )(steps(9))


@model
def frames():
    return L.Sequential(
        [
            L.Convolution2D(3, 4, pad=True, name="conv"),
            L.BatchNormalization(map_rank=1, name="norm"),
            L.Dense(3, name="flat"),
            L.Recurrence(L.LSTM(2, name="encoder")),
        ]
    )(steps((2, 5, 4)))


@model
def sentence():
    return L.Sequential(
        [
            L.Convolution(3, 4, sequential=True, pad=True, name="same"),
            L.Convolution(2, 3, sequential=True, name="valid"),
            L.SequentialConvolution(3, 2, pad=True, name="native"),
        ]
    )(steps())


@model
def lookups():
    ids, single = steps((), "ids"), steps(1, "ids1")
    return [
        L.Embedding(3)(C.one_hot(ids, 4, sparse_output=True)),
        L.Embedding(weights=random.rand(6, 2).astype("f"))(C.one_hot(single, 6)),
        C.one_hot(single, 6, axis=0),
        C.gather(weight(6, 2, 3), single),
    ]


@model
def dense_layers():
    x = steps((2, 3))
    return [
        L.Dense((2, 2), activation=C.relu)(x),
        L.Dense(4, map_rank=1, bias=False)(x),
        L.LayerNormalization()(x),
        L.BatchNormalization()(x),
        L.Stabilizer()(x),
        L.ResNetBlock(L.Dense((2, 3)))(x),
        C.times(x, C.swapaxes(x)),
        C.times(weight(4, 2), x),
        C.times_transpose(x[0], weight(4, 3)),
        C.times(C.reshape(x[0, 0], 1), C.reshape(x, (1, 6)), infer_input_rank_to_map=-2),
    ]


@model
def activations():
    x = C.input_variable((2, 3))
    names = "sigmoid tanh relu elu selu leaky_relu softplus softsign exp log sqrt abs floor ceil"
    names += " round reciprocal negate square sin cos softmax hardmax log_softmax zeros_like"
    return [
        *(getattr(C, name)(x) for name in names.split()),
        C.softmax(x, axis=0),
        C.hard_sigmoid(x, 0.7, 0.4),
        C.param_relu(weight(3), x),
        C.clip(x, -0.2, 0.3),
        C.element_min(x, x[0]) / (C.element_max(x, 0.1) + C.not_equal(x, x[1])),
        C.pow(C.abs(x), 1.5) + C.log_add_exp(x, x[:, 0]) + C.less_equal(x, 0),
    ]


@model
def corners():
    """Bounds that cross, ids between -1 and 0, and an input that is also an output."""
    x, low = steps(4), steps(4, "low")
    return [C.clip(x, low, weight(4)), C.one_hot(x * 2, 2), low]


@model
def shapes():
    x = steps((2, 3, 4))
    return [
        C.transpose(x, (2, 0, 1)),
        C.reshape(x, (-1, 6), 1),
        C.squeeze(C.expand_dims(x, 1)),
        C.squeeze(x[:1, :1], 1),
        C.flatten(x, 2),
        C.slice(x, [0, 2], [1, -3], [2, 0]),
        x[:, ::2, 1:],
        C.slice(x, 2, 1, 4, -2),
        C.splice(x, weight(3, 1), x[:, :, :2]),
        C.splice(x, x * 2, axis=C.Axis.new_leading_axis()),
        *(C.pad(x, [(0, 0), (1, 2), (2, 0)], mode, 0.5) for mode in range(3)),
        C.reduce_max(x, [0, 2], keepdims=False),
        C.reduce_mean(x) + C.reduce_prod(x, 0) + C.reduce_log_sum_exp(x, 1) + C.reduce_l2(x, -1),
        C.argmax(x, 1),
        C.argmin(x),
        *C.top_k(x, 2).outputs,
    ]


@model
def sequence_functions():
    x = steps(3)
    return [
        S.first(x),
        S.slice(x, 2, -1),
        S.slice(x, -2, 0),
        S.slice(x, 2, 3),
        S.reduce_sum(x) + S.reduce_max(x),
        S.softmax(x),
        S.broadcast_as(S.last(x), x) + S.is_first(x),
        L.Delay(2, initial_state=0.5)(x),
        S.future_value(x, weight(3), 3),
        S.scatter(S.last(x), S.is_first(x)),
        *S.unpack(x, 0).outputs,
        *L.PastValueWindow(2, axis=-2)(x).outputs,
    ]


@model
def masked():
    x, lengths = C.input_variable((STEPS, 3), name="x"), C.input_variable((), name="lengths")
    short = C.to_sequence(x, lengths)
    encoded = both_ways(lambda: L.LSTM(2), short)
    picked = S.gather(short, C.greater(short[0] + S.is_last(short) * 9, 0))
    return [
        encoded,
        S.last(encoded),
        S.reduce_max(encoded),
        S.future_value(short),
        L.Recurrence(C.plus, go_backwards=True)(short),
        L.Fold(L.GRU(2))(picked),
        picked,
        *S.unpack(short, -1).outputs,
        C.to_sequence_like(x * 2, short),
        L.SequentialConvolution(3, 2, pad=True, strides=2)(short),
    ]


@model
def text_convolutions():
    x = steps(3)
    return [
        L.Convolution(3, 2, sequential=True)(x),
        L.Convolution(4, 2, sequential=True, pad=True, activation=C.relu)(x),
        L.Convolution((3, 2), 2, sequential=True, reduction_rank=0)(x),
        L.SequentialConvolution(2, 2)(x),
        L.SequentialConvolution(5, 2, pad=True, strides=3)(x),
        L.SequentialConvolution((3, 2), 2, pad=True, reduction_rank=0)(x),
    ]


@model
def convolutions():
    x, volume = C.input_variable((2, 9, 8), name="x"), C.input_variable((2, 4, 5, 3), name="volume")
    return [
        L.Convolution1D(4, 2, pad=True, strides=3)(C.reshape(x, (8, 18))),
        L.Convolution2D((2, 3), 3, strides=(2, 1))(x),
        L.Convolution2D((1, 4), 3, pad=True, strides=(3, 2))(x),
        L.Convolution2D(3, 2, pad=(True, False))(x),
        L.Convolution((3, 3), reduction_rank=0, pad=True)(C.reshape(x[0], (9, 8))),
        C.convolution(weight(4, 1, 3, 3), x, auto_padding=[False, True, True], groups=2),
        L.Convolution3D(2, 3, pad=True)(volume),
        L.ConvolutionTranspose2D(3, 2, strides=2)(x),
        L.ConvolutionTranspose2D((3, 4), 3, pad=True, strides=2, output_shape=(18, 15))(x),
    ]


@model
def paddings():
    """Named by the padding that torch.nn has for them."""
    x = C.input_variable((2, 10, 9), name="x")
    return [
        L.Convolution2D((3, 5), 2, pad=True, strides=2, name="even")(x),
        L.Convolution2D((2, 4), 2, pad=True, name="same")(x),
        L.ConvolutionTranspose2D(3, 2, pad=True, strides=2, name="transposed")(x),
        L.Convolution2D(3, 2, pad=True, strides=3, name="shifted")(x),
        L.Convolution2D(2, 2, pad=True, strides=2, name="uneven")(x),
    ]


@model
def rounding():
    return C.cast(C.cast(C.input_variable(4) * 1000, np.float16), np.float32)


@model
def poolings():
    x, volume = steps((2, 9, 8)), C.input_variable((2, 4, 5, 3), name="volume")
    return [
        L.MaxPooling((2, 2), 2)(x),
        L.MaxPooling((2, 4), (4, 3), pad=True)(x),
        L.AveragePooling((3, 2), 2, pad=True)(x),
        L.AveragePooling((2, 4), (4, 3), pad=True)(x),
        L.AveragePooling((3,), 2)(x),
        C.pooling(x, C.AVG_POOLING, (3, 3), (2, 2), [True], include_pad=True),
        C.pooling(x, C.MAX_POOLING, (2, 3), (2, 2), ceil_out_dim=True),
        L.GlobalMaxPooling()(x),
        L.GlobalAveragePooling()(volume),
        L.MaxPooling((2, 2, 2), 2)(volume),
    ]


@model
def text_line():
    """As in OCR: the free width of an image becomes time."""
    x = C.input_variable((1, 4, C.FreeDimension), name="x")
    y = L.MaxPooling((2, 3), (2, 3), pad=True)(L.Convolution2D(3, 2, pad=True)(x))
    columns = C.to_sequence(C.transpose(y, (2, 0, 1)))
    return L.Dense(3)(both_ways(lambda: L.LSTM(2), C.reshape(columns, 4)))


@model
def dilated():
    """CNTK has no CPU kernel for it, so the same kernel with zeros in between is evaluated."""
    x, kernel = C.input_variable((2, 9, 8)), random.uniform(-1, 1, (3, 2, 3, 2)).astype("f")
    spread = np.zeros((3, 2, 5, 4), "f")
    spread[:, :, ::2, ::3] = kernel
    settings = {"strides": (2, 1, 2), "auto_padding": [False, True, True]}
    saved = C.convolution(C.constant(kernel), x, dilation=(1, 2, 3), **settings)
    return saved, C.convolution(C.constant(spread), x, **settings)
