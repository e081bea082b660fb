import pytest

import cudnn_convert
from tests.frameworks.keras.model.samples import IDS, in_both, in_keras_2, numbers


def side_by_side(keras, shape, layers):
    """One model with an output for each layer, because saving is what takes the time."""
    x = keras.Input(shape)
    return keras.Model(x, [layer(x) for layer in layers])


def test_activations(keras, nn, compare):
    names = [
        *("relu", "tanh", "sigmoid", "hard_sigmoid", "softmax", "softplus", "softsign", "elu"),
        *("selu", "exponential", "swish", "gelu", "mish", "linear", "relu6", "leaky_relu"),
        *("log_softmax", "log_sigmoid", "hard_silu", "hard_tanh", "tanh_shrink", "celu"),
        *("hard_shrink", "soft_shrink", "squareplus"),
    ]
    layers = [
        *(nn.Activation(name) for name in names if hasattr(keras.activations, name)),
        nn.ReLU(),
        nn.ReLU(max_value=1.5, negative_slope=0.1, threshold=0.4),
        nn.LeakyReLU(),
        nn.LeakyReLU(0.05),
        nn.ELU(0.7),
        nn.PReLU(),
        nn.PReLU(shared_axes=[1]),
        nn.PReLU(shared_axes=[2]),
        nn.PReLU(shared_axes=[1, 2]),
        nn.TimeDistributed(nn.PReLU()),
        nn.Softmax(axis=1),
        nn.Softmax(axis=[1, 2]),
        nn.Dense(3, activation=nn.LeakyReLU(0.1)),
        nn.Dense(2, activation="softmax", use_bias=False),
    ]
    compare(side_by_side(keras, (6, 5), layers), 3 * numbers(2, 6, 5))


def test_normalisation_and_what_only_training_does(keras, nn, compare):
    layers = [
        nn.BatchNormalization(),
        nn.BatchNormalization(axis=1, scale=False, epsilon=0.1),
        nn.BatchNormalization(center=False),
        nn.LayerNormalization(),
        nn.LayerNormalization(axis=[1, 2], center=False),
        nn.LayerNormalization(axis=1, epsilon=0.3),
        nn.LayerNormalization(center=False, scale=False),
        nn.GroupNormalization(1),
        nn.GroupNormalization(-1, scale=False),
        nn.GroupNormalization(3, axis=1),
        nn.GroupNormalization(-1, center=False, scale=False),
        nn.UnitNormalization(),
        nn.Normalization(mean=[1, 2, 3, 4, 5], variance=[2, 1, 4, 3, 9]),
        nn.Normalization(axis=None, mean=2, variance=3, invert=True),
        nn.Rescaling(0.5, offset=-1),
        nn.Dropout(0.5),
        nn.SpatialDropout1D(0.5),
        nn.GaussianNoise(0.5),
        nn.GaussianDropout(0.5),
        nn.ActivityRegularization(l2=0.1),
    ]
    compare(side_by_side(keras, (6, 5), layers), numbers(2, 6, 5))


@pytest.mark.parametrize(("stated", "steps"), [(11, 11), (None, 11), (None, 12), (None, 13)])
def test_one_dimension(keras, nn, compare, stated, steps):
    layers = [
        nn.Conv1D(3, 4, activation="relu"),
        nn.Conv1D(3, 4, padding="same", use_bias=False),
        nn.Conv1D(3, 4, padding="same", strides=3),
        nn.Conv1D(3, 2, padding="same", strides=3),
        nn.Conv1D(3, 3, padding="causal", dilation_rate=2),
        nn.Conv1D(3, 3, padding="causal", strides=2),
        nn.Conv1D(3, 2, padding="same", dilation_rate=3),
        nn.SeparableConv1D(3, 3, depth_multiplier=2, padding="same"),
        nn.DepthwiseConv1D(3, depth_multiplier=2, strides=2),
        nn.Conv1DTranspose(3, 5, strides=2, padding="same"),
        nn.Conv1DTranspose(3, 2, strides=3, padding="same"),
        nn.Conv1DTranspose(3, 2, strides=3),
        nn.Conv1DTranspose(3, 3, strides=2),
        nn.Conv1DTranspose(3, 2, strides=3, output_padding=2),
        nn.MaxPooling1D(3),
        nn.MaxPooling1D(3, 2, padding="same"),
        nn.MaxPooling1D(2, 3, padding="same"),
        nn.AveragePooling1D(4, 3, padding="same"),
        nn.AveragePooling1D(2, 1, padding="same"),
        nn.GlobalMaxPooling1D(),
        nn.GlobalAveragePooling1D(keepdims=True),
        nn.ZeroPadding1D((1, 2)),
        nn.Cropping1D((2, 0)),
        nn.Cropping1D(1),
        nn.UpSampling1D(3),
    ]
    compare(side_by_side(keras, (stated, 4), layers), numbers(2, steps, 4))


