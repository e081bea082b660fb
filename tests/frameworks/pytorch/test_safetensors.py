import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_torch_file
from safetensors.torch import save_model

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource
from tests.cases import assert_recorded_outputs, case

SHARDED = case("pytorch/safetensors_sharded")


@pytest.fixture
def index(tmp_path):
    return shutil.copytree(SHARDED.folder, tmp_path / "model") / SHARDED.entry.name


def test_a_folder_stands_for_its_index(index, tmp_path):
    assert_recorded_outputs(SHARDED, index.parent, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(index, tmp_path, encoding):
    index.write_text(index.read_text(), encoding, newline="\r\n")
    assert_recorded_outputs(SHARDED, index, tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "is missing"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")],
)
def test_a_bad_shard_is_named(index, content, message):
    shard = min(index.parent.glob("*.safetensors"))
    shard.write_bytes(content) if content else shard.unlink()
    with pytest.raises(UnreadableSource, match=f"{shard.name}.*{message}"):
        cudnn_convert.load(index)


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("model-00001-of-00002.safetensors", True),
        ("pytorch_model-00001-of-00010.bin", True),
        ("model-00001-of-00001.safetensors", False),
    ],
)
def test_a_lone_shard_does_not_pass_for_the_whole_stack(tmp_path, name, refused):
    lower_layer = {k: v for k, v in torch.nn.LSTM(5, 7, 2).state_dict().items() if "_l0" in k}
    (torch.save if name.endswith(".bin") else save_torch_file)(lower_layer, tmp_path / name)
    with pytest.raises(Refused, match=r"is one of (2|10) shards") if refused else nullcontext():
        cudnn_convert.convert(tmp_path / name, tmp_path / "out.npz")
    assert (tmp_path / "out.npz").exists() != refused


@pytest.mark.parametrize(
    ("ending", "save"), [("bin", torch.save), ("safetensors", save_torch_file)]
)
def test_a_shard_of_any_name_is_refused_and_its_index_converts(tmp_path, ending, save):
    state = torch.nn.LSTM(5, 7, 2).state_dict(prefix="rnn.")
    weight_map = {name: f"part{name[-1]}.{ending}" for name in state}
    for shard in set(weight_map.values()):
        save({k: v for k, v in state.items() if weight_map[k] == shard}, tmp_path / shard)
    index = tmp_path / f"model.{ending}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    with pytest.raises(Refused, match=f"one of 2 shards.*{index.name}"):
        cudnn_convert.convert(tmp_path / f"part0.{ending}", tmp_path / "out.pt")
    cudnn_convert.convert(index, tmp_path / "out.pt")
    torch.testing.assert_close(dict(torch.load(tmp_path / "out.pt")), dict(state), rtol=0, atol=0)


def test_an_index_cannot_reach_outside_its_folder(index, tmp_path):
    save_file({"secret": np.ones((2, 2))}, tmp_path / "other.safetensors")
    index.write_text(json.dumps({"weight_map": {"secret": "../other.safetensors"}}))
    with pytest.raises(UnreadableSource, match="outside its folder"):
        cudnn_convert.load(index)


def test_a_transposed_view_is_written_by_value(tmp_path):
    matrix = np.arange(6.0).reshape(2, 3).T
    np.savez(tmp_path / "in.npz", matrix=matrix)
    cudnn_convert.convert(tmp_path / "in.npz", tmp_path / "out.safetensors", verify=False)
    assert np.array_equal(load_file(tmp_path / "out.safetensors")["matrix"], matrix)


def test_the_sources_own_metadata_is_kept_in_a_fixed_order(tmp_path):
    text = {key: f'"{key}"\n\x7f\x01é' for key in "abcdefgh"}
    save_file({"matrix": np.ones((2, 2))}, tmp_path / "in.safetensors", text)
    outputs = [tmp_path / f"{name}.safetensors" for name in "xy"]
    for output in outputs:
        cudnn_convert.convert(tmp_path / "in.safetensors", output)
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
    assert text.items() <= safe_open(outputs[0], "numpy").metadata().items()


def test_metadata_of_a_later_version_is_not_misread(tmp_path):
    save_file({"a": np.ones((2, 2))}, tmp_path / "in", {"cudnn_convert": '{"version": 3}'})
    with pytest.raises(UnreadableSource, match="upgrade"):
        cudnn_convert.load(tmp_path / "in")


def test_tied_weights_that_save_model_stored_once(tmp_path):
    shared = torch.nn.GRU(4, 4)
    layers = {"encoder": torch.nn.Embedding(9, 4), "decoder": torch.nn.Linear(4, 9)}
    model = torch.nn.ModuleDict(layers | {"left": shared, "right": shared})
    model.decoder.weight = model.encoder.weight
    save_model(model, tmp_path / "tied.safetensors", {"author": "a.b"})
    cudnn_convert.convert(tmp_path / "tied.safetensors", tmp_path / "out.pt")
    torch.testing.assert_close(dict(torch.load(tmp_path / "out.pt")), dict(model.state_dict()))
