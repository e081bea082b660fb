"""What a checkpoint without its graph cannot show is asked for, and only that."""

import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
import torch

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, assert_recorded_outputs, case
from tests.frameworks.tensorflow.graphs import buffer_of, save, stored
from tests.modules import CELLS, arrays_of, output_of, sequence, torch_module

NO_GRAPH = case("tensorflow/forget_bias_0_no_meta")


def open_keys(source, tmp_path, name="out.safetensors", **options):
    with pytest.raises(Refused, match="does not show") as refusal:
        cudnn_convert.convert(source, tmp_path / name, **options)
    return set(re.findall(r"--set \S*?(\w+)=", str(refusal.value)))


def cell(scope, inputs, gates=4, leaves=("kernel", "bias"), state=7):
    arrays = np.ones((inputs + state, 7 * gates), "f"), np.ones(7 * gates, "f")
    return {f"{scope}/{leaf}": array for leaf, array in zip(leaves, arrays, strict=True)}


MULTI = "rnn/multi_rnn_cell/cell_0"
BASIC = {"forget_bias", "activation"}
PROJECTION = {"rnn/lstm_cell/projection/kernel": np.ones((7, 3), "f")}


@pytest.mark.parametrize(
    ("arrays", "keys"),
    [
        (cell("rnn/basic_lstm_cell", 5), BASIC),
        (cell("rnn/basic_lstm_cell", 7), BASIC | {"residual"}),
        (cell(f"{MULTI}/basic_lstm_cell", 7), BASIC | {"residual", "num_layers"}),
        (cell(f"{MULTI}/basic_lstm_cell", 7, leaves=("weights", "biases")), BASIC | {"residual"}),
        (cell("rnn/lstm_cell", 5), BASIC | {"cell_clip"}),
        (cell("rnn/lstm_cell", 5, state=3) | PROJECTION, BASIC | {"cell_clip", "proj_clip"}),
        (cell("lstm_fused_cell", 5), {"forget_bias", "cell_clip"}),
        (cell("rnn/basic_rnn_cell", 5, 1), {"activation"}),
        (cell(f"{MULTI}/cudnn_compatible_lstm_cell", 7), {"residual", "num_layers"}),
        (cell("bidirectional_rnn/fw/basic_lstm_cell", 5), BASIC | {"bidirectional"}),
        (cell("rnn/my_lstm_cell", 5), BASIC | {"cell_clip", "standard_cell"}),
    ],
)
def test_one_refusal_has_the_options_of_the_cells_class(arrays, keys, tmp_path):
    assert open_keys(save(tmp_path / "model", arrays), tmp_path) == keys


def test_a_model_that_runs_also_needs_the_direction(tmp_path):
    source = save(tmp_path / "model", cell("rnn/basic_lstm_cell", 5))
    assert open_keys(source, tmp_path, "out.onnx") == BASIC | {"go_backwards"}


def test_no_default_vouches_for_a_class_of_the_users(tmp_path):
    source = save(tmp_path / "model", cell("rnn/my_lstm_cell", 5))
    assert open_keys(source, tmp_path, assume_defaults=True) == {"standard_cell"}


def test_an_old_block_lstm_clips_by_default(tmp_path):
    source = save(tmp_path / "old", cell("RNN/LSTMBlockCell", 5, leaves="Wb"))
    with pytest.raises(Refused, match="clipped at 3"):
        cudnn_convert.convert(source, tmp_path / "out.safetensors", assume_defaults=True)


def test_the_meta_is_the_evidence(tmp_path):
    recorded = case("tensorflow/multi_forget_bias_0")
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path, strict=True)
    (note,) = (note for note in report.notes if note.kind == "inferred")
    assert note.message == "forget_bias=0.0 activation=tanh, from model.ckpt.meta"


def test_a_copy_needs_no_facts(tmp_path):
    cudnn_convert.convert(NO_GRAPH.entry, tmp_path / "copy.ckpt", strict=True)
    assert_recorded_outputs(NO_GRAPH, tmp_path / "copy.ckpt", tmp_path, assume_defaults=True)
    assert "forget_bias" in open_keys(NO_GRAPH.entry, tmp_path, "gpu.ckpt", layout="cudnn")