def test_two_dimensions(keras, nn, compare):
    layers = [
        nn.Conv2D(3, (3, 2), strides=(2, 1), padding="same"),
        nn.Conv2D(6, (2, 3), groups=2),
        nn.Conv2D(3, 2, dilation_rate=(2, 3)),
        nn.SeparableConv2D(3, (2, 3), activation="tanh"),
        nn.DepthwiseConv2D((3, 2), depth_multiplier=2, padding="same"),
        nn.Conv2DTranspose(3, (3, 4), strides=(2, 3), padding="same"),
        nn.MaxPooling2D((2, 3), padding="same"),
        nn.AveragePooling2D((3, 2), (2, 1), padding="same"),
        nn.GlobalAveragePooling2D(),
        nn.GlobalMaxPooling2D(data_format="channels_first"),
        nn.ZeroPadding2D(((1, 0), (2, 3))),
        nn.ZeroPadding2D((1, 2), data_format="channels_first"),
        nn.Cropping2D(((1, 0), (0, 2))),
        nn.UpSampling2D((2, 3)),
        nn.BatchNormalization(),
        nn.Permute((2, 3, 1)),
        nn.Reshape((7, -1)),
        nn.Reshape((-1, 16)),
        nn.Flatten(),
        nn.Flatten(data_format="channels_first"),
    ]
    compare(side_by_side(keras, (7, 8, 4), layers), numbers(2, 7, 8, 4))


def test_three_dimensions(keras, nn, compare):
    layers = [
        nn.Conv3D(3, (2, 3, 2), strides=(1, 2, 2), padding="same"),
        nn.MaxPooling3D((1, 2, 3)),
        nn.AveragePooling3D(2, padding="same"),
        nn.GlobalMaxPooling3D(),
        nn.ZeroPadding3D((1, 2, 0)),
        nn.Cropping3D((1, 0, 2)),
        nn.UpSampling3D((1, 2, 2)),
        nn.TimeDistributed(nn.Conv2D(2, 2)),
        nn.TimeDistributed(nn.Flatten()),
    ]
    compare(side_by_side(keras, (4, 5, 6, 2), layers), numbers(2, 4, 5, 6, 2))


def test_merges(keras, nn, compare):
    a, b, v = keras.Input((6, 5)), keras.Input((6, 5)), keras.Input((5,))
    outputs = [
        *(kind()([a, b, a]) for kind in (nn.Add, nn.Multiply, nn.Average, nn.Maximum, nn.Minimum)),
        nn.Subtract()([a, b]),
        nn.Add()([a, v]),
        nn.Concatenate()([a, b]),
        nn.Concatenate(axis=1)([a, nn.RepeatVector(2)(v)]),
        nn.Dot(2)([a, b]),
        nn.Dot(1, normalize=True)([a, b]),
        nn.Dot((2, 1))([a, v]),
        nn.Dot(-1)([v, a]),
        nn.Dot(1, normalize=True)([v, v]),
    ]
    compare(keras.Model([a, b, v], outputs), numbers(2, 6, 5), numbers(3, 6, 5)[1:], numbers(2, 5))


def test_attention(keras, nn, compare):
    query, value = keras.Input((None, 5)), keras.Input((None, 5))
    outputs = [
        nn.Attention()([query, value]),
        *nn.Attention(use_scale=True)([query, value, value], return_attention_scores=True),
        nn.Attention(use_scale=True, score_mode="concat")([query, query], use_causal_mask=True),
        nn.AdditiveAttention()([query, value]),
        nn.MultiHeadAttention(2, 3, value_dim=4)(query, value),
        nn.MultiHeadAttention(2, 3, use_bias=False)(query, query, use_causal_mask=True),
        *nn.MultiHeadAttention(3, 2, output_shape=4)(
            query=query, value=value, key=value, return_attention_scores=True
        ),
    ]
    compare(keras.Model([query, value], outputs), numbers(2, 4, 5), numbers(2, 7, 5))


def test_layer_norm_by_the_root_mean_square(keras, nn, ops, compare):
    layers = [nn.LayerNormalization(axis=axis, rms_scaling=True) for axis in (1, -1)]
    compare(side_by_side(keras, (6, 5), layers), numbers(2, 6, 5) + 1)


def test_softmax_without_an_axis(keras, nn, ops, compare):
    compare(side_by_side(keras, (6, 5), [nn.Softmax(axis=None), nn.GRU(2)]), numbers(2, 6, 5))


@in_both
def test_augmentation_does_nothing_outside_training(keras, nn, compare):
    layers = [
        *(nn.RandomFlip(), nn.RandomRotation(0.2), nn.RandomZoom(0.2)),
        *(nn.RandomTranslation(0.2, 0.2), nn.RandomContrast(0.2), nn.RandomBrightness(0.2)),
    ]
    compare(side_by_side(keras, (6, 5, 3), layers), numbers(2, 6, 5, 3))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_lora(keras, nn, ops, compare, suffix):
    layers = [nn.Embedding(9, 4), nn.Conv1D(3, 2), nn.GRU(3), nn.Dense(2)]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
    for index in (0, 1, 3):
        layers[index].enable_lora(2, lora_alpha=3)
    compare(model, IDS, suffix=suffix)


@in_keras_2
def test_batch_renormalisation(keras, nn, compare):
    layers = [keras.Input((6, 4)), nn.GRU(3), nn.BatchNormalization(renorm=True)]
    compare(keras.Sequential(layers), numbers(2, 6, 4))


def test_a_quantized_layer_is_refused_by_name(keras, nn, ops, tmp_path):
    model = keras.Sequential([keras.Input((6, 4)), nn.GRU(3), nn.Dense(2, name="head")])
    model.layers[-1].quantize("int8")
    model.save(tmp_path / "model.keras")
    with pytest.raises(cudnn_convert.Refused, match=r"head .*quantized"):
        cudnn_convert.convert(tmp_path / "model.keras", tmp_path / "model.onnx")
