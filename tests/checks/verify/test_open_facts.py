"""No verdict rests on a guess, and a recording or a partner describes a bare buffer."""

import re

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.rnn.stack import Shape
from tests.checks.verify.ports import findings, mismatch, output_with, recorded_input, saved
from tests.modules import arrays_of, output_of, torch_module


def plain_rnn(folder, cell):
    """A state dict, which cannot tell tanh from ReLU, and the ONNX file that can."""
    module = torch_module(Shape(cell, 5, 7))
    path = saved(folder / "a.safetensors", rnn=module)
    cudnn_convert.convert(path, folder / "b.onnx", facts={"cell": cell})
    return module, path, folder / "b.onnx"


@pytest.mark.parametrize("cell", ["rnn_tanh", "rnn_relu"])
def test_a_verdict_that_depends_on_an_open_fact_is_refused(tmp_path, cell):
    _, unknown, stated = plain_rnn(tmp_path, cell)
    with pytest.raises(cudnn_convert.Refused, match=f"--set rnn:cell={cell}"):
        cudnn_convert.verify(unknown, stated)
    with pytest.raises(cudnn_convert.Refused, match=f"--set-b rnn:cell={cell}"):
        cudnn_convert.verify(stated, unknown)
    assert cudnn_convert.verify(stated, unknown, facts_b={"rnn:cell": cell}).ok


def test_a_fact_that_is_open_on_both_sides_is_harmless(tmp_path):
    _, path, _ = plain_rnn(tmp_path, "rnn_relu")
    for name in ("b.npz", "b.npy"):
        cudnn_convert.convert(path, tmp_path / name)
        report = cudnn_convert.verify(path, tmp_path / name)
        assert [stack.cell for stack in (*report.stacks, *report.stacks_b)] == ["rnn", "rnn"]
    assert cudnn_convert.verify(path, runtime=True).ok


def test_keras_weights_without_their_model(tmp_path):
    import keras

    layer = keras.layers.LSTM(7, go_backwards=True, return_sequences=True, activation="softsign")
    model, x = keras.Sequential([keras.Input((None, 5)), layer]), recorded_input(5)
    weights, whole, export = (tmp_path / name for name in ("m.weights.h5", "m.keras", "m.npz"))
    model.save_weights(weights)
    model.save(whole)
    needed = r"--set \S+:activation=softsign .*--set \S+:go_backwards=true"
    with pytest.raises(cudnn_convert.Refused, match=needed):
        cudnn_convert.verify(weights, whole)
    assert cudnn_convert.verify(weights, weights).ok
    report = mismatch(weights, inputs=x, expect=np.asarray(model(x)), batch_first=True)
    assert re.search(needed + "$", report.error.message)
    # torch.nn's weights cannot state a direction.
    facts = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    cudnn_convert.convert(weights, export, facts=facts)
    bare = saved(
        tmp_path / "bare",
        rnn={k.split(".")[-1]: v for k, v in np.load(export).items() if "_l0" in k},
    )
    assert cudnn_convert.verify(weights, bare, facts=facts).ok


def test_a_mismatch_under_every_value_names_the_open_facts(tmp_path):
    module, path, stated = plain_rnn(tmp_path, "rnn_tanh")
    state = arrays_of(module)
    report = mismatch(saved(path, rnn=state | {"bias_hh_l0": 0 * state["bias_hh_l0"]}), stated)
    assert "--set rnn:cell=rnn_tanh" in report.error.message


def test_a_recording_is_evidence(tmp_path):
    module, path, _ = plain_rnn(tmp_path, "rnn_tanh")
    x = recorded_input(5)
    report = cudnn_convert.verify(path, inputs=x, expect=output_of(module, x))
    (stack,) = report.stacks
    assert (stack.cell, stack.origins["cell"], report.open_facts) == ("rnn_tanh", "inferred", [])
    assert not report.warnings
    relu = output_with(Shape("rnn_relu", 5, 7), arrays_of(module), x)
    report = mismatch(path, inputs=x, expect=relu)
    assert findings(report) == [("activation", 0, "forward")]
    assert report.error.message.endswith("--set rnn:cell=rnn_relu")


@pytest.mark.parametrize("skip_input", [False, True])
@pytest.mark.parametrize("biases", ["both", "input", "recurrent", "none"])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_recording_or_a_partner_identifies_every_packing(tmp_path, cell, biases, skip_input):
    shape = Shape(cell, 6, 6, 2, proj_size=4 if cell == "lstm" else 0)
    state, x = arrays_of(torch_module(shape)), recorded_input(6)
    kept = {"both": "bias", "input": "bias_ih", "recurrent": "bias_hh", "none": "weight"}[biases]
    matrices = [name for name in state if name.startswith("weight")]
    vectors = [name for name in state if name not in matrices and name.startswith(kept)]
    state = {name: array * (name in matrices + vectors) for name, array in state.items()}
    if skip_input:
        state[matrices.pop(0)] = np.tile(np.eye(6, dtype="f4"), (shape.gate_rows // 6, 1))
    buffer = tmp_path / "w.npy"
    np.save(buffer, np.concatenate([state[name].ravel() for name in matrices + vectors]))
    assert cudnn_convert.verify(buffer, saved(tmp_path / "a", rnn=state)).ok
    y = output_with(shape, state, x)
    (found,) = cudnn_convert.verify(buffer, inputs=x, expect=y).identified
    facts = re.findall(r"--set (\S+)", found.flags)
    assert ("skip_input=true" in facts) == skip_input
    assert cudnn_convert.verify(buffer, inputs=x, expect=y, facts=facts).identified == []
