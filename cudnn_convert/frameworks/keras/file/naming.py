"""Gives layers names that every Keras accepts."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from cudnn_convert.core.names import UniqueNames
from cudnn_convert.core.notes import Note
from cudnn_convert.frameworks.keras.file.legacy import TOP_LEVEL
from cudnn_convert.frameworks.keras.file.model import KerasLayer, rewire
from cudnn_convert.frameworks.keras.file.parse import name_paths


def legal_name(name: str) -> str:
    """Keras 3 rejects a slash, and TensorFlow all but ASCII letters, digits and `_.-`."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", plain)
    return plain if plain[:1].isalnum() and plain != TOP_LEVEL else f"layer{plain}".rstrip("_")


def new_names(model: KerasLayer) -> dict[KerasLayer, str]:
    """For each layer below the model, a legal name that its siblings do not have."""
    names = {}
    for parent in model.walk():
        taken = UniqueNames(
            child.name for child in parent.layers if legal_name(child.name) == child.name
        )
        kept = set()
        for child in parent.layers:
            legal = legal_name(child.name)
            may_stay = legal == child.name and legal not in kept
            names[child] = legal if may_stay else taken.claim(legal)
            kept.add(child.name)
    return names


def rename(model: KerasLayer) -> Iterator[Note]:
    names = new_names(model)
    model.name, model.path = legal_name(model.name), ""
    for parent in model.walk():
        if parent.kind == "Functional":
            _rename_ports(parent, {child.name: names[child] for child in parent.layers})
        for child in parent.layers:
            if parent.is_model and names[child] != child.name:
                yield Note(
                    "changed", child.path, f"renamed to {names[child]}, a name that Keras accepts"
                )
            child.name = names[child]
    name_paths(model)


def _rename_ports(model: KerasLayer, names: dict[str, str]) -> None:
    rewire(model, lambda port: replace(port, layer=names[port.layer]))
