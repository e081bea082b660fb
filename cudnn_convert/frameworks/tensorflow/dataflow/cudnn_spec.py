"""What a cuDNN op computes. The name of the function that replaces it says all of that."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, cast

from cudnn_convert.frameworks.tensorflow.file.library import DTYPES, tf
from cudnn_convert.rnn.layout import Layout
from cudnn_convert.rnn.stack import BufferShape, Cell

Role = Literal["run", "size", "pack", "unpack", "gradient"]

MIOPEN = Layout(lstm_gates="ifog", gru_gates="zrn")
"""The gate order in which an AMD build of TensorFlow takes the same buffer."""

# TensorFlow adds the prefix and the number when it saves a loaded model again.
_NAME = re.compile(
    r"(?:__inference_)?cudnn_convert_(run|size|pack|unpack|gradient)([123])"
    r"_(lstm|gru|rnn_tanh|rnn_relu)_([1-9][0-9]*)x([1-9][0-9]*)x([1-9][0-9]*)x([12])"
    r"(?:_proj([1-9][0-9]*))?(_skip)?(_cudnn5)?(_unbiased)?"
    r"(_batch_major)?(_miopen)?_(b?float16|float32|float64|int32|int64)(?:_[0-9]+)*"
)


@dataclass(frozen=True)
class CudnnSpec:
    role: Role
    shape: BufferShape
    dtype: int
    """TensorFlow's code; for "size", of the result."""
    version: int = 1
    """Version 2 adds a scratch output, and version 3 takes sequence lengths."""
    time_major: bool = True
    miopen: bool = False
    adds_first_bias: bool = True
    """Whether a first layer that skips its input matrix adds its input bias."""

    @property
    def name(self) -> str:
        """No attribute can hold this: `tf.saved_model.load` rejects those that it does not know."""
        shape = self.shape
        sizes = f"{shape.input_size}x{shape.hidden_size}x{shape.num_layers}x{shape.directions}"
        marks = {
            f"_proj{shape.proj_size}": shape.proj_size > 0,
            "_skip": shape.skip_input,
            "_cudnn5": shape.keeps_unused_matrices,
            "_unbiased": not self.adds_first_bias,
            "_batch_major": not self.time_major,
            "_miopen": self.miopen,
        }
        options = "".join(mark for mark, applies in marks.items() if applies)
        kind = f"{self.role}{self.version}_{shape.cell}"
        return f"cudnn_convert_{kind}_{sizes}{options}_{DTYPES[self.dtype].name}"

    @staticmethod
    def of_function(name: str) -> CudnnSpec | None:
        if not (found := _NAME.fullmatch(name)):
            return None
        role, version, cell, inputs, hidden, layers, ways, projection, *marks, dtype = (
            found.groups()
        )
        skip, cudnn5, unbiased, batch_major, miopen = map(bool, marks)
        sizes = int(inputs), int(hidden), int(layers), ways == "2", int(projection or 0)
        shape = BufferShape(cast(Cell, cell), *sizes, "both", skip, cudnn5)
        code = tf.as_dtype(dtype).as_datatype_enum
        return CudnnSpec(
            cast(Role, role), shape, code, int(version), not batch_major, miopen, not unbiased
        )
