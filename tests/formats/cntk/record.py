"""Makes tests/data/cntk/recorded. Run it in CNTK 2.7, whose Python is 3.6:

    python tests/formats/cntk/record.py tests/data/cntk/recorded [NAME...]

Each model is saved, loaded again and evaluated on the CPU. NAME.npz holds its inputs x0, x1... in
the order of `arguments` and its outputs y0, y1..., batch-major and padded with zeros. Where a
model cannot run on a CPU, its function returns it with a twin that is evaluated in its place.
"""

import pathlib
import sys
import tempfile
import zlib

import cntk as C
import numpy as np
import scipy.sparse
from cntk import layers as L
from cntk import sequence as S

BATCH, STEPS = 3, 7
MODELS = {}
random = np.random.RandomState(0)


def model(function):
    MODELS[function.__name__] = function
    return function


def steps(shape=5, name="x", **options):
    return S.input_variable(shape, name=name, **options)


def weight(*shape):
    return C.parameter(init=random.uniform(-0.5, 0.5, shape).astype("f"))


def both_ways(cell, x, **options):
    return C.splice(*[L.Recurrence(cell(), go_backwards=back, **options)(x) for back in (0, 1)])


@model
def stabilised():
    with C.default_options(enable_self_stabilization=True):
        y = L.Recurrence(L.LSTM(3, cell_shape=4), name="projected")(steps())
        return both_ways(lambda: L.LSTM(2), y)


@model
def stabilised_lstm():
    return L.Recurrence(L.LSTM(3, enable_self_stabilization=True, name="encoder"))(steps())


@model
def variants():
    x = steps()
    cells = [
        L.LSTM(3, activation=C.relu, name="relu"),
        L.LSTM(3, activation=C.sigmoid, use_peepholes=True, name="peepholes"),
        L.GRU(4, activation=C.softplus, name="softplus"),
        L.RNNStep(2, name="sigmoid"),
    ]
    return [L.Recurrence(cell, go_backwards=cell.name == "softplus")(x) for cell in cells]


@model
def per_gate_cell():
    """An LSTM as C# programs build it: no Block, and a matrix for each gate."""
    x, h, c = steps(), C.placeholder(3), C.placeholder(3)
    dh, dc = S.past_value(h), S.past_value(c)
    i, f, o, g = (
        C.times(dh, weight(3, 3)) + (C.times(x, weight(5, 3)) + weight(3)) for _ in "ifog"
    )
    new_c = C.tanh(g) * C.sigmoid(i) + dc * C.sigmoid(f + 1)
    new_h = C.tanh(new_c) * C.sigmoid(o)
    return new_h.replace_placeholders({h: new_h.output, c: new_c.output})


@model
def fused_cells():
    """One matrix for x and h together. In both GRUs, z admits the candidate."""
    x = steps(3)

    def affine(*parts, gates=1):
        return C.times(C.splice(*parts), weight(5, 2 * gates)) + weight(2 * gates)

    def lstm(h, c):
        s = affine(x, h, gates=4)
        c = C.sigmoid(s[0:2]) * c + C.sigmoid(s[2:4]) * C.tanh(s[4:6])
        return C.sigmoid(s[6:8]) * C.tanh(c), c

    def gru(h):
        z, r = (C.sigmoid(affine(h, x)) for _ in "zr")
        return [(1 - z) * h + z * C.tanh(affine(x, r * h))]

    def short_gru(h):
        z, r = (C.sigmoid(affine(x, h)) for _ in "zr")
        return [h + z * (C.tanh(affine(h * r, x)) - h)]

    def loop(step, count):
        states = [C.placeholder(2) for _ in range(count)]
        new = step(*map(S.past_value, states))
        return new[0].replace_placeholders({old: new[i].output for i, old in enumerate(states)})

    return [loop(lstm, 2), loop(gru, 1), loop(short_gru, 1)]


@model
def rows():
    """A step holds a matrix, and a cell takes each of its rows by itself."""
    x = steps((2, 5))
    picked = S.gather(x, C.greater(x[0, 0] + S.is_last(x) * 9, 0))
    return [
        both_ways(lambda: L.RNNStep(3), picked),
        L.Fold(L.LSTM(3), initial_state=(weight(2, 3), 0.2))(x),
    ]


@model
def false_lstm():
    """A Block with an LSTM's name, parameters and shapes, but without its output tanh."""
    w, r, b = (C.parameter(s, name=n) for s, n in (((5, 12), "W"), ((3, 12), "H"), (12, "b")))

    @C.BlockFunction("LSTM", "encoder")
    def step(dh, dc, x):
        s = b + C.times(x, w) + C.times(dh, r)
        c = C.sigmoid(s[6:9]) * dc + C.sigmoid(s[0:3]) * C.tanh(s[3:6])
        return C.sigmoid(s[9:12]) * c, c

    return L.Recurrence(step)(steps())


