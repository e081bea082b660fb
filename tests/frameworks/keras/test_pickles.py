"""Models that were saved with pickle.dump."""

import pickle

import keras
import numpy as np
import pytest
import tf_keras

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.frameworks.keras.files import assert_runs, messages, more, randomised

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")


def small(library):
    return randomised(library.Sequential([library.Input((4, 3)), library.layers.GRU(2)]))


@pytest.mark.parametrize(("library", "protocol"), [(keras, 2), (keras, 5), (tf_keras, 4)])
def test_a_model_is_found_among_other_objects(library, protocol, tmp_path):
    model, source = small(library), tmp_path / "bundle.pkl"
    source.write_bytes(pickle.dumps({"labels": ["a"], "models": [model, model]}, protocol))
    report = cudnn_convert.convert(source, tmp_path / "model.keras")
    assert "beside the model" in messages(report, "dropped")
    assert_runs(tmp_path / "model.keras", {"model.x": X, "model.y": model(X).numpy()})


def test_the_pickle_of_keras_2_2(tmp_path):
    source, probes = more("keras22_pickle")
    assert not messages(cudnn_convert.convert(source, tmp_path / "model.keras"), "dropped")
    assert int(assert_runs(tmp_path / "model.keras", probes).optimizer.iterations) == 1


def test_several_models_are_refused(tmp_path):
    (tmp_path / "two.pkl").write_bytes(pickle.dumps([small(keras), small(keras)]))
    with pytest.raises(Refused, match="2 Keras models"):
        cudnn_convert.load(tmp_path / "two.pkl")
