"""Keras 3 builds, saves and runs each model. With KERAS_PACKAGE=tf_keras, Keras 2 does."""

import importlib
import os
import warnings

import numpy as np
import pytest

import cudnn_convert
from tests.cases import error
from tests.formats.onnx.running import run_onnx

PACKAGE = os.environ.get("KERAS_PACKAGE", "keras")


@pytest.fixture
def keras():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield importlib.import_module(PACKAGE)


@pytest.fixture
def nn(keras):
    return keras.layers


@pytest.fixture
def ops(keras):
    return getattr(keras, "ops", None) or pytest.skip("needs Keras 3")


@pytest.fixture
def saved(tmp_path):
    """Gives the model seeded weights, none of them zero, and saves it."""

    def save(model):
        dice = np.random.default_rng(0)
        for weight in model.weights:
            low = 0.3 if "variance" in weight.name else -0.6
            weight.assign(dice.uniform(low, 0.6, weight.shape).astype(weight.numpy().dtype))
        path = tmp_path / ("model.keras" if PACKAGE == "keras" else "model.h5")
        model.save(path)
        return path

    return save


@pytest.fixture
def compare(saved, tmp_path):
    """Converts the model; onnxruntime must give every output that Keras gives."""
    import tensorflow as tf

    def check(model, *inputs, tolerance=5e-5, **options):
        output = tmp_path / "model.onnx"
        report = cudnn_convert.convert(saved(model), output, force=True, **options)
        tensors = [tf.constant(x) for x in inputs]
        expected = tf.nest.flatten(model(tensors if tensors[1:] else tensors[0]))
        pairs = zip(run_onnx(output, *inputs), expected, strict=True)
        errors = {index: error(found, due.numpy()) for index, (found, due) in enumerate(pairs)}
        assert {index: off for index, off in errors.items() if off > tolerance} == {}
        assert report.checked == ["parameters"]
        return report

    return check
