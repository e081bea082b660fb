"""Keras 3 builds, saves and runs each model. A test's mark, or KERAS_PACKAGE, chooses Keras 2."""

import importlib
import os
import warnings

import numpy as np
import pytest

import cudnn_convert
from tests.cases import error
from tests.frameworks.onnx.running import run_onnx
from tests.frameworks.pytorch.module.running import run_module, to_module

PACKAGE = os.environ.get("KERAS_PACKAGE", "keras")


@pytest.fixture
def keras(request):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield importlib.import_module(getattr(request, "param", PACKAGE))


@pytest.fixture
def nn(keras):
    return keras.layers


@pytest.fixture
def ops(keras):
    return getattr(keras, "ops", None) or pytest.skip("needs Keras 3")


@pytest.fixture
def saved(keras, tmp_path):
    """Gives the model seeded weights, none of them zero, and saves it."""

    def save(model, suffix=None):
        dice = np.random.default_rng(0)
        for weight in model.weights:
            low = 0.3 if "variance" in weight.name else -0.6
            weight.assign(dice.uniform(low, 0.6, weight.shape).astype(weight.numpy().dtype))
        path = tmp_path / f"model.{suffix or ('keras' if hasattr(keras, 'ops') else 'h5')}"
        model.save(path)
        return path

    return save


@pytest.fixture
def compare(saved, tmp_path):
    """Converts the model to ONNX and to PyTorch source. Both must give what Keras gives."""
    import tensorflow as tf

    def check(model, *inputs, tolerance=5e-5, suffix=None, **options):
        source, output = saved(model, suffix), tmp_path / "model.onnx"
        report = cudnn_convert.convert(source, output, force=True, **options)
        assert report.checked == ["parameters", "runtime"]
        results = {"onnx": run_onnx(output, *inputs)}
        if "dtype" not in options:
            results["module"] = run_module(to_module(source, tmp_path, **options)[1], *inputs)
        tensors = [tf.constant(x) for x in inputs]
        expected = tf.nest.flatten(model(tensors if tensors[1:] else tensors[0], training=False))
        errors = {
            (target, index): error(found, y.numpy())
            for target, outputs in results.items()
            for index, (found, y) in enumerate(zip(outputs, expected, strict=True))
        }
        assert {place: off for place, off in errors.items() if not off <= tolerance} == {}
        return report

    return check
