"""With --placeholders, filling in a custom layer is all that it takes to get Keras's output."""

import json
import random

import h5py
import pytest
import tensorflow as tf
import torch

import cudnn_convert
from tests.cases import assert_close
from tests.frameworks.keras.model.samples import IDS, in_both, in_keras_2, numbers
from tests.frameworks.pytorch.module.running import run_module, to_module
from tests.frameworks.pytorch.module.test_text_stays_text import hostile

pytestmark = pytest.mark.filterwarnings("ignore")


def attention_class(keras):
    class AttentionPooling(keras.layers.Layer):
        def __init__(self, sharpness=2.0, both=False, **options):
            super().__init__(**options)
            self.sharpness, self.both, self.supports_masking = sharpness, both, True

        def build(self, shape):
            self.query = self.add_weight(name="query", shape=(shape[-1], 1))

        def compute_mask(self, x, mask=None):
            return None

        def call(self, x, mask=None):
            scores = tf.exp(self.sharpness * (x @ self.query))
            if mask is not None:
                scores *= tf.cast(mask, x.dtype)[..., None]
            scores /= tf.reduce_sum(scores, 1, keepdims=True) + 1e-7
            pooled = tf.reduce_sum(x * scores, 1)
            return [pooled, scores] if self.both else pooled

        def get_config(self):
            return super().get_config() | {"sharpness": self.sharpness, "both": self.both}

    return AttentionPooling


def attend(self, x, mask=None):
    (query,) = self.parameters()
    scores = torch.exp(self.config["sharpness"] * (x @ query))
    if mask is not None:
        scores = scores * mask[..., None]
    scores = scores / (scores.sum(1, keepdim=True) + 1e-7)
    return ((x * scores).sum(1), scores) if self.config["both"] else (x * scores).sum(1)


def converted(source, folder, **options):
    report, module = to_module(source, folder, placeholders=True, **options)
    assert "runtime" not in report.checked
    return [note.where for note in report.notes if note.kind == "placeholder"], module


def assert_same(module, model, x):
    expected = tf.nest.flatten(model(tf.constant(x)))
    for found, y in zip(run_module(module, x), expected, strict=True):
        assert_close(found, y.numpy(), 5e-5)


@in_both
def test_attention_over_a_masked_lstm(keras, nn, saved, tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = nn.LSTM(5, return_sequences=True)(nn.Embedding(9, 4, mask_zero=True)(ids))
    x = attention_class(keras)(3.0, name="pool")(x)
    model = keras.Model(ids, nn.Dense(2, activation="softmax")(nn.Dropout(0.1)(x)))
    source = saved(model)
    with pytest.raises(cudnn_convert.Refused, match=r"pool \(AttentionPooling\).*--placeholders"):
        cudnn_convert.convert(source, tmp_path / "model.py")
    with pytest.raises(cudnn_convert.Refused, match="pool") as refusal:
        cudnn_convert.convert(source, tmp_path / "model.onnx")
    assert "--placeholders" not in str(refusal.value)
    places, module = converted(source, tmp_path)
    assert places == ["pool"]
    with pytest.raises(NotImplementedError, match=r"AttentionPooling\.forward"):
        run_module(module, IDS)
    type(module.pool).forward = attend
    assert_same(module, model, IDS)


@in_both
def test_several_outputs_and_a_merge_that_shows_their_ranks(keras, nn, saved, tmp_path):
    x = keras.Input((6, 4))
    y = nn.GRU(3, return_sequences=True)(x)
    pooled, scores = attention_class(keras)(both=True, name="pool")(y)
    joined = nn.Concatenate()([pooled, nn.GlobalMaxPooling1D()(y)])
    model = keras.Model(x, [nn.Dense(2)(joined), nn.GRU(2)(scores)])
    _, module = converted(saved(model), tmp_path)
    type(module.pool).forward = attend
    assert_same(module, model, numbers(2, 6, 4))


@in_both
def test_each_lambda_is_a_class_without_its_bytecode(keras, nn, saved, tmp_path):
    parts = [nn.Lambda(lambda t: t * 2, name="double"), nn.GRU(3, return_sequences=True)]
    parts += [nn.TimeDistributed(nn.Lambda(lambda t: t + 1), name="shift"), nn.Dense(2)]
    model = keras.Sequential([keras.Input((6, 4)), *parts])
    facts = [] if hasattr(keras, "ops") else ["shift:output_rank=2"]
    places, module = converted(saved(model), tmp_path, facts=facts)
    assert places == ["double_layer", "shift"]
    assert max(map(len, (tmp_path / "model.py").read_text().splitlines())) <= 88
    assert module.double_layer.config["function"] == "<lambda>"
    type(module.double_layer).forward = lambda self, x: x * 2
    type(module.shift).forward = lambda self, x: x + 1
    assert_same(module, model, numbers(2, 6, 4))


@in_keras_2
def test_a_rank_that_changes_the_code_is_asked_for(keras, nn, saved, tmp_path):
    parts = [nn.GRU(3, return_sequences=True), attention_class(keras)(name="pool")]
    model = keras.Sequential([keras.Input((6, 4)), *parts, nn.BatchNormalization()])
    with pytest.raises(cudnn_convert.Refused, match="--set pool:output_rank=2"):
        converted(saved(model), tmp_path, assume_defaults=True)
    _, module = converted(saved(model), tmp_path, facts=["pool:output_rank=2"])
    type(module.pool).forward = attend
    assert_same(module, model, numbers(2, 6, 4))


@in_keras_2
@pytest.mark.parametrize("keeps", [True, False])
def test_a_mask_that_a_later_layer_would_use_is_asked_for(keras, nn, saved, tmp_path, keeps):
    class Doubling(nn.Layer):
        def call(self, x):
            return x * 2

    layer = Doubling(name="own")
    layer.supports_masking = keeps
    parts = [nn.Embedding(9, 4, mask_zero=True), layer, nn.GRU(3)]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *parts])
    with pytest.raises(cudnn_convert.Refused, match="--set own:keeps_mask="):
        converted(saved(model), tmp_path, assume_defaults=True)
    _, module = converted(saved(model), tmp_path, facts=[f"own:keeps_mask={keeps}"])
    type(module.own).forward = lambda self, x, mask: x * 2
    assert_same(module, model, IDS)


