"""Ports the LSTM in variables.npz to torch.nn by hand: python port.py OUTPUT [MEND...]

The source has TensorFlow 1's layout: one kernel of (inputs + units, 4 * units) per direction, gates
in the order input, candidate, forget, output, and a forget bias of 1 that is added at run time.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

output, *mends = sys.argv[1:]
source = np.load(Path(__file__).with_name("variables.npz"))
state = {}
for direction, suffix in (("fw", ""), ("bw", "_reverse")):
    kernel, bias = source[f"{direction}/kernel"], source[f"{direction}/bias"]
    units = len(bias) // 4
    order = [0, 2, 1, 3] if "gates" in mends else [0, 1, 2, 3]
    weights = kernel.T.reshape(4, units, -1)[order].reshape(4 * units, -1)
    bias = bias.reshape(4, units).copy()
    if "forget-bias" in mends:
        bias[2] += 1
    state[f"lstm.weight_ih_l0{suffix}"] = weights[:, :-units].copy()
    state[f"lstm.weight_hh_l0{suffix}"] = weights[:, -units:].copy()
    state[f"lstm.bias_ih_l0{suffix}"] = bias[order].ravel()
    state[f"lstm.bias_hh_l0{suffix}"] = np.zeros(4 * units, bias.dtype)
save_file(state, output)
