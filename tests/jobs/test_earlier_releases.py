"""Files that a release wrote open whole, and what our metadata in them says needs no --set."""

import pytest

from tests.cases import DATA, assert_recorded_outputs, case


@pytest.mark.parametrize(
    ("name", "made_from"),
    [
        ("relu.zip", "raw/birelu_2layer"),
        ("relu.onnx", "raw/birelu_2layer"),
        ("gru.keras", "raw/bigru_2layer"),
        ("rewritten.hdf5", "keras/cudnn_gru_weights"),
        ("backwards.h5", "keras/backwards_stateful"),
        ("backwards.weights.h5", "keras/backwards_stateful"),
        ("frozen.pb", "tensorflow/frozen_cudnn_lstm"),
    ],
)
def test_an_output_of_0_1_0_gives_the_recorded_outputs(name, made_from, tmp_path):
    assert_recorded_outputs(case(made_from), DATA / "release_0.1.0" / name, tmp_path, {})
