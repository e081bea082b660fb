"""Whole CNTK models as PyTorch source."""

import math

import numpy as np
import pytest
import torch

from tests.cases import assert_close, case, cases
from tests.frameworks.cntk.recorded import NAMES, altered, arrays, functions, model
from tests.frameworks.pytorch.module.running import run_module, to_module

RUNNABLE = [c for c in cases("cntk") if "model.y" in c.probes and "v1" not in str(c)]
BATCH_NORMALIZATION = 40


def trained(module):
    return {name for name, weight in module.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("name", [name for name in NAMES if name != "unsupported"])
def test_torch_computes_what_cntk_did(name, tmp_path):
    _, module = to_module(model(name), tmp_path)
    found = run_module(module, *(x.astype(np.float32) for x in arrays(name, "x")))
    for y, expected in zip(found, arrays(name, "y"), strict=True):
        assert_close(y, expected, 5e-5)


@pytest.mark.parametrize("recorded", RUNNABLE, ids=str)
def test_a_stack_in_its_surroundings(recorded, tmp_path):
    _, module = to_module(recorded.entry, tmp_path, dtype="float32")
    (y,) = run_module(module, recorded.probes["model.x"].astype(np.float32))
    assert_close(y, recorded.probes["model.y"], recorded.tolerance)


def test_layers_have_their_names_or_their_kinds(tmp_path):
    _, module = to_module(model("text_line"), tmp_path)
    assert list(dict(module.named_children())) == ["conv_1", "pool_1", "lstm_1", "dense_1"]
    _, module = to_module(model("tagger"), tmp_path)
    assert list(dict(module.named_children())) == ["embed", "norm", "encoder", "dropout_1", "tags"]
    assert "reshape" not in (tmp_path / "model.py").read_text()


def test_dropout_acts_only_in_training(tmp_path):
    recorded = case("cntk/embedding_tagger")
    _, module = to_module(recorded.entry, tmp_path)
    x = torch.from_numpy(recorded.probes["model.x"].astype(np.float32))
    assert module.dropout_1.p == pytest.approx(0.3)
    assert torch.equal(module(x), module(x))
    assert not torch.equal(module.train()(x), module(x))


def test_a_model_that_was_frozen_as_a_whole_can_train_again(tmp_path):
    """`clone("freeze")` leaves only constants, so the file does not show which were trained."""
    report, module = to_module(case("cntk/frozen").entry, tmp_path)
    assert trained(module) == set(module.state_dict())
    assert any("frozen as a whole" in note.message for note in report.notes)


def test_parameters_without_a_gradient_stay_frozen_even_if_all_are(tmp_path):
    def freeze(document):
        for variable in document["inputs"]:
            variable["needs_gradient"] = False

    _, module = to_module(altered(model("tagger"), tmp_path / "source", freeze), tmp_path)
    assert trained(module) == set()


def test_a_frozen_direction_stays_frozen_and_a_frozen_layer_is_reported(tmp_path):
    report, module = to_module(model("partly_frozen"), tmp_path)
    assert trained(module.both) == {"weight_ih_l0", "weight_hh_l0", "bias_ih_l0"}
    assert [note.where for note in report.notes if "frozen" in note.message] == ["deep"]


def test_constants_beside_parameters_do_not_train(tmp_path):
    found = trained(to_module(model("lookups"), tmp_path)[1])
    assert found & {"embedding_1.weight", "embedding_2.weight"} == {"embedding_1.weight"}


def test_a_shared_layer_has_one_set_of_weights(tmp_path):
    _, module = to_module(model("shared_layers"), tmp_path)
    assert module.lstm_1.weight_hh_l1 is module.lstm_2.weight_hh_l1


@pytest.mark.parametrize(("time_constant", "momentum"), [(0.0, 1.0), (math.inf, 0.0)])
def test_a_time_constant_that_needs_no_batch_size(time_constant, momentum, tmp_path):
    def change(document):
        (norm,) = functions(document, BATCH_NORMALIZATION)
        norm["attributes"]["normalizationTimeConstant"] = time_constant

    source = altered(model("tagger"), tmp_path / "source", change)
    assert to_module(source, tmp_path)[1].norm.momentum == momentum


def test_a_slice_of_a_sequence_is_a_slice(tmp_path):
    to_module(model("sentence"), tmp_path)
    assert "cumsum" not in (tmp_path / "model.py").read_text()
