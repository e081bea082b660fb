"""Run in CNTK 2.7: python tests/rnn/cells/record_cntk.py tests/data/cells

Hand-written cells. NAME.npz holds x and y, time-major.
"""

import sys

import cntk as C
import numpy as np


def weight(*shape):
    return C.parameter(init=np.random.uniform(-1, 1, shape).astype("f"))


def affine(x, h, gates=1):
    return C.times(x, weight(5, 3 * gates)) + C.times(h, weight(3, 3 * gates)) + weight(3 * gates)


def joint_gates_gru(x, h, c):
    """One sigmoid for both gates, as in TensorFlow's GRUCell."""
    gates = C.sigmoid(affine(x, h, 2))
    r, z = gates[0:3], gates[3:6]
    return h - z * (h - C.tanh(affine(x, r * h))), None


def one_peephole_lstm(x, h, c):
    """With Keras 3's hard sigmoid, and three biases in the forget gate."""

    def gate(total):
        return C.clip(total + 3, 0, 6) * (1 / 6)

    f = gate(affine(x, h) + weight(3) + 1 + weight(3) * c)
    c = f * c + gate(affine(x, h)) * C.tanh(affine(x, h))
    return gate(affine(x, h)) * C.tanh(c), c


np.random.seed(0)
for step in (joint_gates_gru, one_peephole_lstm):
    x, old = C.sequence.input_variable(5), [C.placeholder(3), C.placeholder(3)]
    new = step(x, *map(C.sequence.past_value, old))
    model = new[0].replace_placeholders({old[i]: s.output for i, s in enumerate(new) if s})
    data = np.random.uniform(-1, 1, (2, 4, 5)).astype("f")
    prefix = f"{sys.argv[1]}/cntk_{step.__name__}"
    model.save(prefix + ".cntk")
    np.savez(prefix, x=data.swapaxes(0, 1), y=np.array(model.eval({x: data})).swapaxes(0, 1))
