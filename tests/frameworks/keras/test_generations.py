"""Files of Keras 2 whose configs Keras 3 would reject, or read differently."""

import json
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras.src.utils.python_utils import func_dump

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import DATA
from tests.frameworks.keras.files import assert_runs, edited_config, messages, more

pytestmark = pytest.mark.filterwarnings("ignore")

EDITED = DATA / "keras" / "edited"


def copied(name, folder, version=None):
    path = shutil.copyfile(EDITED / name / "model.h5", folder / "source.h5")
    if version:
        with h5py.File(path, "a") as file:
            file.attrs["keras_version"] = version
    return path


def probes(name):
    return dict(np.load(EDITED / name / "probes.npz"))


def test_lambdas_load_in_keras_3(tmp_path):
    source = copied("lambdas", tmp_path)
    with edited_config(source) as config:  # bytecode fits only the Python that made it
        _, wrapper, picker = (layer["config"] for layer in config["layers"])
        wrapper["layer"]["config"]["function"] = func_dump(lambda x: x * 2)
        picker["function"] = func_dump(lambda x, k: x[:, k])
        picker["output_shape"] = func_dump(lambda shape: (shape[0], shape[2]))
    cudnn_convert.convert(source, tmp_path / "model.keras")
    assert_runs(tmp_path / "model.keras", probes("lambdas"), safe_mode=False)


class Attention(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=shape[-1:])

    def call(self, x):
        return x * self.w


def test_a_custom_class_may_have_the_name_of_a_built_in_one(tmp_path):
    path = tmp_path / "model.keras"
    report = cudnn_convert.convert(EDITED / "namesake" / "model.h5", path)
    assert "not Keras's class of that name" in messages(report, "carried")
    assert_runs(path, probes("namesake"), custom_objects={"Attention": Attention})


def test_a_gru_from_before_reset_after_keeps_its_equations(tmp_path):
    source = copied("reset_before", tmp_path)
    with edited_config(source) as config:
        del config["layers"][1]["config"]["reset_after"]
    cudnn_convert.convert(source, tmp_path / "model.keras")
    assert_runs(tmp_path / "model.keras", probes("reset_before"))


@pytest.mark.parametrize(("name", "cause"), [("bilinear", "points"), ("cell_states", "order")])
def test_what_old_keras_computed_otherwise_is_not_for_keras_3(name, cause, tmp_path):
    source = copied(name, tmp_path, version="2.2.2")
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(source, tmp_path / "model.keras")


def test_operations_with_settings_have_no_name_which_keras_3_10_rejects(tmp_path):
    cudnn_convert.convert(more("keras22_mask_masking")[0], tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        layers = json.loads(archive.read("config.json"))["config"]["layers"]
    configs = [layer["config"] for layer in layers if layer["class_name"] == "Any"]
    assert configs == [{"axis": -1, "keepdims": False}]


def saved_by_keras_3(path, build):
    """A model on sequences of three features, and its own input and output."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, build(inputs))
    model.save(path)
    x = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    x[0, 3:] = 0
    return {"model.x": x, "model.y": np.asarray(model(x))}


def gru(x):
    return keras.layers.GRU(3, return_sequences=True, bias_initializer="uniform")(x)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("source.h5", lambda x: gru(x) + x),
        (
            "source.keras",
            lambda x: keras.layers.Dense(4, keras.layers.PReLU("ones", shared_axes=1))(gru(x)),
        ),
    ],
    ids=["an operator is not the layer of its name", "a layer as an activation"],
)
def test_odd_forms_of_keras_3_are_kept(name, build, tmp_path):
    recorded = saved_by_keras_3(tmp_path / name, build)
    cudnn_convert.convert(tmp_path / name, tmp_path / "model.keras")
    assert_runs(tmp_path / "model.keras", recorded)


def test_a_masked_product_is_not_written_for_keras_2(tmp_path):
    def build(x):
        return gru(keras.layers.Multiply()([keras.layers.Masking()(x), keras.layers.Masking(1)(x)]))

    saved_by_keras_3(tmp_path / "source.keras", build)
    with pytest.raises(Refused, match="mask"):
        cudnn_convert.convert(tmp_path / "source.keras", tmp_path / "model.h5")


def test_batch_normalization_over_two_axes_is_not_for_keras_3(tmp_path):
    source = tmp_path / "source.h5"
    saved_by_keras_3(source, lambda x: keras.layers.BatchNormalization()(gru(x)))
    cudnn_convert.convert(source, source, force=True)
    with edited_config(source) as config:
        config["layers"][-1]["config"]["axis"] = [1, 2]
    with pytest.raises(Refused, match="axes"):
        cudnn_convert.convert(source, tmp_path / "model.keras")
