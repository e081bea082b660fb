import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.rnn.stack import Shape
from tests.cases import case, convertible
from tests.modules import arrays_of, torch_module


def one_of_each_form():
    found = {}
    for recorded in convertible():
        cells = {stack["cell"] == "gru" for stack in recorded.stacks}
        layouts = {stack["layout"] for stack in recorded.stacks}
        key = recorded.folder.parent.name, recorded.entry.suffix, *cells, *layouts
        found.setdefault(key, recorded)
    return [*found.values(), case("cntk/legacy_v1"), case("keras/plain_hard_sigmoid")]


@pytest.mark.parametrize("recorded", one_of_each_form(), ids=str)
def test_the_next_command_works(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = cudnn_convert.inspect(
        recorded.entry, facts=recorded.facts, assume_defaults=True
    ).next_command
    _, _, source, destination, *flags = shlex.split(command)
    facts = [flag for flag in flags if "=" in flag]
    switches = {
        name: f"--{name.replace('_', '-')}" in flags for name in ("stacks_only", "assume_defaults")
    }
    cudnn_convert.convert(source, destination, facts=facts, **switches)
    assert not cudnn_convert.inspect(destination, facts=facts).needs_cudnn


@pytest.mark.parametrize("name", ["-it's $(a) model.h5", "new\nline \x1b[31m.H5"])
def test_a_shell_takes_the_next_command_for_any_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(case("keras/cudnn_lstm_model").entry, name)
    command = cudnn_convert.inspect(name).next_command
    assert command.isprintable()
    script = command.replace(
        "cudnn-convert", f"{shlex.quote(sys.executable)} -m cudnn_convert_cli", 1
    )
    subprocess.run(["bash", "-c", script], check=True, capture_output=True)
    assert len(list(tmp_path.glob("*-cpu.keras"))) == 1
    assert "-cpu2.keras" in cudnn_convert.inspect(name).next_command


@pytest.mark.parametrize("name", ["raw/lstm_1layer", "cntk/wrong_size"])
def test_no_command_is_offered_that_would_guess_or_fail(name):
    report = cudnn_convert.inspect(case(name).entry)
    assert report.next_command is None
    assert report.buffers or report.refusals


@pytest.mark.parametrize(
    "name", ["keras/cudnn_lstm_model", "cntk/lstm_bi_3", "torch7/cudnn_bgru", "raw/lstm_1layer"]
)
def test_no_weights_are_loaded(name, monkeypatch):
    monkeypatch.setattr(Tensor, "load", lambda _: pytest.fail("loaded"))
    report = cudnn_convert.inspect(case(name).entry)
    assert (report.needs_cudnn, report.non_finite) == (True, None)


def test_values_are_checked_on_request(tmp_path):
    state = arrays_of(torch_module(Shape("gru", 5, 7, 2, True)), "rnn.")
    state["rnn.weight_hh_l1_reverse"][0, :2] = np.nan
    np.savez(tmp_path / "m.npz", **state, head=np.array([[1, -np.inf]]), ids=np.arange(3))
    report = cudnn_convert.inspect(tmp_path / "m.npz", check_values=True)
    assert [tuple(vars(found).values()) for found in report.non_finite] == [
        ("rnn, layer 1, backward, recurrent matrix", 2, 0),
        ("head", 0, 1),
    ]
    assert (report.other_tensors.count, report.other_tensors.values) == (2, 5)


def test_importing_and_inspecting_stay_light():
    script = "import sys, cudnn_convert as c; c.inspect(sys.argv[1]); print(*sys.modules)"
    words = [sys.executable, "-c", script, case("keras/cudnn_lstm_model").entry]
    loaded = subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()
    heavy = {"torch", "tensorflow", "keras", "onnx", "click", "cudnn_convert.runtime"}
    assert not {*heavy, "cudnn_convert.jobs.verify"} & set(loaded)