@pytest.mark.parametrize("layout", ["gemm", "cudnn"])
@pytest.mark.parametrize("kind", CELLS)
def test_our_own_checkpoint_needs_only_cell_and_sizes(kind, layout, tmp_path):
    arrays, facts = arrays_of(torch_module(Shape(kind, 7, 7, 2)), "rnn."), {"cell": kind}
    np.savez(tmp_path / "source.npz", **arrays)
    cudnn_convert.convert(tmp_path / "source.npz", tmp_path / "m.ckpt", facts=facts, layout=layout)
    facts["num_layers"] = 2
    cudnn_convert.convert(tmp_path / "m.ckpt", tmp_path / "back.npz", facts=facts)
    with np.load(tmp_path / "back.npz") as back:
        (last,) = (key for key in back if key.endswith("weight_hh_l1"))
        assert_close(back[last], arrays["rnn.weight_hh_l1"], 0)


def test_a_rewrite_does_not_print_a_guessed_activation(tmp_path):
    buffer = buffer_of(torch_module(Shape("rnn_relu", 5, 7)))
    source = save(tmp_path / "gpu", {"net/opaque_kernel": buffer})
    facts = {
        "cell": "rnn",
        "input_size": 5,
        "hidden_size": 7,
        "num_layers": 1,
        "bidirectional": False,
    }
    report = cudnn_convert.convert(source, tmp_path / "cpu.ckpt", facts=facts)
    assert "BasicRNNCell(7, activation=...)" in report.stacks[0].usage


def test_moving_averages_stand_in_only_if_the_user_says_so(tmp_path):
    recorded = case("tensorflow/cudnn_lstm_half_no_meta")
    averages = {f"{k}/ExponentialMovingAverage": a for k, a in stored(recorded.entry).items()}
    source = save(tmp_path / "averages", averages)
    assert open_keys(source, tmp_path, assume_defaults=True) == {"moving_averages"}
    assert_recorded_outputs(recorded, source, tmp_path, {"moving_averages": True})


def test_a_folder_with_one_checkpoint_means_that_one(tmp_path):
    recorded = case("tensorflow/multi_forget_bias_0")
    folder = shutil.copytree(recorded.folder, tmp_path / "run", copy_function=shutil.copyfile)
    (folder / "probes.npz").unlink()
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-7"')
    assert_recorded_outputs(recorded, folder, tmp_path, strict=True)


def test_a_cell_with_layers_of_its_own_is_no_lstm(tmp_path):
    import tf_keras

    class NormalisedCell(tf_keras.layers.LSTMCell):
        def build(self, shape):
            super().build(shape)
            self.norm = tf_keras.layers.LayerNormalization()

        def call(self, x, states):
            return super().call(self.norm(x), states)

    layer = tf_keras.layers.RNN(NormalisedCell(4))
    layer(tf.zeros([1, 2, 5]))
    source = tf.train.Checkpoint(layer=layer).write(str(tmp_path / "model"))
    with pytest.raises(Refused, match="also has layer/cell/norm/"):
        cudnn_convert.convert(source, tmp_path / "out.onnx", stacks_only=True, assume_defaults=True)


def test_a_cudnn_layers_names_count_only_with_nothing_else_in_their_scope(tmp_path):
    arrays = cell(f"net/{MULTI}/cudnn_compatible_lstm_cell", 7)
    cudnn_convert.convert(save(tmp_path / "layer", arrays), tmp_path / "layer.safetensors")
    wrapped = cudnn_convert.load(tmp_path / "layer", facts={"residual": True})
    assert wrapped.other_computation == ["the residual connections of net"]
    arrays[f"net/{MULTI}/carry_w"] = np.ones((7, 7), "f")
    assert "residual" in open_keys(save(tmp_path / "wrapped", arrays), tmp_path)


@pytest.mark.parametrize("skips", [False, True])
def test_a_buffer_that_cudnn_5_may_have_written_does_not_show_skip_input(skips, tmp_path):
    module = torch_module(Shape("lstm", 7, 7))
    source = save(tmp_path / "gpu", {"lstm_params": buffer_of(module)})
    facts = {"cell": "lstm", "input_size": 7, "hidden_size": 7, "num_layers": 1}
    assert open_keys(source, tmp_path, facts=facts) == {"skip_input", *facts}
    facts |= {"skip_input": skips, "skip_input_bias": True}
    if skips:
        module.state_dict()["weight_ih_l0"].copy_(torch.eye(7).repeat(4, 1))
    (stack,) = cudnn_convert.load(source, facts=facts).stacks
    assert_close(run_stack(stack, sequence(7)), output_of(module, sequence(7)))
