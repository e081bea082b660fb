import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaFunction
from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, assert_recorded_outputs, case, cases, convertible
from tests.frameworks.torch7.assembling import (
    chain,
    cudnn_rnn,
    instances,
    load,
    module,
    recurrence,
    save,
    seq_lstm,
)
from tests.modules import CELLS, output_of, sequence, torch_module

WITH_REFERENCE = [c for c in convertible("torch7") if (c.folder / "reference_gemm.t7").exists()]


def exported(name, tmp_path):
    """The other layers as the report's constructors make them, with their weights loaded."""
    recorded = case(f"torch7/{name}")
    report = cudnn_convert.convert(
        recorded.entry, tmp_path / "out.safetensors", strict=True, force=True
    )
    state, layers = load_file(tmp_path / "out.safetensors"), []
    for path, constructor in report.modules.items():
        layer, prefix = eval(constructor, {"nn": nn}).eval(), f"{path}." * bool(path)
        keys = (key for key in layer.state_dict() if key != "num_batches_tracked")
        layer.load_state_dict({key: state[prefix + key] for key in keys}, strict=False)
        layers.append(layer)
    return layers, torch.from_numpy(recorded.probes["model.x"]), recorded.probes["model.y"]


@pytest.mark.parametrize("recorded", convertible("torch7"), ids=str)
def test_torch_nn_gives_the_recorded_outputs(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path)
    assert [s.name for s in report.stacks] == [s["name"] or "rnn" for s in recorded.stacks]


@pytest.mark.parametrize("recorded", WITH_REFERENCE, ids=str)
def test_cpu_modules_are_grouped_as_the_cudnn_module_was(recorded, tmp_path):
    report = assert_recorded_outputs(recorded, recorded.folder / "reference_gemm.t7", tmp_path)
    found = [(s.cell, s.num_layers, s.bidirectional, s.layout) for s in report.stacks]
    assert found == [
        (s["cell"], s["num_layers"], s["bidirectional"], "gemm") for s in recorded.stacks
    ]


@pytest.mark.parametrize("recorded", [c for c in cases("torch7") if c.refuse], ids=str)
def test_other_cells_are_read_exactly_and_refused_for_torch_nn(recorded, tmp_path):
    (stack,) = cudnn_convert.load(recorded.entry).stacks
    x, y = recorded.probe()
    assert_close(run_stack(stack, x), y)
    with pytest.raises(Refused, match=r"peepholes|reset gate"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.safetensors")


def test_temporal_convolutions_load_into_conv1d(tmp_path):
    (first, second), x, y = exported("temporal_conv_padded", tmp_path)
    assert isinstance(first, nn.Conv1d)
    model = nn.Sequential(first, nn.ReLU(), second, nn.MaxPool1d(2))
    assert_close(model(x.mT).mT, y)
    (strided,), x, y = exported("temporal_conv_stride", tmp_path)
    assert_close(strided(x.mT).mT, y)


def test_a_convolutional_net_loads_into_torch_nn(tmp_path):
    layers, x, y = exported("convnet_groups", tmp_path)
    model = nn.Sequential(
        *layers[:2],
        *(nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True), layers[2], nn.Tanh()),
        *(nn.AvgPool2d(3, 2, 1), nn.Flatten(), *layers[3:5], nn.Sigmoid(), layers[5]),
    )
    assert_close(model(x).softmax(1), y)


def test_the_old_running_std_becomes_a_variance(tmp_path):
    layers, x, y = exported("convnet_r4_running_std", tmp_path)
    assert_close(nn.Sequential(*layers, nn.ReLU(), nn.AvgPool2d(2))(x), y)


def test_scratch_optimizer_state_and_the_flat_copy_are_no_weights():
    found = cudnn_convert.load(case("torch7/cudnn_lstm_checkpoint").entry)
    dense = "model.modules.3.modules.1.modules.1"
    assert set(found.tensors) == {"model.modules.1.weight", f"{dense}.weight", f"{dense}.bias"}
    assert any("params, optim.m, optim.v" in note.message for note in found.export_notes)


def test_tensors_of_unknown_classes_and_of_the_user_are_kept(tmp_path):
    ones = np.ones((2, 3), np.float32)
    root = {"model": module("my.Scale", std=ones, output=ones, gradStd=ones), "mean": ones}
    assert set(cudnn_convert.load(save(root, tmp_path / "a.t7")).tensors) == {"model.std", "mean"}
    trained = module("Sequencer", module("Normalize", cross=ones), tablegradinput=[ones])
    assert not cudnn_convert.load(save(trained, tmp_path / "c.t7")).tensors
    alone = save({"optimState": {"m": ones}}, tmp_path / "b.t7")
    assert set(cudnn_convert.load(alone).tensors) == {"optimState.m"}


