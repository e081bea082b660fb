"""Graphs with real cuDNN ops around a torch.nn module's weights, and ways to run a model."""

import os
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf

v1 = tf.compat.v1
needs_tensorflow_1 = pytest.mark.old_framework("TF1_PYTHON")


def in_tensorflow_1(script, *arguments):
    # Importing TensorFlow 2 sets this variable, and it would switch 1.15 to the new behaviour.
    env = {name: value for name, value in os.environ.items() if name != "TF2_BEHAVIOR"}
    subprocess.run([os.environ["TF1_PYTHON"], "-c", script, *arguments], check=True, env=env)


def buffer_of(module):
    """cuDNN's order, written out from torch's parameters: all matrices, then all biases."""
    state = module.state_dict()
    parts = [v for kind in ("weight", "bias") for k, v in state.items() if k.startswith(kind)]
    return np.concatenate([part.numpy().ravel() for part in parts])


def cudnn_op(module, params, dtype, version=1, time_major=True, **attributes):
    """Takes the placeholders x, h, c and lengths; its outputs are y, last_h and last_c."""
    cells = module.num_layers * (1 + module.bidirectional)
    state = [*[cells, None][:: 1 if time_major else -1], module.hidden_size]
    x = v1.placeholder(dtype, [None, None, module.input_size], "x")
    h = v1.placeholder(dtype, [*state[:2], module.proj_size or module.hidden_size], "h")
    c = v1.placeholder(dtype, state, "c")
    if version == 3:
        lengths = v1.placeholder(tf.int32, [None], "lengths")
        attributes |= {"sequence_lengths": lengths, "time_major": time_major}
        attributes["num_proj"] = module.proj_size
    outputs = getattr(tf.raw_ops, "CudnnRNN" + ["", "V2", "V3"][version - 1])(
        input=x,
        input_h=h,
        input_c=c,
        params=params,
        rnn_mode=module.mode.lower(),
        direction="bidirectional" if module.bidirectional else "unidirectional",
        name="encoder/op",
        **attributes,
    )
    names = ("y", "last_h", "last_c")
    return [tf.identity(output, name) for output, name in zip(outputs, names, strict=False)]


def frozen(path, module, dtype=np.float32, buffer=None, **options):
    buffer = buffer_of(module) if buffer is None else buffer
    with tf.Graph().as_default() as graph:
        params = tf.constant(buffer.astype(dtype), name="encoder/opaque_kernel")
        cudnn_op(module, params, dtype, **options)
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def read_graph(path):
    return v1.GraphDef.FromString(path.read_bytes())


@contextmanager
def session_of(path):
    """TensorFlow's own loader for each form, with no soft placement."""
    with tf.Graph().as_default(), v1.Session() as session:
        if (path / "saved_model.pb").exists():
            v1.saved_model.load(session, ["serve"], str(path))
        elif path.suffix == ".pb":
            tf.import_graph_def(read_graph(path), name="")
        else:
            prefix = tf.train.latest_checkpoint(path) if path.is_dir() else str(path)
            v1.train.import_meta_graph(f"{prefix}.meta").restore(session, prefix)
        yield session


def feeds_of(recorded):
    named = {recorded.about["input"]: "model.x", **recorded.about.get("feeds", {})}
    return {name: recorded.probes[key] for name, key in named.items()}


def stored(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def save(prefix, arrays):
    names, tensors = list(arrays), list(arrays.values())
    slices = [""] * len(names)
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=tensors
    )
    return prefix
