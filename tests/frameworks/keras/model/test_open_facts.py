"""What a file does not show is asked for, but only where the outputs depend on it."""

import h5py
import pytest

import cudnn_convert
from tests.cases import assert_close
from tests.frameworks.keras.model.samples import IDS, in_keras_2, numbers
from tests.frameworks.onnx.running import run_onnx


def without_release(model, folder):
    """Keras 3 signs neither its weights nor what `to_json` returns."""
    model.save_weights(folder / "model.weights.h5")
    (folder / "model.json").write_text(model.to_json())
    return lambda **options: cudnn_convert.convert(
        folder / "model.weights.h5",
        folder / "model.onnx",
        architecture=folder / "model.json",
        **options,
    )


def signed(path, version):
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = version
    return path


def tagger(keras, *layers):
    embedding = keras.layers.Embedding(9, 4, mask_zero=True)
    return keras.Sequential([keras.Input((6,), dtype="int32"), embedding, *layers])


def test_a_release_that_changes_the_masks_is_asked_for(keras, nn, ops, tmp_path):
    model = tagger(keras, nn.GRU(2, return_sequences=True), nn.GRU(2))
    convert = without_release(model, tmp_path)
    with pytest.raises(cudnn_convert.Refused, match="--set keras_version="):
        convert()
    with pytest.raises(cudnn_convert.UsageError, match="contradicts"):
        convert(facts={"keras_version": "2.15"})
    convert(facts={"keras_version": ".".join(keras.__version__.split(".")[:2])}, strict=True)
    assert_close(run_onnx(tmp_path / "model.onnx", IDS)[0], model(IDS).numpy())


def test_a_release_that_changes_nothing_is_not_asked_for(keras, nn, ops, tmp_path):
    model = tagger(keras, nn.GRU(2, return_sequences=True), nn.TimeDistributed(nn.Dense(2)))
    without_release(model, tmp_path)(strict=True)
    assert_close(run_onnx(tmp_path / "model.onnx", IDS)[0], model(IDS).numpy())


@in_keras_2
@pytest.mark.parametrize("name", ["gelu", "swish", "mish"])
def test_an_activation_that_keras_did_not_have_yet(keras, nn, saved, tmp_path, name):
    model = keras.Sequential([keras.Input((6, 4)), nn.GRU(3), nn.Dense(2, activation=name)])
    source, output = signed(saved(model), "2.3.1"), tmp_path / "model.onnx"
    with pytest.raises(cudnn_convert.Refused, match="builtin_activations"):
        cudnn_convert.convert(source, output, assume_defaults=True)
    with pytest.raises(cudnn_convert.Refused, match=name):
        cudnn_convert.convert(source, output, facts={"builtin_activations": False})
    cudnn_convert.convert(source, output, facts={"builtin_activations": True})
    assert_close(run_onnx(output, numbers(2, 6, 4))[0], model(numbers(2, 6, 4)).numpy())


@in_keras_2
@pytest.mark.parametrize("zeros", [True, False])
def test_padded_steps_of_tensorflow_2_0(keras, nn, saved, tmp_path, zeros):
    both = nn.Bidirectional(nn.LSTM(3, return_sequences=True))
    model = tagger(keras, both, nn.Dense(2))
    source, output = signed(saved(model), "2.2.4-tf"), tmp_path / "model.onnx"
    with pytest.raises(cudnn_convert.Refused, match="zero_output_for_mask"):
        cudnn_convert.convert(source, output)
    cudnn_convert.convert(source, output, facts={"zero_output_for_mask": zeros})
    both.forward_layer.zero_output_for_mask = both.backward_layer.zero_output_for_mask = zeros
    assert_close(run_onnx(output, IDS)[0], model(IDS).numpy())


@in_keras_2
def test_padded_steps_that_nothing_reads(keras, nn, saved, tmp_path):
    model = tagger(keras, nn.Bidirectional(nn.LSTM(3, return_sequences=True)), nn.GRU(2))
    cudnn_convert.convert(signed(saved(model), "2.2.4-tf"), tmp_path / "model.onnx")
    assert_close(run_onnx(tmp_path / "model.onnx", IDS)[0], model(IDS).numpy())
