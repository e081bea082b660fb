"""Run by MXNet's own Python with FOLDER KIND FIRST_SEED COUNT: writes random small models.

KIND is `operator` or `cell`. Each model has a symbol, a .params file, and an .npz with its input
`x` and its output `y`. What MXNet itself rejects is left out.
"""

import os
import random
import sys
import warnings

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet import sym as S

warnings.simplefilter("ignore")
pick = random.choice
ACTIVATIONS = ["tanh", "relu", "sigmoid", "softsign", "softrelu"]


def some(**choices):
    """Each attribute is left out half of the time."""
    return {key: pick(values) for key, values in choices.items() if random.random() < 0.5}


def operator(x):
    """One operator on an input of the shape (2, 3, 4)."""
    axis, yes_no = list(range(-3, 3)), [True, False]
    axes = [*axis, None, (), (0, 2), (-1, 1)]
    types = ["float32", "float64", "int32", "int64"]
    numbers = [0, 1, -1, 2, 0.3, 0.9, -0.7, 2.5, 0.1]
    whole = S.cast(x * 7, pick(["int32", "int64"]))
    v = pick([x, x, whole])
    ids = S.floor(S.sum(x, axis=2) * 4)
    image = S.tile(S.expand_dims(x, 1), (1, 2, 2, 2))
    window = some(stride=[(1, 1), (2, 1), (2, 3)], pad=[(0, 0), (1, 1), (1, 0)])
    lengths = {"sequence_length": S.clip(S.arange(3), 1, 2), "use_sequence_length": True}
    bound = [None, None, 0, 1, 2, -1, -2]
    unary = "relu sigmoid tanh softsign exp abs sign floor ceil round fix trunc square negative"
    unary += " logical_not reciprocal erf expm1 ones_like"
    binary = "add sub mul div power maximum minimum equal greater lesser_equal logical_xor"
    scalar = "plus minus rminus mul div rdiv power rpower maximum minimum equal greater lesser"

    def named(names, prefix="", suffix="", module=S):
        return getattr(module, prefix + pick(names.split()) + suffix)

    makers = [
        lambda: S.arange(
            pick(numbers), pick([None, *numbers]), **some(step=numbers, repeat=[1, 2], dtype=types)
        ),
        lambda: S.arange(0, pick([0.9, 0.3, 0.6, 1.2, 2.1]), pick([0.3, 0.1, 0.2, 0.7])),
        lambda: S.contrib.arange_like(v, axis=pick(axis), **some(start=numbers, step=numbers)),
        lambda: named(unary)(v),
        lambda: named(binary, "broadcast_")(v, S.abs(S.max(v, axis=1, keepdims=True)) + 1),
        lambda: named(scalar, "_", "_scalar", S._internal)(v * 2 + 1, scalar=pick(numbers[1:])),
        lambda: pick([v * 0.5, v / 2, v + 0.5, v > 0.5, 1.5 - v, v**2, v * 2.0]),
        lambda: named("sum mean max min prod")(
            v, **some(axis=axes, keepdims=yes_no, exclude=yes_no)
        ),
        lambda: S.norm(v, **some(ord=[1, 2], axis=axes, keepdims=yes_no, out_dtype=types)),
        lambda: named("argmax argmin")(v, **some(axis=[*axis, None], keepdims=yes_no)),
        lambda: S.argmax_channel(pick([x, S.flatten(x)])),
        lambda: S.topk(
            x,
            **some(axis=axes[:7], k=[0, 1, 2], is_ascend=yes_no, dtype=types),
            **some(ret_typ=["value", "indices", "mask"]),
        ),
        lambda: named("softmax log_softmax softmin")(
            x, **some(axis=axis, temperature=[0.5, 2], dtype=types[:2])
        ),
        lambda: named("softmax log_softmax softmin")(
            data=x, length=S.cast(S.clip(ids, 0, 4), "int32"), use_length=True
        ),
        lambda: S.SoftmaxOutput(
            pick([x, image]), **some(multi_output=yes_no, preserve_shape=yes_no)
        ),
        lambda: S.SoftmaxActivation(pick([x, image]), **some(mode=["instance", "channel"])),
        lambda: S.Activation(x, act_type=pick(ACTIVATIONS)),
        lambda: S.LeakyReLU(
            x,
            **some(act_type=["leaky", "elu", "selu", "gelu", "rrelu", "prelu"], slope=numbers),
            **some(lower_bound=[0.1], upper_bound=[0.6]),
        ),
        lambda: S.hard_sigmoid(x * 5, **some(alpha=numbers, beta=numbers)),
        lambda: S.clip(v, pick(numbers), pick(numbers)),
        lambda: S.cast(x * 9, pick([*types, "int8", "bool"])),
        lambda: S.take(v, ids, **some(axis=axis, mode=["clip", "wrap", "raise"])),
        lambda: S.pick(v, ids, **some(axis=[-1, 2, None], keepdims=yes_no, mode=["clip", "wrap"])),
        lambda: S.one_hot(ids * 0.7, 3, **some(on_value=numbers, off_value=numbers, dtype=types)),
        lambda: S.Embedding(ids * 0.7, input_dim=3, output_dim=2),
        lambda: S.slice(
            v,
            *([pick(bound) for _ in range(2)] for _ in range(2)),
            **some(step=[(None, -1), (1, 2), (-1, -2)]),
        ),
        lambda: S.slice_axis(v, pick(axis), pick(bound[2:]), pick(bound)),
        lambda: S.slice_like(S.tile(x, (2, 2, 2)), x, **some(axes=[(), (0,), (-1, 1)])),
        lambda: S.split(v, pick([1, 2, 3]), **some(axis=axis, squeeze_axis=yes_no))[0],
        lambda: S.split_v2(v, pick([2, (1,), (1, 2)]), **some(axis=axis, squeeze_axis=yes_no))[1],
        lambda: S.reshape(
            v, [pick([0, 0, -1, -2, -3, -4, 1, 2]) for _ in range(pick([2, 3, 4]))], pick(yes_no)
        ),
        lambda: S.reshape_like(x, S.flatten(x), **some(lhs_begin=[1, -2], rhs_begin=[1, -1])),
        lambda: S.transpose(v, **some(axes=[(), (2, 0, 1), (1, 0, 2)])),
        lambda: S.swapaxes(v, **some(dim1=axis, dim2=axis)),
        lambda: S.squeeze(S.max(v, axis=(0, 2), keepdims=True), **some(axis=axes)),
        lambda: S.expand_dims(v, pick([*axis, 3, -4])),
        lambda: S.reverse(v, pick([*axis, (0, 2), (-1, 1)])),
        lambda: S.tile(v, pick([(2,), (2, 1), (2, 1, 1, 2)])),
        lambda: S.repeat(v, pick([1, 2]), **some(axis=[*axis, None])),
        lambda: S.stack(v, -v, **some(axis=[*axis, 3, -4])),
        lambda: S.concat(v, -v, **some(dim=axis)),
        lambda: S.where(pick([x > 0, S.sum(x, axis=(1, 2)) > 0, x]), v, -v),
        lambda: S.full((2, 3), pick(numbers), **some(dtype=types)),
        lambda: S.broadcast_axis(S.max(v, axis=1, keepdims=True), pick([1, -2]), 2),
        lambda: named("dot batch_dot")(
            S.slice_axis(x, 2, 0, pick([2, 3])),
            S.slice_axis(x, 2, 0, pick([2, 3])),
            **some(transpose_a=yes_no, transpose_b=yes_no),
        ),
        lambda: named("SequenceLast SequenceReverse SequenceMask")(x, **pick([{}, lengths])),
        lambda: S.FullyConnected(x, num_hidden=2, **some(no_bias=yes_no, flatten=yes_no)),
        lambda: S.BatchNorm(x, **some(axis=axis, eps=[0.5], fix_gamma=yes_no)),
        lambda: S.LayerNorm(x, **some(axis=axis, eps=[0.5])),
        lambda: S.InstanceNorm(pick([x, image]), **some(eps=[0.5])),
        lambda: S.GroupNorm(image, **some(num_groups=[1, 2], eps=[0.5])),
        lambda: S.L2Normalization(image, **some(mode=["channel", "spatial"], eps=[0.5])),
        lambda: S.LRN(image, nsize=pick([1, 3]), **some(alpha=[0.5], beta=[0.4], knorm=[1])),
        lambda: S.pad(
            image,
            pick(["constant", "edge", "reflect"]),
            (0, 0, 0, 0, 1, 2, 0, 1),
            **some(constant_value=numbers),
        ),
        lambda: S.Convolution(
            image, kernel=(2, 3), num_filter=2, **window, **some(dilate=[(2, 1)], num_group=[2])
        ),
        lambda: S.Deconvolution(
            image, kernel=(3, 3), num_filter=2, **window, **some(adj=[(1, 0)], no_bias=yes_no)
        ),
        *[
            lambda: S.Pooling(
                image,
                kernel=pick([(2, 2), (3, 3)]),
                **window,
                **some(pool_type=["max", "avg", "avg", "sum"], count_include_pad=yes_no),
                **some(pooling_convention=["valid", "full", "full"], global_pool=[False, True]),
            )
        ]
        * 3,
        lambda: S.Pooling(x, kernel=(pick([2, 3]),), stride=(2,), pooling_convention="same"),
    ]
    return pick(makers)()


