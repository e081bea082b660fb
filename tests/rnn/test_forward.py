from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close
from tests.modules import CELLS, output_of, random_shape, sequence, stack_of, torch_module


@pytest.mark.parametrize("seed", range(24))
def test_equals_torch(seed):
    shape = random_shape(seed)
    module = torch_module(shape, seed, bias=seed % 5 != 0, dtype=torch.float64)
    x = sequence(shape.input_size, np.float64)
    assert_close(run_stack(stack_of(module), x), output_of(module, x), 1e-12)


@pytest.mark.parametrize("cell", CELLS)
def test_ragged_batch_equals_torch(cell):
    module = torch_module(Shape(cell, 5, 7, 2, True))
    x, lengths = sequence(5), np.array([6, 2, 4])
    with torch.no_grad():
        packed = pack_padded_sequence(torch.from_numpy(x), lengths.tolist(), enforce_sorted=False)
        expected = pad_packed_sequence(module(packed)[0])[0]
    assert_close(run_stack(stack_of(module), x, lengths), expected)


def test_backward_output_t_belongs_to_input_t():
    module = torch_module(Shape("gru", 5, 7, 2))
    x = sequence(5)
    found = run_stack(replace(stack_of(module), go_backwards=True), x)
    assert_close(found, output_of(module, x[::-1].copy())[::-1])
