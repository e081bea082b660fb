"""Operations on tensors for random models. Each takes and gives (batch, time, features)."""

import numpy as np
import tensorflow as tf


def _ramp(x):
    return np.arange(1, x.shape[-1] + 1, dtype="float32") / 2


_OPERATORS = {
    "scale": lambda x: x * 2 - 0.5,
    "from_one": lambda x: 1 - x,
    "ratio": lambda x: -x / (x * x + 1),
    "times_array": lambda x: x * _ramp(x),
    "power": lambda x: abs(x) ** 2,
    "reverse": lambda x: x[:, ::-1],
    "features": lambda x: x[..., :2],
    "steps": lambda x: x[:, 1:],
    "last": lambda x: x + x[:, -1][:, None],
}


def _keras_3(ops):
    return {
        "tanh": ops.tanh,
        "leaky_relu": lambda x: ops.leaky_relu(x, 0.1),
        "gelu": ops.gelu,
        "clip": lambda x: ops.clip(x, -0.2, 0.4),
        "softmax": lambda x: ops.softmax(x, axis=1),
        "softmax_of_all": lambda x: ops.softmax(x, axis=None),
        "log_softmax": ops.log_softmax,
        "normalize": ops.normalize,
        "centre": lambda x: x - ops.mean(x, axis=1, keepdims=True),
        "concatenate": lambda x: ops.concatenate([x, ops.sigmoid(x)], axis=-1),
        "stack": lambda x: ops.sum(ops.stack([x, x * x], axis=1), axis=1),
        "stack_of_one": lambda x: ops.stack([x], axis=1)[:, 0],
        "flip": lambda x: ops.flip(x, 1),
        "gram": lambda x: ops.matmul(ops.transpose(x, (0, 2, 1)), x),
        "squeeze": lambda x: ops.squeeze(ops.expand_dims(x, 2), 2),
        "where": lambda x: ops.where(x > 0.1, x, x * 0.5),
        "maximum": lambda x: ops.maximum(x, 0.1),
    }


_KERAS_2 = {
    "tanh": tf.tanh,
    "leaky_relu": lambda x: tf.nn.leaky_relu(x, 0.1),
    "gelu": tf.nn.gelu,
    "clip": lambda x: tf.clip_by_value(x, -0.2, 0.4),
    "softmax": lambda x: tf.nn.softmax(x, axis=1),
    "softmax_of_last": lambda x: tf.nn.softmax(x, axis=None),
    "log_softmax": tf.nn.log_softmax,
    "normalize": lambda x: tf.math.l2_normalize(x, -1),
    "centre": lambda x: x - tf.reduce_mean(x, axis=1, keepdims=True),
    "mean_of_list": lambda x: tf.reduce_mean([x, x * x], 0),
    "concatenate": lambda x: tf.concat([x, tf.sigmoid(x)], -1),
    "stack": lambda x: tf.reduce_sum(tf.stack([x, x * x], axis=1), 1),
    "stack_of_one": lambda x: tf.stack([x], 1)[:, 0],
    "flip": lambda x: tf.reverse(x, [1]),
    "gram": lambda x: tf.matmul(x, x, transpose_a=True),
    "squeeze": lambda x: tf.squeeze(tf.expand_dims(x, 2), 2),
    "where": lambda x: tf.where(x > 0.1, x, x * 0.5),
    "maximum": lambda x: tf.maximum(x, 0.1),
}


def operation(g, x):
    table = _OPERATORS | (_keras_3(g.keras.ops) if g.is_keras_3 else _KERAS_2)
    name = g.pick(*table)
    g.log(f"the operation {name}")
    return table[name](x)
