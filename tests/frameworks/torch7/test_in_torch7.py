"""Runs rewritten models in a real Torch7, with nn, nngraph and Element-Research's rnn."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import cudnn_convert
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, cases
from tests.frameworks.torch7.assembling import (
    IN_CEIL_MODE,
    SOFTMAX_SHAPES,
    WINDOWS,
    batch_brnn,
    cudnn_rnn,
    load,
    log_softmax_of_samples,
    module,
    save,
    windowed,
)
from tests.modules import CELLS, torch_module

pytestmark = pytest.mark.skipif("TORCH7" not in os.environ, reason="TORCH7 does not name a `th`")

FROM_A_GPU = [recorded for recorded in cases("torch7") if b"Cuda" in recorded.entry.read_bytes()]


def in_torch7(source, x, folder, earlier=None, **facts):
    model, output = folder / "model.t7", folder / "y.t7"
    cudnn_convert.convert(source, model, facts=facts)
    mode = "ascii" if "ASCII" in cudnn_convert.load(model).form else "binary"
    job = save(
        {"path": str(model), "mode": mode, "input": x, "earlier": earlier}, folder / "job.t7"
    )
    command = [os.environ["TORCH7"], Path(__file__).with_name("run_model.lua"), job, output]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return load(output).tensor().load()


@pytest.mark.parametrize("recorded", FROM_A_GPU, ids=str)
def test_a_rewritten_model_runs_and_trains(recorded, tmp_path):
    y = in_torch7(recorded.entry, recorded.probes["model.x"], tmp_path)
    assert_close(y, recorded.probes["model.y"], recorded.tolerance)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_state_that_the_last_call_left_is_kept(kind, tmp_path):
    rnn, x = kind(5, 7, 2, bidirectional=True), torch.randn(6, 3, 5)
    h, c = torch.randn(2, 4, 3, 7)
    root = cudnn_rnn(rnn, rememberStates=True, hiddenOutput=h, cellOutput=c)
    y = in_torch7(save(root, tmp_path / "a.t7"), x, tmp_path)
    assert_close(y, rnn(x, (h, c) if kind is nn.LSTM else h)[0])


@pytest.mark.parametrize("kind", WINDOWS | IN_CEIL_MODE)
def test_convolutions_and_pooling(kind, tmp_path):
    layer, source, x = windowed(kind)
    assert_close(in_torch7(save(source, tmp_path / "a.t7"), x, tmp_path), layer(x))


@pytest.mark.parametrize("kind", IN_CEIL_MODE)
def test_ceil_mode_fails_where_cudnn_does_not_define_it(kind, tmp_path):
    _, source, x = windowed(kind)
    with pytest.raises(AssertionError, match="inconsistent tensor size"):
        in_torch7(save(source, tmp_path / "a.t7"), x[..., :7].contiguous(), tmp_path)


@pytest.mark.parametrize("shape", SOFTMAX_SHAPES, ids=str)
def test_softmax_at_every_rank(shape, tmp_path):
    source, x = save(module("cudnn.LogSoftMax"), tmp_path / "a.t7"), torch.randn(shape)
    assert_close(
        in_torch7(source, x, tmp_path, earlier=torch.ones(2, 2)), log_softmax_of_samples(x)
    )


def test_batch_brnn_which_skips_its_input(tmp_path):
    dense, norm, x = nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), torch.randn(6, 3, 5)
    rnn = nn.RNN(7, 7, nonlinearity="relu", bidirectional=True)
    source = save(batch_brnn(dense, norm, rnn), tmp_path / "a.t7")
    y = rnn(norm(dense(x).flatten(0, 1)).view(6, 3, 7))[0].clamp(0, 2)
    assert_close(in_torch7(source, x, tmp_path, skip_input_bias=True), y[..., :7] + y[..., 7:])


@pytest.mark.parametrize(
    "shape",
    [*(Shape(cell, 5, 7, 2, True) for cell in CELLS), Shape("lstm", 5, 7, 2, True, 3)],
    ids=str,
)
def test_stacks_from_torch_nn(shape, tmp_path):
    rnn, x = torch_module(shape), torch.randn(6, 3, 5)
    torch.save(rnn.state_dict(), tmp_path / "a.pt")
    assert_close(in_torch7(tmp_path / "a.pt", x, tmp_path, cell=shape.cell), rnn(x)[0])
