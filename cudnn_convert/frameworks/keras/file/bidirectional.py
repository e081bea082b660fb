"""Keeps Keras 3 from failing, now and then, to load a model with several Bidirectional layers.

As it loads one, Keras builds the wrapped layer, copies it through its config, and frees it. It
remembers what it has copied by address, so it can take a later object at the same address for a
freed initializer or dtype policy. An object that has a `shared_object_id` is never freed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def keep_wrapped_layers_alive(config: dict[str, Any]) -> None:
    """Changes a config of Keras 3 in place. No address is as small as these numbers."""
    for number, wrapper in enumerate(_bidirectionals(config), 1):
        wrapper["layer"]["shared_object_id"] = number


def _bidirectionals(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if (value.get("module"), value.get("class_name")) == ("keras.layers", "Bidirectional"):
            yield value["config"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _bidirectionals(item)