@in_both
def test_a_custom_activation_and_a_layer_with_a_gru_inside(keras, nn, saved, tmp_path):
    class Block(nn.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.gru = nn.GRU(3, return_sequences=True)

        def call(self, x):
            return self.gru(x)

    def cubed(x):
        return x**3

    parts = [Block(name="block"), nn.GRU(2), nn.Dense(2, activation=cubed, name="head")]
    model = keras.Sequential([keras.Input((6, 4)), *parts])
    report, module = to_module(saved(model), tmp_path, placeholders=True)
    assert "dropped" not in {note.kind for note in report.notes if note.where}
    for found, weight in zip(module.block.parameters(), parts[0].get_weights(), strict=True):
        assert_close(found.detach(), weight)
    type(module.block).forward = lambda self, x: torch.tensor(parts[0](x.numpy()).numpy())
    type(module.head_activation).forward = lambda self, x: x**3
    assert_same(module, model, numbers(2, 6, 4))


def renamed(config, names):
    if isinstance(config, dict):
        return {key: renamed(value, names) for key, value in config.items()}
    if isinstance(config, list):
        return [renamed(item, names) for item in config]
    return names.get(config, config) if isinstance(config, str) else config


@in_keras_2
def test_hostile_names_of_layers_models_inputs_and_options(keras, nn, saved, tmp_path):
    inner = [nn.GRU(3, return_sequences=True, name="n0"), nn.BatchNormalization(name="n1")]
    x = keras.Input((6, 4), name="n2")
    y = keras.Sequential([keras.Input((6, 4)), *inner], name="n3")(x)
    pooled = nn.Dropout(0.5, name="n4")(attention_class(keras)(name="n5")(y))
    y = nn.Concatenate(name="n6")([pooled, nn.LSTM(2, dropout=0.1, name="n7")(y)])
    model = keras.Model(x, nn.Dense(2, name="n8")(y))
    for seed in range(12):
        dice, source = random.Random(seed), saved(model)
        names = {f"n{i}": hostile(dice).replace("/", "") + "." * i + "_" for i in range(9)}
        options = {hostile(dice): [hostile(dice), {"torch.": "F."}] for _ in range(3)}
        with h5py.File(source, "r+") as file:
            config = renamed(json.loads(file.attrs["model_config"]), names)
            (own,) = (e for e in config["config"]["layers"] if "sharpness" in e["config"])
            own["class_name"], own["config"] = hostile(dice), options | own["config"]
            file.attrs["model_config"] = json.dumps(config)
            weights = file["model_weights"]
            weights.attrs["layer_names"] = renamed(list(weights.attrs["layer_names"]), names)
            for old in names.keys() & weights.keys():
                weights.move(old, names[old])
        (place,), module = converted(source, tmp_path)
        placeholder = module.get_submodule(place)
        assert {key: placeholder.config[key] for key in options} == options
        type(placeholder).forward = attend
        assert_same(module, model, numbers(2, 6, 4))