def reversal(x, axis):
    """In one of its spellings."""
    whole, steps = (None,) * (axis + 1), (1,) * axis + (-1,)
    by_sequence = S.swapaxes(S.SequenceReverse(S.swapaxes(x, 0, axis)), 0, axis)
    return pick([S.reverse(x, axis), S.slice(x, whole, whole, steps), by_sequence])


def wrapped_cell(rnn):
    """Of `mx.rnn` or of Gluon, with 4 inputs and 4 outputs."""
    options = {"prefix": f"cell{random.randrange(10**6)}_"}
    is_gluon = rnn is gluon.rnn
    lstm_options = (
        some(activation=ACTIVATIONS, recurrent_activation=ACTIVATIONS) if is_gluon else {}
    )
    cells = [
        rnn.LSTMCell(4, **options, **lstm_options),
        rnn.GRUCell(4, **options),
        rnn.RNNCell(4, **options, **some(activation=ACTIVATIONS)),
    ]
    if is_gluon:
        cells.append(gluon.contrib.rnn.LSTMPCell(5, 4, **options))
    wrappers = [rnn.ResidualCell, lambda cell: rnn.ZoneoutCell(cell, 0.3, pick([0, 0.3]))]
    if is_gluon:
        wrappers.append(lambda cell: gluon.contrib.rnn.VariationalDropoutCell(cell, 0.2, 0.2, 0.2))
    return pick(wrappers)(pick(cells)) if random.random() < 0.3 else pick(cells)


