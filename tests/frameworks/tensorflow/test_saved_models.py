"""What lies around the stacks of a SavedModel: other layers, Keras's metadata and other files."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

import cudnn_convert
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.errors import CheckFailed, Refused
from cudnn_convert.frameworks.tensorflow.rewrite import rewriter
from tests.cases import DATA, assert_close, case
from tests.frameworks.tensorflow.graphs import v1
from tests.frameworks.tensorflow.test_keras_exports import X, exported, layers


def lstm(**options):
    return layers.LSTM(3, return_sequences=True, **options)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("layer", [lstm, lambda: layers.Bidirectional(lstm())])
def test_a_bare_layer_is_the_whole_model(layer, gpu, tmp_path):
    exported(layer(), tmp_path / "model", gpu)
    assert cudnn_convert.load(tmp_path / "model").other_computation == []


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda x: layers.Softmax()(lstm()(layers.Rescaling(3.0)(x))), "rescaling.*|Softmax"),
        (lambda x: lstm()(x, mask=x[:, :, 0] > 0), "mask|Select"),
        (lambda x: lstm()(x, initial_state=[x[:, 0, :3]] * 2), "initial state"),
        (lambda x: lstm()(lstm()(x)), "connection"),
        (lambda x: lstm(go_backwards=True)(x), "the order"),
    ],
)
def test_a_runnable_export_does_not_drop_other_computation(build, named, tmp_path):
    exported(build, tmp_path / "model")
    with pytest.raises(Refused, match=f"({named}).*--stacks-only"):
        cudnn_convert.convert(tmp_path / "model", tmp_path / "out.keras")


def test_a_transposed_convolution_is_told_by_its_op(tmp_path):
    convolution = layers.Conv1DTranspose(3, 2, name="up")
    first = lstm()
    due = exported(lambda x: convolution(first(x)), tmp_path / "model")
    report = cudnn_convert.convert(tmp_path / "model", tmp_path / "out.pt")
    ((name, constructor),) = report.modules.items()
    assert constructor.startswith("nn.ConvTranspose1d(3, ")
    assert "stride=..." in constructor
    module, state = torch.nn.ConvTranspose1d(3, 3, 2), torch.load(tmp_path / "out.pt")
    module.load_state_dict({role: state[f"{name}.{role}"] for role in ("weight", "bias")})
    assert_close(
        module(torch.tensor(first(X).numpy()).transpose(1, 2)).transpose(1, 2).detach(), due
    )


def test_keras_2_states_a_stride(tmp_path):
    model = tf_keras.Sequential([tf_keras.layers.Conv1D(4, 2, strides=2, input_shape=(6, 5))])
    model.save(tmp_path / "model")
    report = cudnn_convert.convert(tmp_path / "model", tmp_path / "out.pt")
    assert list(report.modules.values()) == ["nn.Conv1d(5, 4, 2, stride=2)"]


@pytest.mark.parametrize("serves", [False, True])
def test_keras_2_loads_rewritten_cudnn_layers(serves, tmp_path):
    """Keras's own loader of CuDNN weights into plain layers gives the expected output."""

    def network(lstm, gru):
        both = tf_keras.layers.Bidirectional(lstm(4, return_sequences=True), input_shape=(6, 5))
        return tf_keras.Sequential([both, gru(3), tf_keras.layers.Dense(2)])

    old = tf_keras.src.layers
    on_gpu = network(old.CuDNNLSTM, old.CuDNNGRU)
    dice = np.random.default_rng(0)
    on_gpu.set_weights([dice.uniform(-0.5, 0.5, w.shape) for w in on_gpu.get_weights()])
    serve = tf.function(lambda x: on_gpu(x), input_signature=[tf.TensorSpec([None, 6, 5])])
    # Keras fails to trace these layers one by one.
    on_gpu.save(tmp_path / "gpu", save_traces=False, signatures=serve if serves else None)
    on_gpu.save_weights(str(tmp_path / "weights.h5"))
    on_cpu = network(old.LSTM, old.GRU)
    on_cpu.load_weights(str(tmp_path / "weights.h5"))
    cudnn_convert.convert(tmp_path / "gpu", tmp_path / "cpu")
    loaded = tf_keras.models.load_model(tmp_path / "cpu")
    assert_close(loaded(X), on_cpu(X))
    assert [w.shape for w in loaded.weights] == [w.shape for w in on_cpu.weights]
    if serves:
        saved = tf.saved_model.load(tmp_path / "cpu")
        assert_close(saved.signatures["serving_default"](x=X)["output_0"], on_cpu(X))
    assert not cudnn_convert.load(tmp_path / "cpu").needs_cudnn


