"""The floating-point type of a model's weights, and of its layers."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_convert.core.arrays import FLOAT32, FLOAT_NAMES, DType, is_bfloat16, is_float
from cudnn_convert.core.notes import Note
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks.keras.file.model import KerasLayer


def dtype_for(
    model: KerasLayer, asked: DType | None, major: int
) -> tuple[DType | None, list[Note]]:
    """What to convert everything to, if anything."""
    if major == 2 and asked is not None and is_bfloat16(asked):
        raise UsageError("--dtype bfloat16: .h5 has only float16, float32, float64")
    if major == 2 and asked is None and any(map(is_bfloat16, _dtypes(model))):
        return FLOAT32, [Note("changed", "", ".h5 has no bfloat16: widened to float32")]
    return asked, []


def set_dtype(model: KerasLayer, dtype: DType) -> None:
    # Token ids often arrive as floats, and half precision counts only to 2,048.
    keep_inputs = dtype.itemsize < 4 and any(layer.kind == "Embedding" for layer in model.walk())
    for layer in model.walk():
        for weight in layer.weights:
            weight.tensor = weight.tensor.astype(dtype)
        stated = str(layer.config.get("dtype", ""))
        if layer.kind == "InputLayer":
            if (stated in FLOAT_NAMES or not stated) and not keep_inputs:
                layer.config["dtype"] = dtype.name
        elif (layer.builtin and not layer.is_model) or "float" in stated:
            layer.config["dtype"] = dtype.name


def state_dtype(model: KerasLayer) -> None:
    """Old Keras took most layers' type from a global setting, which the file does not record."""
    dtypes = set(_dtypes(model))
    if len(dtypes) == 1 and dtypes != {FLOAT32}:
        name = dtypes.pop().name
        for layer in model.walk():
            if layer.builtin and not layer.is_model:
                layer.config.setdefault("dtype", name)


def avoid_orthogonal(model: KerasLayer) -> None:
    """Keras initialises a layer before it loads it, and cannot orthogonalise in bfloat16."""
    for layer in model.walk():
        recurrent = layer.tensors.get("recurrent_kernel")
        if layer.builtin and recurrent and is_bfloat16(recurrent.dtype):
            layer.config["recurrent_initializer"] = "glorot_uniform"


def _dtypes(model: KerasLayer) -> Iterator[DType]:
    return filter(is_float, (w.tensor.dtype for layer in model.walk() for w in layer.weights))
