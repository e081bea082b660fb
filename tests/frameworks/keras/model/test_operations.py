import numpy as np
import pytest
import tensorflow as tf

import cudnn_convert
from tests.frameworks.keras.model.samples import IDS, in_both, in_keras_2, numbers


@in_both
def test_slices_and_arithmetic_on_tensors(keras, compare):
    x = keras.Input((None, 5))
    outputs = [
        x[:, -1],
        x[:, ::-1, 1:4],
        x[..., 0],
        x[:, None, 2:-1:2],
        x * 2 - 0.5,
        -x / (x * x + 1),
        x * np.arange(5, dtype="f"),
    ]
    compare(keras.Model(x, outputs), numbers(2, 7, 5))


def test_keras_operations(keras, ops, compare):
    x = keras.Input((6, 5))
    outputs = [
        ops.concatenate([x, ops.tanh(x)], axis=-1),
        ops.stack([x, 1 - x], axis=1),
        ops.mean(x, axis=1),
        ops.sum(x, axis=(1, 2), keepdims=True),
        ops.softmax(x, axis=1),
        ops.squeeze(ops.expand_dims(x, 2), 2),
        ops.transpose(x, (0, 2, 1)),
        ops.reshape(x, (-1, 10, 3)),
        ops.flip(x, 1),
        ops.matmul(x, ops.transpose(x, (0, 2, 1))),
        ops.cast(ops.any(ops.greater(x, 1), axis=-1), "float32"),
        ops.sqrt(ops.abs(x)) + ops.ones_like(x),
        *(ops.softmax(x, axis=axis) for axis in (None, (1, 2))),
        ops.log_softmax(x, axis=None),
        ops.stack([x], axis=1),
        ops.normalize(x, axis=1),
        ops.gelu(x) + 2 * ops.gelu(x, approximate=False),
        ops.leaky_relu(x, 0.1) + ops.elu(x, 0.5) + ops.clip(x, -0.2, 0.4),
        ops.where(ops.logical_not(x >= 0.1), ops.sin(x), 0.0),
        ops.std(x, axis=1) + ops.var(x, axis=1) + ops.prod(x, axis=1),
        *ops.split(x, [1, 3], axis=-1),
        *ops.split(x, 2, axis=1),
        ops.unstack(x, axis=-1)[1],
        ops.tile(ops.swapaxes(x, 1, 2), (1, 2, 1)),
        ops.cumsum(ops.rsqrt(x * x + 1), axis=1),
    ]
    compare(keras.Model(x, outputs), numbers(2, 6, 5))


@in_keras_2
def test_tensorflow_operations(keras, compare):
    x = keras.Input((6, 5))
    outputs = [
        tf.concat([x, tf.tanh(x)], -1),
        tf.stack([x, 1 - x], axis=1),
        tf.reduce_mean(x, axis=1),
        tf.reduce_sum(x, (1, 2), keepdims=True),
        tf.nn.softmax(x, axis=1),
        tf.squeeze(tf.expand_dims(x, 2), 2),
        tf.transpose(x, (0, 2, 1)),
        tf.reshape(x, (-1, 10, 3)),
        tf.reverse(x, [1]),
        tf.matmul(x, tf.transpose(x, perm=(0, 2, 1))),
        tf.cast(tf.reduce_any(x > 1, axis=-1), "float32"),
        tf.stack([x], 1),
        tf.reduce_mean([x, x * x], 0),
        tf.reduce_sum([x], 0),
        tf.nn.softmax(x, axis=None),
        *(tf.matmul(x, x, **{flag: True}) for flag in ("transpose_a", "transpose_b", "adjoint_a")),
        *(tf.math.l2_normalize(x, axis) for axis in (None, 1, [1, 2])),
        tf.math.l2_normalize(x, -1, epsilon=9.0),
        tf.nn.gelu(x) + 2 * tf.nn.gelu(x, approximate=True),
        tf.nn.leaky_relu(x, 0.1) + tf.nn.elu(x) + tf.clip_by_value(x, -0.2, 0.4),
        tf.where(~(x >= 0.1), tf.cos(x), 0.0),
        tf.math.reduce_std(x, 1) + tf.math.reduce_variance(x, 1),
        *tf.split(x, [1, -1, 2], axis=-1),
        tf.unstack(x, axis=-1)[1],
        tf.cumsum(tf.tile(x, (1, 2, 1)), axis=1),
        keras.backend.permute_dimensions(x, (0, 2, 1)),
    ]
    compare(keras.Model(x, outputs), numbers(2, 6, 5))


@in_keras_2
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (tf.image.transpose, "the operation tf.image.transpose"),
        (tf.linalg.matrix_transpose, "the operation tf.linalg.matrix_transpose"),
        (lambda x: tf.cumsum(x, 1, reverse=True), "reverse"),
        (lambda x: tf.nn.silu(x, beta=2.0), "beta"),
    ],
)
def test_a_function_is_known_by_its_whole_name_and_arguments(
    keras, saved, tmp_path, function, cause
):
    x = keras.Input((6, 5, 3))
    with pytest.raises(cudnn_convert.Refused, match=cause):
        cudnn_convert.convert(saved(keras.Model(x, function(x))), tmp_path / "model.onnx")


@in_both
def test_a_cast_that_changes_nothing_keeps_the_mask(keras, nn, compare):
    ids = keras.Input((6,), dtype="int32")
    cast = keras.ops.cast if hasattr(keras, "ops") else tf.cast
    x = cast(nn.Embedding(9, 4, mask_zero=True)(ids), "float32")
    compare(keras.Model(ids, nn.GRU(2)(x)), IDS)
