import argparse
import sys
import zipfile

import numpy as np
import pytest
import torch

import cudnn_convert
from cudnn_convert import EnvironmentFault, Refused, UnreadableSource
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import Shape
from tests.containers.test_unpickle import MakesFolder
from tests.modules import stack_of, torch_module

FORMS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def round_trip(tmp_path, saved, zipped=True, **options):
    torch.save(saved, tmp_path / "in.bin", _use_new_zipfile_serialization=zipped, **options)
    cudnn_convert.convert(tmp_path / "in.bin", tmp_path / "out.pt")
    return torch.load(tmp_path / "out.pt", weights_only=True)


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.fixture
def model():
    layers = {"rnn": torch_module(Shape("lstm", 5, 7, 2, True)), "norm": torch.nn.BatchNorm1d(14)}
    model = torch.nn.ModuleDict(layers)
    model.register_buffer("cache", torch.ones(3), persistent=False)
    return model


@FORMS
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_whole_module_becomes_its_state_dict(tmp_path, model, zipped, protocol):
    found = round_trip(tmp_path, model, zipped, pickle_protocol=protocol)
    assert_equal(found, model.state_dict())
    model.load_state_dict(found)


@FORMS
def test_a_training_checkpoint_loses_only_its_optimizer(tmp_path, model, zipped):
    optimizer = torch.optim.Adam(model.parameters())
    model["rnn"](torch.ones(2, 3, 5))[0].sum().backward()
    optimizer.step()
    saved = {"model": model.state_dict(), "opt": optimizer.state_dict(), "object": optimizer}
    saved |= {"args": argparse.Namespace(rate=np.float32(0.1)), "device": torch.device("cpu")}
    assert_equal(round_trip(tmp_path, saved, zipped), model.state_dict(prefix="model."))


class OwnCell(torch.nn.LSTMCell):
    pass


def test_a_cell_of_the_users_own_class_is_a_warning(tmp_path):
    cells = torch.nn.ModuleDict({"own": OwnCell(5, 7), "plain": torch.nn.LSTMCell(7, 3)})
    torch.save(cells, tmp_path / "in.pt")
    (warning,) = cudnn_convert.inspect(tmp_path / "in.pt").warnings
    assert (warning.kind, warning.where) == ("assumed", "own")
    assert "OwnCell" in warning.message


@FORMS
def test_no_global_is_called(tmp_path, model, zipped):
    saved = {**model.state_dict(), "hook": MakesFolder(tmp_path / "made")}
    assert_equal(round_trip(tmp_path, saved, zipped), model.state_dict())
    assert not (tmp_path / "made").exists()


@FORMS
def test_views_into_one_buffer_as_saved_from_a_gpu(tmp_path, zipped):
    module = torch_module(Shape("gru", 5, 7))
    flat = torch.from_numpy(pack(stack_of(module)).load())
    views = flat.split([value.numel() for value in module.parameters()])
    saved = {
        k: view.view(v.shape)
        for (k, v), view in zip(module.state_dict().items(), views, strict=True)
    }
    assert_equal(round_trip(tmp_path, saved, zipped), module.state_dict(prefix="rnn."))


def test_every_kind_of_dense_tensor_is_carried(tmp_path):
    matrix = torch.arange(6.0).reshape(2, 3)
    types = ["bool", "uint8", "uint16", "int64", "bfloat16", "float8_e4m3fn", "complex64"]
    saved = {name: matrix.to(getattr(torch, name)) for name in types}
    saved |= {"turned": matrix.T, "scalar": matrix[1, 1], "empty": torch.ones(0, 4)}
    assert_equal(round_trip(tmp_path, saved), saved)


def test_shared_weights_stay_shared(tmp_path):
    rnn = torch_module(Shape("gru", 5, 7))
    torch.save(torch.nn.ModuleDict({"left": rnn, "right": rnn}).state_dict(), tmp_path / "in.pt")
    report = cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.pt", dtype="float16")
    found = torch.load(tmp_path / "out.pt", weights_only=True)
    assert found["left.weight_hh_l0"].data_ptr() == found["right.weight_hh_l0"].data_ptr()
    assert report.stacks[1].shares_weights_with == "left"


def test_a_compressed_zip_is_not_mapped(tmp_path, model):
    torch.save(model.state_dict(), tmp_path / "stored.pt")
    with (
        zipfile.ZipFile(tmp_path / "stored.pt") as stored,
        zipfile.ZipFile(tmp_path / "in.pt", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.pt")
    assert_equal(torch.load(tmp_path / "out.pt", weights_only=True), model.state_dict())


def test_an_altered_weight_fails_the_checksum(tmp_path, model):
    torch.save(model.state_dict(), tmp_path / "in.pt")
    data = (tmp_path / "in.pt").read_bytes()
    value = model["rnn"].weight_ih_l0.detach().numpy().tobytes()[:8]
    (tmp_path / "in.pt").write_bytes(data.replace(value, bytes(8)))
    with pytest.raises(UnreadableSource, match="checksum"):
        cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.npz")


@FORMS
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.99])
def test_a_cut_off_file_is_named_as_such(tmp_path, model, zipped, kept):
    torch.save(model.state_dict(), tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    data = (tmp_path / "in.pt").read_bytes()
    (tmp_path / "in.pt").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(UnreadableSource, match="cut off"):
        cudnn_convert.load(tmp_path / "in.pt")


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused(tmp_path):
    torch.jit.script(torch_module(Shape("gru", 5, 7))).save(tmp_path / "in.pt")
    with pytest.raises(UnreadableSource, match="TorchScript"):
        cudnn_convert.load(tmp_path / "in.pt")


def test_a_sparse_tensor_is_refused_not_lost(tmp_path):
    with pytest.raises(Refused, match="table: a sparse tensor"):
        round_trip(tmp_path, {"table": torch.eye(3).to_sparse()})


def test_without_torch_the_message_says_how_to_install_it(tmp_path, model, monkeypatch):
    torch.save(model.state_dict(), tmp_path / "in.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(EnvironmentFault, match="pip install"):
        cudnn_convert.load(tmp_path / "in.pt")


def test_a_ckpt_from_pytorch_stays_pytorch(tmp_path, model):
    torch.save(model.state_dict(), tmp_path / "in.ckpt")
    cudnn_convert.convert(tmp_path / "in.ckpt", tmp_path / "out.ckpt")
    assert_equal(torch.load(tmp_path / "out.ckpt", weights_only=True), model.state_dict())
