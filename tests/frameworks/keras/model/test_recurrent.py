import numpy as np
import pytest

from tests.frameworks.keras.model.samples import IDS, in_both, in_keras_2, numbers

WHOLE = {"return_sequences": True, "return_state": True}


def recurrent_layers(nn):
    return [
        nn.LSTM(3, **WHOLE),
        nn.LSTM(3, go_backwards=True, recurrent_activation="hard_sigmoid", **WHOLE),
        nn.LSTM(2, activation="relu", use_bias=False),
        nn.LSTM(2, activation="selu", go_backwards=True, **WHOLE),
        nn.GRU(3, go_backwards=True),
        nn.GRU(3, reset_after=False, activation="softsign", **WHOLE),
        nn.GRU(3, activation="linear", zero_output_for_mask=True, **WHOLE),
        nn.GRU(2, activation="gelu", reset_after=False, zero_output_for_mask=True),
        nn.SimpleRNN(3, activation="elu", go_backwards=True, **WHOLE),
        nn.SimpleRNN(2, activation="hard_sigmoid", **WHOLE),
        nn.RNN([nn.LSTMCell(3), nn.GRUCell(2)], go_backwards=True, **WHOLE),
        nn.Bidirectional(nn.LSTM(3, recurrent_activation="hard_sigmoid", **WHOLE)),
        nn.Bidirectional(nn.GRU(3, return_state=True), merge_mode="sum"),
        nn.Bidirectional(nn.SimpleRNN(3, activation="relu", **WHOLE), merge_mode=None),
        nn.Bidirectional(nn.SimpleRNN(3, activation="linear"), merge_mode="mul"),
        nn.Bidirectional(
            nn.GRU(2, go_backwards=True, return_sequences=True),
            backward_layer=nn.GRU(2, return_sequences=True),
            merge_mode="ave",
        ),
        nn.Bidirectional(nn.LSTM(2, **WHOLE), backward_layer=nn.GRU(3, go_backwards=True, **WHOLE)),
    ]


def flattened(outputs):
    import tensorflow as tf

    return tf.nest.flatten(outputs)


def test_every_cell_direction_and_merge(keras, nn, compare):
    x = keras.Input((None, 4))
    model = keras.Model(x, flattened([layer(x) for layer in recurrent_layers(nn)]))
    compare(model, numbers(3, 6, 4))


def test_every_cell_with_padding_and_holes(keras, nn, compare):
    ids = keras.Input((None,), dtype="int32")
    x = nn.Embedding(9, 4, mask_zero=True)(ids)
    compare(keras.Model(ids, flattened([layer(x) for layer in recurrent_layers(nn)])), IDS)


@pytest.mark.parametrize("mask", ["none", "attached", "passed"])
def test_initial_states(keras, nn, compare, mask):
    ids, passed = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="bool")
    start = keras.Input((3,))
    x = nn.Embedding(9, 4, mask_zero=mask == "attached")(ids)
    states = [start, *(nn.Dense(3)(start) for _ in range(3))]
    more = {"mask": passed} if mask == "passed" else {}
    outputs = [
        nn.LSTM(3, **WHOLE)(x, initial_state=states[:2], **more),
        nn.GRU(3, go_backwards=True, **WHOLE)(x, initial_state=start, **more),
        nn.SimpleRNN(3, **WHOLE)(x, initial_state=[start], **more),
        nn.LSTM(3, activation="selu", **WHOLE)(x, initial_state=states[2:], **more),
        nn.Bidirectional(nn.LSTM(3, **WHOLE))(x, initial_state=states, **more),
        nn.Bidirectional(nn.SimpleRNN(3, **WHOLE))(x, initial_state=states[:2], **more),
        nn.Activation("linear")(passed),
    ]
    compare(keras.Model([ids, passed, start], flattened(outputs)), IDS, IDS > 0, numbers(5, 3))


def test_masks_pass_through_layers_as_in_keras(keras, nn, compare):
    x = keras.Input((None, 4))
    masked = nn.Masking(2.5)(x)
    between = [
        nn.Dense(3),
        nn.Dropout(0.1),
        nn.BatchNormalization(),
        nn.LayerNormalization(),
        nn.Rescaling(2.0),
        nn.Identity(),
        nn.Conv1D(2, 1),
        nn.GRU(2, return_sequences=True),
        nn.Bidirectional(nn.GRU(2, return_sequences=True)),
        nn.TimeDistributed(nn.Dense(2)),
        keras.Sequential([nn.Dense(2), nn.ReLU()]),
        lambda y: y * 2,
        lambda y: nn.Attention()([y, y]),
    ]
    results = [layer(masked) for layer in between]
    outputs = [*results, *(nn.SimpleRNN(2)(y) for y in results)]
    outputs.append(nn.GlobalAveragePooling1D()(masked))
    compare(keras.Model(x, outputs), np.where(IDS[:4, :, None], numbers(4, 6, 4), 2.5).astype("f"))


