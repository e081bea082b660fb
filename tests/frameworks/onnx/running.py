"""onnx's checker and onnxruntime as the judges of a written model."""

import numpy as np
import onnx
import onnxruntime

_TYPES = {"float": "float32", "double": "float64"}


def session_of(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run_onnx(path, *inputs):
    """The outputs in order. Each input is cast to its port's type."""
    session = session_of(path)
    feeds = {}
    for port, x in zip(session.get_inputs(), inputs, strict=True):
        name = port.type.removeprefix("tensor(").removesuffix(")")
        feeds[port.name] = np.asarray(x).astype(_TYPES.get(name, name))
    return session.run(None, feeds)
