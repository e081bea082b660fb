"""Plain pickles, training checkpoints, shards and folders."""

import copy
import json
import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import cudnn_convert
from cudnn_convert import Refused, UnreadableSource, UsageError
from tests.containers.test_unpickle import MakesFolder
from tests.frameworks.pytorch.forms import assert_equal, export, notes, saved


@pytest.fixture
def model():
    return nn.ModuleDict({"rnn": nn.LSTM(3, 4, 2), "norm": nn.BatchNorm1d(4)})


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("form", ["tensors", "arrays", "module"])
def test_a_plain_pickle(tmp_path, model, form, protocol):
    state = model.state_dict()
    arrays = {name: value.numpy() for name, value in state.items()}
    arrays["hook"] = MakesFolder(tmp_path / "made")
    data = pickle.dumps({"tensors": state, "arrays": arrays, "module": model}[form], protocol)
    (tmp_path / "in.pkl").write_bytes(data)
    assert_equal(export(tmp_path / "in.pkl")[1], state)
    assert not (tmp_path / "made").exists()
    (tmp_path / "in.pkl").write_bytes(data[: len(data) // 2])
    with pytest.raises(UnreadableSource):
        export(tmp_path / "in.pkl")


def test_a_plain_pickle_from_a_gpu(tmp_path, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        data = pickle.dumps(model.bfloat16().state_dict())
    assert b"cuda:0" in data
    (tmp_path / "in.pkl").write_bytes(data)
    assert_equal(export(tmp_path / "in.pkl")[1], model.state_dict())


def test_every_object_in_a_pickle_file_is_read(tmp_path, model):
    kernel = np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(model.state_dict()) + pickle.dumps(kernel, 5))
    expected = {**model.state_dict(prefix="0."), "1": torch.from_numpy(kernel)}
    assert_equal(export(tmp_path / "in.pkl")[1], expected)


def lightning(model, **callbacks):
    score = torch.tensor(0.25)
    best = {"best_model_score": score, "best_k_models": {"a/epoch=1.ckpt": score}}
    return {
        "epoch": 1,
        "pytorch-lightning_version": "2.5.0",
        "state_dict": model.state_dict(),
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": best, **callbacks},
        "lr_schedulers": [{"best": score}],
        "hyper_parameters": {"class_weights": torch.ones(4), "encoder": model["rnn"]},
    }


def test_a_lightning_checkpoint_loads_after_the_advised_rename(tmp_path, model):
    source = saved(tmp_path, lightning(model))
    assert "--rename state_dict.=" in notes(export(source)[0], "hint")
    report, found = export(source, rename={"state_dict.": ""})
    assert_equal(found, model.state_dict())
    assert "best_model_score" in notes(report, "dropped")


def test_scores_and_random_states_beside_a_model_are_dropped(tmp_path, model):
    records = {"best_wer": torch.tensor(0.1), "train_losses": np.ones(9), "epoch": 2}
    records["rng_state"] = torch.get_rng_state()
    found = export(saved(tmp_path, {"net": dict(model.state_dict()), **records}))[1]
    assert_equal(found, model.state_dict(prefix="net."))


def test_the_report_has_each_small_number_that_is_dropped(tmp_path, model):
    scalars = {f"scale{n}": torch.tensor(n + 0.1) for n in range(30)}
    others = {"mean": -4.25, "std": np.float32(2.1), "bounds": (1, 2.5), "epoch": 2}
    others["cfg"] = {"norm": {"mean": [0.5, 1.5]}, "token": "secret", "std": torch.ones(2)}
    others["vocabulary"] = {f"word{n}": n for n in range(999)}
    report, found = export(saved(tmp_path, {"net": model.state_dict(), **scalars, **others}))
    assert_equal(found, model.state_dict(prefix="net."))
    text = notes(report, "dropped")
    expected = ["mean=-4.25", "std=2.1", "bounds=[1, 2.5]", "cfg.norm.mean=[0.5, 1.5]"]
    expected += ["cfg.std=[1.0, 1.0]", "vocabulary", *(f"scale{n}={n}.1," for n in range(30))]
    assert [entry for entry in expected if entry not in text] == []
    assert "secret" not in text
    assert "word0" not in text


def test_the_report_has_a_modules_unregistered_numbers(tmp_path):
    module = torch.nn.GRU(2, 3)
    module.register_buffer("mean", torch.tensor([0.25, 4.0]), persistent=False)
    assert "mean=[0.25, 4.0]" in notes(export(saved(tmp_path, module))[0], "dropped")


def test_a_plain_dict_of_weights_stays_whatever_its_name(tmp_path, model):
    parts = {
        "score": {"W": torch.ones(3, 3), "b": torch.ones(3)},
        "crf": {"transitions": torch.eye(9), "temperature": torch.ones(1)},
    }
    checkpoint = {"net": model.state_dict(), "epoch": 2, "loss": torch.tensor(0.1), **parts}
    expected = {f"{part}.{key}": t for part in parts for key, t in parts[part].items()}
    expected |= model.state_dict(prefix="net.")
    assert_equal(export(saved(tmp_path, checkpoint))[1], expected)


def test_whatever_may_be_weights_stays(tmp_path, model):
    average = copy.deepcopy(model)
    shadows = [value.detach() for value in average.parameters()]
    checkpoint = lightning(model, SWA={"average": average.state_dict()}, EMA={"shadow": shadows})
    checkpoint |= {"mean": torch.ones(3), "log_alpha": nn.Parameter(torch.tensor(2.0))}
    expected = {f"callbacks.EMA.shadow.{index}": value for index, value in enumerate(shadows)}
    expected |= average.state_dict(prefix="callbacks.SWA.average.")
    expected |= model.state_dict(prefix="state_dict.")
    expected |= {name: checkpoint[name].detach() for name in ("mean", "log_alpha")}
    report, found = export(saved(tmp_path, checkpoint))
    assert_equal(found, expected)
    assert "strict=False" in notes(report, "hint")


def test_a_state_dicts_own_scalars_stay(tmp_path, model):
    state = {**model.state_dict(), "step": torch.tensor(3), "loss_scale": torch.tensor(2.0)}
    assert_equal(export(saved(tmp_path, state))[1], state)


def write_shards(folder, state):
    places = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(state)}
    for shard in set(places.values()):
        torch.save({k: v for k, v in state.items() if places[k] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


def write_single(folder, state):
    torch.save(state, folder / "pytorch_model.bin")


@pytest.mark.parametrize("write", [write_shards, write_single])
def test_a_snapshot_folder_means_its_checkpoint(tmp_path, model, write):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    write(blobs, model.state_dict())
    (blobs / "config.json").write_text("{}")
    torch.save({"cpu": torch.get_rng_state()}, blobs / "rng_state.pth")
    for index, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
        file.rename(blobs / str(index))
    assert_equal(export(snapshot)[1], model.state_dict())
    saved(snapshot, model.state_dict())
    with pytest.raises(UsageError, match="more than one checkpoint"):
        export(snapshot)


def test_a_folder_with_a_latin_1_name(tmp_path, model):
    folder = tmp_path / os.fsdecode(b"mod\xe8les")
    folder.mkdir()
    with (folder / "in.pt").open("wb") as file:
        torch.save(model.state_dict(), file)
    cudnn_convert.convert(folder / "in.pt", folder / "out.pt")
    cudnn_convert.convert(folder / "out.pt", folder / "out.safetensors")
    cudnn_convert.convert(folder / "out.safetensors", tmp_path / "out.pt")
    assert_equal(torch.load(tmp_path / "out.pt"), model.state_dict())


def test_a_distributed_checkpoint_is_not_called_damaged(model, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "step")
    with pytest.raises(Refused, match="dcp_to_torch FOLDER"):
        cudnn_convert.convert(tmp_path / "step", tmp_path / "out.pt")
    dcp_to_torch_save(tmp_path / "step", tmp_path / "model.pt")
    cudnn_convert.convert(tmp_path / "model.pt", tmp_path / "out.pt")
    torch.testing.assert_close(dict(torch.load(tmp_path / "out.pt")), dict(model.state_dict()))
