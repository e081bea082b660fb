"""The run of a whole model in onnxruntime, which PyTorch source is compared with."""

import keras
import numpy as np
import pytest

from tests.cases import assert_close
from tests.frameworks.pytorch.module.running import run_module, to_module


@pytest.mark.parametrize("pooling", ["MaxPooling1D", "AveragePooling1D"])
def test_no_sample_is_smaller_than_a_pooling_window(pooling, tmp_path):
    pools = [getattr(keras.layers, pooling)(4) for _ in range(2)]
    model = keras.Sequential([keras.Input((None, 3)), *pools, keras.layers.LSTM(5)])
    model.save(tmp_path / "source.keras")
    report, module = to_module(tmp_path / "source.keras", tmp_path)
    assert "runtime" in report.checked
    x = np.random.default_rng(0).standard_normal((2, 50, 3), np.float32)
    assert_close(run_module(module, x)[0], np.asarray(model(x)))
