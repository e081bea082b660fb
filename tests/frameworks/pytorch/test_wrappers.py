"""Weights that torch.nn.utils computes from parts."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from cudnn_convert import Refused
from tests.frameworks.pytorch.forms import export, notes, saved

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 30).reshape(5, 2, 3)
NAME = "weight_hh_l0"


def pruned_weight_norm(module):
    prune.l1_unstructured(nn.utils.weight_norm(module, NAME), f"{NAME}_v", 0.1)


HOOKS = {
    "weight norm": lambda m: nn.utils.weight_norm(m, NAME),
    "weight norm, by column": lambda m: nn.utils.weight_norm(m, NAME, dim=1),
    "weight norm, whole": lambda m: nn.utils.weight_norm(m, NAME, dim=None),
    "weight norm, of a bias": lambda m: nn.utils.weight_norm(m, "bias_ih_l0"),
    "spectral norm": lambda m: nn.utils.spectral_norm(m, NAME),
    "spectral norm, by column": lambda m: nn.utils.spectral_norm(m, NAME, dim=1),
    "pruning": lambda m: prune.l1_unstructured(m, NAME, 0.4),
    "pruning and weight norm": pruned_weight_norm,
}
PARAMETRIZATIONS = {
    "weight norm, parametrized": lambda m: parametrizations.weight_norm(m, NAME),
    "spectral norm, parametrized": lambda m: parametrizations.spectral_norm(m, NAME),
}


def wrapped(kind, wrap):
    torch.manual_seed(0)
    module = kind(3, 6)
    wrap(module)
    for parameter in module.parameters():
        parameter.data *= torch.rand_like(parameter) + 0.5
    with torch.no_grad():
        for _ in range(3):
            module(X)
    return module.eval()


def assert_same_output(found, module, kind):
    plain = kind(3, 6)
    plain.load_state_dict({name.removeprefix("rnn."): value for name, value in found.items()})
    torch.testing.assert_close(plain(X)[0], module(X)[0])


@pytest.mark.parametrize("label", HOOKS | PARAMETRIZATIONS)
@pytest.mark.parametrize("prefix", ["", "rnn."])
def test_a_state_dict_gives_the_effective_weight(tmp_path, label, prefix):
    module = wrapped(nn.LSTM, (HOOKS | PARAMETRIZATIONS)[label])
    state = (nn.ModuleDict({"rnn": module}) if prefix else module).state_dict()
    report, found = export(saved(tmp_path, state), strict=True)
    assert_same_output(found, module, nn.LSTM)
    assert f"{label.partition(',')[0]}: computed from" in notes(report, "merged")


@pytest.mark.parametrize("label", HOOKS)
def test_a_whole_module_gives_the_effective_weight(tmp_path, label):
    module = wrapped(nn.RNN, HOOKS[label])
    assert_same_output(export(saved(tmp_path, module))[1], module, nn.RNN)


@pytest.mark.parametrize("dim", [0, 1])
def test_the_dim_of_a_square_spectral_norm_is_shown_by_its_vectors_or_open(tmp_path, dim):
    torch.manual_seed(0)
    module = nn.utils.spectral_norm(nn.RNN(3, 6), NAME, dim=dim).eval()
    source = saved(tmp_path, module.state_dict())
    with pytest.raises(Refused, match="spectral_dim=0"):
        export(source)
    assert_same_output(export(source, facts={"spectral_dim": dim})[1], module, nn.RNN)
    module.train()(X)
    assert_same_output(export(saved(tmp_path, module.state_dict()))[1], module.eval(), nn.RNN)


@pytest.mark.parametrize("after_weight_norm", [False, True])
def test_an_unknown_parametrization_is_refused(tmp_path, after_weight_norm):
    module = nn.LSTM(3, 6)
    if after_weight_norm:
        parametrizations.weight_norm(module, NAME)
    parametrize.register_parametrization(module, NAME, nn.Tanh())
    with pytest.raises(Refused, match="remove_parametrizations"):
        export(saved(tmp_path, module.state_dict()))


class TwoParts(nn.Module):
    """A scale of the given shape times a matrix, without weight norm's division."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, scale, matrix):
        return scale * matrix

    def right_inverse(self, weight):
        return torch.full(self.shape, 0.5), weight


@pytest.mark.parametrize("shape", [(24, 6), (1, 1)])
def test_two_parts_in_shapes_that_weight_norm_never_has_are_refused(tmp_path, shape):
    module = parametrize.register_parametrization(nn.LSTM(3, 6), NAME, TwoParts(shape))
    with pytest.raises(Refused, match="remove_parametrizations"):
        export(saved(tmp_path, module.state_dict()))


@pytest.mark.parametrize(
    "save",
    [
        lambda module, path: torch.jit.trace(module, X, check_trace=False).save(path),
        lambda module, path: torch.export.save(torch.export.export(module, (X,)), path),
    ],
    ids=["traced", "exported"],
)
def test_a_compiled_module_shows_the_class_of_its_parametrization(tmp_path, save):
    path, facts = tmp_path / "in.pt2", {"standard_cell": True}
    module = wrapped(nn.LSTM, PARAMETRIZATIONS["weight norm, parametrized"])
    save(nn.Sequential(module), path)
    assert_same_output(export(path, facts=facts, rename={"0": "rnn"})[1], module, nn.LSTM)
    own = parametrize.register_parametrization(nn.LSTM(3, 6), NAME, TwoParts((24, 1)))
    save(nn.Sequential(own), path)
    with pytest.raises(Refused, match="remove_parametrizations"):
        export(path, facts=facts)
