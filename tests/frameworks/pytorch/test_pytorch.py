import argparse
import io
import sys
import zipfile

import numpy as np
import pytest
import torch

import cudnn_convert
from cudnn_convert import EnvironmentFault, Refused, UnreadableSource
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close
from tests.containers.test_unpickle import MakesFolder
from tests.frameworks.onnx.running import run_onnx
from tests.frameworks.pytorch.forms import assert_equal
from tests.modules import output_of, sequence, stack_of, torch_module

FORMS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def round_trip(tmp_path, saved, zipped=True, **options):
    torch.save(saved, tmp_path / "in.bin", _use_new_zipfile_serialization=zipped, **options)
    cudnn_convert.convert(tmp_path / "in.bin", tmp_path / "out.pt")
    return torch.load(tmp_path / "out.pt", weights_only=True)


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


class OwnLstm(torch.nn.LSTM):
    pass


def doubled(module, inputs, outputs):
    return 2 * outputs[0], outputs[1]


def hooked(*sizes):
    module = torch.nn.LSTM(*sizes)
    module.register_forward_hook(doubled)
    return module


@pytest.mark.parametrize(
    ("make", "cause"), [(OwnCell, "OwnCell"), (OwnLstm, "OwnLstm"), (hooked, "forward hooks")]
)
def test_the_users_own_code_in_a_stack_is_an_open_fact(tmp_path, make, cause):
    cells = torch.nn.ModuleDict({"own": make(5, 7), "plain": torch.nn.LSTMCell(7, 3)})
    source, output = tmp_path / "in.pt", tmp_path / "out.pt"
    torch.save(cells, source)
    with pytest.raises(Refused, match=f"(?s){cause}.*--set own:standard_cell=true"):
        cudnn_convert.convert(source, output, assume_defaults=True)
    with pytest.raises(Refused, match="equations of its own"):
        cudnn_convert.convert(source, output, facts={"standard_cell": False})
    cudnn_convert.convert(source, tmp_path / "plain.pt", stacks=["plain"])
    cudnn_convert.convert(source, output, facts={"standard_cell": True})
    assert torch.equal(torch.load(output)["own.weight_ih_l0"], next(cells["own"].parameters()))


def test_a_state_dict_shows_a_cells_parts_even_without_tensors(tmp_path):
    cell = OwnCell(5, 7)
    cell.norm = torch.nn.LayerNorm(28, elementwise_affine=False)
    with pytest.raises(Refused, match=r"parts of its own \(norm;"):
        round_trip(tmp_path, cell.state_dict())


def test_torchs_own_class_shows_that_a_further_tensor_is_no_part_of_the_cell(tmp_path):
    module = torch.nn.ModuleDict({"rnn": torch.nn.GRU(5, 7)})
    module["rnn"].start = torch.nn.Parameter(torch.ones(7))
    assert_equal(round_trip(tmp_path, module), module.state_dict())


def quantized(kind, dtype):
    layers = {
        "rnn": torch.nn.LSTM(3, 4),
        "cell": torch.nn.GRUCell(3, 4),
        "fc": torch.nn.Linear(4, 2),
    }
    return torch.ao.quantization.quantize_dynamic(torch.nn.ModuleDict(layers), {kind}, dtype)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float16, torch.qint8])
@pytest.mark.parametrize("whole", [True, False])
class TestQuantized:
    @pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRUCell])
    def test_a_recurrent_layer_is_refused(self, tmp_path, whole, dtype, kind):
        model = quantized(kind, dtype)
        torch.save(model if whole else model.state_dict(), tmp_path / "in.pt")
        with pytest.raises(Refused, match="a recurrent layer that is quantized"):
            cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.pt", stacks_only=True)

    def test_a_linear_layer_is_left_out_only_on_request(self, tmp_path, whole, dtype):
        model = quantized(torch.nn.Linear, dtype)
        torch.save(model if whole else model.state_dict(), tmp_path / "in.pt")
        for name in ("out.pt", "out.npz", "out.safetensors", "out.params", "out.onnx"):
            with pytest.raises(Refused, match=r"fc\..*--stacks-only"):
                cudnn_convert.convert(tmp_path / "in.pt", tmp_path / name)
        cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.onnx", stacks=["rnn"])
        x = sequence(3)
        assert_close(run_onnx(tmp_path / "out.onnx", x)[0], output_of(model["rnn"], x))


def test_weights_beside_an_optimizers_entries_are_kept(tmp_path, model):
    saved = torch.optim.SGD(model.parameters()).state_dict() | {"net": model.state_dict()}
    assert_equal(round_trip(tmp_path, saved), model.state_dict(prefix="net."))


def test_a_module_with_a_mode_attribute_keeps_the_layers_in_its_lists(tmp_path):
    model = torch.nn.Module()
    model.mode, model.layers = "lstm", [torch.nn.LSTM(3, 4)]
    assert_equal(round_trip(tmp_path, model), model.layers[0].state_dict(prefix="layers.0."))


def test_a_runnable_export_does_not_lose_a_modules_activation(tmp_path):
    layers = {"rnn": torch.nn.GRU(3, 4), "drop": torch.nn.Dropout(), "out": torch.nn.Softmax(-1)}
    torch.save(torch.nn.ModuleDict(layers), tmp_path / "in.pt")
    assert cudnn_convert.load(tmp_path / "in.pt").other_computation == ["out (Softmax)"]
    with pytest.raises(Refused, match="--stacks-only"):
        cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.onnx")


def test_values_that_are_no_tensors_are_reported(tmp_path, model):
    torch.save({"net": model.state_dict(), "labels": ["yes", "no"], "epoch": 3}, tmp_path / "in.pt")
    (note,) = cudnn_convert.convert(tmp_path / "in.pt", tmp_path / "out.pt").notes
    assert (note.kind, note.message) == ("dropped", "2 values without tensors: labels, epoch=3")


@FORMS
def test_weights_outside_a_tensor_are_refused_not_lost(tmp_path, model, zipped):
    inner = io.BytesIO()
    torch.save(model.state_dict(), inner, _use_new_zipfile_serialization=zipped)
    for value, cause in (inner.getvalue(), "another"), (torch.ones(3).untyped_storage(), "storage"):
        with pytest.raises(Refused, match=f"extra.*{cause}"):
            round_trip(tmp_path, {**model.state_dict(), "extra": value}, zipped)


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
