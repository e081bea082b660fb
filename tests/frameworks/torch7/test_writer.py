import numpy as np
import pytest
from safetensors.numpy import save_file
from torch import nn

import cudnn_convert
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, case
from tests.frameworks.torch7.assembling import cudnn_rnn, forward, load
from tests.modules import CELLS, arrays_of, output_of, sequence, torch_module


def written(arrays, tmp_path, **options):
    save_file(arrays, tmp_path / "source.safetensors")
    report = cudnn_convert.convert(tmp_path / "source.safetensors", tmp_path / "out.t7", **options)
    return tmp_path / "out.t7", report


@pytest.mark.parametrize("layout", ["gemm", "cudnn"])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_a_stack_computes_what_torch_nn_does(cell, backwards, layout, tmp_path):
    shape = Shape(cell, 5, 7, 2, not backwards)
    rnn, x = torch_module(shape), sequence(5)
    facts = {"cell": cell, "go_backwards": backwards}
    path, _ = written(arrays_of(rnn, "a."), tmp_path, layout=layout, facts=facts)
    (stack,) = cudnn_convert.load(path).stacks
    assert (stack.shape, stack.layout, stack.go_backwards) == (shape, layout, backwards)
    y = output_of(rnn, x[::-1].copy())[::-1] if backwards else output_of(rnn, x)
    assert_close(forward(path, tmp_path, x), y)


def test_the_cudnn_module_has_the_fields_of_a_real_one(tmp_path):
    rnn = nn.LSTM(5, 7)
    path, report = written(arrays_of(rnn, "a."), tmp_path, layout="cudnn")
    ours, real = load(path), load(case("torch7/cudnn_lstm_single").entry)
    assert (ours.name, report.stacks[0].usage) == (real.name, "cudnn.LSTM(5, 7, 1)")
    after_a_call = {"dropoutStates", "dropoutStatesSize", "seqLength", "miniBatch"}
    for key in set(real.fields) - after_a_call:
        assert isinstance(real.get(key), type(ours.get(key)))
        assert isinstance(real.get(key), type(real.get("weight"))) or ours.get(key) == real.get(key)
    assert np.array_equal(ours.tensor("weight").load(), cudnn_rnn(rnn).tensor("weight").load())


def test_several_stacks_take_a_table_of_inputs(tmp_path):
    lstm, gru = nn.LSTM(5, 7, 2, proj_size=3), nn.GRU(4, 6)
    path, report = written(arrays_of(lstm, "a.") | arrays_of(gru, "b."), tmp_path)
    assert [stack.target_name for stack in report.stacks] == ["modules.1", "modules.2"]
    first, second = forward(path, tmp_path, sequence(5), sequence(4))
    assert_close(first, output_of(lstm, sequence(5)))
    assert_close(second, output_of(gru, sequence(4)))


def test_half_is_widened(tmp_path):
    path, report = written(arrays_of(nn.LSTM(5, 7).half(), "a."), tmp_path)
    assert load(path).get("_type") == "torch.FloatTensor"
    assert any("widened" in note.message for note in report.notes)


def test_a_reset_before_gru_is_expressed_and_peepholes_are_refused(tmp_path):
    recorded, path = case("torch7/seqgru_reset_before"), tmp_path / "out.t7"
    cudnn_convert.convert(recorded.entry, path, stacks_only=True)
    x, y = recorded.probe()
    assert_close(forward(path, tmp_path, x), y)
    with pytest.raises(Refused, match="peepholes"):
        source = case("torch7/rnn_lstm_peephole").entry
        cudnn_convert.convert(source, tmp_path / "other.t7", stacks_only=True)
