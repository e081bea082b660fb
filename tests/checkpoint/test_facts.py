import shlex

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert import Refused, UsageError
from cudnn_convert.checkpoint.settings import Setting
from cudnn_convert.rnn.stack import Shape
from tests.modules import arrays_of, torch_module


@pytest.fixture
def source(tmp_path):
    gru, rnn = torch_module(Shape("gru", 5, 7)), torch_module(Shape("rnn_relu", 7, 3))
    np.savez(tmp_path / "model.npz", **arrays_of(gru, "gru."), **arrays_of(rnn, "rnn."))
    return tmp_path / "model.npz"


def warnings_of(checkpoint):
    return [note.kind for note in checkpoint.notes if note.is_warning]


def test_an_assumed_default_is_a_warning_and_fails_strict(source, tmp_path):
    checkpoint = cudnn_convert.load(source, assume_defaults=True)
    assert (checkpoint.stacks[1].cell, warnings_of(checkpoint)) == ("rnn_tanh", ["assumed"])
    with pytest.raises(Refused, match=r"--strict.*assumed cell=rnn_tanh"):
        cudnn_convert.convert(source, tmp_path / "out.npz", strict=True, assume_defaults=True)


@pytest.mark.parametrize("setting", ["cell=rnn_relu", "rnn:cell=rnn_relu", "activation=relu"])
def test_a_setting_reaches_only_stacks_that_lack_the_fact(source, setting):
    checkpoint = cudnn_convert.load(source, facts=[setting])
    assert [stack.cell for stack in checkpoint.stacks] == ["gru", "rnn_relu"]
    assert checkpoint.stacks[1].origins["cell"] == "given"
    assert not warnings_of(checkpoint)


@pytest.mark.parametrize("setting", ["gru:cell=lstm", "gru:hidden_size=8", "rnn:cell=gru"])
def test_a_named_setting_may_not_contradict_the_file(source, setting):
    with pytest.raises(UsageError, match="contradicts the file"):
        cudnn_convert.load(source, facts=[setting])


@pytest.mark.parametrize("setting", ["hidden_size=99", "forget_bias=1", "nobody:hidden_size=7"])
def test_an_idle_setting_is_a_warning(source, setting):
    assert warnings_of(cudnn_convert.load(source, facts=["cell=relu", setting])) == ["unused"]


def test_a_mistyped_name_does_not_leave_the_default_standing(source):
    with pytest.raises(UsageError, match="names no stack; the source has gru, rnn"):
        cudnn_convert.load(source, facts=["rnnn:cell=rnn_relu"])


def test_an_assumption_stays_one_in_the_output(source, tmp_path):
    cudnn_convert.convert(source, tmp_path / "out.safetensors", assume_defaults=True)
    assert cudnn_convert.load(tmp_path / "out.safetensors").stacks[1].origins["cell"] == "unknown"


@pytest.mark.parametrize(
    "text",
    [
        "recurrent_activation=sigmod",
        "biases=one",
        "cell",
        "cel=gru",
        "cell=lstmm",
        "hidden_size=0",
        "bidirectional=2",
        "forget_bias=nan",
    ],
)
def test_bad_settings_are_usage_errors(text):
    with pytest.raises(UsageError, match="--set"):
        Setting.parse(text)


def test_a_suggested_flag_survives_the_shell():
    setting = Setting("a b:0=$(x);'", "bidirectional", True)
    assert Setting.parse(shlex.split(str(setting))[1]) == setting
