"""Equal weights that are used in another way. Keras and torch say what each model computes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from safetensors.torch import save_file
from tf_keras.src.layers.rnn.legacy_cell_wrappers import ResidualWrapper
from tf_keras.src.layers.rnn.legacy_cells import BasicRNNCell, MultiRNNCell
from torch import nn

import cudnn_convert
from tests.cases import assert_close, case
from tests.checks.verify.ports import findings, mismatch
from tests.frameworks.tensorflow.model.models import checkpoint, freeze, run_onnx, v1

X = np.random.default_rng(0).standard_normal((2, 5, 4)).astype("f4")
NAMES_A, NAMES_B = ("squash", "mix"), ("zeta", "alpha")


def chain(kind, names, seeds, activation="tanh", custom=False):
    """Two layers of one shape after a GRU. Each seed stands for one layer's weights."""
    x = inputs = keras.Input((None, 4))
    layers = [keras.layers.GRU(4, return_sequences=True, name="front", use_bias=False)]
    for name in names:
        options = {"return_sequences": True} if kind == "LSTM" else {"activation": activation}
        layers.append(getattr(keras.layers, kind)(4, name=name, **options))
    for layer, seed in zip(layers, (9, *seeds), strict=True):
        x = layer(x)
        dice = np.random.default_rng(seed)
        layer.set_weights([dice.uniform(-1, 1, w.shape) for w in layer.get_weights()])
    return keras.Model(inputs, keras.layers.Lambda(lambda y: y * y)(x) if custom else x)


def saved(path, model):
    model.save(path)
    return path


@pytest.mark.parametrize("as_onnx", [False, True])
@pytest.mark.parametrize("kind", ["Dense", "LSTM"])
def test_two_graphs_show_a_swap_under_unrelated_names(tmp_path, kind, as_onnx):
    original = chain(kind, NAMES_A, (0, 1))
    a = saved(tmp_path / "a.keras", original)
    for seeds in ((0, 1), (1, 0)):
        port = chain(kind, NAMES_B, seeds)
        b = saved(tmp_path / "b.keras", port)
        if as_onnx:
            cudnn_convert.convert(b, b := tmp_path / "b.onnx", force=True)
        if np.allclose(port(X), original(X)):
            assert cudnn_convert.verify(a, b).warnings == []
        else:
            assert "the model differs from B's model" in mismatch(a, b).error.message
            assert mismatch(b, a)


def test_two_graphs_show_another_activation(tmp_path):
    a = saved(tmp_path / "a.keras", chain("Dense", NAMES_A, (0, 1)))
    b = saved(tmp_path / "b.keras", chain("Dense", NAMES_A, (0, 1), "softsign"))
    assert "look for another activation" in mismatch(a, b).error.message
    assert cudnn_convert.verify(a, b, stacks=["front"]).ok


def test_another_order_in_graphs_that_cannot_be_run_is_no_success(tmp_path):
    a = saved(tmp_path / "a.keras", chain("Dense", NAMES_A, (0, 1), custom=True))
    b = saved(tmp_path / "b.keras", chain("Dense", NAMES_B, (1, 0), custom=True))
    with pytest.raises(cudnn_convert.Refused, match="another order: squash = alpha, mix = zeta"):
        cudnn_convert.verify(a, b)


def test_a_saturated_output_does_not_vouch_for_the_order(tmp_path):
    for name, names, seeds in (("a", NAMES_A, (0, 1)), ("b", NAMES_B, (1, 0))):
        body = chain("Dense", names, seeds)
        start = {"kernel_initializer": "ones", "bias_initializer": keras.initializers.Constant(20)}
        head = keras.layers.Dense(1, "sigmoid", name="head", **start)
        saved(tmp_path / f"{name}.keras", keras.Model(body.input, head(body.output)))
    with pytest.raises(cudnn_convert.Refused, match="another order"):
        cudnn_convert.verify(tmp_path / "a.keras", tmp_path / "b.keras")


def test_a_model_that_was_cut_at_an_output_node_agrees_up_to_there(tmp_path):
    model = chain("Dense", NAMES_A, (0, 1))

    def frozen(name, scale):
        def probabilities(x):
            return tf.nn.softmax(tf.multiply(model(x), scale, name="logits"))

        return freeze(probabilities, tmp_path / name, tf.TensorSpec(X.shape))

    a, b = frozen("a.pb", 2.0), tmp_path / "b.onnx"
    cudnn_convert.convert(a, b, output_nodes=["logits"])
    assert_close(run_onnx(b, X)[0], 2 * np.asarray(model(X)))
    assert cudnn_convert.verify(a, b).comparisons[-1].partners == ["B's model, as far as logits"]
    assert "the model differs" in mismatch(frozen("other.pb", 3.0), b).error.message


