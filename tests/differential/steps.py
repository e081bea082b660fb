"""What a random model is made of. `g` is the `Draft`, and `x` is (batch, time, features)."""

import tensorflow as tf

from tests.differential.operations import operation

_ACTIVATIONS = ("relu", "tanh", "sigmoid", "hard_sigmoid", "softmax", "elu", "selu", "swish")
_ACTIVATIONS += ("gelu", "softplus", "softsign", "linear", "mish")
_KERAS_3_ACTIVATIONS = ("leaky_relu", "relu6", "hard_silu", "log_softmax", "hard_tanh", "celu")


def activation(g):
    return g.pick(*_ACTIVATIONS, *(_KERAS_3_ACTIVATIONS if g.is_keras_3 else ()))


def cell_options(g, kind):
    options = g.some(0.2, activation=[activation(g), "relu"], use_bias=[False], dropout=[0.3])
    if kind != "SimpleRNN":
        options |= g.some(0.2, recurrent_activation=["hard_sigmoid"])
    return options | (g.some(reset_after=[False]) if kind == "GRU" else {})


def one_way(g, **options):
    kinds = ("LSTM", "GRU", "SimpleRNN")
    options = g.some(0.15, go_backwards=[True], zero_output_for_mask=[True]) | options
    if g.chance(0.85):
        kind = g.pick(*kinds)
        options |= g.some(0.1, unroll=[g.time is not None])
        return g.layer(kind, g.pick(2, 3), **cell_options(g, kind), **options)
    chosen = [g.pick(*kinds) for _ in range(g.pick(1, 2))]
    cells = [g.layer(f"{kind}Cell", g.pick(2, 3), **cell_options(g, kind)) for kind in chosen]
    return g.layer("RNN", cells if cells[1:] else cells[0], **options)


def recurrent_layer(g, **options):
    options = {"return_sequences": True} | options
    forward = one_way(g, **options)
    if g.chance(0.65):
        return forward
    more = g.some(merge_mode=["sum", "mul", "ave"])
    if g.chance(0.2):
        more = {"backward_layer": one_way(g, **options, go_backwards=not forward.go_backwards)}
    both = g.layer("Bidirectional", forward, **more)
    if g.chance(0.2):
        g.to_freeze.append(g.pick(both.forward_layer, both.backward_layer))
    return both


def dense_layer(g):
    return g.layer("Dense", g.pick(2, 3), **g.some(activation=[activation(g)], use_bias=[False]))


def pointwise_layer(g):
    kind, options = g.pick(
        ("Activation", {"activation": activation(g)}),
        ("ReLU", g.some(max_value=[0.5], negative_slope=[0.1], threshold=[0.2])),
        ("LeakyReLU", {}),
        ("ELU", g.some(alpha=[0.7])),
        ("PReLU", {"shared_axes": [1]}),
        ("Softmax", g.some(axis=[1, [1, 2]])),
        ("Rescaling", {"scale": 0.5, "offset": g.pick(0.0, -1.0)}),
        ("Identity", {}),
        ("Masking", {}),
        (g.pick("Dropout", "SpatialDropout1D", "GaussianDropout"), {"rate": 0.4}),
        ("GaussianNoise", {"stddev": 0.5}),
        ("ActivityRegularization", {"l2": 0.1}),
    )
    return g.layer(kind, **options)


def normalising_layer(g):
    affine = g.some(0.25, center=[False], scale=[False], epsilon=[0.1])
    kind, options = g.pick(
        ("BatchNormalization", affine | g.some(axis=[1])),
        ("LayerNormalization", affine | g.some(0.5, axis=[1, [1, 2], -2])),
        ("UnitNormalization", g.some(axis=[1])),
        ("Normalization", {"axis": None, "mean": 0.5, "variance": 2.0}),
    )
    return g.layer(kind, **options)


def window_layer(g):
    spacing = g.pick({}, {}, {"strides": 2}, {"dilation_rate": 2})
    window = {"kernel_size": g.pick(1, 2, 3), "padding": g.pick("same", "valid", "causal")}
    window |= spacing | g.some(activation=[activation(g)], use_bias=[False])
    pool = {"pool_size": g.pick(2, 3)} | g.some(0.5, strides=[1, 2], padding=["same"])
    kind, options = g.pick(
        ("Conv1D", window | {"filters": 3}),
        ("Conv1D", window | {"filters": 2}),
        ("SeparableConv1D", window | {"filters": 3} | g.some(depth_multiplier=[2])),
        ("DepthwiseConv1D", window | g.some(depth_multiplier=[2])),
        ("Conv1DTranspose", window | {"filters": 2, "dilation_rate": 1}),
        (g.pick("MaxPooling1D", "AveragePooling1D"), pool),
        ("ZeroPadding1D", {"padding": g.pick(1, (2, 0))}),
        ("Cropping1D", {"cropping": g.pick(1, (0, 1))}),
        ("UpSampling1D", {}),
        ("Permute", {"dims": (2, 1)}),
        ("Reshape", {"target_shape": (-1, g.pick(1, 2, 3))}),
    )
    return g.layer(kind, **options)


def distributed_layer(g):
    if g.chance(0.7):
        return g.layer("TimeDistributed", dense_layer(g))
    inner = g.keras.Sequential([dense_layer(g), g.layer("BatchNormalization")])
    return g.layer("TimeDistributed", inner)


LAYERS = (
    *(recurrent_layer, dense_layer, pointwise_layer, normalising_layer, window_layer),
    distributed_layer,
)
"""Each makes a layer from a sequence to a sequence."""


def mask_argument(g, x):
    """Mostly nothing; else a mask that is an input or is computed, or None."""
    if g.chance(0.75):
        return {}
    if g.chance(0.3):
        return {"mask": None}
    if g.depth == 0 and g.chance(0.6):
        return {"mask": g.add_input(g.padding())}
    return {"mask": x[:, :, 0] > -0.1}


