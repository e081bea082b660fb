"""Whole Torch7 models as PyTorch source."""

import numpy as np
import pytest
import torch
from torch import nn

import cudnn_convert
from tests.cases import assert_close, case, cases
from tests.frameworks.pytorch.module.running import run_module, to_module
from tests.frameworks.torch7.assembling import (
    batch_norm,
    chain,
    cudnn_rnn,
    linear,
    module,
    recurrence,
    save,
    seq_lstm,
    window,
)
from tests.frameworks.torch7.model_layers import LAYERS, RECORDING, numbers


@pytest.fixture
def converted(tmp_path):
    torch.manual_seed(0)
    return lambda root, **options: to_module(save(root, tmp_path / "a.t7"), tmp_path, **options)[1]


@pytest.mark.parametrize("recorded", cases("torch7"), ids=str)
def test_torch_computes_what_torch7_did(recorded, tmp_path):
    _, model = to_module(recorded.entry, tmp_path, dtype="float32")
    x = recorded.probes["model.x"].astype(np.float32)  # ids too, as Torch7 takes them
    assert_close(run_module(model, x)[0], recorded.probes["model.y"], recorded.tolerance)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_what_torch7_did_at_any_size(name, converted):
    layer, shapes = LAYERS[name]
    free = tuple(first if first == second else None for first, second in zip(*shapes, strict=True))
    model, recorded = converted(layer, input_shapes=[free]), np.load(RECORDING)
    for index, shape in enumerate(shapes, 1):
        assert_close(run_module(model, numbers(*shape))[0], recorded[f"{name}.{index}"])


def test_modules_are_named_by_class_and_position_and_need_no_reshapes(tmp_path):
    _, model = to_module(case("torch7/cudnn_lstm_checkpoint").entry, tmp_path)
    assert list(dict(model.named_children())) == ["embedding_1", "lstm_2", "linear_3"]
    assert model.lstm_2.dropout == 0.25
    assert "reshape" not in (tmp_path / "model.py").read_text()


@pytest.mark.parametrize(("v2", "at_inference", "when_kept"), [(True, 1, 4), (False, 0.25, 1)])
def test_both_versions_of_dropout(v2, at_inference, when_kept, converted):
    model, x = converted(module("Dropout", p=0.75, v2=v2), input_shapes=[(9, 9)]), torch.ones(9, 9)
    assert model(x).unique().tolist() == [at_inference]
    assert model.train()(x).unique().tolist() == [0, when_kept]


def test_spatial_dropout_drops_whole_channels(converted):
    x = torch.ones(8, 4, 3, 3)
    y = converted(module("SpatialDropout", p=0.5), input_shapes=[x.shape]).train()(x)
    assert y.sum((2, 3)).unique().tolist() == [0, 9]


def test_momentum_is_kept(converted):
    norm, x = nn.BatchNorm1d(3, momentum=0.3), torch.randn(5, 3)
    model = converted(batch_norm("BatchNormalization", norm))
    torch.testing.assert_close(model.train()(x), norm.train()(x))
    torch.testing.assert_close(model.batch_norm_1.running_var, norm.running_var)


def test_tied_weights_stay_tied(converted):
    first, second = linear(nn.Linear(3, 3)), linear(nn.Linear(3, 3))
    second.fields["weight"] = first.get("weight")
    model = converted(chain(first, second))
    assert model.linear_1.weight is model.linear_2.weight
    assert model.linear_1.bias is not model.linear_2.bias


def test_a_lookup_table_keeps_its_limit(converted, tmp_path):
    table, ids = nn.Embedding(11, 5, max_norm=1.5, norm_type=1), torch.randint(11, (6, 3))
    root = module("LookupTable", weight=table.weight.clone(), maxNorm=1.5, normType=1)
    torch.testing.assert_close(converted(root, input_shapes=[(6, 3)])(ids + 1), table(ids))
    report = cudnn_convert.convert(tmp_path / "a.t7", tmp_path / "weights.safetensors")
    assert "max_norm=1.5, norm_type=1" in str(report)


def remembering(step):
    return module("Sequencer", step, _remember="both")


def softsign_cell(rnn):
    """No stack computes this, and nn.Recurrent has another module for its first step."""
    from_input = module("Linear", weight=rnn.weight_ih_l0, bias=rnn.bias_ih_l0)
    step = recurrence(rnn, "SoftSign").child()
    first = chain(from_input, module("SoftSign"))
    return module("Recurrent", step, recurrentModule=step, initialModule=first)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (nn.GRU, lambda rnn: cudnn_rnn(rnn, rememberStates=True)),
        (nn.LSTM, lambda rnn: seq_lstm(rnn, _remember="eval")),
        (nn.RNN, lambda rnn: remembering(recurrence(rnn))),
        (nn.RNN, lambda rnn: remembering(chain(recurrence(rnn), module("Abs")))),
        (nn.RNN, lambda rnn: remembering(recurrence(rnn, "Abs"))),
        (nn.RNN, lambda rnn: remembering(softsign_cell(rnn))),
    ],
)
def test_a_remembered_state_is_an_input_and_an_output(kind, make, converted):
    model, x = converted(make(kind(5, 7))), torch.randn(6, 3, 5)
    first, *states = model(x[:2])
    assert states
    torch.testing.assert_close(torch.cat([first, model(x[2:], *states)[0]]), model(x)[0])


def test_a_convnet_that_flattens_with_reshape_needs_no_input_shape(converted):
    convolution, dense, x = nn.Conv2d(1, 16, 5), nn.Linear(400, 3), torch.randn(2, 1, 9, 9)
    features = module("SpatialConvolution", **window(convolution))
    model = converted(chain(features, module("Reshape", size=(400,)), linear(dense)))
    assert_close(model(x).detach(), dense(convolution(x).flatten(1)).detach())
