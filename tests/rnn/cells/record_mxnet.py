"""Run in MXNet 1.9.1: python tests/rnn/cells/record_mxnet.py tests/data/cells

Hand-written cells with names of their own. NAME.npz holds x and y, time-major.
"""

import sys

import mxnet as mx
import numpy as np

S = mx.sym
STEPS, BATCH, HIDDEN = 4, 2, 3
weights = {}


def stored(name, **options):
    return weights.setdefault(name, S.var(name, **options))


def dense(name, x, size=HIDDEN):
    return S.FullyConnected(x, stored(f"own_{name}"), stored(f"own_{name}b"), num_hidden=size)


def example_gru(x, h, c):
    """As in MXNet's examples: the reset gate comes first, and z admits the candidate."""
    z, r = S.split(dense("A", x, 2 * HIDDEN) + dense("B", h, 2 * HIDDEN), 2)
    n = S.tanh(dense("C", x) + dense("D", h * S.sigmoid(r)))
    return h + S.sigmoid(z) * (n - h), c


def per_gate_lstm(x, h, c):
    o, g, f, i = (dense(f"U{gate}", h) + dense(f"W{gate}", x) for gate in "ogfi")
    c = S.sigmoid(f + 1) * c + S.tanh(g) * S.sigmoid(i)
    return S.tanh(c) * S.sigmoid(o), c


def fused_lstm(x, h, c):
    """With hard sigmoids, peepholes, a clipped state and a projection."""

    def gate(total, state, name):
        peephole = stored(f"own_{name}", shape=(1, HIDDEN))
        return S.hard_sigmoid(total + S.broadcast_mul(state, peephole))

    g, i, o, f = S.split(dense("K", S.concat(h, x), 4 * HIDDEN), 4)
    c = S.clip(gate(f, c, "pf") * c + gate(i, c, "pi") * S.tanh(g), -0.25, 0.25)
    h = gate(o, c, "po") * S.tanh(c)
    return S.FullyConnected(h, stored("own_Q"), num_hidden=2, no_bias=True), c


def plain(x, h, c):
    return S.relu(dense("U", h) + dense("W", x)), c


def two_inputs(x, h, c):
    """A plain cell's arithmetic, but nothing is fed back."""
    return S.tanh(dense("U", S.exp(x)) + dense("W", x)), c


def record(step, state_size, inputs):
    weights.clear()
    h, c, outputs = S.zeros((BATCH, state_size)), S.zeros((BATCH, HIDDEN)), []
    for x in S.split(S.var("data", shape=(STEPS, BATCH, inputs)), STEPS, axis=0, squeeze_axis=1):
        h, c = step(x, h, c)
        outputs.append(h)
    symbol = S.stack(*outputs)
    shapes = zip(symbol.list_arguments(), symbol.infer_shape()[0])  # noqa: B905
    arrays = {name: mx.nd.array(np.random.uniform(-1, 1, shape)) for name, shape in shapes}
    (y,) = symbol.eval(**arrays)
    prefix = f"{sys.argv[1]}/mxnet_{step.__name__}"
    np.savez(prefix, x=arrays.pop("data").asnumpy(), y=y.asnumpy())
    mx.model.save_checkpoint(prefix, 0, symbol, arrays, {})


np.random.seed(0)
for cell in (example_gru, per_gate_lstm, plain, two_inputs):
    record(cell, HIDDEN, inputs=HIDDEN)  # so that no shape tells x from h
record(fused_lstm, 2, inputs=5)
