import numpy as np
import pytest
import tensorflow as tf
from tf_keras.src.layers.rnn import legacy_cells

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.stack import Shape
from tests.cases import DATA, assert_close, assert_recorded_outputs, case, cases, convertible
from tests.frameworks.tensorflow.graphs import buffer_of, save, stored, v1
from tests.frameworks.tensorflow.model.models import checkpoint as save_graph
from tests.modules import torch_module

VARIANTS = DATA / "tensorflow/cell_variants"


def variant(name, suffix=".pb", **options):
    """The checkpoint, its input and the output that TensorFlow 1.15 computed."""
    with np.load(VARIANTS / "outputs.npz") as recorded:
        x, y = recorded[f"{name}.x"], recorded[f"{name}.y"]
    return cudnn_convert.load(VARIANTS / f"{name}{suffix}", **options), x, y


@pytest.mark.parametrize("recorded", convertible("tensorflow", "tf2export"), ids=str)
def test_torch_reproduces_every_stack(recorded, tmp_path):
    defaults = bool(recorded.facts)  # a case states only where it departs from them
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path, assume_defaults=defaults)
    sizes = ("cell", "layout", "input_size", "hidden_size", "num_layers", "bidirectional")
    found = [[getattr(stack, size) for size in sizes] for stack in report.stacks]
    assert found == [[stack[size] for size in sizes] for stack in recorded.stacks]
    if "output" in recorded.about:  # a graph states every fact
        assert not [note for note in report.warnings if note.kind in ("assumed", "inferred")]


@pytest.mark.parametrize("recorded", [c for c in cases("tensorflow") if c.refuse], ids=str)
def test_other_cells_are_described_and_refused(recorded, tmp_path):
    (stack,) = cudnn_convert.load(recorded.entry).stacks
    x, y = recorded.probe()
    assert_close(run_stack(stack, x), y)
    with pytest.raises(Refused, match=r"peepholes|reset gate"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    ("name", "layers"),
    {
        "dropout": [2],
        "repeated": [3],
        "repeated_static": [2],
        "same_bi": [1],
        "widths": [1, 1],
        "mixed": [1, 1],
        "clip": [1],
        "relu_lstm": [1],
        "relu_rnn": [2],
        "block": [2],
        "compat_gru": [2],
        "named": [1],
        "k_gru": [1],
        "k_back_unroll": [1],
        "k_bi": [1],
        "reversed": [1],
        "folded": [1],
        "partitioned": [1],
        "named_rnn": [1],
        "own": [1],
    }.items(),
)
def test_the_graph_says_what_a_cell_computes(name, layers):
    checkpoint, y, due = variant(name)
    assert [stack.shape.num_layers for stack in checkpoint.stacks] == layers
    for stack in checkpoint.stacks:
        y = run_stack(stack, y)
    assert_close(y, due)


@pytest.mark.parametrize(("name", "fact"), [("multi", "forget_bias"), ("cudnn", "standard_cell")])
def test_tensorflow_1_cells_as_objects(name, fact):
    with pytest.raises(Refused, match=fact):
        variant(f"objects_{name}", ".index")
    checkpoint, x, due = variant(f"objects_{name}", ".index", assume_defaults=True)
    (stack,) = checkpoint.stacks
    assert stack.name == "enc"
    assert_close(run_stack(stack, x), due)


def test_a_time_reversed_fused_cell_runs_backwards():
    checkpoint, x, due = variant("fused_both_ways")
    assert not checkpoint.refusals
    assert_close(np.concatenate([run_stack(stack, x) for stack in checkpoint.stacks], 2), due)


def test_an_op_between_bidirectional_layers_separates_them():
    checkpoint, x, due = variant("relu_between")
    lower, upper = checkpoint.stacks
    assert_close(run_stack(upper, np.maximum(run_stack(lower, x), 0)), due)


@pytest.mark.parametrize("name", ["projclip", "scaled_rnn", "softmax_rnn", "layernorm"])
def test_a_cell_with_other_equations_is_refused(name, tmp_path):
    with pytest.raises(Refused, match=r"changes its state|standard cell|no cuDNN"):
        cudnn_convert.convert(VARIANTS / f"{name}.pb", tmp_path / "out.safetensors")


def test_residual_layers_are_separate_stacks():
    checkpoint, y, due = variant("residual")
    assert "residual" in checkpoint.export_notes[0].message
    for stack in checkpoint.stacks:
        y = y + run_stack(stack, y)
    assert_close(y, due)


