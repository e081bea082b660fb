"""Faulty ports, made the way that people make them, on torch.nn's tensors."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import cudnn_convert
from tests.modules import arrays_of, output_of, torch_module

GATE_COUNT = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
ALL, GATED = list(GATE_COUNT), ["lstm", "gru"]


def reorder(order, leaves=("weight_ih", "weight_hh", "bias_ih", "bias_hh")):
    def port(cell, gates):
        chosen = [index for index in order if index < gates]
        for leaf in leaves:
            blocks = np.split(cell[leaf], gates)
            cell[leaf] = np.concatenate([blocks[index] for index in chosen])

    return port


def reshape_kernel(*leaves):
    """The source stores (inputs, gates); `.reshape` stands where `.T` should."""

    def port(cell, gates):
        for leaf in leaves:
            kernel = np.ascontiguousarray(cell[leaf].T)
            cell[leaf] = kernel.reshape(cell[leaf].shape)

    return port


def copy_cudnn_kernel(cell, gates):
    """A Keras CuDNN layer's kernel, taken for a plain layer's."""
    for leaf in ("weight_ih", "weight_hh"):
        blocks = [block.reshape(block.shape[::-1]) for block in np.split(cell[leaf], gates)]
        cell[leaf] = np.hstack(blocks).T


def reshape_then_reorder(cell, gates):
    """The gates are put right, but only after the source's kernel was reshaped."""
    foreign = reorder([0, 2, 1, 3] if gates == 4 else [1, 0, 2])
    foreign(cell, gates)
    reshape_kernel("weight_ih", "weight_hh")(cell, gates)
    foreign(cell, gates)


def biases(function):
    def port(cell, gates):
        cell["bias_ih"], cell["bias_hh"] = function(cell["bias_ih"], cell["bias_hh"])

    return port


def forget_bias(value):
    def port(cell, gates):
        hidden = len(cell["bias_ih"]) // 4
        cell["bias_ih"][hidden : 2 * hidden] += value

    return port


def through(dtype):
    def port(cell, gates):
        for leaf, array in cell.items():
            cell[leaf] = torch.from_numpy(array).to(dtype).float().numpy()

    return port


FAULTS = {
    "keras or onnx order": ("gate_order", GATED, reorder([1, 0, 2, 3])),
    "tensorflow order": ("gate_order", ["lstm"], reorder([0, 2, 1, 3])),
    "rotated order": ("gate_order", GATED, reorder([3, 2, 0, 1])),
    "biases left in order": ("gate_order", ["lstm"], reorder([0, 1, 3, 2], ["bias_ih", "bias_hh"])),
    "input kernel reshaped": ("reshaped", ALL, reshape_kernel("weight_ih")),
    "recurrent kernel reshaped": ("reshaped", ALL, reshape_kernel("weight_hh")),
    "both kernels reshaped": ("reshaped", ALL, reshape_kernel("weight_ih", "weight_hh")),
    "cudnn kernel copied": ("reshaped", ALL, copy_cudnn_kernel),
    "reshaped in another order": ("reshaped", GATED, reshape_then_reorder),
    "second bias dropped": ("bias_dropped", ALL, biases(lambda a, b: (a, 0 * b))),
    "first bias dropped": ("bias_dropped", ALL, biases(lambda a, b: (0 * a, b))),
    "no bias": ("bias_dropped", ALL, biases(lambda a, b: (0 * a, 0 * b))),
    "sum in both": ("bias_doubled", ALL, biases(lambda a, b: (a + b, a + b))),
    "sum beside the second": ("bias_doubled", ALL, biases(lambda a, b: (a + b, b))),
    "twice": ("bias_doubled", ALL, biases(lambda a, b: (2 * a, 2 * b))),
    "gru biases summed": ("bias_summed", ["gru"], biases(lambda a, b: (a + b, 0 * b))),
    "gru biases exchanged": ("bias_summed", ["gru"], biases(lambda a, b: (b, a))),
    "biases subtracted": ("bias_summed", ALL, biases(lambda a, b: (a, -b))),
    "forget bias added": ("forget_bias", ["lstm"], forget_bias(1)),
    "forget bias missing": ("forget_bias", ["lstm"], forget_bias(-1)),
    "odd forget bias": ("forget_bias", ["lstm"], forget_bias(0.7)),
    "bfloat16": ("precision", ALL, through(torch.bfloat16)),
    "float16": ("precision", ALL, through(torch.float16)),
}


def ported(module, *faults, only=lambda suffix: True):
    """The module's tensors, with the faults in the cells whose suffix (`_l1_reverse`) is chosen."""
    state = {key: array.copy() for key, array in arrays_of(module).items()}
    gates = GATE_COUNT[module.mode.lower()]
    suffixes = [key.removeprefix("weight_ih") for key in state if key.startswith("weight_ih")]
    for suffix in filter(only, suffixes):
        leaves = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        cell = {leaf: state[leaf + suffix] for leaf in leaves}
        for fault in faults:
            fault(cell, gates)
        state |= {leaf + suffix: np.ascontiguousarray(array) for leaf, array in cell.items()}
    return state


def saved(path, **stacks):
    """A safetensors file with each state, or each module's, under its name."""
    states = {name: s if isinstance(s, dict) else arrays_of(s) for name, s in stacks.items()}
    save_file({f"{n}.{k}": v.copy() for n, state in states.items() for k, v in state.items()}, path)
    return path


def output_with(shape, state, x):
    module = torch_module(shape)
    module.load_state_dict({key: torch.from_numpy(array.copy()) for key, array in state.items()})
    return output_of(module, x)


def recorded_input(size, steps=10, batch=4):
    return np.random.default_rng(3).standard_normal((steps, batch, size)).astype(np.float32)


def mismatch(*sides, **options):
    """The report of a verification that must fail."""
    with pytest.raises(cudnn_convert.CheckFailed) as failure:
        cudnn_convert.verify(*sides, **options)
    return failure.value.report


def findings(report):
    """Each diagnosis, as its kind and the layer and direction where it starts."""
    return [(d.kind, d.layer, d.direction) for c in report.comparisons for d in c.diagnoses]
