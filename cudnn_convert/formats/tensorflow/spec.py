"""What a cuDNN op computes. The name of the function that replaces it says all of that."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, cast

from cudnn_convert.formats.tensorflow.library import DTYPES, tf
from cudnn_convert.rnn.stack import Cell, Shape

Role = Literal["run", "size", "pack", "unpack", "gradient"]

# TensorFlow adds the prefix and the number when it saves a loaded model again.
_NAME = re.compile(
    r"(?:__inference_)?cudnn_convert_(run|size|pack|unpack|gradient)([123])"
    r"_(lstm|gru|rnn_tanh|rnn_relu)_([1-9][0-9]*)x([1-9][0-9]*)x([1-9][0-9]*)x([12])"
    r"(_batch_major)?(_miopen)?_(b?float16|float32|float64|int32|int64)(?:_[0-9]+)*"
)


@dataclass(frozen=True)
class Spec:
    role: Role
    shape: Shape
    dtype: int
    """TensorFlow's code; for "size", of the result."""
    version: int = 1
    """Version 2 adds a scratch output, and version 3 takes sequence lengths."""
    time_major: bool = True
    miopen: bool = False

    @property
    def name(self) -> str:
        """No attribute can hold this: `tf.saved_model.load` rejects those that it does not know."""
        shape = self.shape
        sizes = f"{shape.input_size}x{shape.hidden_size}x{shape.num_layers}x{shape.directions}"
        options = "_batch_major" * (not self.time_major) + "_miopen" * self.miopen
        kind = f"{self.role}{self.version}_{shape.cell}"
        return f"cudnn_convert_{kind}_{sizes}{options}_{DTYPES[self.dtype].name}"

    @staticmethod
    def of_function(name: str) -> Spec | None:
        if not (found := _NAME.fullmatch(name)):
            return None
        role, version, cell, inputs, hidden, layers, ways, batch_major, miopen, dtype = (
            found.groups()
        )
        shape = Shape(cast(Cell, cell), int(inputs), int(hidden), int(layers), ways == "2")
        code = tf.as_dtype(dtype).as_datatype_enum
        return Spec(cast(Role, role), shape, code, int(version), not batch_major, bool(miopen))
