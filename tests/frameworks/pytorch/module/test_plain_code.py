"""The source has no step that a person would leave out, and computes what Keras does."""

import inspect

import keras
import numpy as np
import pytest

from tests.cases import assert_close
from tests.frameworks.pytorch.module.running import run_module, to_module

L = keras.layers


def backward(kind=L.LSTM, **options):
    return kind(4, go_backwards=True, return_sequences=True, **options)


def two_halves(x):
    forward = L.LSTM(4, return_sequences=True)
    return L.Bidirectional(forward, backward_layer=backward(L.GRU))(L.Masking()(x))


def same_rows_twice(x):
    words = keras.ops.expand_dims(x, -1)
    return L.Add()([L.TimeDistributed(kind(2))(words) for kind in (L.GRU, L.LSTM)])


MODELS = {
    "backwards": (lambda x: backward()(x), {"flip(": 1}),
    "on a flipped input": (lambda x: backward()(keras.ops.flip(x, 1)), {"flip(": 0}),
    "masked": (
        lambda x: backward(L.GRU, reset_after=False)(L.Masking()(x)),
        {"flip(": 2, "reverse_steps": 0, ".any(": 1},
    ),
    "masked halves": (two_halves, {"reverse_steps": 0}),
    "the same rows twice": (same_rows_twice, {"flatten(": 1}),
}


@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_done_twice_or_undone(tmp_path, name):
    function, counts = MODELS[name]
    inputs = keras.Input((None, 5))
    source = keras.Model(inputs, function(inputs))
    source.save(tmp_path / "m.keras")
    _, model = to_module(tmp_path / "m.keras", tmp_path)
    x = np.random.default_rng(0).standard_normal((3, 6, 5)).astype("f4")
    x[0, 4:] = x[1, :2] = x[2, 3] = 0
    assert_close(run_module(model, x)[0], np.asarray(source(x)))
    forward = inspect.getsource(model.forward)
    assert {text: forward.count(text) for text in counts} == counts