def test_tied_weights_are_shared():
    first, second = cudnn_convert.load(case("torch7/nngraph_shared_lstm").entry).stacks
    assert first.layers == second.layers


def test_all_that_needs_a_gpu_is_named():
    gpu_only = " ".join(cudnn_convert.load(case("torch7/deepspeech_data_parallel").entry).gpu_only)
    assert all(w in gpu_only for w in ("DataParallelTable", "cudnn.ClippedReLU", "CudaTensor"))
    assert not cudnn_convert.load(case("torch7/seqlstm_double").entry).needs_cudnn


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("short", [False, True], ids=["cudnn5", "cudnn6"])
@pytest.mark.parametrize("biased", [True, False], ids=["with_bias", "without_bias"])
def test_skip_input_is_an_identity_matrix(cell, short, biased, tmp_path):
    rnn = torch_module(Shape(cell, 4, 4, 2, True))
    unused = ("weight_ih_l0", "weight_ih_l0_reverse")
    root = chain(cudnn_rnn(rnn, leave_out=unused * short, inputMode="CUDNN_SKIP_INPUT"))
    path = save(root, tmp_path / "skip.t7")
    if not short:  # only for cuDNN 5 is it unknown
        with pytest.raises(Refused, match="skip_input_bias"):
            cudnn_convert.load(path)
    facts = {} if short and biased else {"modules.1:skip_input_bias": biased}
    found = cudnn_convert.load(path, facts=facts)
    for name in unused:
        matrix = getattr(rnn, name)
        matrix.copy_(torch.eye(4).repeat(len(matrix) // 4, 1))
        getattr(rnn, name.replace("weight", "bias")).mul_(biased)
    assert_close(run_stack(found.stacks[0], sequence(4)), output_of(rnn, sequence(4)))


def test_fields_count_more_than_the_class_and_may_be_numbers(tmp_path):
    gru = nn.GRU(5, 7, 2, bidirectional=True)
    root = cudnn_rnn(gru, "cudnn.LSTM", mode=3, bidirectional=1, inputMode=0)
    (stack,) = cudnn_convert.load(save(root, tmp_path / "a.t7")).stacks
    assert_close(run_stack(stack, sequence(5)), output_of(gru, sequence(5)))


def test_only_the_user_can_vouch_for_a_subclass(tmp_path):
    gru = nn.GRU(5, 7)
    path = save(cudnn_rnn(gru, "my.Encoder"), tmp_path / "a.t7")
    for output in ("a.safetensors", "cpu.t7", "a.onnx"):
        with pytest.raises(Refused, match="standard_cell"):
            cudnn_convert.convert(path, tmp_path / output, assume_defaults=True)
    cudnn_convert.convert(path, tmp_path / "unchanged.t7", layout="cudnn")
    (stack,) = cudnn_convert.load(path, facts={"standard_cell": True}).stacks
    assert_close(run_stack(stack, sequence(5)), output_of(gru, sequence(5)))


def test_tensors_that_a_user_added_are_exported(tmp_path):
    labels, scale = torch.arange(3), torch.rand(2)
    root = chain(cudnn_rnn(nn.GRU(5, 7), labels=labels), module("my.Gain", _scale=scale))
    found = cudnn_convert.load(save(root, tmp_path / "a.t7")).tensors
    assert list(found) == ["modules.1.labels", "modules.2._scale"]
    assert_close(found["modules.2._scale"].load(), scale)


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: chain(cudnn_rnn(nn.GRU(5, 7)), module("SoftMax")), "nn.SoftMax"),
        (lambda: chain(cudnn_rnn(nn.GRU(5, 7)), cudnn_rnn(nn.LSTM(7, 3))), "nn.Sequential"),
        (lambda: chain(module("Dropout", p=0.5), cudnn_rnn(nn.GRU(5, 7))), "nn.Dropout"),
        (lambda: seq_lstm(nn.LSTM(5, 7), maskzero=True), "masking"),
        (lambda: seq_lstm(nn.LSTM(5, 7), _return_grad_h0=True), "initial state"),
        (lambda: cudnn_rnn(nn.GRU(5, 7), hiddenInput=torch.ones(1, 3, 7)), "stored state"),
        (lambda: cudnn_rnn(nn.GRU(5, 7), inputPacked=True), "packed"),
        (lambda: chain(module("Dropout", p=0.5, v2=True), cudnn_rnn(nn.GRU(5, 7))), None),
        (lambda: module("DataParallelTable", cudnn_rnn(nn.GRU(5, 7, 2), dropout=0.5)), None),
    ],
)
def test_what_the_model_computes_besides_its_stacks_is_listed(make, other, tmp_path):
    found = cudnn_convert.load(save(make(), tmp_path / "a.t7")).other_computation
    assert other in found[0] if other else found == []


