"""Seeded torch.nn modules, and the canonical stacks that hold their parameters."""

import numpy as np
import torch

from cudnn_convert.core.tensor import Tensor
from cudnn_convert.rnn.stack import CellWeights, Shape, Stack

CELLS = ["lstm", "gru", "rnn_tanh", "rnn_relu"]
_LEAVES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def random_shape(seed):
    dice = np.random.default_rng(seed)
    cell = CELLS[seed % 4]
    inputs, hidden = (int(size) for size in dice.choice(np.arange(2, 12), 2, replace=False))
    projection = int(dice.integers(hidden)) if cell == "lstm" else 0
    return Shape(cell, inputs, hidden, int(dice.integers(1, 4)), bool(dice.integers(2)), projection)


def torch_module(shape, seed=0, **options):
    torch.manual_seed(seed)
    options |= {"num_layers": shape.num_layers, "bidirectional": shape.bidirectional}
    if shape.cell == "lstm":
        options["proj_size"] = shape.proj_size
    if shape.cell == "rnn_relu":
        options["nonlinearity"] = "relu"
    kind = getattr(torch.nn, shape.cell.partition("_")[0].upper())
    return kind(shape.input_size, shape.hidden_size, **options)


def stack_of(module, name="rnn"):
    state = {key: Tensor.of(value.cpu().numpy()) for key, value in module.state_dict().items()}
    ends = ["", "_reverse"][: 1 + module.bidirectional]
    layers = [
        [CellWeights(*(state.get(f"{leaf}_l{layer}{end}") for leaf in _LEAVES)) for end in ends]
        for layer in range(module.num_layers)
    ]
    return Stack.build(name, module.mode.lower(), layers)


def sequence(size, dtype=np.float32):
    return np.random.default_rng(7).standard_normal((6, 3, size)).astype(dtype)


def output_of(module, x):
    with torch.no_grad():
        return module(torch.from_numpy(x))[0].numpy()


def arrays_of(module, prefix=""):
    return {prefix + key: value.numpy() for key, value in module.state_dict().items()}
