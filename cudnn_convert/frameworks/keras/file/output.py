"""The forms of file that can be written, and which one a destination's name asks for."""

from __future__ import annotations

import io
import json
import shutil
import zipfile
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

import h5py

from cudnn_convert.checkpoint.options import Options
from cudnn_convert.containers.archive import new_member
from cudnn_convert.errors import UsageError
from cudnn_convert.frameworks.keras import CONFIG, METADATA, WEIGHTS, on_demand
from cudnn_convert.frameworks.keras.file import extras, legacy
from cudnn_convert.frameworks.keras.file.bidirectional import keep_wrapped_layers_alive
from cudnn_convert.frameworks.keras.file.hdf5_write import new_file, put_names, put_tensor, put_text
from cudnn_convert.frameworks.keras.file.model import KerasFile
from cudnn_convert.frameworks.keras.file.serialize import serialize
from cudnn_convert.frameworks.keras.read.reader import ARCHITECTURE, STATED
from cudnn_convert.frameworks.keras.rewrite.precision import avoid_orthogonal

VERSIONS = {2: "2.2.4", 3: "3.0.0"}
"""What an output claims when its source was not written by that generation."""


class Form(Enum):
    ARCHIVE = ".keras"
    TREE = ".weights.h5"
    LISTS = ".h5"

    @property
    def major(self) -> int:
        return 2 if self is Form.LISTS else 3


def form_for(destination: Path, options: Options) -> Form:
    """Keras 3 goes by a file's name, so the name has to fit the content."""
    name = destination.name.lower()
    if (options.to == "keras") != name.endswith(".keras"):
        expected = "ends in .keras" if options.to == "keras" else "does not end in .keras"
        raise UsageError(f"Keras loads the format {options.to} only under a name that {expected}")
    form = next((form for form in Form if name.endswith(form.value)), Form.LISTS)
    if form is Form.TREE and options.layout == "cudnn":
        raise UsageError(".weights.h5 is Keras 3's, which has no CuDNN layers: choose another name")
    return form


def save(document: KerasFile, destination: Path, form: Form) -> None:
    avoid_orthogonal(document.model)
    config = _config_text(document, form) if document.has_config else None
    weights = destination.with_name("weights") if form is Form.ARCHIVE else destination
    with new_file(weights) as file:
        if form is not Form.LISTS:
            on_demand.store.write_tree(file, document)
        elif config:
            put_text(file, "keras_version", document.version)
            put_text(file, "backend", document.backend)
            put_text(file, "model_config", config)
            legacy.write_groups(file.create_group("model_weights"), document)
        else:
            legacy.write_groups(file, document)
        if document.compile_config:
            _write_training(file, document, form)
        if config and form is Form.TREE:
            put_text(file, ARCHITECTURE, config)
        if document.stated:
            put_text(file, STATED, json.dumps(document.stated))
        for beside in document.extras:
            extras.copy_into(file, beside)
    if form is Form.ARCHIVE:
        metadata = json.dumps({"keras_version": document.version, **document.metadata})
        texts = {METADATA: metadata.encode(), CONFIG: str(config).encode()}
        write_archive(destination, {**texts, WEIGHTS: weights}, document)
        weights.unlink()


def _config_text(document: KerasFile, form: Form) -> str:
    config = serialize(document.model, form.major)
    if form is Form.ARCHIVE and document.model.is_model:
        keep_wrapped_layers_alive(config)
        if document.compile_config:
            config["compile_config"] = document.compile_config
    return json.dumps(config)


def _write_training(file: h5py.File, document: KerasFile, form: Form) -> None:
    state = document.optimizer_state
    if form is Form.LISTS:
        put_text(file, "training_config", json.dumps(document.compile_config))
    if not state:
        return
    group = file.require_group("optimizer_weights" if form is Form.LISTS else "optimizer/vars")
    names = [str(index) for index in range(len(state))]
    for name, tensor in zip(names, state, strict=True):
        put_tensor(group, name, tensor)
    if form is Form.LISTS:
        put_names(group, "weight_names", names)


def write_archive(
    destination: Path, members: Mapping[str, bytes | Path], document: KerasFile
) -> None:
    with zipfile.ZipFile(destination, "w") as archive:
        for name, content in members.items():
            file = content.open("rb") if isinstance(content, Path) else io.BytesIO(content)
            with file, new_member(archive, name) as member:
                shutil.copyfileobj(file, member, 1 << 20)
        for name, load in document.assets.items():
            with new_member(archive, name) as member:
                member.write(load())
