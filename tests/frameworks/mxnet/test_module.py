"""Whole MXNet models as PyTorch source."""

import inspect

import numpy as np
import pytest
import torch

from tests.cases import assert_close, case, cases
from tests.frameworks.mxnet.models import MODELS, altered, params, runs, with_attributes
from tests.frameworks.pytorch.module.running import run_module, to_module

WITH_SYMBOL = [found for found in cases("mxnet") if any(found.folder.glob("*-symbol.json"))]


def inputs_for(module, feeds):
    """In the order of `forward`, whose parameters have the symbol's names."""
    names = inspect.signature(module.forward).parameters
    return [feeds[name.removesuffix("_in")] for name in names]


def first_inputs(module, name):
    return map(torch.from_numpy, inputs_for(module, next(runs(name))[0]))


@pytest.mark.parametrize("name", MODELS)
def test_torch_computes_what_mxnet_did(name, tmp_path):
    _, module = to_module(params(name), tmp_path)
    for feeds, expected in runs(name):
        found = run_module(module, *inputs_for(module, feeds))
        for y, recorded in zip(found, expected[: len(found)], strict=True):
            assert_close(y, recorded, 5e-5)


@pytest.mark.parametrize("recorded", WITH_SYMBOL, ids=str)
def test_a_stack_in_its_surroundings(recorded, tmp_path):
    _, module = to_module(recorded.entry, tmp_path)
    (y, *_) = run_module(module, recorded.probes["model.x"].astype(np.float32))
    assert_close(y, recorded.probes["model.y"])


@pytest.mark.parametrize("name", ["residual", "variational", "unfused_bilstm"])
def test_unrolled_steps_are_one_sequence_again(name, tmp_path):
    to_module(params(name), tmp_path)
    assert "cat(" not in (tmp_path / "model.py").read_text()


def test_dropout_acts_only_in_training(tmp_path):
    _, module = to_module(params("ocr"), tmp_path)
    (x,) = first_inputs(module, "ocr")
    assert module.dropout1.p == 0.3
    assert torch.equal(module(x), module(x))
    assert not torch.equal(module.train()(x), module(x))


def test_dropout_between_fused_or_unrolled_layers(tmp_path):
    assert to_module(case("mxnet/fused_bilstm_lm").entry, tmp_path)[1].lstm.dropout == 0.25
    assert to_module(params("unfused_bilstm"), tmp_path)[1].lstm.dropout == 0.2


def test_weights_without_a_learning_rate_do_not_train(tmp_path):
    def freeze(document):
        for node in document["nodes"]:
            if node["op"] == "null" and node["name"].startswith(("gru", "head_bias")):
                node["attrs"]["__lr_mult__"] = "0.0"

    _, module = to_module(altered(params("tagger"), tmp_path, freeze), tmp_path)
    assert [name for name, p in module.named_parameters() if p.requires_grad] == ["head.weight"]


@pytest.mark.parametrize("use_global_stats", [False, True])
def test_batch_norm_trains_as_in_mxnet(use_global_stats, tmp_path):
    settings = {"momentum": "0.75", "use_global_stats": str(use_global_stats)}
    source = with_attributes(params("speech"), tmp_path, "BatchNorm", **settings)
    _, module = to_module(source, tmp_path)
    (x,), before = first_inputs(module, "speech"), module.norm.running_mean.clone()
    module.train()(x).square().sum().backward()
    moved = 0.75 * before + 0.25 * module.conv(x).mean((0, 2))
    torch.testing.assert_close(module.norm.running_mean, before if use_global_stats else moved)
    assert module.norm.weight.grad is None  # fix_gamma
    assert module.norm.bias.grad.any()  # although the output is behind a BlockGrad


def test_a_tied_decoder_trains_with_its_embedding(tmp_path):
    _, module = to_module(params("states"), tmp_path)
    assert module.dense0.weight is module.embed.weight


def test_logical_xor(tmp_path):
    def mark_small_outputs(document):
        y, count = document["heads"][0], len(document["nodes"])
        large = {"op": "_greater_scalar", "attrs": {"scalar": str(limit)}, "inputs": [y]}
        small = {"op": "broadcast_logical_xor", "inputs": [y, [count, 0, 0]]}
        document["nodes"] += [large | {"name": "large"}, small | {"name": "small"}]
        document["heads"] = [[count + 1, 0, 0]]

    _, (recorded, *_) = next(runs("tagger"))
    limit = float(recorded.mean())
    _, module = to_module(altered(params("tagger"), tmp_path, mark_small_outputs), tmp_path)
    assert_close(module(*first_inputs(module, "tagger")), (recorded != 0) ^ (recorded > limit))
