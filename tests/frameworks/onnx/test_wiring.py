"""What surrounds a recurrent node, in graphs from torch's exporter and from onnx's helpers."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import cudnn_convert
from tests.cases import assert_close
from tests.frameworks.onnx.graphs import X, model_of, recurrent, weights, write
from tests.frameworks.onnx.running import run_onnx

pytestmark = pytest.mark.filterwarnings("ignore")
node = helper.make_node


class Net(torch.nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.function(*inputs, **self.layers)


def exported(folder, function, inputs=(X,), free=None, **layers):
    path, tensors = folder / "model.onnx", tuple(map(torch.from_numpy, inputs))
    names = {"input_names": ["x"], "dynamic_axes": {"x": free or {}}}
    torch.onnx.export(Net(function, **layers).eval(), tensors, path, dynamo=False, **names)
    return path


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x, rnn: rnn(x.flip(0))[0].flip(0), {}),
        (lambda x, rnn: rnn(x.flip(0))[0].flip(0), {"num_layers": 2}),
        (lambda x, rnn: rnn(x.flip(0))[0].flip(0), {"num_layers": 2, "bidirectional": True}),
        (lambda x, rnn: rnn(x.index_select(0, torch.arange(5, -1, -1)))[0].flip(0), {}),
        (
            lambda x, rnn: rnn(x.transpose(0, 1).flip(1))[0].flip(1).transpose(0, 1),
            {"batch_first": True},
        ),
        (lambda x, rnn: rnn(x.flip(1))[0].flip(1), {}),
        (lambda x, rnn: rnn(x.flip(0).flip(-3))[0], {}),
    ],
    ids=["slice", "deep", "both ways", "gather", "batch first", "batch axis", "twice"],
)
def test_a_reversed_input_counts_as_the_direction(tmp_path, function, options):
    path = exported(tmp_path, function, rnn=torch.nn.GRU(3, 4, **options))
    y = X
    for stack in cudnn_convert.load(path).stacks:
        cudnn_convert.convert(path, tmp_path / "out.onnx", stacks=[stack.name], force=True)
        (y,) = run_onnx(tmp_path / "out.onnx", y)
    assert_close(y, run_onnx(path, X)[0])
    assert cudnn_convert.verify(path, runtime=True).checked == ["runtime"]


def test_a_reversal_is_followed_through_an_embedding(tmp_path):
    layers = {"embed": torch.nn.Embedding(5, 3), "rnn": torch.nn.GRU(3, 4, batch_first=True)}
    ids = np.ones((2, 6), "int64")
    path = exported(
        tmp_path, lambda x, embed, rnn: rnn(embed(x.flip(1)).relu())[0], [ids], **layers
    )
    assert cudnn_convert.load(path).stacks[0].go_backwards


@pytest.mark.parametrize(
    ("function", "options", "what"),
    [
        (lambda x, rnn: rnn(x)[0], {}, None),
        (lambda x, rnn: rnn(x)[0], {"bidirectional": True, "batch_first": True}, None),
        (lambda x, rnn: rnn(2 * x)[0], {}, "(Mul)"),
        (lambda x, rnn: rnn(x)[0].softmax(-1), {}, "(Softmax)"),
        (lambda x, rnn: rnn(x)[0][-1], {}, "(Gather)"),
        (lambda x, rnn: rnn(x)[1], {}, "the final state"),
        (lambda x, rnn: rnn(x, x[:1])[0], {}, "the initial state"),
        (lambda x, rnn: rnn(x)[0], {"num_layers": 2}, "the connection"),
    ],
)
def test_a_runnable_export_leaves_out_no_computation_unasked(tmp_path, function, options, what):
    path = exported(tmp_path, function, free={0: "a", 1: "b"}, rnn=torch.nn.GRU(3, 3, **options))
    found = cudnn_convert.load(path).other_computation
    assert [what in entry for entry in found] == [True] if what else not found
    if what:
        with pytest.raises(cudnn_convert.Refused, match="--stacks-only"):
            cudnn_convert.convert(path, tmp_path / "out.keras")


def test_sequence_lengths_are_other_computation(tmp_path):
    nodes = [recurrent(inputs=["X", "W", "R", "B", "lengths"])]
    path = write(tmp_path, model_of(nodes, weights() | {"lengths": np.int32([3, 6])}))
    assert cudnn_convert.load(path).other_computation == ["the sequence lengths of Y"]


@pytest.mark.parametrize("options", [{}, {"num_layers": 3, "bidirectional": True}])
def test_our_own_stacks_have_no_other_computation(tmp_path, options):
    stacks = {"a": torch.nn.LSTM(3, 4, **options), "b": torch.nn.GRU(5, 2, **options)}
    torch.save(torch.nn.ModuleDict(stacks), tmp_path / "in.pt")
    cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.onnx")
    assert cudnn_convert.load(tmp_path / "out.onnx").other_computation == []


def test_a_batch_norm_has_the_rank_of_its_input(tmp_path):
    layers = {"norm": torch.nn.BatchNorm2d(2)}
    path = exported(tmp_path, lambda x, norm: norm(x.relu()), [X[..., None]], **layers)
    report = cudnn_convert.convert(path, tmp_path / "out.safetensors")
    assert report.modules == {"layers.norm": "nn.BatchNorm2d(2, eps=1e-05)"}


def test_a_layer_norm_over_more_axes_than_its_weight_is_no_torch_layer(tmp_path):
    arrays = {"scale": np.ones(3, "f"), "shift": np.zeros(3, "f")}
    nodes = [node("LayerNormalization", ["X", *arrays], ["Y"], axis=1)]
    report = cudnn_convert.convert(write(tmp_path, model_of(nodes, arrays)), tmp_path / "out.npz")
    assert not report.modules
    assert list(np.load(tmp_path / "out.npz")) == list(arrays)


def test_convolutions_that_share_weights_keep_their_own_strides(tmp_path):
    nodes = [node("Conv", ["X", "k"], ["a"]), node("Conv", ["a", "k"], ["Y"], strides=[2])]
    path = write(tmp_path, model_of(nodes, {"k": np.ones((2, 2, 1), "f")}))
    report = cudnn_convert.convert(path, tmp_path / "out.npz")
    assert ["stride" in usage for usage in report.modules.values()] == [False, True]


@pytest.mark.parametrize("batch", [1, 3])
def test_runtime_finds_the_batch_that_a_state_input_demands(tmp_path, batch):
    inputs = np.ones((6, batch, 3), "f"), np.ones((1, batch, 4), "f")
    free, rnn = {0: "time", 1: "batch"}, torch.nn.GRU(3, 4)
    path = exported(tmp_path, lambda x, h, rnn: rnn(x, h)[0], inputs, free, rnn=rnn)
    report = cudnn_convert.verify(path, runtime=True)
    assert (report.checked, report.warnings) == (["runtime"], [])


def test_a_whole_model_that_never_runs_does_not_pass_runtime(tmp_path):
    nodes = [recurrent(output="steps"), node("Reshape", ["steps", "shape"], ["Y"])]
    path = write(tmp_path, model_of(nodes, weights() | {"shape": np.array([1, 1, 1, 7])}))
    onnx.checker.check_model(path)
    with pytest.raises(cudnn_convert.CheckFailed, match="the whole model") as caught:
        cudnn_convert.convert(path, tmp_path / "out.onnx", runtime=True)
    assert "runtime" not in caught.value.report.checked
    assert not (tmp_path / "out.onnx").exists()
