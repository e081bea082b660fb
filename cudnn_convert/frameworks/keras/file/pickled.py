"""Finds the model in a pickle, and gives it as the file that `model.save` would have written."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import h5py

from cudnn_convert.containers.unpickle import Instance, as_array, load_pickle, pickled_bytes
from cudnn_convert.containers.watchdog import LIBRARY_LOCK
from cudnn_convert.core.notes import Note
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused, UnreadableSource
from cudnn_convert.frameworks.keras.file.hdf5_write import put_names, put_tensor, put_text

_ADVICE = "If you trust it, unpickle it with the Keras that wrote it, and call model.save"


def saved_model(data: memoryview, what: str, notes: list[Note]) -> memoryview:
    """The bytes of a .keras archive or of an .h5."""
    root = load_pickle(data, what)
    models = list(_models_in(root))
    if len(models) != 1:
        found = f"{len(models)} Keras models" if models else "objects of Keras, but no built model"
        raise Refused(f"{what} is a pickle of {found}. {_ADVICE} on each model")
    model = models[0]
    if model is not root:
        notes.append(Note("dropped", "", "the objects that the pickle holds beside the model"))
    if not model.args:
        return _as_hdf5(model.state, what)
    packed = model.args[0]
    if isinstance(packed, Instance) and packed.name == "BytesIO":
        packed = packed.state[0]
    array = as_array(packed)
    saved = pickled_bytes(packed) if array is None else array.tobytes()
    if not saved.startswith(b"PK"):
        raise Refused(
            f"{what} is a pickle around a SavedModel, as up to TensorFlow 2.10. {_ADVICE}"
        )
    return memoryview(saved)


def _models_in(root: object) -> Iterator[Instance]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Instance) and _is_model(value):
            yield value
        elif isinstance(value, Instance):
            pending += [value.args, value.state, value.items, value.entries]
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value


def _is_model(value: Instance) -> bool:
    if isinstance(value.maker, Instance):  # Keras 3 gives a method: getattr(class, name)
        return value.maker.args[1:] == ("_unpickle_model",)
    has_config = isinstance(value.state, dict) and "model_config" in value.state
    return (has_config and "_is_group" in value.state) or value.name.endswith("model_from_bytecode")


def _as_hdf5(state: dict[str, Any], what: str) -> memoryview:
    """Keras 2.2 and 2.3 fill nested dicts as they would fill an .h5, and pickle each array."""

    def text(value: object) -> str:
        return pickled_bytes(value).decode()

    def put_weights(group: h5py.Group, stored: dict[str, Any]) -> None:
        names = [text(name) for name in stored["weight_names"]]
        put_names(group, "weight_names", names)
        for name in names:
            array = as_array(load_pickle(memoryview(pickled_bytes(stored[name])), what))
            if array is None:
                raise UnreadableSource(f"{what} is damaged: {name} is no array")
            put_tensor(group, name, Tensor.of(array))

    buffer, weights = io.BytesIO(), state["model_weights"]
    with LIBRARY_LOCK, h5py.File(buffer, "w") as file:
        for key in ("keras_version", "backend", "model_config", "training_config"):
            if key in state:
                put_text(file, key, text(state[key]))
        layers, names = file.create_group("model_weights"), list(map(text, weights["layer_names"]))
        put_names(layers, "layer_names", names)
        put_text(layers, "backend", text(weights["backend"]))
        for name in names:
            put_weights(layers.require_group(name), weights[name])
        if "optimizer_weights" in state:
            put_weights(file.create_group("optimizer_weights"), state["optimizer_weights"])
    return buffer.getbuffer()
