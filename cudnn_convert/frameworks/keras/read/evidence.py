"""Takes facts about bare weights from a `to_json()` file that lies beside them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cudnn_convert.containers.limits import MAX_TEXT_BYTES
from cudnn_convert.containers.probe import Probe
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import ConvertError, reading
from cudnn_convert.frameworks.keras.file.classes import CELL_OF, CUDNN
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.file.parse import load_json
from cudnn_convert.frameworks.keras.read.cells import CUDNN_LAYOUT, stored_form
from cudnn_convert.frameworks.keras.read.ranks import input_ranks
from cudnn_convert.frameworks.keras.read.sizes import check_sizes
from cudnn_convert.frameworks.keras.read.stacks import stack_locations

_LAYER_SETTINGS = (
    *("kernel_size", "strides", "padding", "output_padding", "dilation_rate", "groups"),
    *("axis", "epsilon", "rms_scaling"),
)
Shown = dict[Tensor | str, dict[str, Any]]
"""By a layer's first weight, its settings."""


def _key(layer: KerasLayer, document: KerasFile) -> Tensor | str:
    """Keras 1's gates are joined anew at each reading, but its names are unique."""
    return layer.weights[0].name if document.from_keras_1 else layer.weights[0].tensor


def use_evidence(
    path: Path, bare: KerasFile, describe: Callable[[dict[str, Any]], KerasFile]
) -> None:
    """Fills `shown` in the layers that were found in `bare`, if the files that match it agree.

    `describe` pairs a config with the same weights, and raises an error if they do not fit.
    """
    matches = list(_matching_files(path.parent, bare, describe))
    if not matches or any(shown != matches[0][1] for _, shown in matches):
        return
    file, shown = matches[0]
    bare.evidence = f"{file.name} beside the weights"
    for layer in bare.model.walk():
        if layer.builtin and layer.weights:
            layer.shown = shown.get(_key(layer, bare), {})


def _matching_files(
    folder: Path, bare: KerasFile, describe: Callable[[dict[str, Any]], KerasFile]
) -> Iterator[tuple[Path, Shown]]:
    for file in sorted(folder.glob("*.json")):
        try:
            with reading(file):
                probe = Probe(file)
                if b'"class_name"' not in probe.head or len(probe.data) > MAX_TEXT_BYTES:
                    continue
                described = describe(load_json(probe.data.tobytes(), str(file)))
                check_sizes(described.model)
                if _is_same_model(described, bare):
                    yield file, _settings(described)
        except ConvertError:
            continue  # nobody said that this file is about the weights


def _is_same_model(described: KerasFile, bare: KerasFile) -> bool:
    """Stricter than Keras, which pairs by order and converts between CuDNN and plain layers."""
    model = described.model
    if not model.is_model:
        return False
    if bare.states_generation and described.major != bare.major:
        return False
    if bare.container == "legacy":
        groups = {group.name for group in bare.model.layers if group.all_weights()}
        names_agree = groups == {layer.name for layer in model.layers if layer.all_weights()}
    else:
        labels = set(bare.model.labels.values())
        layers = (layer for each in model.walk() if each.is_model for layer in each.layers)
        names_agree = not labels or all(a.name in labels for a in layers if a.all_weights())
    return names_agree and all(
        (layer.kind in CUDNN) == (stored_form("", list(layer.tensors.values()))[1] is CUDNN_LAYOUT)
        for layer in model.walk()
        if layer.kind in CELL_OF
    )


def _settings(described: KerasFile) -> Shown:
    ranks = input_ranks(described.model)
    shown = {
        _key(layer, described): {
            "class_name": layer.kind,
            "input_rank": ranks.get(layer),
            **{key: layer.config[key] for key in _LAYER_SETTINGS if key in layer.config},
        }
        for layer in described.model.walk()
        if layer.builtin and layer.weights
    }
    for site in stack_locations(described.model):
        for half in site.halves:
            if half.holder.kind in CELL_OF:
                generation = {"keras_version": str(described.major)}
                shown[_key(half.holder, described)] = half.settings | generation
    return shown
