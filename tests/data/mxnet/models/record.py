"""Writes the models in this folder. Run it here, with a Python that has MXNet 1.9.

Each NAME has a symbol, NAME-0000.params, and NAME.npz with the inputs ("0/data") and outputs
("0/y0") of one run for each set of input shapes.

The release_* models are not made here. MXNet 0.9.5 and 0.11.0 wrote them, and computed their
outputs with the unfused form of their FusedRNNCell.
"""

import json
import sys
import warnings
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet import sym as S
from mxnet.gluon import nn, rnn

warnings.simplefilter("ignore")
DICE = np.random.RandomState(0)
MODELS = []
model = MODELS.append


def values(name, shape):
    if "length" in name:
        return DICE.randint(1, 4, shape).astype("f4")
    if "ids" in name:
        return DICE.randint(-1, 9, shape).astype("f4")
    return (DICE.uniform(-0.6, 0.6, shape) + name.endswith(("_var", "_gamma"))).astype("f4")


def record(name, symbol, *runs, fixed=None, cells=None):
    weights, probes = dict(fixed or {}), {}
    for index, shapes in enumerate(runs):
        bound = symbol.simple_bind(mx.cpu(), grad_req="null", **shapes)
        for key, array in [*bound.arg_dict.items(), *bound.aux_dict.items()]:
            if key in shapes:
                array[:] = probes[f"{index}/{key}"] = values(key, array.shape)
            elif "label" not in key:
                array[:] = weights.setdefault(key, values(key, array.shape))
        for position, output in enumerate(bound.forward()):
            probes[f"{index}/y{position}"] = output.asnumpy()
    args, aux = (
        {key: mx.nd.array(weights[key]) for key in keys if key in weights}
        for keys in (bound.arg_dict, bound.aux_dict)
    )
    mx.rnn.save_rnn_checkpoint(cells or [], name, 0, symbol, args, aux)
    path = Path(f"{name}-symbol.json")
    path.write_text(json.dumps(json.loads(path.read_text()), separators=(",", ":")))
    np.savez_compressed(name, **probes)


def gluon_symbol(block, *shapes):
    """What `export` writes, for inputs of these names and shapes."""
    block.initialize()
    block(*(mx.nd.array(values(name, shape)) for name, shape in shapes))
    outputs = block(*(S.var(name) for name, _ in shapes))
    return S.Group(list(outputs)) if isinstance(outputs, (list, tuple)) else outputs


def sequential(*layers):
    block = nn.HybridSequential(prefix="")
    block.add(*layers)
    return block


@model
def activations():
    x = S.var("data", shape=(0, 0, 4))
    positive = S.abs(x) + 0.5
    heads = [
        S.Activation(x, act_type=k) for k in ("relu", "sigmoid", "tanh", "softrelu", "softsign")
    ]
    heads += [S.LeakyReLU(x, act_type=k) for k in ("leaky", "elu", "selu", "gelu")]
    heads += [S.LeakyReLU(S.swapaxes(x, 1, 2), act_type="prelu", name="prelu")]
    heads += [f(x) for f in (S.relu, S.exp, S.sin, S.cos, S.erf, S.sign, S.square, S.negative)]
    heads += [f(positive) for f in (S.log, S.log2, S.log10, S.log1p, S.sqrt, S.rsqrt, S.reciprocal)]
    heads += [
        S.floor(x * 5),
        S.ceil(x * 5),
        S.round(S.floor(x * 9) / 2),
        S.hard_sigmoid(x * 9),
        S.clip(x, -0.2, 0.3),
    ]
    heads += [S.softmax(x), S.softmax(x, axis=1, temperature=2), S.log_softmax(x), S.softmin(x)]
    heads += [S.SoftmaxActivation(x), S.SoftmaxOutput(x), S.SoftmaxActivation(x, mode="channel")]
    heads += [S.SoftmaxOutput(x, **{k: True}) for k in ("multi_output", "preserve_shape")]
    heads += [S.LogisticRegressionOutput(x), S.LinearRegressionOutput(x), S.Dropout(x, p=0.5)]
    heads += [1 - x, x / 3, 2 / positive, positive**2.5, S.maximum(x, 0.1), S.minimum(x, -x)]
    heads += [x > 0.1, x <= -x, x != 0, S.logical_not(x > 0), S.where(x > 0, x, positive)]
    heads += [S.add_n(x, x, positive), S.cast(x * 9, "int32"), S.contrib.div_sqrt_dim(x)]
    heads += [S.L2Normalization(x, mode=k) for k in ("instance", "channel", "spatial")]
    heads += [S.LayerNorm(x), S.BatchNorm(x, axis=2), S.BatchNorm(x, axis=2, fix_gamma=False)]
    record("activations", S.Group(heads), {"data": (2, 3, 4)}, {"data": (3, 1, 4)})


