import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from cudnn_convert.core.arrays import FLOAT16
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.rnn.forward import run_stack
from cudnn_convert.rnn.layout import Layout, apply_layout, join_gates, split_gates, undo_layout
from cudnn_convert.rnn.stack import CellWeights, Shape, Stack
from tests.cases import assert_close
from tests.modules import output_of, random_shape, sequence, stack_of, torch_module

LAYOUTS = [
    Layout(lstm, gru, *rest)
    for (lstm, gru), *rest in itertools.product(
        [("ifgo", "rzn"), ("igfo", "zrn"), ("iofg", "nrz")],
        ["rows", "columns", "reshaped"],
        [False, True],
        ["two", "joined", "sum"],
        [0.0, 1.0],
    )
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_round_trip_computes_what_torch_does(layout):
    for seed in range(4 * LAYOUTS.index(layout), 4 * LAYOUTS.index(layout) + 4):
        shape = random_shape(seed)
        module = torch_module(shape, seed, dtype=torch.float64)
        stack = stack_of(module)
        layers = [
            [undo_layout(layout, shape.cell, apply_layout(layout, stack, cell)) for cell in layer]
            for layer in stack.layers
        ]
        x = sequence(shape.input_size, np.float64)
        found = run_stack(Stack.build("rnn", shape.cell, layers), x)
        assert_close(found, output_of(module, x), 1e-12)


def test_fused_columns_run_as_tensorflow_defines_its_cell():
    module = torch_module(Shape("lstm", 5, 7))
    stack = stack_of(module)
    layout = Layout("igfo", matrices="columns", fused=True, biases="sum", forget_bias=1.0)
    stored = apply_layout(layout, stack, stack.layers[0][0])
    x = sequence(5)
    h = c = np.zeros((3, 7))
    for step in x:
        i, g, f, o = np.split(
            np.hstack([step, h]) @ stored.kernel.load() + stored.bias.load(), 4, 1
        )
        c = c / (1 + np.exp(-f - 1)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
    assert_close(h, output_of(module, x)[-1])


def test_biases_are_summed_wide_and_rounded_once():
    # Each rounds down in float16, yet their sum lies above the midpoint of 1 and 1 + 2**-10.
    one = Tensor.of(np.ones((1, 1), np.float32))
    bw, br = (Tensor.of(np.float32([value])) for value in (1 + 2**-12 + 2**-14, 2**-12))
    weights = CellWeights(one, one, bw, br)
    stack = replace(Stack.build("rnn", "rnn_tanh", [[weights]]), dtype=FLOAT16)
    assert apply_layout(Layout(biases="sum"), stack, weights).bias.load() == [1 + 2**-10]


def test_gates_split_by_name_and_join_again():
    layout = Layout("ifog", matrices="columns")
    matrix = np.arange(16.0).reshape(2, 8)
    blocks = split_gates(layout, "lstm", Tensor.of(matrix))
    assert blocks["o"].load().tolist() == [[4, 5], [12, 13]]
    assert np.array_equal(join_gates(layout, "lstm", blocks).load(), matrix)
