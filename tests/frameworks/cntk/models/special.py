"""Graphs that need special care: OptimizedRNNStack, no inputs, a trainer's, no ONNX form."""

import tempfile

import cntk as C
import numpy as np
from cntk import layers as L
from cntk import sequence as S

from .parts import model, random, steps, weight


def optimized(x, size, make_weights, name="encoder"):
    """A bidirectional OptimizedRNNStack of 3 units, and CNTK's own conversion of it."""
    values = random.uniform(-0.5, 0.5, (8 * (size + 5), 3)).astype("f")
    return [
        C.optimized_rnnstack(x, make_weights(values), 3, 1, True, name=name),
        C.misc.convert_optimized_rnnstack(
            C.optimized_rnnstack(x, C.parameter(init=values), 3, 1, True)
        ),
    ]


@model
def computed_weights():
    def spliced(values):
        halves = (C.constant(half * 4) for half in np.split(values.ravel(), 2))
        return C.reshape(C.splice(*halves), values.shape) * 0.25

    return tuple(optimized(steps(), 5, spliced))


@model
def weights_as_argument():
    x = steps(sequence_axis=C.Axis("own"))
    stack, plain = optimized(x, 5, C.constant)
    inner_x, inner_weights = C.placeholder(x.shape, x.dynamic_axes), C.placeholder((80, 3), [])
    body = C.optimized_rnnstack(inner_x, inner_weights, 3, 1, True)
    arguments = [(inner_x, x), (inner_weights, stack.constants[0])]
    return C.as_block(body, arguments, "Encoder", "encoder"), plain


@model
def used_twice():
    """Its output has two users, so the file holds a placeholder for it. Its input is sparse."""
    pair = optimized(steps(is_sparse=True), 5, C.constant)
    return tuple(C.combine([S.last(y * y), C.tanh(y)]) for y in pair)


@model
def stacked():
    """Two nodes of one name and size, of which the second takes the output of the first."""
    x, values = steps(3), random.uniform(-0.5, 0.5, (2, 8, 3)).astype("f")
    for flat in values:
        x = C.optimized_rnnstack(
            x, C.parameter(init=flat), 3, 1, recurrent_op="rnnReLU", name="rnn"
        )
    return x, C.misc.convert_optimized_rnnstack(x)


@model
def unbound():
    values = random.uniform(-0.5, 0.5, (80, 3)).astype("f")
    saved, twin = (
        C.optimized_rnnstack(C.tanh(x), C.parameter(init=values), 3, 1, True, name="encoder")
        for x in (C.placeholder(name="x"), steps())
    )
    return saved, C.misc.convert_optimized_rnnstack(twin)


@model
def unapplied():
    """Saved without its input, so CNTK has not yet worked out its shapes and axes."""
    layers = L.Sequential(
        [
            lambda x: x - 0.5,
            L.Convolution2D(2, 3, pad=True, strides=2),
            L.Dense(3),
            L.Fold(L.RNNStep(2)),
            lambda x: C.splice(x, -x, axis=C.Axis.new_leading_axis()),
        ]
    )
    return layers, layers(steps((2, 5, 4)))


@model
def ctc_checkpoint():
    """A trainer lists the model's output, then each criterion with its first operand."""
    labels, (y, twin) = steps(6, "labels"), optimized(steps(), 5, lambda v: C.parameter(init=v))
    criteria = C.forward_backward(C.labels_to_graph(labels), y, 5), C.edit_distance_error(y, labels)
    with tempfile.TemporaryDirectory() as folder:
        C.Trainer(y, criteria, [C.sgd(y.parameters, 0.1)]).save_checkpoint(folder + "/model")
        return C.load_model(folder + "/model"), twin


@model
def unsupported():
    x = C.input_variable((1, 4, 4))
    y = L.MaxUnpooling((2, 2), 2, name="unpool")(L.MaxPooling((2, 2), 2)(x), x)
    return C.crop_manual(y, y[:, :2, :2], 1, 1, name="crop")


@model
def outside_domains():
    """Where NumPy gives NaN or infinity, on the input and on a cell's weights."""
    x, edges = steps(), C.constant(np.array([-1, 0, 4], "f"))
    bias = C.sqrt(edges) + C.reciprocal(edges) + C.log(edges) * 0.01
    w, r = weight(5, 3), weight(3, 3)
    y = L.Recurrence(lambda h, x: C.tanh(C.times(x, w) + C.times(h, r) + bias))(x)
    whole = C.round(x * 2)
    return [y, C.pow(whole, -2), C.pow(whole, C.constant(np.arange(-2, 3, dtype="f")))]


@model
def scalars():
    y = C.reshape(C.input_variable(1), ())
    return [C.transpose(y, []), L.GlobalMaxPooling()(y)]


@model
def partly_frozen():
    """A frozen backward direction, and a frozen layer below one of the same size that trains."""

    def layer(x, frozen, **options):
        y = L.Recurrence(L.LSTM(2), **options)(x)
        values = (random.uniform(-0.5, 0.5, p.shape).astype("f") for p in y.parameters)
        constants = dict(zip(y.parameters, map(C.constant, values)))  # noqa: B905
        return y.clone("share", {**constants, y.arguments[0]: y.arguments[0]}) if frozen else y

    x = steps()
    both = C.splice(layer(x, False), layer(x, True, go_backwards=True), name="both")
    return [both, C.alias(layer(layer(x, True), False), name="deep")]


@model
def beside_unknown_loop():
    w = weight(6)
    decay = L.Recurrence(lambda h, x: h * w + x)
    return tuple(decay(y) for y in optimized(steps(), 5, C.constant))


@model
def computed_layers():
    """Operations whose weights are results, so that the reader makes no layer of them."""
    x, ids = C.input_variable((2, 5, 6)), C.input_variable(2, name="ids")
    kernel, table = C.tanh(weight(2, 2, 2, 3)), weight(6, 3)
    statistics = [C.exp(weight(2)), weight(2), C.constant(0.1, 2), C.constant(0.7, 2)]
    return [
        C.convolution(kernel, x, strides=(2, 1, 2), auto_padding=[False, True, False]),
        C.convolution_transpose(kernel, x, strides=(2, 2, 1), auto_padding=[False]),
        C.batch_normalization(x, *statistics, spatial=True, running_count=C.constant(1)),
        C.times(C.one_hot(ids, 6), table) + C.gather(table, ids) + C.gather(C.tanh(table), ids),
    ]


@model
def even_groups():
    """With this stride no padding is needed, so CNTK keeps the groups apart."""
    x = C.input_variable((4, 6, 6))
    return C.convolution(weight(4, 2, 2, 2), x, 2, auto_padding=[False, True, True], groups=2)
