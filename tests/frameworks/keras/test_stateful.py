"""Stateful layers of old releases, which today's Keras would compute differently.

tf.keras 1.15 saved a stateful Bidirectional, and predicted two chunks in a graph and eagerly.
"""

import keras
import numpy as np
import pytest
import tf_keras

import cudnn_convert
from tests.cases import DATA, assert_close
from tests.frameworks.keras.files import messages
from tests.frameworks.onnx.running import run_onnx

pytestmark = pytest.mark.filterwarnings("ignore")

SOURCE = DATA / "onnx/from_keras/tf_1_15_stateful.h5"
MASKED = DATA / "onnx/from_keras/keras_2_2_stateful_masks.h5"
RECORDED = np.load(SOURCE.with_suffix(".npz"))


def predictions(path, chunks):
    model = (keras if path.suffix == ".keras" else tf_keras).models.load_model(path)
    return np.stack([model(chunk) for chunk in chunks])


@pytest.mark.parametrize("name", ["model.onnx", "model.py", "model.keras", "model.h5"])
def test_the_file_does_not_show_whether_the_state_was_kept(name, tmp_path):
    with pytest.raises(cudnn_convert.Refused, match="--set both:keeps_state=false"):
        cudnn_convert.convert(SOURCE, tmp_path / name)


def test_the_weights_do_not_depend_on_it(tmp_path):
    assert not cudnn_convert.convert(SOURCE, tmp_path / "model.onnx", stacks_only=True).states


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_rewrite_predicts_as_the_source_did(mode, name, tmp_path):
    cudnn_convert.convert(SOURCE, tmp_path / name, facts={"keeps_state": mode == "eager"})
    assert_close(predictions(tmp_path / name, RECORDED["x"]), RECORDED[mode])


def test_onnx_has_states_only_if_they_were_kept(tmp_path):
    output = tmp_path / "model.onnx"
    report = cudnn_convert.convert(SOURCE, output, assume_defaults=True)
    assert "keeps_state=false" in messages(report, "assumed")
    assert_close(np.stack([run_onnx(output, x)[0] for x in RECORDED["x"]]), RECORDED["graph"])
    report = cudnn_convert.convert(SOURCE, output, facts={"keeps_state": True}, force=True)
    states = [np.zeros((state.shape[0], 2, 3), np.float32) for state in report.states]
    for x, expected in zip(RECORDED["x"], RECORDED["eager"], strict=True):
        y, *states = run_onnx(output, x, *states)
        assert_close(y, expected)


def test_keras_2_2_always_restarted_it(tmp_path):
    folder = DATA / "keras/stateful_chunks"
    report = cudnn_convert.convert(folder / "model.h5", tmp_path / "model.keras")
    assert "no longer stateful" in messages(report, "changed")
    recorded = np.load(folder / "chunks.npz")
    found = predictions(tmp_path / "model.keras", np.split(recorded["x"], 3, 1))
    assert_close(np.concatenate(found, 1), recorded["y"])


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_the_kept_state_at_padded_steps_is_refused(name, tmp_path):
    """Keras 2.2.4 predicted two chunks, of which the second starts with padding."""
    with pytest.raises(cudnn_convert.Refused, match=r"state that it kept.*write \.onnx"):
        cudnn_convert.convert(MASKED, tmp_path / name)


def test_onnx_gives_the_kept_state_at_padded_steps(tmp_path):
    cudnn_convert.convert(MASKED, tmp_path / "model.onnx")
    recorded, state = np.load(MASKED.with_suffix(".npz")), np.zeros((1, 2, 3), np.float32)
    for x, expected in zip(recorded["x"], recorded["y"], strict=True):
        y, state = run_onnx(tmp_path / "model.onnx", x, state)
        assert_close(y, expected)
