"""Small models made with onnx's own helpers."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUTS, HIDDEN = 3, 4
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
X = np.random.default_rng(1).standard_normal((6, 2, INPUTS)).astype("float32")


def weights(kind="LSTM", directions=1):
    rows, dice = GATES[kind] * HIDDEN, np.random.default_rng(0)
    shapes = {"W": (rows, INPUTS), "R": (rows, HIDDEN), "B": (2 * rows,)}
    return {k: dice.uniform(-1, 1, (directions, *s)).astype("float32") for k, s in shapes.items()}


def recurrent(kind="LSTM", inputs=("X", "W", "R", "B"), output="Y", **attributes):
    return helper.make_node(kind, inputs, [output], hidden_size=HIDDEN, **attributes)


def port(name, rank, kind=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, [None] * rank)


def graph_of(nodes, arrays=None, inputs=("X",), output="Y"):
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in (arrays or {}).items()]
    return helper.make_graph(nodes, "g", [port(n, 3) for n in inputs], [port(output, 4)], tensors)


def model_of(nodes, arrays, opset=17, functions=()):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    graph = graph_of(nodes, arrays)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, functions=functions)


def write(folder, model, name="model.onnx"):
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def joined(y):
    """A node's Y as (time, batch, directions * hidden)."""
    return y.transpose(0, 2, 1, 3).reshape(len(y), y.shape[2], -1)
