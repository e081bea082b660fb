"""An optimizer's slots in a rewritten checkpoint, judged by TensorFlow's next step."""

import shutil
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn import legacy_cells

import cudnn_convert
from tests.cases import DATA, assert_close
from tests.frameworks.tensorflow.graphs import v1
from tests.frameworks.tensorflow.test_custom_cells import Cell, reordered_lstm

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32")
GATES = {"activation": "tanh", "recurrent_activation": "sigmoid"}


def stored(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


@pytest.mark.parametrize("optimizers", [tf_keras.optimizers, tf_keras.optimizers.legacy])
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_keras_layers_take_the_same_step_after_cudnn_and_back(cell, optimizers, tmp_path):
    def built():
        layer = getattr(tf_keras.layers, cell)(3, unroll=True, name="stack")
        layer(X)
        return tf.train.Checkpoint(layer=layer, optimizer=optimizers.Adam(0.05))

    def step(objects, scale):
        def loss():
            return scale * tf.reduce_sum(objects.layer(X) ** 2)

        objects.optimizer.minimize(loss, objects.layer.weights)

    source, restored = built(), built()
    step(source, 5.0)
    source.write(str(tmp_path / "a.ckpt"))
    cudnn_convert.convert(tmp_path / "a.ckpt", tmp_path / "b.ckpt", layout="cudnn", facts=GATES)
    on_gpu = stored(tmp_path / "b.ckpt").values()
    assert sum(np.shape(t) == ({"GRU": 18, "LSTM": 24}[cell],) for t in on_gpu) == 3
    report = cudnn_convert.convert(tmp_path / "b.ckpt", tmp_path / "c.ckpt")
    assert not [note for note in report.notes if note.kind == "dropped"]
    step(restored, 1.0)
    restored.read(str(tmp_path / "c.ckpt")).assert_existing_objects_matched()
    for objects in (source, restored):
        step(objects, -1.0)
    for found, expected in zip(restored.layer.weights, source.layer.weights, strict=True):
        assert_close(found, expected, 1e-6)


def test_the_slots_of_a_buffer_go_where_its_weights_go(tmp_path):
    """A cuDNN layer's own Saver wrote the canonical copy, which shows where each value belongs."""
    run = DATA / "tensorflow" / "cudnn_lstm_training_folder" / "run"
    for path in run.glob("model.ckpt-900.*"):
        shutil.copy(path, tmp_path)
    values = stored(tmp_path / "model.ckpt-900")
    (buffer,) = (key for key in values if key.endswith("opaque_kernel"))
    values = {key: value for key, value in values.items() if not key.startswith(f"{buffer}/")}
    values[f"{buffer}/Momentum"] = 3 * values[buffer]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "gpu.ckpt"),
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(values.values()),
    )
    report = cudnn_convert.convert(tmp_path / "gpu.ckpt", tmp_path / "cpu.ckpt")
    assert any("half as far" in note.message for note in report.notes)
    found = stored(tmp_path / "cpu.ckpt")
    canonical = [key for key in values if "cudnn_compatible" in key]
    assert canonical
    for key in canonical:  # a bias's slot is the mean of two, where the bias is their sum
        assert_close(found[f"{key}/Momentum"], (1.5 if key.endswith("bias") else 3) * values[key])
    cudnn_convert.convert(tmp_path / "cpu.ckpt", tmp_path / "back.ckpt", layout="cudnn")
    cudnn_convert.convert(tmp_path / "back.ckpt", tmp_path / "again.ckpt")
    for key, value in stored(tmp_path / "again.ckpt").items():
        assert_close(value, found[key], 1e-7)


@pytest.mark.parametrize("is_standard", [True, False])
def test_slots_follow_their_variables_out_of_a_checkpoint_with_a_graph(is_standard, tmp_path):
    def trained(make_cell, restored_from=None, saved_to=None):
        """The output after a further step."""
        with tf.Graph().as_default(), v1.Session() as session:
            x = tf.unstack(v1.placeholder_with_default(np.tile(X, 2), [4, 3, 4]))
            cells, scope = (
                legacy_cells.MultiRNNCell([make_cell()]),
                "net/rnn" if restored_from else "net",
            )
            y = v1.nn.static_rnn(cells, x, dtype=tf.float32, scope=scope)[0][-1]
            y = y @ v1.get_variable("head", [4, 2])
            step = v1.train.MomentumOptimizer(0.1, 0.9).minimize(tf.reduce_sum(y**2))
            session.run(v1.global_variables_initializer())
            if restored_from:
                v1.train.Saver().restore(session, str(restored_from))
            else:
                session.run(step)
                v1.train.Saver().save(session, str(saved_to))
            session.run(step)
            return session.run(y)

    source, path = tmp_path / "a.ckpt", tmp_path / "b.ckpt"
    standard = partial(legacy_cells.BasicLSTMCell, 4)
    cell = partial(standard, forget_bias=0.5) if is_standard else partial(Cell, reordered_lstm)
    expected = trained(cell, saved_to=source)
    report = cudnn_convert.convert(source, path, target_forget_bias=1.0)
    dropped = [note for note in report.notes if note.kind == "dropped"]
    if is_standard:
        assert not dropped
        assert_close(trained(standard, path), expected)
    else:  # by their names, the slots would go to the wrong gates
        assert "Momentum" in dropped[0].message
        assert [key for key in stored(path) if "Momentum" in key] == ["head/Momentum"]