@pytest.mark.parametrize(("copy", "spoiled"), [("canonical", "opaque"), ("opaque", "gates/k")])
def test_the_user_chooses_between_two_copies_that_differ(copy, spoiled, tmp_path):
    recorded = case("tensorflow/cudnn_gru_shared")
    arrays = stored(recorded.entry)
    arrays[min(key for key in arrays if spoiled in key)][3] += 1
    edited = save(tmp_path / "edited", arrays)
    with pytest.raises(Refused, match="cudnn_copy=canonical"):
        cudnn_convert.convert(edited, tmp_path / "out.safetensors")
    assert_recorded_outputs(recorded, edited, tmp_path, {"cudnn_copy": copy})


def test_the_two_copies_are_one_stack_in_different_scopes_too(tmp_path):
    recorded = case("tensorflow/cudnn_gru_shared")
    arrays = {
        key.replace("cudnn_gru/stack", "stack"): a for key, a in stored(recorded.entry).items()
    }
    assert arrays.keys() != stored(recorded.entry).keys()
    report = assert_recorded_outputs(recorded, save(tmp_path / "built", arrays), tmp_path)
    assert [(stack.name, stack.layout) for stack in report.stacks] == [("cudnn_gru", "cudnn")]


def test_other_layers_take_torchs_shapes(tmp_path):
    import torch

    recorded = case("tensorflow/cudnn_lstm_training_folder")
    report = cudnn_convert.convert(recorded.entry, tmp_path / "out.pt", strict=True)
    model = torch.nn.ModuleDict({k: eval(v, {"nn": torch.nn}) for k, v in report.modules.items()})
    lstm = eval(report.stacks[0].usage, {"nn": torch.nn})
    model["encoder"] = torch.nn.ModuleDict({"cudnn_lstm": lstm})
    model.load_state_dict(torch.load(tmp_path / "out.pt"))
    x = model.embedding(torch.from_numpy(recorded.probes["model.x"]).long())
    y = model.logits(lstm(x.transpose(0, 1))[0].transpose(0, 1))
    assert_close(y.detach(), recorded.probes["model.y"])


def test_a_keras_2_model_with_unused_cudnn_functions_is_not_called_broken():
    assert not cudnn_convert.load(case("tf2export/keras2_both_paths").entry).needs_cudnn


@pytest.mark.parametrize(
    ("name", "listed"),
    {
        "dropout": "",
        "repeated_static": "",
        "same_bi": "",
        "reversed": "",
        "k_bi": "",
        "residual": "add",
        "relu_between": "Relu",
        "widths": "connection",
    }.items(),
)
def test_what_a_graph_computes_besides_its_stacks(name, listed):
    found = " ".join(variant(name)[0].other_computation)
    assert listed in found
    assert bool(found) == bool(listed)


def test_a_loop_after_the_stack_is_other_computation(tmp_path):
    with tf.Graph().as_default() as graph:
        params = tf.constant(buffer_of(torch_module(Shape("gru", 5, 7))))
        x, h = v1.placeholder(tf.float32, [6, 3, 5]), tf.zeros([1, 3, 7])
        y = tf.raw_ops.CudnnRNN(input=x, input_h=h, input_c=0.0, params=params, rnn_mode="gru")[0]
        (tmp_path / "bare.pb").write_bytes(graph.as_graph_def().SerializeToString())
        v1.while_loop(lambda _: True, tf.exp, [y], maximum_iterations=2)
    (tmp_path / "loop.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert not cudnn_convert.load(tmp_path / "bare.pb").other_computation
    assert cudnn_convert.load(tmp_path / "loop.pb").other_computation


def test_bare_variables_do_not_show_which_half_of_a_bidirectional_runs_backwards():
    recorded = case("tensorflow/objects_keras3")
    report = cudnn_convert.inspect(recorded.entry, facts=recorded.facts)
    (both,) = (stack.name for stack in report.stacks if stack.bidirectional)
    assert (both, "go_backwards") in [(fact.where, fact.key) for fact in report.open_facts]


@pytest.mark.parametrize("has_graph", [False, True])
def test_a_convolutions_groups_come_from_the_graph_or_stay_open(has_graph, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [1, 5, 5, 6], "x")
        y = tf.nn.conv2d(x, v1.get_variable("conv2d/kernel", [3, 3, 2, 9]), 1, "VALID")
        y = tf.reshape(y, [9, 1, 9])
        return v1.nn.static_rnn(legacy_cells.BasicRNNCell(2), tf.unstack(y), dtype=tf.float32)[1]

    save_graph(build, tmp_path / "model", {"x": np.ones((1, 5, 5, 6))})
    if not has_graph:
        (tmp_path / "model.meta").unlink()
    report = cudnn_convert.convert(tmp_path / "model", tmp_path / "out.pt", assume_defaults=True)
    channels, groups = (6, 3) if has_graph else ("...", "...")
    assert report.modules["conv2d"].startswith(f"nn.Conv2d({channels}, 9")
    assert f"groups={groups}" in report.modules["conv2d"]