def test_keras_2_loads_a_rewritten_model_of_tensorflow_1(tmp_path):
    folder = DATA / "tensorflow/keras_cudnn_saved_model"
    cudnn_convert.convert(folder / "gpu", tmp_path / "cpu")
    with np.load(folder / "outputs.npz") as recorded:
        assert_close(tf_keras.models.load_model(tmp_path / "cpu")(recorded["x"]), recorded["y"])


def check_structure(source, output):
    options = Options(layout="gemm", destination=output)
    rewriter.check_structure(cudnn_convert.load(source), cudnn_convert.load(output), options)


@pytest.mark.parametrize("name", ["tf2export/lstm", "tensorflow/cudnn_lstm_training_folder"])
def test_a_rewrite_keeps_every_other_file(name, tmp_path):
    source = shutil.copytree(case(name).entry, tmp_path / "gpu", copy_function=shutil.copyfile)
    extras = ["labels.txt", "assets/vocabulary.txt", "assets.extra/warmup", "notes/a/b.json"]
    for extra in extras:
        (source / extra).parent.mkdir(parents=True, exist_ok=True)
        (source / extra).write_text(extra)
    cudnn_convert.convert(source, tmp_path / "cpu")
    assert [(tmp_path / "cpu" / extra).read_text() for extra in extras] == extras
    (tmp_path / "cpu/labels.txt").unlink()
    with pytest.raises(CheckFailed, match=r"labels\.txt"):
        check_structure(source, tmp_path / "cpu")


def test_an_output_inside_its_source_does_not_hold_itself(tmp_path):
    entry = case("tf2export/lstm").entry
    source = shutil.copytree(entry, tmp_path / "gpu", copy_function=shutil.copyfile)
    cudnn_convert.convert(source, source / "cpu")
    assert {path.name for path in (source / "cpu").iterdir()} == {"saved_model.pb", "variables"}


def test_the_structure_check_sees_a_lost_collection(tmp_path):
    source, meta = case("tensorflow/cudnn_gru_shared").entry, tmp_path / "cpu.ckpt.meta"
    cudnn_convert.convert(source, tmp_path / "cpu.ckpt")
    graph = v1.MetaGraphDef.FromString(meta.read_bytes())
    del graph.collection_def[tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES]
    meta.write_bytes(graph.SerializeToString())
    with pytest.raises(CheckFailed, match="collection"):
        check_structure(source, tmp_path / "cpu.ckpt")


def gelu(x):
    return x * tf.sigmoid(1.702 * x)


@pytest.mark.parametrize("kind", ["LSTM", "SimpleRNN"])
@pytest.mark.parametrize("activation", ["gelu", "swish", gelu])
def test_a_users_activation_is_not_taken_for_the_one_of_its_name(kind, activation, tmp_path):
    layer = getattr(tf_keras.layers, kind)(3, activation=activation)
    tf_keras.Sequential([tf_keras.Input((None, 5)), layer]).save(str(tmp_path / "model"))
    (stack,) = cudnn_convert.load(tmp_path / "model").stacks
    assert bool(stack.variant.opaque) == (activation is gelu)
    assert activation is gelu or stack.activation == activation


def test_without_a_graph_an_activation_that_may_be_a_users_is_asked_about(tmp_path):
    layer = tf_keras.layers.GRU(3, activation=gelu)
    model = tf_keras.Sequential([tf_keras.Input((None, 5)), layer])
    model.save(str(tmp_path / "model"), save_traces=False, signatures={})
    with pytest.raises(Refused, match="standard_cell"):
        cudnn_convert.convert(tmp_path / "model", tmp_path / "out.onnx", stacks_only=True)