def test_merges_of_different_masks(keras, nn, compare):
    ids = [keras.Input((6,), dtype="int32") for _ in range(2)]
    a, b = (nn.Embedding(9, 4, mask_zero=True)(each) for each in ids)
    plain = nn.Embedding(9, 4)(ids[0])
    kinds = [nn.Add, nn.Multiply, nn.Maximum, nn.Average, nn.Concatenate]
    merged = [kind()(pair) for kind in kinds for pair in ([a, b], [plain, b], [a, plain])]
    merged.append(nn.Concatenate(axis=1)([a, b]))
    outputs = [*merged, *(nn.SimpleRNN(2)(y) for y in merged)]
    compare(keras.Model(ids, outputs), IDS, IDS[::-1, ::-1].copy())


def test_masked_attention(keras, nn, compare):
    ids = [keras.Input((None,), dtype="int32") for _ in range(2)]
    query, value = (nn.Embedding(9, 4, mask_zero=True)(each) for each in ids)
    outputs = [
        nn.Attention()([query, value], return_attention_scores=True),
        nn.AdditiveAttention()([query, query], use_causal_mask=True),
    ]
    outputs.append(nn.MultiHeadAttention(2, 3)(query, value))
    compare(keras.Model(ids, flattened(outputs)), IDS, IDS[::-1, 1:].copy())


def test_documents_of_sentences(keras, nn, compare):
    sentence = keras.Sequential(
        [keras.Input((6,), dtype="int32"), nn.Embedding(9, 4, mask_zero=True), nn.GRU(3)]
    )
    ids = keras.Input((5, 6), dtype="int32")
    words = nn.Embedding(9, 4, mask_zero=True)(ids)
    outputs = [nn.LSTM(2)(nn.TimeDistributed(sentence)(ids)), nn.TimeDistributed(nn.GRU(2))(words)]
    compare(keras.Model(ids, outputs), np.stack([IDS, IDS[::-1]]))


@in_both
def test_unrolled_layers_with_padding(keras, nn, compare):
    ids, options = keras.Input((6,), dtype="int32"), {"unroll": True, "return_sequences": True}
    layers = [
        nn.Bidirectional(nn.SimpleRNN(2, **options)),
        nn.SimpleRNN(2, go_backwards=True, zero_output_for_mask=True, **options),
    ]
    x = nn.Embedding(9, 4, mask_zero=True)(ids)
    compare(keras.Model(ids, [layer(x) for layer in layers]), IDS)


@in_both
def test_leaky_relu_by_name_and_as_a_layer(keras, nn, compare):
    x = keras.Input((None, 4))
    layers = [
        nn.LSTM(3, activation="leaky_relu", **WHOLE),
        nn.SimpleRNN(3, activation="softmax"),
        nn.GRU(3, activation=nn.LeakyReLU(0.05), recurrent_activation=nn.ReLU(max_value=1.0)),
        nn.Bidirectional(nn.SimpleRNN(2, activation=nn.LeakyReLU(0.4))),
    ]
    compare(keras.Model(x, flattened([layer(x) for layer in layers])), numbers(3, 6, 4))


@in_both
@pytest.mark.parametrize("half", ["forward_layer", "backward_layer"])
def test_one_frozen_half(keras, nn, compare, half):
    both = nn.Bidirectional(nn.GRU(3, return_sequences=True))
    model = keras.Sequential([keras.Input((6, 4)), both])
    getattr(both, half).trainable = False
    compare(model, numbers(3, 6, 4))


@in_keras_2
def test_time_major(keras, nn, compare):
    x = keras.Input((None, 4))
    outputs = [
        nn.LSTM(3, time_major=True, go_backwards=True, **WHOLE)(x),
        nn.Bidirectional(nn.GRU(3, time_major=True, return_sequences=True))(x),
        nn.SimpleRNN(3, time_major=True)(x),
    ]
    compare(keras.Model(x, flattened(outputs)), numbers(6, 2, 4))
