"""Runs in CNTK's own Python 3.6: evaluate.py MODEL INPUTS.npz OUTPUTS.npz [MODEL ...]

An OptimizedRNNStack first goes through CNTK's own converter, because it needs a GPU.
"""

import sys

import cntk as C
import numpy as np
import scipy.sparse
from record import padded


def evaluate(path, inputs, outputs):
    model, given = C.load_model(path), np.load(inputs)
    for unbound in model.placeholders:
        bound = C.sequence.input_variable(given["x0"].shape[2:], dtype=model.parameters[0].dtype)
        model = model.clone("share", {unbound: bound})
    with C.default_options(dtype=model.arguments[0].dtype):
        model = C.misc.convert_optimized_rnnstack(model)
    feeds = {}
    for index, argument in enumerate(model.arguments):
        x = given[f"x{index}"].astype(argument.dtype)
        feeds[argument] = [scipy.sparse.csr_matrix(s) for s in x] if argument.is_sparse else x
    found = model.forward(feeds, model.outputs)[1]
    np.savez(outputs, **{f"y{index}": padded(found[y]) for index, y in enumerate(model.outputs)})


if __name__ == "__main__":
    for start in range(1, len(sys.argv), 3):
        evaluate(*sys.argv[start : start + 3])
