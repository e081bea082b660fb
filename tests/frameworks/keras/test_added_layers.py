"""What a rewrite for Keras 3 keeps exact by adding operations or layers, or by asking."""

import shutil

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import DATA, assert_close
from tests.frameworks.keras.files import edited_config, more, outputs
from tests.frameworks.keras.test_translation import NEW, OLD, assert_computes, crosses, gru, saved
from tests.frameworks.onnx.running import run_onnx

pytestmark = pytest.mark.filterwarnings("ignore")

RECORDED = DATA / "onnx" / "from_keras"


def signed(path, version):
    with h5py.File(path, "a") as file:
        file.attrs["keras_version"] = version
    return path


def test_a_list_of_tensors_and_causal_padding(tmp_path):
    def build(x):
        x = OLD.SeparableConv1D(3, 2, padding="causal", dilation_rate=2)(gru(OLD)(x))
        x = tf_keras.Sequential([OLD.SeparableConv1D(3, 3, strides=2, padding="causal")])(x)
        return tf.reduce_mean([x, x * x], 0)

    crosses(tf_keras, build, tmp_path)


def masked_sum(library):
    class MaskedSum(library.layers.Layer):
        def call(self, x, mask=None):
            return tf.reduce_sum(x if mask is None else tf.where(mask[..., None], x, 0), 1)

    return MaskedSum


def test_a_custom_layer_and_attention_get_their_masks(tmp_path):
    def build(x):
        y = gru(OLD)(x)
        return [masked_sum(tf_keras)()(y), OLD.GRU(2)(OLD.MultiHeadAttention(2, 2)(y, y))]

    crosses(tf_keras, build, tmp_path, masked=True, custom_objects={"MaskedSum": masked_sum(keras)})


@pytest.mark.parametrize("name", ["tf_1_15_operations", "tf_1_15_masks", "keras_2_2_masks"])
def test_old_releases(name, tmp_path):
    cudnn_convert.convert(RECORDED / f"{name}.h5", tmp_path / "model.keras")
    arrays = np.load(RECORDED / f"{name}.npz")
    xs, ys = ([arrays[key] for key in sorted(arrays) if key[0] == side] for side in "xy")
    found = outputs(keras.models.load_model(tmp_path / "model.keras"), xs)
    for y, expected in zip(found, ys, strict=True):
        assert_close(y, expected, 5e-5)


@pytest.mark.parametrize("name", ["keras22_mask_tagger", "keras22_mask_states"])
def test_tf_keras_has_no_form_for_old_padded_steps(name, tmp_path):
    with pytest.raises(Refused, match=r"at padded steps.*write \.keras"):
        cudnn_convert.convert(more(name)[0], tmp_path / "model.h5")


def test_tensorflow_2_0_does_not_show_its_padded_steps(tmp_path):
    source = shutil.copyfile(more("keras22_mask_tagger")[0], tmp_path / "source.h5")
    output, probes = tmp_path / "model.keras", more("keras22_mask_tagger")[1]
    with pytest.raises(Refused, match="zero_output_for_mask"):
        cudnn_convert.convert(signed(source, "2.2.4-tf"), output)
    cudnn_convert.convert(source, output, facts=["zero_output_for_mask=false"])
    assert_close(keras.models.load_model(output)(probes["model.x"]), probes["model.y"], 5e-5)


def test_a_gelu_from_before_keras_had_one_is_an_open_fact(tmp_path):
    def gelu(x):
        return x * tf.sigmoid(1.702 * x)

    source, expected = saved(tf_keras, lambda x: OLD.Dense(2, gelu)(gru(OLD)(x * 9)), tmp_path)
    with edited_config(signed(source, "2.3.1")) as config:
        config["layers"][-1]["config"]["activation"] = "gelu"
    for name in ("model.keras", "model.h5"):
        output = tmp_path / name
        with pytest.raises(Refused, match="builtin_activations"):
            cudnn_convert.convert(source, output, assume_defaults=True)
        cudnn_convert.convert(source, output, facts=["builtin_activations=false"])
        assert_computes(output, expected, custom_objects={"own_gelu": gelu})


def test_an_architecture_of_keras_3_does_not_name_its_rules_for_masks(tmp_path):
    source, expected = saved(keras, lambda x: NEW.GRU(2)(gru(NEW)(x)), tmp_path, masked=True)
    model, weights = keras.models.load_model(source), tmp_path / "source.weights.h5"
    model.save_weights(weights)
    (tmp_path / "config.json").write_text(model.to_json())
    output, options = tmp_path / "model.h5", {"architecture": tmp_path / "config.json"}
    with pytest.raises(Refused, match="keras_version"):
        cudnn_convert.convert(weights, output, **options)
    cudnn_convert.convert(weights, output, facts=[f"keras_version={keras.__version__}"], **options)
    assert_computes(output, expected)


def test_repeated_outputs_survive_a_further_conversion(tmp_path):
    source, probes = more("keras22_mask_tagger")
    cudnn_convert.convert(source, tmp_path / "model.keras")
    cudnn_convert.convert(tmp_path / "model.keras", tmp_path / "model.onnx")
    assert_close(run_onnx(tmp_path / "model.onnx", probes["model.x"])[0], probes["model.y"], 5e-5)


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "model.onnx"])
def test_strided_same_padding_of_the_cntk_backend_is_refused(name, tmp_path):
    """On 8 steps, Keras 2.2.4 gives other numbers for this layer with CNTK than with TensorFlow."""
    convolution = OLD.Conv1D(2, 3, strides=2, padding="same")
    source, _ = saved(tf_keras, lambda x: gru(OLD)(convolution(x)), tmp_path)
    with h5py.File(signed(source, "2.2.4"), "a") as file:
        file.attrs["backend"] = file["model_weights"].attrs["backend"] = "cntk"
    with pytest.raises(Refused, match=r"(?i)cntk backend"):
        cudnn_convert.convert(source, tmp_path / name)


def test_keras_2_cannot_share_three_states_between_two_halves(tmp_path):
    def network(x):
        both = NEW.Bidirectional(NEW.GRU(2), backward_layer=NEW.LSTM(2, go_backwards=True))
        summary = NEW.GlobalMaxPooling1D()(x)
        return both(x, initial_state=[NEW.Dense(2)(summary) for _ in range(3)])

    with pytest.raises(Refused, match=r"odd number of initial states.*write \.keras"):
        cudnn_convert.convert(saved(keras, network, tmp_path)[0], tmp_path / "model.h5")
