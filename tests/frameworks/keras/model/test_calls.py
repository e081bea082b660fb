"""The arguments with which layers and nested models are called."""

import pytest

from tests.frameworks.keras.model.samples import IDS, in_both, numbers


def masked(keras):
    ids = keras.Input((6,), dtype="int32")
    return ids, keras.layers.Embedding(9, 4, mask_zero=True)(ids)


def wrapped(keras, layer):
    x = keras.Input((6, 4))
    return keras.Model(x, layer(x))


@in_both
def test_a_mask_that_is_passed_or_switched_off(keras, nn, compare):
    (ids, x), other = masked(keras), keras.Input((6,), dtype="bool")
    outputs = []
    for mask in (None, other):
        sequences = [
            nn.GRU(2, return_sequences=True),
            nn.Bidirectional(nn.SimpleRNN(2, return_sequences=True)),
            nn.TimeDistributed(nn.Dense(2)),
            nn.BatchNormalization(),
        ]
        outputs += [nn.SimpleRNN(2)(layer(x, mask=mask)) for layer in sequences]
        outputs.append(nn.GlobalAveragePooling1D()(x, mask=mask))
        outputs.append(
            nn.SimpleRNN(2)(nn.Attention()([x, x], mask=mask if mask is None else [mask, mask]))
        )
    compare(keras.Model([ids, other], outputs), IDS[:4], IDS[:4, ::-1] > 0)


@in_both
@pytest.mark.parametrize("passed", [True, False])
def test_a_nested_model_leaves_its_mask_on_the_callers_tensor(keras, nn, compare, passed):
    (ids, x), other = masked(keras), keras.Input((6,), dtype="bool")
    inside = wrapped(keras, nn.GRU(4, return_sequences=True))(x, mask=other if passed else None)
    outputs = [
        nn.SimpleRNN(2)(nn.Multiply()([x, inside])),
        nn.SimpleRNN(2)(x),
        nn.Identity()(other),
    ]
    compare(keras.Model([ids, other], outputs), IDS, IDS[::-1] > 0)


@in_both
def test_layers_around_masked_multi_head_attention(keras, nn, compare):
    ids, x = masked(keras)
    attended = nn.MultiHeadAttention(2, 3)(x, x)
    outputs = [nn.SimpleRNN(2)(y) for y in (x, attended, nn.Add()([x, attended]))]
    outputs.append(nn.Maximum()([x, attended]))
    compare(keras.Model(ids, outputs), IDS)


@in_both
@pytest.mark.parametrize("inputs_in", [list, dict])
def test_a_nested_model_called_with_a_dict(keras, nn, compare, inputs_in):
    z, a = keras.Input((6, 4), name="z"), keras.Input((6, 4), name="a")
    inputs = [z, a] if inputs_in is list else {"z": z, "a": a}
    inner = keras.Model(inputs, nn.Subtract()([nn.LSTM(2)(z), nn.GRU(2)(a)]))
    (ids, x), plain = masked(keras), keras.Input((6, 4))
    compare(keras.Model([ids, plain], inner({"z": x, "a": plain})), IDS, numbers(5, 6, 4))


def test_arguments_by_position_and_by_name(keras, nn, ops, compare):
    x, mask = keras.Input((6, 4)), keras.Input((6,), dtype="bool")
    outputs = [
        nn.GRU(6)(x, None, mask),
        nn.GRU(2)(sequences=x, training=True),
        nn.Dense(2)(inputs=x),
        nn.GlobalAveragePooling1D()(x, mask),
        nn.MultiHeadAttention(2, 3)(x, x, x, value_mask=mask),
    ]
    compare(keras.Model([x, mask], outputs), numbers(4, 6, 4), IDS[:4] > 0)
