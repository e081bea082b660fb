"""Cells that only look like the standard ones, and what is around them."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import assert_close, case, run_in_torch
from tests.frameworks.mxnet.models import FOLDER, params, runs, with_attributes


def exported(source, folder, **options):
    report = cudnn_convert.convert(source, folder / "out.safetensors", force=True, **options)
    return report, load_file(folder / "out.safetensors")


def saved(name):
    probes = np.load(FOLDER / "saved_cells" / f"{name}.npz")
    return FOLDER / "saved_cells" / f"{name}.params", probes["x"], probes["y"]


@pytest.mark.parametrize(
    ("name", "activation"), [("relu_lstm", "relu"), ("sigmoid_rnn", "sigmoid")]
)
def test_a_cells_activation_is_open_without_a_symbol(name, activation, tmp_path):
    import onnxruntime

    source, x, y = saved(name)
    with pytest.raises(Refused, match="rnn:activation=tanh"):
        exported(source, tmp_path)
    facts = {"activation": activation, "recurrent_activation": "sigmoid"}
    with pytest.raises(Refused, match=f"the activation {activation}"):
        exported(source, tmp_path, facts=facts)
    cudnn_convert.convert(source, tmp_path / "out.onnx", facts=facts)
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], y)


def test_a_wrapper_may_be_a_residual_one(tmp_path):
    source, x, y = saved("zoneout")
    with pytest.raises(Refused, match="a ResidualCell around the cell"):
        exported(source, tmp_path, assume_defaults=True)
    with pytest.raises(Refused, match="not one of MXNet's own cells"):
        exported(source, tmp_path, facts={"standard_cell": False})
    report, state = exported(source, tmp_path, facts={"standard_cell": True})
    assert_close(run_in_torch(state, report.stacks[0], x), y)


def test_a_cell_with_further_arrays_is_not_taken_for_a_plain_one(tmp_path):
    with pytest.raises(Refused, match=r"uses norm\.beta, norm\.gamma"):
        exported(saved("normalised")[0], tmp_path, assume_defaults=True)


def test_a_residual_cell_is_exported_only_on_request(tmp_path):
    with pytest.raises(Refused, match="adds its input to its output"):
        exported(params("residual"), tmp_path)
    report, state = exported(params("residual"), tmp_path, facts={"standard_cell": True})
    feeds, (y,) = next(runs("residual"))
    assert_close(run_in_torch(state, report.stacks[0], feeds["data"]) + feeds["data"], y)


def test_a_loops_body_shows_its_cell(tmp_path):
    report, state = exported(params("loops/plain"), tmp_path, strict=True)
    feeds, (y,) = next(runs("loops/plain"))
    assert_close(run_in_torch(state, report.stacks[0], feeds["data"]), y)
    with pytest.raises(Refused, match="the code between two steps"):
        exported(params("loops/halved"), tmp_path, assume_defaults=True)


def test_a_reversal_in_any_spelling_is_noticed(tmp_path):
    report, state = exported(params("reversals"), tmp_path)
    feeds, (sliced, flipped, sequence, unrestored) = next(runs("reversals"))
    x, stacks = feeds["data"], report.stacks
    assert_close(run_in_torch(state, stacks[0], x), sliced)
    assert_close(run_in_torch(state, stacks[1], x.swapaxes(0, 1)).swapaxes(0, 1), flipped)
    assert_close(run_in_torch(state, stacks[2], x), sequence)
    assert_close(run_in_torch(state, stacks[3], x[::-1]), unrestored)
    assert sum("reverses an axis" in note.message for note in report.notes) == 1


def test_every_use_of_a_cells_weights_is_followed(tmp_path):
    report, state = exported(params("both_ways"), tmp_path)
    feeds, (ahead, back, tied) = next(runs("both_ways"))
    for stack, y in zip(report.stacks, (ahead, back), strict=True):
        assert_close(run_in_torch(state, stack, feeds["data"]), y)
    (decoder,) = report.modules
    assert_close(feeds["data"][0] @ state[f"{decoder}.weight"].T, tied)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (case("mxnet/fused_bigru_unpacked").entry, "pred (FullyConnected)"),
        (case("mxnet/fused_shared_square").entry, "repeated use"),
        (case("mxnet/op_gru_then_relu").entry, "wiring"),
        (params("hand_written"), "initial state"),
        (params("valid_length"), "SequenceMask"),
        (params("reversals"), "reverse"),
        (params("loops/plain"), "_foreach"),
    ],
)
def test_computation_besides_the_stacks_is_listed(source, expected):
    assert expected in " ".join(cudnn_convert.load(source).other_computation)


def test_a_layer_norm_over_another_axis_is_no_torch_module(tmp_path):
    source = with_attributes(params("ocr"), tmp_path, "LayerNorm", axis="1")
    report, state = exported(source, tmp_path)
    assert "layer_norm" not in report.modules
    assert "layer_norm_gamma" in state
