"""The gate: a conversion succeeds only if its output does not depend on an open fact."""

import json
import shlex

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors import safe_open

import cudnn_convert
from cudnn_convert import CheckFailed, Refused, UsageError
from tests.cases import assert_close, assert_recorded_outputs, case


@pytest.fixture
def relu(tmp_path):
    """The state dict of a ReLU layer that feeds a tanh layer, and a run of both in torch."""
    torch.manual_seed(0)
    layers = {"low": torch.nn.RNN(5, 7, nonlinearity="relu"), "high": torch.nn.RNN(7, 3)}
    state = torch.nn.ModuleDict(layers).state_dict()
    np.savez(tmp_path / "my model.npz", **{name: t.numpy() for name, t in state.items()})
    x = torch.randn(6, 2, 5)
    with torch.no_grad():
        middle = layers["low"](x)[0]
        y = layers["high"](middle)[0]
    return tmp_path / "my model.npz", x.numpy(), middle.numpy(), y.numpy()


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def test_a_fact_that_changes_nothing_is_reported_as_unknown(relu, tmp_path):
    output = tmp_path / "out.safetensors"
    report = cudnn_convert.convert(relu[0], output, strict=True)
    assert [(s.cell, s.origins["cell"]) for s in report.stacks] == [("rnn", "unknown")] * 2
    assert next((fact.where, fact.key) for fact in report.open_facts) == ("low", "cell")
    with pytest.raises(ValueError, match="nonlinearity"):
        eval(report.stacks[0].usage, {"nn": torch.nn})
    with safe_open(output, "numpy") as file:
        assert json.loads(file.metadata()["cudnn_convert"])["stacks"]["low"]["cell"] == "rnn"
    # Passing through our file makes neither a fact nor a default of it.
    with pytest.raises(Refused, match="low:cell="):
        cudnn_convert.convert(output, tmp_path / "out.onnx", assume_defaults=True)


def test_one_refusal_lists_every_fact_and_its_command_works(relu, tmp_path, command):
    source, x, middle, _ = relu
    done = command("convert", source, tmp_path / "o.onnx", "--dtype=float32", "--json", expect=4)
    message = done.report["error"]["message"]
    assert "of low, high: look for the nonlinearity argument" in message
    assert not (tmp_path / "o.onnx").exists()
    (line,) = [line for line in message.splitlines() if "cudnn-convert convert" in line]
    assert line.endswith("--dtype float32 --set low:cell=rnn_tanh --set high:cell=rnn_tanh")
    command(*shlex.split(line.replace("low:cell=rnn_tanh", "low:cell=rnn_relu"))[1:], "--stack=low")
    assert_close(run_onnx(tmp_path / "o.onnx", x), middle)


def test_the_command_to_paste_keeps_pipes_and_folders(relu, tmp_path, command):
    piped = command(
        "convert", "-", "-", "--to=onnx", input=relu[0].read_bytes(), text=False, expect=4
    )
    assert b"cudnn-convert convert - - --to onnx --set" in piped.stderr
    batch = command("convert", relu[0], "--out-dir", tmp_path / "new", "--to=onnx", expect=4)
    assert f"--out-dir {tmp_path / 'new'} --to onnx --set" in batch.stderr


def test_the_facts_of_a_stack_that_is_left_out_do_not_count(relu, tmp_path):
    source, x, middle, _ = relu
    cudnn_convert.convert(source, tmp_path / "o.onnx", stacks=["low"], facts=["low:cell=relu"])
    assert_close(run_onnx(tmp_path / "o.onnx", x), middle)


def test_inspect_lists_open_facts_and_load_refuses_those_that_change_weights(command):
    recorded = case("tensorflow/forget_bias_0_no_meta")
    report = cudnn_convert.inspect(recorded.entry)
    assert "forget_bias" in [fact.key for fact in report.open_facts]
    assert (report.next_command, report.warnings) == (None, [])
    with pytest.raises(Refused, match="forget_bias"):
        cudnn_convert.load(recorded.entry)


def test_a_recording_decides_the_facts_of_a_chain(relu, tmp_path):
    source, x, _, y = relu
    report = cudnn_convert.convert(source, tmp_path / "o.onnx", inputs=x, expect=y, strict=True)
    assert [stack.cell for stack in report.stacks] == ["rnn_relu", "rnn_tanh"]
    assert {stack.origins["cell"] for stack in report.stacks} == {"inferred"}
    assert "cell=rnn_relu, from the recording" in [note.message for note in report.notes]


def test_a_recording_decides_only_what_it_shows(relu, tmp_path):
    source, x, middle, y = relu
    with pytest.raises(Refused, match=r"does not show 1 fact.*\n.* of high:"):
        cudnn_convert.convert(source, tmp_path / "o.onnx", inputs=x, expect=middle)
    report = cudnn_convert.convert(
        source, tmp_path / "o.onnx", inputs=(x, middle), expect=(middle, y)
    )
    assert [stack.cell for stack in report.stacks] == ["rnn_relu", "rnn_tanh"]


def test_a_recording_beats_a_default(tmp_path):
    recorded = case("tensorflow/forget_bias_0_no_meta")
    x, y = recorded.probe()
    options = {"inputs": x, "expect": y, "assume_defaults": True}
    report = assert_recorded_outputs(recorded, recorded.entry, tmp_path, {}, **options)
    assert report.stacks[0].origins["forget_bias"] == "inferred"


def test_a_recording_that_nothing_reproduces_fails(relu, tmp_path):
    source, x, middle, _ = relu
    with pytest.raises(CheckFailed, match="reproduces the recording"):
        cudnn_convert.convert(source, tmp_path / "o.npz", inputs=x, expect=middle + 0.01)
    with pytest.raises(UsageError, match="go together"):
        cudnn_convert.convert(source, tmp_path / "o.npz", inputs=x)
    assert not (tmp_path / "o.npz").exists()
