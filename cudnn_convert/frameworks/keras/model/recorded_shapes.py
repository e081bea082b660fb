"""What a config records about the outputs of its layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cudnn_convert.core.arrays import DType
from cudnn_convert.frameworks.keras.file.classes import ELEMENTWISE
from cudnn_convert.frameworks.keras.file.model import KerasLayer, ports_in

_EXACT_TYPES = ("bool", "int8", "int16", "int32", "int64", "uint8")


class RecordedOutput(NamedTuple):
    shape: list[int | None]
    dtype: DType | None = None
    """None for any floating-point type."""


def recorded_outputs(model: KerasLayer) -> dict[KerasLayer, list[RecordedOutput | None]]:
    """By layer, an entry for each output up to the last one that is used."""
    found: dict[KerasLayer, dict[int, list[RecordedOutput]]] = defaultdict(dict)
    for parent in model.walk():
        for layer, index, output in _mentions(parent, found[parent].get(0, [])):
            found[layer].setdefault(index, []).extend([output] if output else [])
    return {
        layer: [_common(by_index.get(index, [])) for index in range(max(by_index, default=0) + 1)]
        for layer, by_index in found.items()
    }


def _mentions(
    parent: KerasLayer, own: list[RecordedOutput]
) -> Iterator[tuple[KerasLayer, int, RecordedOutput | None]]:
    """Of the outputs of the parent's layers. `own` is what is known of the parent's output."""
    if parent.class_name == "Lambda" and isinstance(parent.config.get("output_shape"), list):
        yield parent, 0, _output([None, *parent.config["output_shape"]])
    elif parent.kind == "TimeDistributed":
        for shape, dtype in own:
            yield parent.layers[0], 0, RecordedOutput([None, *shape[2:]], dtype)
    elif parent.kind == "Sequential":
        following = None
        for layer in reversed(parent.layers):
            yield layer, 0, following
            following = _output(layer.built_shape) or (
                following if layer.kind in ELEMENTWISE else None
            )
    elif parent.kind == "Functional":
        by_name = parent.by_name()
        for port in ports_in(parent.outputs):
            yield by_name[port.layer], port.output, None
        for layer in parent.layers:
            ports = [port for call in layer.calls for port in call.ports]
            for port in ports:
                spec = port.spec or {}
                built = None if ports[1:] else _output(layer.built_shape)
                output = _output(spec.get("shape"), spec.get("dtype")) or built
                yield by_name[port.layer], port.output, output


def _output(shape: Any, dtype: object = None) -> RecordedOutput | None:
    if not isinstance(shape, list) or not shape:
        return None
    if not all(size is None or (type(size) is int and 0 < size < 2**31) for size in shape):
        return None
    return RecordedOutput(shape, np.dtype(str(dtype)) if dtype in _EXACT_TYPES else None)


def _common(outputs: list[RecordedOutput]) -> RecordedOutput | None:
    """What holds for every call of a shared layer."""
    if len({len(output.shape) for output in outputs}) != 1:
        return None
    by_axis = zip(*(output.shape for output in outputs), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in by_axis]
    return RecordedOutput(shape, outputs[0].dtype)
