"""Stacks as modules: torch.nn's own where it has the cell, and a class of ours where not."""

import importlib.util

import numpy as np
import pytest
import torch

import cudnn_convert
from tests.cases import assert_close, case, cases
from tests.frameworks.pytorch.module.running import imported, run_module, to_module

ONE_STACK = [
    found
    for found in cases("raw", "onnx", "pytorch", "tensorflow", "singa", "crosstalk")
    if len(found.stacks) == 1 and "probe" in found.stacks[0]
]


@pytest.mark.parametrize("recorded", ONE_STACK, ids=str)
def test_a_bare_stack_gives_its_recorded_output(recorded, tmp_path):
    options = {"facts": recorded.facts, "assume_defaults": True, "dtype": "float32"}
    try:
        report, model = to_module(recorded.entry, tmp_path, stacks_only=True, **options)
    except cudnn_convert.Refused:
        assert recorded.refuse
        return
    if len(report.stacks) > 1:
        pytest.skip("it is read as several stacks")
    x, y = recorded.probe()
    assert_close(run_module(model, x.astype(np.float32))[0], y, recorded.tolerance)
    is_torchs = any(isinstance(part, torch.nn.RNNBase) for part in model.modules())
    assert is_torchs == (not report.stacks[0].departures)


def test_the_command_writes_one_module_for_a_deep_stack_and_runs_it(command, tmp_path):
    recorded = case("raw/bilstm_3layer")
    done = command("convert", recorded.entry, tmp_path / "m.py", *recorded.flags, "--json")
    assert done.report["checked"] == ["parameters", "runtime"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.py", "m.safetensors"]
    (lstm,) = imported(tmp_path / "m.py").load().children()
    assert (type(lstm), lstm.num_layers, lstm.bidirectional) == (torch.nn.LSTM, 3, True)
    command("verify", tmp_path / "m.safetensors", recorded.entry)


def test_without_torch_it_is_written_and_said_not_to_have_run(tmp_path, monkeypatch):
    recorded, find = case("raw/lstm_1layer"), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "torch" else find(n))
    report = cudnn_convert.convert(recorded.entry, tmp_path / "m.py", facts=recorded.facts)
    assert report.checked == ["parameters"]
    assert any("not run" in note.message for note in report.notes)
    with pytest.raises(cudnn_convert.EnvironmentFault, match="torch is not installed"):
        cudnn_convert.convert(recorded.entry, tmp_path / "n.py", facts=recorded.facts, runtime=True)


def test_the_weights_never_replace_the_source(tmp_path):
    recorded = case("raw/lstm_1layer")
    cudnn_convert.convert(recorded.entry, tmp_path / "m.safetensors", facts=recorded.facts)
    with pytest.raises(cudnn_convert.UsageError, match="would replace the source"):
        cudnn_convert.convert(tmp_path / "m.safetensors", tmp_path / "m.py", force=True)


def test_a_bias_that_the_source_lacks_stays_zero(tmp_path):
    recorded = case("tensorflow/tf115_bilstm")
    _, model = to_module(recorded.entry, tmp_path, stacks_only=True)
    for each in (model, type(model)()):
        second = [p for name, p in each.named_parameters() if "bias_hh" in name]
        assert len(second) == 2
        assert not any(bias.requires_grad or bias.any() for bias in second)


def test_it_exports_and_moves_to_another_device(tmp_path):
    recorded = case("tensorflow/lstm_peepholes")
    _, model = to_module(recorded.entry, tmp_path, stacks_only=True)
    x, y = recorded.probe()
    program = torch.export.export(model, (torch.from_numpy(x),))
    assert_close(run_module(program.module(), x)[0], y)
    assert model.to("meta")(torch.from_numpy(x).to("meta")).shape == y.shape
