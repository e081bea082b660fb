"""The tensorflow package, imported without its start-up messages, and its message types."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cudnn_convert.core.arrays import DType
from cudnn_convert.core.optional import require
from cudnn_convert.core.silence import silenced

with silenced():
    tf = require("tensorflow", "reading or writing TensorFlow files")


def _member(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"tensorflow.{module}"), name)


GraphDef = tf.compat.v1.GraphDef
MetaGraphDef = tf.compat.v1.MetaGraphDef
AttrValue = tf.compat.v1.AttrValue
FunctionDef = _member("core.framework.function_pb2", "FunctionDef")
VariableDef = _member("core.framework.variable_pb2", "VariableDef")
SavedModel = _member("core.protobuf.saved_model_pb2", "SavedModel")
ObjectGraph = _member("core.protobuf.trackable_object_graph_pb2", "TrackableObjectGraph")
BundleHeader = _member("core.protobuf.tensor_bundle_pb2", "BundleHeaderProto")
BundleEntry = _member("core.protobuf.tensor_bundle_pb2", "BundleEntryProto")
CondContext = _member("core.protobuf.control_flow_pb2", "CondContextDef")
WhileContext = _member("core.protobuf.control_flow_pb2", "WhileContextDef")
SavedSlices = _member("core.util.saved_tensor_slice_pb2", "SavedTensorSlices")
CheckpointState = _member("python.training.checkpoint_state_pb2", "CheckpointState")
KerasMetadata = _member("python.keras.protobuf.saved_metadata_pb2", "SavedMetadata")
op_definition = _member("python.framework.op_def_registry", "get")

_NUMBERS = (
    *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128, tf.bool),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
)
DTYPES: dict[int, DType] = {t.as_datatype_enum: np.dtype(t.as_numpy_dtype) for t in _NUMBERS}
"""The types that hold plain numbers, by TensorFlow's code."""
BOOL: int = tf.bool.as_datatype_enum
INT8: int = tf.int8.as_datatype_enum
INT32: int = tf.int32.as_datatype_enum
FLOAT32: int = tf.float32.as_datatype_enum
STRING: int = tf.string.as_datatype_enum


@contextmanager
def cpu_session(*, optimize: bool = True) -> Iterator[Any]:
    """A graph and a session of their own, which leave the caller's mode and GPUs alone."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    if not optimize:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        yield session