@model
def shapes():
    x = S.var("data", shape=(0, 0, 4))
    codes = [(0, -1), (-1, 4), (-3, -2), (0, 0, -4, 2, -1), (-4, -1, 1, -2), (-1,)]
    heads = [S.reshape(x, shape) for shape in codes] + [S.reshape(x, (-1, 0), reverse=True)]
    heads += [S.reshape_like(heads[1], x), S.flatten(x), S.transpose(x), S.swapaxes(x, 0, 1)]
    heads += [S.transpose(x, (2, 0, 1)), S.squeeze(S.expand_dims(x, -1), axis=3)]
    heads += [S.slice(x, (None, 1, -1), (None, None, 0), (1, 1, -2)), S.slice_axis(x, 1, -1, None)]
    heads += [S.slice_like(S.concat(x, x, dim=1), x, axes=(1,)), *S.split(x, 2, axis=2)]
    heads += [S.split(x, 4, axis=-1, squeeze_axis=True)[2], S.stack(x, -x, axis=2)]
    heads += [S.tile(x, (2, 1)), S.repeat(x, 2, axis=1), S.reverse(x, (0, 2)), S.ones_like(x)]
    row = S.mean(x, axis=1, keepdims=True)
    heads += [S.broadcast_sub(x, row), S.broadcast_like(row, x), S.broadcast_to(row, (0, 3, 0))]
    heads += [S.broadcast_axis(row, 1, 2), S.sum(x), S.max(x, axis=0, exclude=True)]
    heads += [S.min(x, axis=(0, 2)), S.prod(x, axis=2), S.norm(x, axis=1), S.argmax(x, axis=2)]
    heads += [S.pick(x, S.argmin(x, axis=2)), S.one_hot(S.argmax(x, axis=2) - 1, 3)]
    heads += [S.take(x, S.arange(-1, 6, 2), axis=2, mode=k) for k in ("clip", "wrap")]
    heads += [S.batch_dot(x, x, transpose_b=True), S.linalg.gemm2(x, x, True, False, 0.5)]
    heads += [S.dot(x, S.var("matrix", shape=(3, 4)), transpose_b=True), S.dot(x, S.transpose(x))]
    heads += [S.contrib.arange_like(x, axis=1), S.broadcast_mul(x, S.full((1, 1, 4), 3))]
    heads += [S.concat(S.max(x, axis=1), S.zeros((0, 2)), dim=1)]
    record("shapes", S.Group(heads), {"data": (2, 3, 4)}, {"data": (3, 2, 4)})


@model
def sequences():
    x, given = S.var("data"), {"sequence_length": S.var("length"), "use_sequence_length": True}
    y = mx.rnn.FusedRNNCell(3, mode="gru").unroll(1, x, layout="TNC", merge_outputs=True)[0]
    by_row = S.swapaxes(y, 0, 1)
    heads = [S.SequenceLast(y), S.SequenceReverse(y), S.SequenceMask(y, value=-2, **given)]
    heads += [S.SequenceLast(y, **given), S.SequenceReverse(y, **given)]
    heads += [S.SequenceLast(by_row, axis=1, **given), S.SequenceMask(by_row, axis=1, **given)]
    lengths = S.cast(S.broadcast_axis(S.expand_dims(given["sequence_length"], 1), 1, 3), "int32")
    heads += [S.softmax(by_row, lengths, axis=1, use_length=True)]
    runs = [{"data": (t, n, 2), "length": (n,)} for t, n in ((4, 3), (5, 2))]
    record("sequences", S.Group(heads), *runs)