@model
def other_loops():
    x = steps()
    return [
        L.Recurrence(L.GRU(3, enable_self_stabilization=True), go_backwards=True)(x),
        L.Recurrence(L.RNNStep(3, cell_shape=4, activation=C.tanh))(x),
        L.Recurrence(C.plus)(x),
        L.Fold(C.element_max, initial_state=-9)(x),
    ]


@model
def states():
    x, start = steps(), C.input_variable(3, name="start")
    h, c = L.Fold(L.LSTM(3, name="encoder"), return_full_state=True)(x).outputs
    other = steps(2, "other", sequence_axis=C.Axis("other"))
    return [
        L.RecurrenceFrom(L.LSTM(3, name="decoder"))(h, c, other),
        L.RecurrenceFrom(L.GRU(3, name="given"), go_backwards=True)(start, x),
        L.Recurrence(L.LSTM(3, name="learned"), initial_state=(weight(3), 0.1))(x),
        c,
    ]


@model
def cell_sequence():
    return L.Recurrence(L.LSTM(3, name="encoder"), return_full_state=True)(steps())


@model
def halves():
    x = steps()
    ahead, behind = (L.Recurrence(L.LSTM(3), go_backwards=back)(x) for back in (0, 1))
    return [C.splice(ahead, behind, name="both"), S.last(ahead) + S.first(behind), S.last(behind)]


@model
def shared_layers():
    layer = L.For(range(2), lambda: L.Recurrence(L.LSTM(3)))
    return C.cosine_distance(S.last(layer(steps())), S.last(layer(steps(name="second"))))


@model
def inside_blocks():
    x = steps(sequence_axis=C.Axis("own"))
    p = C.placeholder(x.shape, x.dynamic_axes)
    body = L.Dense(2, name="head")(both_ways(lambda: L.RNNStep(3, activation=C.tanh), C.tanh(p)))
    return C.as_block(body, [(p, x)], "Tagger", "tagger")


@model
def attention():
    encoded = both_ways(lambda: L.GRU(2), steps())
    attend, cell = L.AttentionModel(3), L.LSTM(4)
    other = steps(2, "other", sequence_axis=C.Axis("other"))

    @C.Function
    def decode(source, target):
        @C.Function
        def step(dh, dc, x):
            return cell(dh, dc, C.splice(x, attend(source, dh)))

        return L.Recurrence(step)(target)

    return decode(encoded, other)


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


def sample(variable):
    dynamic = (BATCH, STEPS - 2 * (variable.name == "other"))[: len(variable.dynamic_axes)]
    shape = dynamic + tuple(size if size > 0 else 12 for size in variable.shape)
    if variable.name == "lengths":
        return np.array([4, STEPS, 3], "f")
    if variable.name.startswith("ids"):
        return random.randint(6, size=shape).astype("f")
    return random.uniform(-1, 1, shape).astype("f")


def padded(rows):
    if not isinstance(rows, list):
        return rows
    result = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), "f")
    for target, row in zip(result, rows):  # noqa: B905
        target[: len(row)] = row
    return result


def record(name, folder):
    random.seed(zlib.crc32(name.encode()))
    made = MODELS[name]()
    made, twin = made if isinstance(made, tuple) else (made, None)
    made = C.combine(made) if isinstance(made, list) else made
    for variable in () if twin else (*made.parameters, *made.constants):
        if variable.is_parameter or variable.name in ("aggregate_mean", "aggregate_variance"):
            low = 0.5 if variable.name in ("aggregate_variance", "alpha") else -0.5
            variable.value = np.array(random.uniform(low, low + 1, variable.shape), "f")
    made.save(str(folder / (name + ".cntk")))
    loaded = twin or C.load_model(str(folder / (name + ".cntk")))
    feeds = [(variable, sample(variable)) for variable in loaded.arguments]
    data = {v: [scipy.sparse.csr_matrix(s) for s in x] if v.is_sparse else x for v, x in feeds}
    found = loaded.forward(data, loaded.outputs)[1]
    arrays = {f"x{index}": x for index, (_, x) in enumerate(feeds)}
    arrays.update({f"y{index}": padded(found[y]) for index, y in enumerate(loaded.outputs)})
    np.savez_compressed(str(folder / (name + ".npz")), **arrays)


def record_legacy(folder):
    """The v1 form of two of the models."""
    for name in ("tagger", "stacked"):
        loaded = C.load_model(str(folder / (name + ".cntk")))
        C.debugging.save_as_legacy_model(loaded, str(folder / (name + ".dnn")))


if __name__ == "__main__":
    for wanted in sys.argv[2:] or MODELS:
        record(wanted, pathlib.Path(sys.argv[1]))
    if not sys.argv[2:]:
        record_legacy(pathlib.Path(sys.argv[1]))