def cell(x):
    """Cells, wrappers, fused layers and loops, with or without reversals around them."""
    layout, rnn = pick(["TNC", "NTC"]), pick([mx.rnn, gluon.rnn])
    axis = layout.index("T")
    steps = (2, 3)[axis]
    before, after = pick([(0, 0), (0, 0), (1, 1), (1, 1), (1, 0), (0, 1)])

    def unrolled(block, data):
        block.reset()
        return block.unroll(steps, data, layout=layout, merge_outputs=True)[0]

    x = reversal(x, axis) if before else x
    form = pick(["one", "one", "stacked", "two ways", "shared", "fused", "fused", "loop"])
    block = wrapped_cell(gluon.rnn if form == "loop" else rnn)
    if form == "stacked":
        first, block = block, rnn.SequentialRNNCell()
        block.add(first)
        block.add(wrapped_cell(rnn))
    elif form == "two ways":
        block = rnn.BidirectionalCell(block, wrapped_cell(rnn))
    elif form == "fused":
        mode = pick(["lstm", "gru", "rnn_tanh", "rnn_relu"])
        block = mx.rnn.FusedRNNCell(3, pick([1, 2]), mode, pick([False, False, True]))
        block = block.unfuse() if random.random() < 0.3 else block
    if form == "loop":
        x = S.swapaxes(x, 0, axis)
        states = block.begin_state((3, 2)[axis], func=S.zeros)
        y = S.swapaxes(S.contrib.foreach(block, x, states)[0], 0, axis)
    else:
        y = unrolled(block, x)
    if form == "shared":
        y = pick([unrolled(block, y), y + reversal(unrolled(block, reversal(x, axis)), axis)])
    return reversal(y, axis) if after else y


def record(prefix, symbol):
    shapes = {"data": (2, 3, 4)} if "data" in symbol.list_arguments() else {}
    bound = symbol.simple_bind(mx.cpu(), grad_req="null", **shapes)
    for name, array in [*bound.arg_dict.items(), *bound.aux_dict.items()]:
        array[:] = np.random.uniform(-0.8, 0.8, array.shape) + name.endswith("_var")
    y = bound.forward()[0].asnumpy()
    if y.size and np.isfinite(y).all():
        arrays = dict(bound.arg_dict)
        x = arrays.pop("data", mx.nd.zeros(1)).asnumpy()
        mx.model.save_checkpoint(prefix, 0, symbol, arrays, bound.aux_dict)
        np.savez(prefix, x=x, y=y)


if __name__ == "__main__":
    folder, kind, first_seed, count = sys.argv[1:]
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        if os.fork() == 0:  # some attributes crash MXNet
            random.seed(seed)
            np.random.seed(seed)
            try:
                make = {"operator": operator, "cell": cell}[kind]
                record(f"{folder}/{kind}{seed}", make(S.var("data")))
            finally:
                os._exit(0)
        os.wait()