def training_argument(g):
    return g.some(0.1, training=[False, False, None])


def state_argument(g, layer, x):
    if g.chance(0.75):
        return {}
    halves = (
        [layer.forward_layer, layer.backward_layer] if hasattr(layer, "merge_mode") else [layer]
    )
    sizes = tf.nest.flatten([half.cell.state_size for half in halves])
    summary = g.call(g.layer("GlobalMaxPooling1D"), x)
    return {"initial_state": [g.call(g.layer("Dense", size), summary) for size in sizes]}


def recurrent(g, x, **options):
    layer = recurrent_layer(g, **options)
    keywords = mask_argument(g, x) | state_argument(g, layer, x) | training_argument(g)
    return g.call(layer, x, **keywords)


def plain(g, x):
    layer = g.pick(*LAYERS[1:])(g)
    takes_mask = type(layer).__name__ in ("TimeDistributed", "BatchNormalization")
    return g.call(layer, x, **training_argument(g), **(mask_argument(g, x) if takes_mask else {}))


def low_rank(g, x):
    layer = dense_layer(g)
    y = g.call(layer, x)
    if g.is_keras_3:
        g.log(f"{layer.name}.enable_lora(2)")
        layer.enable_lora(2)
    return y


def partner(g, x):
    """Another sequence of the same shape."""
    alike = [y for y in g.seen if y.shape[1] == x.shape[1] and y is not x]
    y = g.sequence() if g.depth == 0 and g.chance(0.3) else g.pick(*alike or [x])
    return y if y.shape[2] == x.shape[2] and y is not x else g.call(g.layer("Dense", x.shape[2]), y)


def merge(g, x):
    pair = g.dice.sample([x, partner(g, x)], 2)
    kind, options = g.pick(
        (g.pick("Add", "Subtract", "Average"), {}),
        (g.pick("Multiply", "Maximum", "Minimum"), {}),
        ("Concatenate", g.some(0.5, axis=[1, -2, 2])),
        ("Dot", {"axes": g.pick(1, 2)} | g.some(normalize=[True])),
    )
    return g.call(g.layer(kind, **options), pair)


def attention(g, x):
    value, keywords = g.pick(x, partner(g, x)), g.some(0.2, use_causal_mask=[True])
    if g.chance(0.4):
        layer = g.layer("MultiHeadAttention", 2, 2, **g.some(use_bias=[False], dropout=[0.1]))
        return g.call(layer, x, value, **keywords)
    layer = g.layer(g.pick("Attention", "AdditiveAttention"), use_scale=g.chance(0.5))
    return g.call(layer, [x, value], **keywords)


def shared(g, x):
    layer, other = g.pick(recurrent_layer, dense_layer, nested_model)(g), partner(g, x)
    return g.call(
        g.layer(g.pick("Subtract", "Concatenate")), [g.call(layer, y) for y in (x, other)]
    )


def nested_model(g):
    g.depth += 1
    model = g.keras.Sequential([g.pick(*LAYERS)(g) for _ in range(g.pick(1, 2))])
    g.depth -= 1
    g.log(f"{model.name} = Sequential of the above")
    return model


def nested(g, x):
    if g.depth > 1 or g.chance(0.3):
        return g.call(nested_model(g), x, **training_argument(g))
    given = [x, partner(g, x)] if g.chance(0.5) else [x]
    names = [f"{letter}_inner{len(g.recipe)}" for letter in g.dice.sample("amz", len(given))]
    inputs = [g.keras.Input(x.shape[1:], name=name) for name in names]
    outer, g.seen, g.depth = g.seen, list(inputs), g.depth + 1
    y = inputs[0]
    if inputs[1:]:
        y = g.call(g.layer("Subtract"), [y, g.call(g.layer("Dense", x.shape[2]), inputs[1])])
    y = g.grow(y, g.pick(1, 2))
    g.seen, g.depth = outer, g.depth - 1
    by_name = dict(zip(names, given, strict=True))
    if g.chance(0.3):
        keys = g.pick(names, ["second", "first"][: len(names)])
        inputs, given = (dict(zip(keys, side, strict=True)) for side in (inputs, given))
    elif inputs[1:]:
        given = g.pick(given, by_name)
    else:
        inputs, given = inputs[0], x
    model = g.keras.Model(inputs, y)
    g.log(f"{model.name} = Model of the above, with inputs {names} in a {type(inputs).__name__}")
    if g.chance(0.15):
        g.to_freeze.append(model)
    keywords = mask_argument(g, x) if given is x else {}
    return g.call(model, given, **keywords, **training_argument(g))


STEPS = {
    recurrent: 5,
    plain: 6,
    operation: 3,
    merge: 3,
    nested: 2,
    attention: 1,
    shared: 1,
    low_rank: 0.3,
}
"""With their odds."""


def last_step(g, x):
    return recurrent(g, x, return_sequences=False)


def with_states(g, x):
    return recurrent(g, x, return_sequences=g.chance(0.5), return_state=True)


def pooled(g, x):
    kind = g.pick(
        "GlobalAveragePooling1D", "GlobalAveragePooling1D", "GlobalMaxPooling1D", "Flatten"
    )
    y = recurrent(g, x)
    keywords = mask_argument(g, y) if "Average" in kind else {}
    return g.call(dense_layer(g), g.call(g.layer(kind), y, **keywords))


def repeated(g, x):
    return recurrent(g, g.call(g.layer("RepeatVector", 6), last_step(g, x)))


ENDINGS = (recurrent, recurrent, last_step, last_step, with_states, pooled, repeated)
"""Each has a recurrent layer, which also shows the mask that reaches it."""