@pytest.mark.parametrize("layout", ["gemm", "cudnn"])
def test_our_own_stacks_compute_nothing_else(layout, tmp_path):
    net = nn.ModuleList([nn.LSTM(5, 7, 2, bidirectional=True), nn.GRU(3, 4, 2)])
    torch.save(net.state_dict(), tmp_path / "a.pt")
    cudnn_convert.convert(tmp_path / "a.pt", tmp_path / "a.t7", layout=layout)
    assert cudnn_convert.load(tmp_path / "a.t7").other_computation == []


def test_a_step_is_known_by_its_equations(tmp_path):
    rnn = nn.RNN(5, 7, nonlinearity="relu")
    root = module("Sequencer", recurrence(rnn, "ReLU"))
    (stack,) = cudnn_convert.load(save(root, tmp_path / "a.t7")).stacks
    assert_close(run_stack(stack, sequence(5)), output_of(rnn, sequence(5)))


def altered_fast_lstm():
    root = load(case("torch7/fastlstm_sequencer").entry)
    cell = root.child().child().child()
    cell.get("recurrentModule").children()[-1].child().child().child().children()[
        1
    ].name = "nn.ReLU"
    return root


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (altered_fast_lstm, "equations are not those of a known cell"),
        (lambda: recurrence(nn.RNN(5, 7), "SoftSign"), "the activation softsign"),
        (
            lambda: module(
                "Sequencer", chain(recurrence(nn.RNN(5, 7)), module("ELU", inplace=True))
            ),
            "changes its state in place",
        ),
        (lambda: module("my.ConvLSTM", weight=torch.ones(2, 2)), "unknown recurrent class"),
        (lambda: module("GRU", input_dim=5, weight=torch.ones(12, 21)), "no known cell"),
        (lambda: seq_lstm(nn.LSTM(5, 7), updateOutput=LuaFunction(8, b"", [None])), "Lua code"),
        (
            lambda: seq_lstm(nn.LSTM(5, 7), gain=torch.ones(7), gradGain=torch.ones(7)),
            "parts .gain",
        ),
        (lambda: cudnn_rnn(nn.LSTM(5, 7), "my.LSTM", norm=module("Normalize")), "parts .norm"),
        (lambda: cudnn_rnn(nn.LSTM(5, 7), numLayers=2), "holds 392 values"),
        (lambda: cudnn_rnn(nn.LSTM(5, 7), numDirections=2), "contradict"),
        (lambda: cudnn_rnn(nn.LSTM(5, 7), inputMode="CUDNN_SKIP_INPUT"), "as many inputs"),
    ],
)
def test_what_makes_no_exact_stack_stops_an_export(make, cause, tmp_path):
    with pytest.raises(Refused, match=cause):
        cudnn_convert.convert(save(make(), tmp_path / "a.t7"), tmp_path / "out.safetensors")


def test_what_surrounds_a_stack_is_reported(tmp_path):
    root = seq_lstm(nn.LSTM(5, 7), maskzero=True, _remember="both")
    notes = cudnn_convert.load(save(root, tmp_path / "a.t7")).export_notes
    assert ["masking" in notes[0].message, "carries its state" in notes[1].message] == [True, True]
    summed = cudnn_convert.load(case("torch7/seqbrnn_sum_cuda").entry).export_notes
    assert "sums them" in summed[0].message


def test_a_weight_saved_by_itself_is_a_buffer_once_it_is_described(tmp_path):
    recorded = case("torch7/cudnn_lstm_single")
    path = save(instances(recorded.entry)[0].get("weight"), tmp_path / "weight.t7")
    assert not cudnn_convert.load(path).stacks
    facts = {"cell": "lstm", "input_size": 5, "hidden_size": 7}
    facts |= {"num_layers": 1, "bidirectional": False, "biases": "both", "skip_input": False}
    assert_recorded_outputs(recorded, path, tmp_path, facts)