@pytest.mark.parametrize("name", ["bare.onnx", "bare.keras"])
def test_the_layers_of_a_stack_that_is_called_twice_agree_with_it(tmp_path, name):
    source = case("tensorflow/cudnn_gru_shared").entry
    cudnn_convert.convert(source, tmp_path / name, stacks_only=True)
    assert cudnn_convert.verify(source, tmp_path / name).ok


def test_a_stack_whose_partner_may_be_a_loop_is_no_mismatch(tmp_path):
    source = state_file(tmp_path / "a", rnn=nn.LSTM(4, 5, proj_size=3))
    cudnn_convert.convert(source, tmp_path / "b.onnx", streaming=True)
    with pytest.raises(cudnn_convert.Refused, match="no partner for A: rnn"):
        cudnn_convert.verify(source, tmp_path / "b.onnx")


def test_a_checkpoint_has_its_layers_in_the_order_of_its_graph(tmp_path):
    def build():
        y = v1.placeholder(tf.float32, [None, 4], "x")
        for name in ("squash", "mix"):
            y = tf.tanh(y @ v1.get_variable(name, [4, 4]))
        return y

    a = tmp_path / "model.ckpt"
    (expected,) = checkpoint(build, a, {"x": X[0]})
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    for layer, name in ((first, "squash"), (second, "mix")):
        layer.weight = nn.Parameter(torch.tensor(tf.train.load_variable(str(a), name).T))
    assert_close(second(first(torch.tensor(X[0])).tanh()).tanh().detach().numpy(), expected)
    assert cudnn_convert.verify(a, state_file(tmp_path / "b", fc1=first, fc2=second)).ok
    swapped = state_file(tmp_path / "c", fc1=second, fc2=first)
    assert "swap the layers back" in mismatch(a, swapped).error.message


def test_a_stack_that_stays_unrolled_is_no_mismatch(tmp_path):
    def build():
        steps = tf.unstack(v1.placeholder(tf.float32, [None, 5, 4], "x"), axis=1)
        lengths = v1.placeholder(tf.int32, [None], "lengths")
        ys, _ = v1.nn.static_rnn(BasicRNNCell(3), steps, None, tf.float32, lengths)
        return tf.stack(ys, 1)

    a, b, lengths = tmp_path / "model.ckpt", tmp_path / "b.onnx", np.array([5, 2], np.int32)
    (expected,) = checkpoint(build, a, {"x": X, "lengths": lengths})
    cudnn_convert.convert(a, b, output_nodes=["y0"])
    assert_close(run_onnx(b, X, lengths)[0], expected)
    with pytest.raises(cudnn_convert.Refused, match="no difference was found"):
        cudnn_convert.verify(a, b)


def test_a_reversal_far_from_its_stack_is_no_mismatch(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 5, 4], "x")
        towers = [MultiRNNCell([ResidualWrapper(BasicRNNCell(4)) for _ in "12"]) for _ in "fb"]
        return tf.concat(v1.nn.bidirectional_dynamic_rnn(*towers, x, dtype=tf.float32)[0], 2)

    a, b = tmp_path / "model.ckpt", tmp_path / "b.onnx"
    (expected,) = checkpoint(build, a, {"x": X})
    cudnn_convert.convert(a, b, output_nodes=["y0"])
    assert_close(run_onnx(b, X)[0], expected)
    assert cudnn_convert.verify(a, b).ok


@pytest.mark.parametrize("name", ["b.h5", "b.onnx"])
def test_a_bidirectional_layer_with_go_backwards_agrees_with_itself(tmp_path, name):
    behind, ahead = keras.layers.GRU(3, go_backwards=True), keras.layers.GRU(3)
    layer = keras.layers.Bidirectional(behind, backward_layer=ahead)
    a = saved(tmp_path / "a.keras", keras.Sequential([keras.Input((5, 4)), layer]))
    cudnn_convert.convert(a, tmp_path / name)
    assert cudnn_convert.verify(a, tmp_path / name).ok
    assert cudnn_convert.verify(tmp_path / name, a).ok


