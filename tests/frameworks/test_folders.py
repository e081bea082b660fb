import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import cudnn_convert
from tests.cases import case


@pytest.fixture
def snapshot(tmp_path):
    folder = tmp_path / "release"
    (folder / "gpu").mkdir(parents=True)
    save_file(torch.nn.GRU(3, 4).state_dict(), folder / "model.safetensors")
    (folder / "README.md").write_text("A model.\n")
    return folder


def test_data_and_settings_are_no_checkpoints(snapshot):
    np.save(snapshot / "sample.npy", np.ones((3, 6, 5), np.float32))
    np.savez(snapshot / "statistics.npz", mean=np.ones(3))
    torch.save({"epochs": 3}, snapshot / "training_args.bin")
    assert [stack.cell for stack in cudnn_convert.load(snapshot).stacks] == ["gru"]


@pytest.mark.parametrize("place", [".", "gpu"])
def test_a_second_checkpoint_is_never_passed_over(snapshot, place, command, tmp_path):
    shutil.copy(case("keras/cudnn_lstm_model").entry, snapshot / place)
    assert "model.h5" in command("inspect", snapshot, "--fail-on-cudnn", expect=1).stderr
    done = command("convert", snapshot, tmp_path / "out.npz", expect=2)
    assert "more than one checkpoint" in done.stderr


def test_a_training_run_is_one_checkpoint_but_two_runs_are_not(tmp_path):
    folder = shutil.copytree(case("tensorflow/cudnn_lstm_training_folder").entry, tmp_path / "run")
    assert cudnn_convert.inspect(folder).needs_cudnn
    for part in case("tensorflow/tf115_bilstm").folder.glob("model.ckpt.*"):
        shutil.copy(part, folder / part.name.replace("model", "encoder"))
    with pytest.raises(cudnn_convert.UsageError, match=r"encoder.ckpt"):
        cudnn_convert.inspect(folder)


@pytest.mark.parametrize("array", [np.ones((3, 6, 5), np.float32), np.arange(392)])
def test_an_array_of_data_does_not_need_cudnn(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    assert not cudnn_convert.inspect(tmp_path / "x.npy", fail_on_cudnn=True).needs_cudnn
    with pytest.raises(cudnn_convert.Refused, match="describe it with --set"):
        cudnn_convert.convert(tmp_path / "x.npy", tmp_path / "out.npz")


def test_the_hidden_files_of_macos_are_no_second_checkpoint(tmp_path):
    for part in case("tensorflow/tf115_bilstm").folder.glob("model.ckpt.*"):
        shutil.copy(part, tmp_path)
        (tmp_path / f"._{part.name}").write_bytes(b"\0\5\26\7")
    assert {stack.cell for stack in cudnn_convert.load(tmp_path).stacks} == {"lstm"}


def test_a_saved_model_of_lfs_pointers_is_not_several_checkpoints(tmp_path):
    folder = shutil.copytree(case("tensorflow/saved_model_cudnn_lstm").entry, tmp_path / "model")
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(cudnn_convert.UnreadableSource, match="git lfs pull"):
        cudnn_convert.load(folder)
