import numpy as np
import pytest

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.packed import input_size_for, pack, packed_size, unpack
from cudnn_convert.rnn.stack import Shape
from tests.cases import assert_close, cases
from tests.modules import random_shape, stack_of, torch_module

# Where cuDNN itself put a 2-layer BiLSTM (20 inputs, 10 units): the storage offsets in
# metameta_2_7_22_nl2_hs20_b32_V3.pt of idptools/metapredict, which was saved from a GPU.
REAL_OFFSETS = {
    "w": [0, 1200, 2400, 3600],
    "r": [800, 2000, 3200, 4400],
    "bw": [4800, 4880, 4960, 5040],
    "br": [4840, 4920, 5000, 5080],
}


def test_pieces_lie_where_cudnn_puts_them():
    stack = unpack("rnn", Tensor.of(np.arange(5120.0)), Shape("lstm", 20, 10, 2, True))
    for part, offsets in REAL_OFFSETS.items():
        assert [cell.tensors()[part].load().flat[0] for _, _, cell in stack.cells()] == offsets


@pytest.mark.parametrize("recorded", cases("raw"), ids=str)
def test_unpacked_buffer_gives_what_mxnet_computed(recorded):
    stack = unpack("rnn", Tensor.of(np.load(recorded.entry)), Shape(**recorded.facts))
    x, y = recorded.probe()
    assert_close(run_stack(stack, x), y, recorded.tolerance)


@pytest.mark.parametrize("seed", range(60))
def test_unpacking_and_packing_gives_the_same_buffer(seed):
    shape = random_shape(seed)
    length = sum(parameter.numel() for parameter in torch_module(shape).parameters())
    buffer = np.random.default_rng(seed).standard_normal(length).astype(f"f{2 << seed % 3}")
    assert packed_size(shape) == length
    assert input_size_for(length, Shape(**vars(shape) | {"input_size": 1})) == shape.input_size
    assert pack(unpack("rnn", Tensor.of(buffer), shape)).load().tobytes() == buffer.tobytes()


def test_missing_biases_pack_as_zeros():
    buffer = pack(stack_of(torch_module(Shape("gru", 5, 7), bias=False))).load()
    assert buffer[:-42].all()
    assert not buffer[-42:].any()


@pytest.mark.parametrize("length", [391, 393, 0])
def test_a_length_that_does_not_fit_is_refused(length):
    with pytest.raises(Refused, match="takes 392"):
        unpack("rnn", Tensor.of(np.zeros(length)), Shape("lstm", 5, 7))