def test_a_model_that_agrees_is_not_run_with_time_and_batch_swapped(tmp_path):
    layers = [keras.layers.Cropping1D(1), keras.layers.GRU(2), keras.layers.Dense(2)]
    a = saved(tmp_path / "a.keras", keras.Sequential([keras.Input((6, 3)), *layers]))
    cudnn_convert.convert(a, tmp_path / "b.onnx")
    assert cudnn_convert.verify(a, tmp_path / "b.onnx").comparisons[-1].partners == ["B's model"]


def state_file(path, **layers):
    state = nn.ModuleDict(layers).state_dict()
    save_file({name.replace(":", "."): t.contiguous() for name, t in state.items()}, path)
    return path


@pytest.mark.parametrize(
    ("names_a", "names_b"),
    [
        (("encoder", "decoder", "head"), ("module:encoder", "module:decoder", "module:head")),
        (("encoder_dense", "decoder_dense", "head"), ("encoder:fc", "decoder:proj", "out")),
        (("fc1", "fc2", "head"), ("dense", "dense_1", "out")),
    ],
)
def test_names_that_have_something_in_common_show_a_swap(tmp_path, names_a, names_b):
    first, second, third = (nn.Linear(3, 3) for _ in range(3))
    a = state_file(tmp_path / "a", **dict(zip(names_a, (first, second, third), strict=True)))
    b = state_file(tmp_path / "b", **dict(zip(names_b, (first, second, third), strict=True)))
    assert cudnn_convert.verify(a, b).warnings == []
    b = state_file(tmp_path / "b", **dict(zip(names_b, (second, first, third), strict=True)))
    assert "swap the layers back" in mismatch(a, b).error.message


def test_an_order_that_no_file_shows_is_a_warning(tmp_path):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    a = state_file(tmp_path / "a", mix=first, squash=second)
    report = cudnn_convert.verify(a, state_file(tmp_path / "b", zeta=first, alpha=second))
    assert "paired by value: mix = zeta, squash = alpha" in report.warnings[0].message


def test_a_layer_that_lost_its_bias(tmp_path):
    layer, bare = nn.Linear(3, 2), nn.Linear(3, 2, bias=False)
    bare.weight = layer.weight
    a, b = state_file(tmp_path / "a", head=layer), state_file(tmp_path / "b", out=bare)
    assert "B's layer has no such bias" in mismatch(a, b).error.message
    assert "A's layer has no such bias" in mismatch(b, a).error.message
    nn.init.zeros_(layer.bias)
    assert cudnn_convert.verify(state_file(a, head=layer), b).ok


def channels_first(weight):
    """For inputs of (2 channels, 3 positions), where the source flattened (3, 2)."""
    return nn.Parameter(weight.unflatten(1, (3, 2)).transpose(1, 2).flatten(1))


def test_columns_for_another_flatten_are_named(tmp_path):
    linear, lstm = nn.Linear(6, 4), nn.LSTM(6, 5)
    a = state_file(tmp_path / "a", head=linear, rnn=lstm)
    x = torch.randn(1, 3, 2)
    expected = linear(x.flatten(1))
    linear.weight, lstm.weight_ih_l0 = map(channels_first, (linear.weight, lstm.weight_ih_l0))
    assert torch.allclose(linear(x.transpose(1, 2).flatten(1)), expected, atol=1e-6)
    report = mismatch(a, state_file(tmp_path / "b", head=linear, rnn=lstm))
    assert findings(report) == [("flatten_order", 0, "forward")]
    assert report.error.message.count("a Flatten of (2, 3), not of (3, 2)") == 2


@pytest.mark.parametrize("permutes", [True, False])
def test_two_graphs_show_whether_those_columns_are_right(tmp_path, permutes):
    def model(*front):
        layers = [keras.layers.GRU(2, return_sequences=True), *front, keras.layers.Flatten()]
        return keras.Sequential([keras.Input((3, 4)), *layers, keras.layers.Dense(4)])

    original = model()
    port = model(keras.layers.Permute((2, 1))) if permutes else model()
    *others, kernel, bias = original.get_weights()
    port.set_weights([*others, kernel.reshape(3, 2, 4).swapaxes(0, 1).reshape(6, 4), bias])
    a, b = saved(tmp_path / "a.keras", original), saved(tmp_path / "b.keras", port)
    assert np.allclose(port(X[:, :3]), original(X[:, :3]), atol=1e-6) == permutes
    if permutes:
        assert cudnn_convert.verify(a, b).ok
    else:
        assert "in the order of a Flatten" in mismatch(a, b).error.message