@model
def windows():
    x = S.Convolution(S.var("data"), kernel=(3, 2), num_filter=4, pad=(1, 0), name="conv")
    line, cube = S.max(x, axis=3), S.expand_dims(x, 2)
    heads = [
        S.Convolution(line, kernel=(2,), num_filter=2, dilate=(2,), stride=(2,), num_group=2),
        S.Convolution(cube, kernel=(1, 2, 2), num_filter=1, no_bias=True),
        S.Deconvolution(x, kernel=(3, 3), num_filter=1, stride=(2, 2), pad=(1, 1), adj=(1, 0)),
        S.Pooling(line, kernel=(3,), stride=(2,)),
        S.Pooling(cube, kernel=(1, 2, 2), stride=(1, 2, 2), pool_type="avg"),
        S.Pooling(x, kernel=(3, 3), pad=(1, 1), pool_type="avg", count_include_pad=False),
        S.Pooling(x, kernel=(2, 2), stride=(2, 2), pooling_convention="full"),
        S.Pooling(x, kernel=(2, 2), pool_type="sum"),
        S.InstanceNorm(x),
        S.GroupNorm(x, num_groups=2),
        S.LRN(x, nsize=3, alpha=0.5),
        S.UpSampling(S.slice_axis(x, 1, 0, 1), scale=2, sample_type="nearest"),
    ]
    for kind in ("max", "avg"):
        heads += [S.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type=kind)]
        heads += [S.Pooling(x, global_pool=True, kernel=(1, 1), pool_type=kind)]
    widths = (0, 0, 0, 0, 1, 2, 0, 1)
    heads += [S.pad(S.slice_axis(x, 1, 0, 1), k, widths) for k in ("constant", "edge", "reflect")]
    record("windows", S.Group(heads), {"data": (1, 2, 5, 6)}, {"data": (2, 2, 4, 4)})


@model
def ocr():
    """A Gluon CRNN: convolution, pooling, batch norm, a bidirectional LSTM along the width."""
    net = sequential(
        nn.Conv2D(3, 3, padding=1, prefix="conv_"),
        nn.BatchNorm(prefix="norm_"),
        nn.PReLU(prefix="prelu_"),
        nn.MaxPool2D(2, ceil_mode=True),
        nn.HybridLambda(lambda F, x: x.transpose((0, 3, 1, 2)).reshape((0, 0, -1))),
        rnn.LSTM(4, bidirectional=True, layout="NTC", input_size=6, prefix="lstm_"),
        nn.Dropout(0.3),
        nn.LayerNorm(prefix="layer_norm_"),
        nn.Dense(5, flatten=False, prefix="head_"),
    )
    runs = {"data": (2, 1, 4, 9)}, {"data": (1, 1, 4, 6)}
    record("ocr", gluon_symbol(net, ("data", (2, 1, 4, 9))), *runs)


@model
def tagger():
    """A dense layer straight behind a batch-first GRU."""
    net = sequential(
        rnn.GRU(3, layout="NTC", input_size=2, prefix="gru_"),
        nn.Dense(4, flatten=False, prefix="head_"),
    )
    record("tagger", gluon_symbol(net, ("data", (2, 5, 2))), {"data": (2, 5, 2)})


@model
def speech():
    """A 1-D convolution, a GRU that runs backwards, and a CTC loss beside the softmax."""
    x = S.Convolution(S.var("data"), kernel=(3,), num_filter=4, stride=(2,), name="conv")
    x = S.transpose(S.BatchNorm(x, name="norm"), (2, 0, 1))
    cell = mx.rnn.FusedRNNCell(3, 2, "gru")
    y = S.SequenceReverse(cell.unroll(1, S.SequenceReverse(x), None, "TNC", True)[0])
    y = S.FullyConnected(y, num_hidden=5, flatten=False, name="head")
    loss = S.MakeLoss(S.ctc_loss(y, S.var("label", shape=(2, 1))))
    record("speech", S.Group([S.BlockGrad(S.softmax(y)), loss]), {"data": (2, 2, 9)})


@model
def states():
    """A Gluon language model that takes and gives its states, with a tied decoder."""

    class Net(gluon.HybridBlock):
        def __init__(self):
            super().__init__(prefix="")
            self.embed = nn.Embedding(7, 3, prefix="embed_")
            self.lstm = rnn.LSTM(5, 2, projection_size=3, input_size=3, prefix="lstm_")
            self.head = nn.Dense(7, in_units=3, flatten=False, params=self.embed.params)

        def hybrid_forward(self, F, ids, h, c):
            y, final = self.lstm(self.embed(ids), [h, c])
            return (self.head(y), *final)

    runs = [{"ids": (t, n), "h": (2, n, 3), "c": (2, n, 5)} for t, n in ((4, 2), (2, 3))]
    record("states", gluon_symbol(Net(), *runs[0].items()), *runs)


