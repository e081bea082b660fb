import subprocess
import sys

import numpy as np
import pytest

from cudnn_convert.rnn.stack import Shape
from tests.cases import case
from tests.checks.verify.ports import FAULTS, ported, saved
from tests.modules import arrays_of, torch_module


@pytest.fixture
def module():
    return torch_module(Shape("lstm", 5, 7, 2, True))


def test_a_mismatch_has_the_contracts_keys_and_a_diagnosis(command, tmp_path, module):
    port = ported(module, FAULTS["forget bias added"][2], only="_l1_reverse".__eq__)
    a, b = saved(tmp_path / "a", rnn=module), saved(tmp_path / "b", port=port)
    report = command("verify", a, b, "--json", expect=1).report
    assert {"schema", "source", "target", "stacks", "gpu_only", "checked", "notes"} <= set(report)
    assert (report["ok"], report["error"]["exit_code"]) == (False, 1)
    (found,) = report["comparisons"][0]["diagnoses"]
    assert (found["kind"], found["layer"], found["direction"]) == ("forget_bias", 1, "backward")
    with b.open("rb") as file:
        assert "ok" in command("verify", a, "-", "--tolerance", "0.9", stdin=file).stdout.split()


@pytest.mark.skipif(sys.platform != "linux", reason="only there a worker runs the job")
def test_the_verdict_outlives_a_worker_that_is_killed(tmp_path, module):
    script = (
        "import os, signal, time, runpy\n"
        "from cudnn_convert.checks.verify.diagnosis import from_checkpoints as module\n"
        "module.search = lambda *_, **__: (time.sleep(2), os.kill(os.getpid(), signal.SIGKILL))\n"
        "runpy.run_module('cudnn_convert_cli', run_name='__main__')"
    )
    a = saved(tmp_path / "a", rnn=module)
    b = saved(tmp_path / "b", rnn=ported(module, FAULTS["twice"][2]))
    words = [sys.executable, "-c", script, "verify", a, b]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("mismatch: rnn differs from rnn")
    assert "the search for a cause was given up" in done.stderr


def test_other_weights_are_reported(command, tmp_path, module):
    head = {"weight": np.arange(42, dtype="f4").reshape(3, 14), "bias": np.ones(3, "f4")}
    a = saved(tmp_path / "a", rnn=module, head=head)
    b = saved(tmp_path / "b", rnn=module, head={"weight": head["weight"] * np.nan})
    done = command("verify", a, b, expect=1)
    assert "for lack of a partner: A: head.bias" in done.stdout
    assert "head.weight differs from head.weight: B holds values that are NaN" in done.stderr
    (weight,) = command("verify", a, b, "--json", expect=1).report["weights"]
    assert (weight["name"], weight["ok"]) == ("head.weight", False)


def test_json_stays_valid_when_outputs_are_nan(command, tmp_path, module):
    state = arrays_of(module)
    a = saved(tmp_path / "a", rnn=state)
    b = saved(tmp_path / "b", rnn=state | {"bias_ih_l0": np.full(28, np.nan, "f4")})
    done = command("verify", a, b, "--json", expect=1)
    assert done.report["comparisons"][0]["difference"] is None
    assert "RuntimeWarning" not in done.stderr


def test_a_recording_with_lengths_names_a_buffer(command, tmp_path):
    recorded = case("raw/lstm_1layer")
    for name, array in zip("xy", recorded.probe(), strict=True):
        np.save(tmp_path / name, array.swapaxes(0, 1))
    lengths = ",".join(["2"] * array.shape[1])
    files = ["--inputs", tmp_path / "x.npy", "--expect", tmp_path / "y.npy"]
    done = command("verify", recorded.entry, *files, "--batch-first", "--lengths", lengths)
    assert "--set cell=lstm --set input_size=5 --set hidden_size=7" in done.stdout


@pytest.mark.parametrize("flags", [[], ["--set-b", "cell=gru"], ["--inputs", "x.npy"]])
def test_wrong_usage(command, flags):
    report = command("verify", case("onnx/lstm_bi_2").entry, *flags, "--json", expect=2).report
    assert report["error"]["kind"] == "usage"
