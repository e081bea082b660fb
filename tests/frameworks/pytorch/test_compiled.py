"""TorchScript and .pt2 archives."""

import random
import zipfile

import pytest
import torch
from torch import nn
from torch._export.serde.serialize import serialize

import cudnn_convert
from cudnn_convert import ConvertError, Refused, UnreadableSource
from tests.frameworks.pytorch.forms import assert_equal, export, notes

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 30).reshape(2, 5, 3)


def scripted(model, path):
    torch.jit.script(model).save(path)


def traced(model, path):
    torch.jit.trace(model, X).save(path)


def exported(model, path):
    torch.export.save(torch.export.export(model, (X,)), path)


def decomposed(model, path):
    torch.export.save(torch.export.export(model, (X,)).run_decompositions(), path)


SAVERS = pytest.mark.parametrize("save", [scripted, traced, exported])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.RNN(3, 4, nonlinearity="relu", batch_first=True)
        self.layers = nn.ModuleList([nn.LSTM(4, 5, 2, bidirectional=True, proj_size=2)])
        self.cell = nn.RNNCell(4, 4, nonlinearity="relu")
        self.norm = nn.BatchNorm1d(4)
        self.scale = torch.arange(4.0)

    def forward(self, x):
        y = self.layers[0](self.first(x)[0])[0][-1]
        return self.norm(self.cell(y)) * self.scale


USAGE = [
    "nn.RNN(3, 4, nonlinearity='relu', batch_first=True)",
    "nn.LSTM(4, 5, num_layers=2, bidirectional=True, proj_size=2)",
    "nn.RNN(4, 4, nonlinearity='relu')",
]


def state_of(model):
    """A cell is exported as a stack."""
    state = model.state_dict()
    return {k + "_l0" if k.startswith("cell.") else k: v for k, v in state.items()}


@SAVERS
def test_the_state_dict_and_the_stacks_options_are_read(tmp_path, save):
    model = Tagger().eval()
    save(model, tmp_path / "in.pt2")
    report, found = export(tmp_path / "in.pt2", strict=True)
    assert_equal(found, state_of(model))
    assert [stack.usage for stack in report.stacks] == USAGE
    assert "no state dict would hold" in notes(report, "dropped")


def test_a_decomposed_program_shows_its_activation(tmp_path):
    model = nn.RNN(3, 4, nonlinearity="relu")
    decomposed(model, tmp_path / "in.pt2")
    report, found = export(tmp_path / "in.pt2")
    assert_equal(found, model.state_dict(prefix="rnn."))
    assert report.stacks[0].cell == "rnn_relu"


def test_a_frozen_modules_constants_are_its_weights(tmp_path):
    model = Tagger().eval()
    torch.jit.freeze(torch.jit.script(model)).save(tmp_path / "in.pt")
    report, found = export(tmp_path / "in.pt")
    assert [stack.usage for stack in report.stacks] == USAGE
    for stack, prefix in zip(report.stacks, ["first.", "layers.0.", "cell."], strict=True):
        for name, value in state_of(model).items():
            if name.startswith(prefix):
                assert torch.equal(found[name.replace(prefix, f"{stack.name}.")], value)
    assert any(torch.equal(value, model.scale) for value in found.values())


class OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_ih, self.weight_hh = (nn.Parameter(torch.rand(3, 3)) for _ in range(2))

    def forward(self, x):
        return torch.sigmoid(x @ self.weight_ih + x @ self.weight_hh)


class Borrower(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 3)

    def forward(self, x):
        return x @ self.cell.weight_ih.T + x @ self.cell.weight_hh.T


@SAVERS
def test_a_class_of_ones_own_is_no_torch_cell(tmp_path, save):
    save(nn.Sequential(OwnCell()), tmp_path / "in.pt2")
    with pytest.raises(Refused, match=r"(?s)OwnCell.*0:standard_cell=true"):
        export(tmp_path / "in.pt2", assume_defaults=True)


@pytest.mark.parametrize("save", [traced, exported])
def test_a_cell_that_only_lends_its_weights_is_no_torch_cell(tmp_path, save):
    save(Borrower(), tmp_path / "in.pt2")
    with pytest.raises(Refused, match="cell:standard_cell=true"):
        export(tmp_path / "in.pt2")


class Squashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 4)

    def forward(self, x):
        return self.rnn(x)[0].sigmoid()


@SAVERS
def test_a_runnable_export_does_not_lose_the_code_around_a_stack(tmp_path, save):
    save(Squashed(), tmp_path / "in.pt2")
    with pytest.raises(Refused, match="--stacks-only"):
        cudnn_convert.convert(tmp_path / "in.pt2", tmp_path / "out.onnx")
    save(nn.GRU(3, 4), tmp_path / "bare.pt2")
    assert cudnn_convert.convert(tmp_path / "bare.pt2", tmp_path / "out.onnx").stacks


@pytest.mark.parametrize("save", [traced, exported])
def test_weight_norm_is_computed(tmp_path, save):
    model = Squashed()
    nn.utils.weight_norm(model.rnn, "weight_hh_l0").weight_hh_l0_g.data *= 3
    save(model, tmp_path / "in.pt2")
    plain = Squashed()
    plain.load_state_dict(export(tmp_path / "in.pt2")[1])
    torch.testing.assert_close(plain(X), model(X))


def test_a_quantized_stack_is_refused(tmp_path):
    scripted(torch.ao.quantization.quantize_dynamic(Squashed(), {nn.GRU}), tmp_path / "in.pt")
    with pytest.raises(Refused, match="a recurrent layer that is quantized"):
        export(tmp_path / "in.pt")


def test_the_flat_archive_of_earlier_versions(tmp_path):
    model = Squashed()

    parts = serialize(torch.export.export(model, (X,)))
    with zipfile.ZipFile(tmp_path / "in.pt2", "w") as archive:
        archive.writestr("serialized_exported_program.json", parts.exported_program)
        archive.writestr("serialized_state_dict.pt", parts.state_dict)
        archive.writestr("serialized_constants.pt", parts.constants)
    assert_equal(export(tmp_path / "in.pt2")[1], model.state_dict())


@SAVERS
def test_damage_is_never_a_wrong_weight(tmp_path, save):
    model, path = Squashed(), tmp_path / "in.pt2"
    save(model, path)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UnreadableSource, match="cut off"):
        export(path)
    dice = random.Random(0)
    for _ in range(25):
        data = bytearray(whole)
        data[dice.randrange(len(data))] ^= 0x55
        path.write_bytes(data)
        try:
            found = export(path)[1]
        except ConvertError:
            continue
        assert_equal(found, model.state_dict())