@model
def stored_state():
    """sym.RNN makes variables of its states, and Module saves them for one batch size."""
    y = S.RNN(S.var("data"), mode="lstm", state_size=3, num_layers=1, name="lstm")
    y = S.SoftmaxOutput(S.FullyConnected(S.SequenceLast(y), num_hidden=2), name="softmax")
    fixed = {"lstm_state": values("", (1, 1, 3)), "lstm_state_cell": 0}
    fixed = {key: np.broadcast_to(value, (1, 2, 3)).astype("f4") for key, value in fixed.items()}
    record("stored_state", y, {"data": (4, 2, 5)}, fixed=fixed)


@model
def encoder_decoder():
    encoder = mx.rnn.FusedRNNCell(3, get_next_state=True, prefix="encoder_")
    embedded = S.Embedding(S.var("ids"), input_dim=7, output_dim=4, name="embed")
    memory, final = encoder.unroll(1, embedded, merge_outputs=True)
    decoder = mx.rnn.FusedRNNCell(3, prefix="decoder_")
    y = decoder.unroll(1, S.var("target"), final, merge_outputs=True)[0]
    attended = S.batch_dot(S.softmax(S.batch_dot(y, memory, transpose_b=True)), memory)
    runs = [{"ids": (n, t), "target": (n, 2, 5)} for t, n in ((4, 2), (3, 3))]
    record("encoder_decoder", S.concat(y, attended, dim=2), *runs)


def unrolled(name, cell, layout="NTC", **options):
    y, final = cell.unroll(3, S.var("data"), layout=layout, merge_outputs=True)
    while any(isinstance(state, list) for state in final):
        final = [s for state in final for s in (state if isinstance(state, list) else [state])]
    shapes = [(n, 3, 2) if layout == "NTC" else (3, n, 2) for n in (2, 4)]
    record(name, S.Group([y, *final]), *({"data": shape} for shape in shapes), **options)


@model
def unfused_bilstm():
    cell = mx.rnn.FusedRNNCell(3, 2, bidirectional=True, dropout=0.2).unfuse()
    unrolled("unfused_bilstm", cell, "TNC", cells=cell)


@model
def mixed_cells():
    cell = mx.rnn.SequentialRNNCell()
    cell.add(mx.rnn.ZoneoutCell(mx.rnn.GRUCell(4, prefix="layer0_"), 0.2, 0.2))
    cell.add(mx.rnn.ResidualCell(mx.rnn.RNNCell(4, "relu", prefix="layer1_")))
    unrolled("mixed_cells", cell)


@model
def gluon_cells():
    cell = rnn.SequentialRNNCell()
    cell.add(rnn.BidirectionalCell(rnn.GRUCell(3, prefix="ahead_"), rnn.GRUCell(3, prefix="back_")))
    cell.add(gluon.contrib.rnn.LSTMPCell(4, 2, prefix="projected_"))
    cell.add(rnn.LSTMCell(3, activation="softsign", prefix="soft_"))
    unrolled("gluon_cells", cell)


@model
def valid_length():
    cell = rnn.BidirectionalCell(rnn.LSTMCell(3, prefix="l0_"), rnn.LSTMCell(3, prefix="r0_"))
    y, final = cell.unroll(3, S.var("data"), merge_outputs=True, valid_length=S.var("length"))
    record("valid_length", S.Group([y, *final]), {"data": (4, 3, 2), "length": (4,)})


def example_lstm(name, keep=lambda new, old: new):
    """As in MXNet's early examples: the candidate is the second gate, and states are inputs."""
    h, c, outputs = S.var("l0_init_h"), S.var("l0_init_c"), []
    i2h, h2h = ([S.var(f"l0_{k}_{t}") for t in ("weight", "bias")] for k in ("i2h", "h2h"))
    for x in S.split(S.var("data"), 3, axis=0, squeeze_axis=True):
        gates = S.FullyConnected(x, *i2h, num_hidden=12) + S.FullyConnected(h, *h2h, num_hidden=12)
        i, g, f, o = S.split(gates, 4)
        c = S.sigmoid(f) * c + S.sigmoid(i) * S.tanh(g)
        h = keep(S.sigmoid(o) * S.tanh(c), h)
        outputs.append(h)
    shapes = {"data": (3, 2, 4), "l0_init_h": (2, 3), "l0_init_c": (2, 3)}
    record(name, S.stack(*outputs), shapes)


@model
def hand_written():
    example_lstm("hand_written")
    example_lstm("leaky_state", lambda new, old: 0.7 * new + 0.3 * old)


