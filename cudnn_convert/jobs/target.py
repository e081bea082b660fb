"""The target's format, by the destination's name."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path

from cudnn_convert.checkpoint.format import Format
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks import FORMATS, format_named

_VIA_ONNX = "convert to .onnx, and take that to"
_IN_PYTORCH = "convert to .py, and export that module"
_OTHER_FORMATS = {
    extension: (what, route)
    for extensions, what, route in (
        (".tflite .lite", "TFLite", "convert to .keras, and take that to tf.lite.TFLiteConverter"),
        (".mlmodel .mlpackage .mlmodelc", "Core ML", "convert to .keras, and use coremltools"),
        (".gguf .ggml", "GGUF", "convert to .safetensors, and take that to ggml's converters"),
        (".ort", "onnxruntime's own format", f"{_VIA_ONNX} its convert_onnx_models_to_ort"),
        (".engine .plan .trt", "TensorRT engines", f"{_VIA_ONNX} trtexec"),
        (".xml", "OpenVINO", f"{_VIA_ONNX} ovc"),
        (".mnn .ncnn .param .rknn .tnnmodel .dlc .nnef", "that format", f"{_VIA_ONNX} its tools"),
        (".caffemodel .prototxt", "Caffe's files", "convert to .onnx"),
        (".pdmodel .pdiparams", "Paddle's inference models", "convert to .pdparams"),
        (".pt2 .pte .ptl .torchscript .jit", "compiled PyTorch programs", _IN_PYTORCH),
        (".mat .joblib .json .yaml .yml .csv", "that format", "convert to .npz"),
        (".gz .tgz .bz2 .xz .zst .7z .tar .zip", "archives", "convert first, then pack the output"),
        (".pkl .pickle", "such a pickle", "write .pt, or pass --to crosstalk or --to singa"),
        (".pbtxt", "a graph as text", "convert to .onnx"),
    )
    for extension in extensions.split()
}
"""Extensions that promise what we do not write, with what it is and the way to get there."""


def target_format(destination: Path, name: str | None, origin: Format, source: Path) -> Format:
    """By --to, else by the extension, else the source's own."""
    if name:
        return format_named(name)
    extension = destination.suffix.lower()
    if extension in origin.other_extensions:
        return origin
    by_extension = {ending: entry for entry in FORMATS.values() for ending in entry.extensions}
    if extension in by_extension:
        return by_extension[extension]
    if extension != source.suffix.lower():
        _refuse_misleading(destination, origin, by_extension)
    return origin


def _refuse_misleading(destination: Path, origin: Format, ours: Mapping[str, Format]) -> None:
    """The source's format under such a name would pass for something that it is not."""
    extension = destination.suffix.lower()
    insist = f"To write {origin.name} under this name all the same, pass --to {origin.name}"
    if extension in _OTHER_FORMATS:
        what, route = _OTHER_FORMATS[extension]
        raise UsageError(f"cudnn-convert does not write {what} ({extension}): {route}. {insist}")
    if near := [ending for ending in ours if _is_typo_of(extension, ending)]:
        raise UsageError(f"{destination}: did you mean {' or '.join(near)}? {insist}")


def _is_typo_of(typed: str, meant: str) -> bool:
    """Whether a letter or two are missing, added, replaced or swapped."""
    swapped = sorted(typed) == sorted(meant)
    matcher = difflib.SequenceMatcher(None, typed[1:], meant[1:])
    edits = [max(j - i, n - m) for tag, i, j, m, n in matcher.get_opcodes() if tag != "equal"]
    most = 2 if len(meant) > 6 else 1
    return len(typed) > 2 and (swapped or (sum(edits) <= most and matcher.ratio() > 0.5))
