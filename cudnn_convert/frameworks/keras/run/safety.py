"""Decides whether Keras may load a model: a config can name any function, and hold bytecode."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from cudnn_convert.checkpoint.library import NotRunnable
from cudnn_convert.core.notes import listed
from cudnn_convert.frameworks.keras import CONFIG
from cudnn_convert.frameworks.keras.file.classes import ACTIVATION_KEYS, is_namesake

_OWN_MODULE = re.compile(
    r"keras(\.src)?(\.(legacy\.)?(layers|models|engine|ops|initializers|regularizers|constraints"
    r"|activations|dtype_policies|mixed_precision)(\.\w+)*)?"
)
_PLAIN_DATA = {"__keras_tensor__", "__tuple__", "__slice__", "__ellipsis__", "__numpy__"}
_PLAIN_DATA |= {"__tensor__", "TensorShape"}
_RUNS_CODE = re.compile(r"Lambda|TensorFlowOp|TFSM|Torch|Jax|Flax|SKLearn|FeatureSpace|Hub")
_TRAINING_KEYS = ("compile_config", "training_config")


def stored_config(path: Path) -> Any:
    """The model's config, read as Keras will read it; None for weights alone."""
    if path.is_dir():
        return json.loads((path / CONFIG).read_bytes())
    if not is_archive(path):
        with h5py.File(path, "r") as file:
            text = file.attrs.get("model_config")
        return None if text is None else json.loads(text)
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(CONFIG))


def is_archive(path: Path) -> bool:
    """The test that Keras uses. A file that is both a zip and HDF5 must be read as it reads it."""
    return zipfile.is_zipfile(path)


def refuse_code(config: Any, keras: Any) -> None:
    """Only Keras's own classes and activations pass, and none of them that opens a file."""
    if isinstance(config, dict):  # not loaded, because the model is not compiled
        config = {key: value for key, value in config.items() if key not in _TRAINING_KEYS}
    if found := list(dict.fromkeys(_code_in(config, keras))):
        raise NotRunnable(
            f"not run: the model needs code or files beyond Keras's own layers ({listed(found)}), "
            "and code that comes with a checkpoint is never run"
        )


def _code_in(config: Any, keras: Any) -> Iterator[str]:
    pending = [config]
    while pending:
        entry = pending.pop()
        if isinstance(entry, list):
            pending += entry
        elif isinstance(entry, dict):
            if "class_name" in entry and not _is_builtin(entry, keras):
                inner = entry.get("config")
                name = inner.get("name", "") if isinstance(inner, dict) else inner
                yield f"{entry['class_name']} {name}".strip()[:80]
                continue
            if any(isinstance(entry.get(key), str) for key in ("vocabulary", "idf_weights")):
                yield "a vocabulary file"
            for key in ACTIVATION_KEYS:
                if isinstance(name := entry.get(key), str) and not _is_activation(name, keras):
                    yield f"the activation {name}"
            pending += entry.values()


def _is_builtin(entry: dict[str, Any], keras: Any) -> bool:
    name, module = entry["class_name"], entry.get("module")
    if not isinstance(name, str):
        return False
    if name in _PLAIN_DATA:
        return True
    if name == "function":
        own = module in ("builtins", "keras.activations", "keras.src.activations.activations")
        return own and _is_activation(entry.get("config"), keras)
    if _RUNS_CODE.search(name) or not (name.isidentifier() and name[0].isupper()):
        return False
    is_registered = entry.get("registered_name") not in (None, name)
    if is_registered or is_namesake(name, entry.get("config") or {}):
        return False
    if module is not None:
        return bool(_OWN_MODULE.fullmatch(str(module)))
    homes = (keras, keras.layers, keras.initializers, keras.regularizers, keras.constraints)
    old_names = ("Functional", "Policy", "ThresholdedReLU", "AlphaDropout")
    return name in old_names or any(isinstance(getattr(h, name, None), type) for h in homes)


def _is_activation(name: object, keras: Any) -> bool:
    plumbing = ("get", "serialize", "deserialize")
    known = isinstance(name, str) and name[:1] != "_" and name not in plumbing
    return known and callable(getattr(keras.activations, str(name), None))