@model
def input_feeding():
    cell = mx.rnn.LSTMCell(3)
    final, fed, outputs = cell.begin_state(), S.zeros((0, 3)), []
    for x in S.split(S.var("data"), 3, squeeze_axis=True):
        y, final = cell(S.concat(x, fed), final)
        fed = S.tanh(y)
        outputs.append(y)
    record("input_feeding", S.stack(*outputs), {"data": (2, 3, 4)}, {"data": (1, 3, 4)})


@model
def variational():
    """Dropout masks multiply the state, and Module saves zeros for it in one batch size."""
    cell = gluon.contrib.rnn.VariationalDropoutCell(rnn.GRUCell(3, prefix="gru_"), 0.2, 0.2, 0.2)
    y, _ = cell.unroll(3, S.var("data"), [S.var("begin")], merge_outputs=True)
    record("variational", y, {"data": (2, 3, 4)}, fixed={"begin": np.zeros((2, 3), "f4")})


@model
def summed_halves():
    steps = list(S.split(S.var("data"), 2, squeeze_axis=True))
    ahead = mx.rnn.RNNCell(3, prefix="ahead_").unroll(2, steps)[0]
    back = mx.rnn.RNNCell(3, prefix="back_").unroll(2, steps[::-1])[0]
    record("summed_halves", S.stack(ahead[0] + back[1], ahead[1] + back[0]), {"data": (2, 2, 4)})


@model
def ranges():
    """Counts and casts that depend on rounding, and ranges of integers."""
    x = S.var("data", shape=(0, 2))
    heads = [S.arange(0, 0.9, 0.3), S.arange(0, 2.1, 0.7), S.arange(1, 0.1, -0.3, repeat=2)]
    heads += [S.arange(0.9, 6, 1.5, dtype="int32"), S.relu(S.cast(x * 9, "int64"))]
    heads += [S.FullyConnected(x, num_hidden=1, name="dense")]
    heads += [(S.cast(S.cast(x, "float16"), "float32") - x) * 1000]
    record("ranges", S.Group(heads), {"data": (3, 2)})


@model
def reversals():
    """Each stack's input and output are reversed in another spelling; the last one's input only."""
    x = S.var("data")
    spellings = {
        "sliced": ("TNC", lambda v: S.slice(v, (None,), (None,), (-1,))),
        "flipped": ("NTC", lambda v: S.flip(v, 1)),
        "sequence": ("TNC", S.SequenceReverse),
    }
    heads = []
    for name, (layout, flip) in spellings.items():
        cell = mx.rnn.FusedRNNCell(2, mode="gru", prefix=f"{name}_")
        heads.append(flip(cell.unroll(1, flip(x), None, layout, True)[0]))
    cell = mx.rnn.FusedRNNCell(2, mode="gru", prefix="unrestored_")
    heads.append(cell.unroll(1, S.reverse(x, 0), None, "TNC", True)[0])
    record("reversals", S.Group(heads), {"data": (3, 2, 4)})


@model
def both_ways():
    """One cell reads the steps in both directions, and a decoder is tied to its input matrix."""
    steps, cell = list(S.split(S.var("data"), 3, axis=0, squeeze_axis=True)), mx.rnn.GRUCell(2)
    ahead, back = cell.unroll(3, steps)[0], cell.unroll(3, steps[::-1])[0]
    tied = S.FullyConnected(steps[0], cell.params.get("i2h_weight"), no_bias=True, num_hidden=6)
    heads = [S.stack(*ahead), S.stack(*back[::-1]), tied]
    record("both_ways", S.Group(heads), {"data": (3, 2, 4)})


@model
def residual():
    cell = rnn.ResidualCell(rnn.GRUCell(2, prefix="gru_"))
    y, _ = cell.unroll(3, S.var("data"), layout="TNC", merge_outputs=True)
    record("residual", y, {"data": (3, 2, 2)})


@model
def loops():
    """Cells inside `_foreach`, which has no ONNX form here. So they have a folder of their own."""
    for name, between in (("plain", lambda state: state), ("halved", lambda state: state / 2)):
        cell = rnn.RNNCell(3, "relu", prefix="rnn_")

        def step(x, states, cell=cell, between=between):
            y, (state,) = cell(x, states)
            return y, [between(state)]

        y, _ = S.contrib.foreach(step, S.var("data"), [S.zeros((2, 3))])
        record(f"loops/{name}", y, {"data": (4, 2, 5)})


