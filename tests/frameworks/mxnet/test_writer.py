import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import cudnn_convert
from tests.cases import assert_close
from tests.frameworks.mxnet.models import onnx_session
from tests.modules import arrays_of, output_of, random_shape, sequence, torch_module


@pytest.mark.parametrize("layout", ["gemm", "cudnn"])
@pytest.mark.parametrize("seed", range(8))
def test_the_symbol_runs_each_stack(seed, layout, tmp_path):
    shape = random_shape(seed)
    module, x = torch_module(shape, seed), sequence(shape.input_size)
    backwards = not shape.bidirectional
    save_file(arrays_of(module, "net.rnn."), tmp_path / "source.safetensors")
    facts = {"cell": shape.cell, "go_backwards": backwards}
    target = tmp_path / "model-0000.params"
    cudnn_convert.convert(tmp_path / "source.safetensors", target, layout=layout, facts=facts)
    output = cudnn_convert.load(target)
    (stack,) = output.stacks
    assert not output.other_computation
    assert (stack.name, stack.layout, stack.go_backwards) == ("net.rnn", layout, backwards)
    expected = output_of(module, x[::-1].copy())[::-1] if backwards else output_of(module, x)
    assert_close(onnx_session(target, tmp_path).run(None, {"data": x})[0], expected)


def test_other_tensors_come_along_and_shared_stacks_stay_shared(tmp_path):
    lstm = torch.nn.LSTM(3, 2)
    norm = torch.nn.BatchNorm1d(2)
    net = torch.nn.ModuleDict({"lstm": lstm, "lstm_1": lstm, "lstm_norm": norm})
    torch.save(net.state_dict(), tmp_path / "source.pt")
    report = cudnn_convert.convert(tmp_path / "source.pt", tmp_path / "out", to="mxnet")
    assert report.stacks[0].usage == "mx.gluon.rnn.LSTM(2, input_size=3, prefix='lstm_')"
    output = cudnn_convert.load(tmp_path / "out-0000.params")
    first, second = output.stacks
    assert (first.name, second.name, first.layers) == ("lstm", "lstm_1", second.layers)
    assert set(output.tensors) == {f"lstm_norm.{name}" for name in norm.state_dict()}
    np.testing.assert_array_equal(output.tensors["lstm_norm.num_batches_tracked"].load(), [0])
