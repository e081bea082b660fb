"""The PyTorch module trains as its Keras source would."""

import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.cases import assert_close
from tests.frameworks.keras.model.samples import IDS, in_both, numbers
from tests.frameworks.pytorch.module.running import run_module, to_module

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def module_of(saved, tmp_path):
    return lambda model: to_module(saved(model), tmp_path)[1]


def assert_trains_alike(module, model, x, steps=2):
    """Plain gradient descent on both sides must keep their outputs equal."""
    before = run_module(module, x)[0]
    optimizer = torch.optim.SGD(module.train().parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        (module(torch.from_numpy(x)) - 1).square().mean().backward()
        optimizer.step()
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(tf.constant(x), training=True) - 1))
        weights = model.trainable_weights
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.05 * tf.convert_to_tensor(gradient))
    after = run_module(module.eval(), x)[0]
    assert np.abs(after - before).max() > 1e-3
    assert_close(after, model(tf.constant(x), training=False).numpy(), 1e-4)


@in_both
def test_gradients_through_masks_with_one_bias_and_shared_layers(keras, nn, module_of):
    ids = keras.Input((None,), dtype="int32")
    x = nn.Embedding(9, 4, mask_zero=True)(ids)
    lstm, dense = nn.LSTM(4, return_sequences=True, name="twice"), nn.Dense(4)
    # An .h5 holds copies of a layer that two models share.
    inner = [dense if hasattr(keras, "ops") else nn.Dense(4), nn.PReLU(shared_axes=[1])]
    x = keras.Sequential(inner)(lstm(lstm(dense(dense(x)))))
    ends = [nn.Bidirectional(nn.GRU(3))(x), nn.GRU(2, reset_after=False, go_backwards=True)(x)]
    model = keras.Model(ids, nn.Dense(2)(nn.Concatenate()(ends)))
    module = module_of(model)
    assert_trains_alike(module, model, IDS)
    assert not module.twice.bias_hh_l0.any()


@in_both
def test_frozen_layers_models_halves_and_statistics(keras, nn, module_of):
    x = keras.Input((6, 4))
    base = keras.Sequential([keras.Input((6, 4)), nn.Conv1D(4, 2), nn.BatchNormalization()])
    ahead = {"return_sequences": True}
    back = {"return_sequences": True, "go_backwards": True}
    halves = [
        nn.Bidirectional(nn.LSTM(2, trainable=False, **ahead), backward_layer=nn.LSTM(2, **back)),
        nn.Bidirectional(
            nn.GRU(2, reset_after=False, **ahead),
            backward_layer=nn.GRU(2, reset_after=False, trainable=False, **back),
        ),
    ]
    statistics = nn.Normalization()
    statistics.adapt(numbers(3, 6, 4))
    layers = [
        *(statistics, base, *halves, nn.TimeDistributed(nn.Dense(4), trainable=False)),
        nn.Bidirectional(nn.SimpleRNN(2, return_sequences=True), trainable=False),
        nn.RNN([nn.GRUCell(3, trainable=False), nn.LSTMCell(3)], return_sequences=True),
        *(nn.GRU(3, trainable=False), nn.LayerNormalization(center=False), nn.Dense(2)),
    ]
    y = x
    for layer in layers:
        y = layer(y)
    model = keras.Model(x, y)
    base.trainable = False
    base.layers[0].trainable = hasattr(keras, "ops")  # Keras 3 lets it train in a frozen model
    module = module_of(model)
    count = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    assert count == sum(np.prod(weight.shape) for weight in model.trainable_weights)
    assert_trains_alike(module, model, numbers(3, 6, 4))


@in_both
def test_batch_normalisation_keeps_its_momentum(keras, nn, module_of):
    layer = nn.BatchNormalization(momentum=0.7, name="norm")
    model = keras.Sequential([keras.Input((6, 4)), nn.GRU(3, return_sequences=True), layer])
    module, x = module_of(model).train(), numbers(5, 6, 4)
    assert_close(run_module(module, x)[0], model(x, training=True).numpy(), 1e-4)
    assert_close(module.norm.running_mean, layer.moving_mean.numpy())


@in_both
def test_a_model_called_with_training_off(keras, nn, module_of):
    x = keras.Input((6, 4))
    base = [nn.GRU(3, dropout=0.5, recurrent_dropout=0.5), nn.BatchNormalization(), nn.Dropout(0.5)]
    y = keras.Sequential([keras.Input((6, 4)), *base])(x, training=False)
    model = keras.Model(x, nn.Dense(2)(y))
    assert_trains_alike(module_of(model), model, numbers(3, 6, 4))


@in_both
def test_noise_has_the_size_and_the_shared_axes_of_keras(keras, nn, module_of):
    x = keras.Input((8, 6))
    layers = [
        *(nn.Dropout(0.3), nn.Dropout(0.3, noise_shape=(None, None, 1)), nn.SpatialDropout1D(0.3)),
        *(nn.GaussianNoise(0.3), nn.GaussianDropout(0.3), nn.AlphaDropout(0.3)),
        *(nn.TimeDistributed(nn.Dropout(0.3)), lambda y: nn.Attention(dropout=0.3)([y, y])),
        lambda y: nn.MultiHeadAttention(2, 3, dropout=0.3)(y, y),
        nn.SimpleRNN(4, dropout=0.3, return_sequences=True),
        nn.SimpleRNN(4, recurrent_dropout=0.3, return_sequences=True),
    ]
    model = keras.Model(x, [layer(x) for layer in layers])
    module, ones = module_of(model), np.ones((4000, 8, 6), "f")
    quiet = run_module(module, ones)
    for found, y in zip(quiet, model(ones, training=False), strict=True):
        assert_close(found, y.numpy(), 5e-5)

    def spreads(outputs):
        noises = [np.asarray(y) - clean for y, clean in zip(outputs, quiet, strict=True)]
        return [[noise.std(axis).mean() for axis in range(3)] for noise in noises]

    torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    found, expected = spreads(run_module(module.train(), ones)), spreads(model(ones, training=True))
    assert min(along_batch for along_batch, *_ in found) > 0.01
    np.testing.assert_allclose(found, expected, rtol=0.1, atol=1e-4)


def test_any_device_and_torch_export(keras, nn, module_of):
    ids = keras.Input((None,), dtype="int32")
    x = nn.Conv1D(4, 3, padding="causal")(nn.SpatialDropout1D(0.2)(nn.Embedding(9, 4)(ids)))
    x = nn.Bidirectional(nn.LSTM(3, return_sequences=True))(nn.BatchNormalization()(x))
    x = nn.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    x = nn.Rescaling([1.0, 2, 3, 4])(nn.GRU(4, reset_after=False)(x))
    model = keras.Model(ids, nn.Dense(2)(x))
    module, given = module_of(model), torch.from_numpy(IDS)
    exported = torch.export.export(module, (given,)).module()
    assert_close(exported(given).detach(), model(IDS).numpy(), 5e-5)
    y = module.to("meta").train()(given.to("meta"))
    assert (y.device.type, y.shape) == ("meta", (5, 2))