@model
def saved_cells():
    """Gluon's save_parameters, which writes no symbol."""

    class Normalised(rnn.GRUCell):
        def __init__(self):
            super().__init__(3)
            self.norm = nn.LayerNorm()
            self.norm.reset = lambda: None  # a cell resets its children

        def hybrid_forward(self, F, x, states, **weights):
            return super().hybrid_forward(F, self.norm(x), states, **weights)

    cells = {
        "relu_lstm": rnn.LSTMCell(3, activation="relu"),
        "sigmoid_rnn": rnn.RNNCell(3, "sigmoid"),
        "zoneout": rnn.ZoneoutCell(rnn.GRUCell(3), 0.2, 0.2),
        "normalised": Normalised(),
    }
    for name, cell in cells.items():
        x = values("x", (4, 2, 3))
        cell.initialize(mx.init.Uniform(0.6))
        y, _ = cell.unroll(4, mx.nd.array(x), layout="TNC", merge_outputs=True)
        cell.save_parameters(f"saved_cells/{name}.params")
        np.savez_compressed(f"saved_cells/{name}", x=x, y=y.asnumpy())


@model
def parts():
    """The input's rank follows from its Reshape; that of the offset is the usual one."""
    x = S.reshape(S.var("data"), (-4, -1, 1, 0, 0))
    x = S.Convolution(x, kernel=(1, 1), num_filter=4, name="conv")
    heads = [*S.split_v2(x, 2, axis=1), *S.split_v2(x, (1, 2), axis=3), S.expm1(x), S.fix(x * 5)]
    heads += [*S.topk(x, axis=1, k=2, ret_typ="both"), S.topk(x, is_ascend=True)]
    heads += [S.contrib.AdaptiveAvgPooling2D(x, 1), S.FullyConnected(S.var("offset"), num_hidden=1)]
    record("parts", S.Group(heads), {"data": (2, 2, 3), "offset": (2, 3)})


@model
def arrays():
    """Every type and storage of an array. The .npz has their dense values."""
    dense = np.array([[0, 0, 0], [1, 0, 2], [0, 0, 0], [0, 3, 0]])
    found = {kind: mx.nd.array(dense, dtype=kind) for kind in ("f2", "f8", "u1", "i1", "i4", "i8")}
    found.update({kind: mx.nd.array(dense).tostype(kind) for kind in ("row_sparse", "csr")})
    found["empty"] = mx.nd.sparse.zeros("row_sparse", (2, 3))
    mx.nd.save("arrays.params", found)
    np.savez_compressed("arrays", **{key: value.asnumpy() for key, value in found.items()})
    with mx.np_shape():
        mx.nd.save("numpy_shapes.params", {"scalar": mx.nd.full((), 2.5)})


@model
def numpy_style():
    """A real `export`, of a block that uses MXNet's NumPy interface."""

    class Net(gluon.HybridBlock):
        def __init__(self):
            super().__init__(prefix="")
            self.embed = nn.Embedding(9, 3, prefix="embed_")
            self.gru = rnn.GRU(4, layout="NTC", input_size=3, prefix="gru_")
            self.head = nn.Dense(2, activation="relu", prefix="head_")

        def hybrid_forward(self, F, ids, h):
            y, (h,) = self.gru(self.embed(ids), [h])
            y = F.np.tanh(y * 2 - 1) * F.npx.sigmoid(y) + F.npx.relu(1 - y) / 3
            last = F.np.squeeze(F.np.transpose(h, (1, 0, 2)), 1)
            both = F.np.concatenate([y.mean(axis=1), y.sum(axis=1), y.max(axis=1), last], axis=1)
            return F.npx.softmax(self.head(both)), F.np.stack([y, y], axis=1).reshape((-1, 4))

    mx.npx.set_np()
    net, feeds = Net(), {"data0": np.abs(values("ids", (2, 5))), "data1": values("h", (1, 2, 4))}
    net.initialize()
    net(*map(mx.np.array, feeds.values()))
    for key, parameter in net.collect_params().items():
        parameter.set_data(mx.np.array(values(key, parameter.shape)))
    net.hybridize()
    outputs = net(*map(mx.np.array, feeds.values()))
    net.export("numpy_style")
    feeds.update({f"y{index}": y.asnumpy() for index, y in enumerate(outputs)})
    np.savez_compressed("numpy_style", **{f"0/{key}": value for key, value in feeds.items()})
    mx.npx.reset_np()


for make in MODELS:
    if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
        DICE.seed(len(make.__name__))
        make()
