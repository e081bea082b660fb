"""Against a running cuDNN: `pytest -m gpu` on a machine with a CUDA build of torch."""

import numpy as np
import pytest
import torch

from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.packed import pack
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close
from tests.modules import CELLS, sequence, stack_of, torch_module

SHAPES = [Shape(cell, 5, 7, 3, both) for cell in CELLS for both in (False, True)]
SHAPES += [Shape("lstm", 5, 11, 2, both, proj_size=4) for both in (False, True)]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-2}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.version.cuda and torch.cuda.is_available() and torch.backends.cudnn.version()),
        reason="needs CUDA and cuDNN",
    ),
    pytest.mark.parametrize("shape", SHAPES, ids=str),
    pytest.mark.parametrize("dtype", TOLERANCES, ids=str),
]


def on_gpu(shape, dtype):
    module = torch_module(shape).to("cuda", dtype).eval()
    module.flatten_parameters()
    return module


def test_packed_buffer_is_the_one_that_cudnn_lays_out(shape, dtype):
    module = on_gpu(shape, dtype)
    storages = [parameter.untyped_storage() for parameter in module.parameters()]
    assert len({storage.data_ptr() for storage in storages}) == 1, "cuDNN did not take the module"
    buffer = torch.empty(0, dtype=dtype, device="cuda").set_(storages[0]).cpu().numpy()
    np.testing.assert_array_equal(pack(stack_of(module)).load(), buffer)


def test_forward_pass_is_cudnns(shape, dtype):
    module = on_gpu(shape, dtype)
    x = torch.from_numpy(sequence(shape.input_size)).to("cuda", dtype)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert torch.backends.cudnn.is_acceptable(x)
        expected = module(x)[0].cpu().numpy()
    found = run_stack(stack_of(module), x.cpu().numpy().astype(np.float64))
    assert_close(found, expected, TOLERANCES[dtype])
