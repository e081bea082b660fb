"""Reads whole models, weights alone and .keras archives."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import followed, inside, map_file
from cudnn_convert.containers.hdf5 import Hdf5, WeightsFile
from cudnn_convert.containers.probe import is_pickle, refuse_mistake
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, UnreadableSource, UsageError, reading
from cudnn_convert.frameworks.keras import CONFIG, HDF5_MAGIC, METADATA, WEIGHTS
from cudnn_convert.frameworks.keras.file import extras, legacy, store
from cudnn_convert.frameworks.keras.file.keras1.config import is_keras_1_config, parse_keras_1
from cudnn_convert.frameworks.keras.file.keras1.weights import (
    are_keras_1_weights,
    backend_of,
    translate_weights,
)
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.file.parse import load_json, parse_model
from cudnn_convert.frameworks.keras.file.pickled import saved_model
from cudnn_convert.frameworks.keras.file.theano import adapt_theano
from cudnn_convert.frameworks.keras.read.cells import KERAS_3, defaults_of
from cudnn_convert.frameworks.keras.read.discover import discover
from cudnn_convert.frameworks.keras.read.evidence import use_evidence
from cudnn_convert.frameworks.keras.read.others import other_computation, read_others
from cudnn_convert.frameworks.keras.read.shards import Shards, refuse_single_shard
from cudnn_convert.frameworks.keras.read.sizes import size_mismatch
from cudnn_convert.frameworks.keras.read.stacks import read_stacks

STATED = "cudnn_convert_layers"
"""An attribute of ours: what CuDNN layers computed, which their plain weights no longer show."""
ARCHITECTURE = "cudnn_convert_architecture"
"""An attribute of ours: the config of the model whose weights a .weights.h5 holds."""


def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path)
    data = memoryview(b"") if path.is_dir() else map_file(path)
    if pickled := is_pickle(bytes(data[:256])):
        data = saved_model(data, str(path), checkpoint.notes)
    if path.is_dir() or bytes(data[:2]) == b"PK":
        document = _read_archive(checkpoint, data)
    else:
        document = _read_hdf5(checkpoint, data, facts.architecture)
    if document.training:
        checkpoint.export_notes.append(Note("dropped", "", document.training))
    if facts.architecture and checkpoint.form in ("archive", "whole model"):
        raise UsageError(f"--architecture is for weights alone, and {path} has its own config")
    if pickled:
        checkpoint.form = "pickled model"
    if document.backend == "theano" and document.model.is_model:
        document.notes += adapt_theano(document.model)
    checkpoint.notes += document.notes
    _report_extras(checkpoint, document)
    read_stacks(checkpoint, document, facts)
    read_others(checkpoint, document)
    checkpoint.other_computation = other_computation(document.model)
    checkpoint.has_graph, checkpoint.document = document.model.is_model, document
    return checkpoint


def _read_archive(checkpoint: Checkpoint, data: memoryview) -> KerasFile:
    path = checkpoint.path
    if path.is_dir():
        config = inside(path, CONFIG).read_bytes()
        metadata = inside(path, METADATA).read_bytes() if (path / METADATA).exists() else b"{}"
        file = Hdf5(map_file(inside(path, WEIGHTS)), str(path / WEIGHTS))
        assets = {
            asset.relative_to(path).as_posix(): functools.partial(map_file, followed(path, asset))
            for asset in sorted(path.glob("assets/**/*"))
            if asset.is_file()
        }
    else:
        archive = Archive(data, str(path))
        config = archive.read(CONFIG)
        metadata = archive.read(METADATA) if METADATA in archive.members else b"{}"
        file = Hdf5(archive.view(WEIGHTS), f"{WEIGHTS} in {path}", lambda: archive.check(WEIGHTS))
        assets = {
            name: functools.partial(_checked_member, archive, name)
            for name in archive.members
            if name not in (CONFIG, METADATA, WEIGHTS)
        }
    entries = load_json(metadata, f"{METADATA} in {path}")
    version = str(entries.pop("keras_version", "3"))
    document = _assemble(file, load_json(config, f"{CONFIG} in {path}"), version)
    document.assets = dict(assets)
    document.metadata = {key: value for key, value in entries.items() if key != "date_saved"}
    checkpoint.form = "archive"
    return document


def _checked_member(archive: Archive, name: str) -> memoryview:
    with reading(name):
        archive.check(name)
        return archive.view(name)


def _read_hdf5(checkpoint: Checkpoint, data: memoryview, architecture: Path | None) -> KerasFile:
    path = checkpoint.path
    head = bytes(data[:64])
    is_text = path.suffix == ".json" or head.lstrip().startswith(b"{")
    file = Shards(path) if is_text and not head.startswith(HDF5_MAGIC) else Hdf5(data, str(path))
    root = file.root
    weights = root.groups.get("model_weights", root) if not legacy.has_layer_list(root) else root
    if isinstance(file, Hdf5) and not legacy.has_layer_list(weights) and store.is_store(root):
        refuse_single_shard(path, root)
    version = root.text("keras_version") or weights.text("keras_version")
    whole = "model_config" in root.attributes
    text = root.text("model_config" if whole else ARCHITECTURE)
    config = load_json(text, f"the config in {file.what}") if text else None
    if architecture and not whole:
        with reading(architecture):
            refuse_mistake(architecture)
            config = load_json(architecture.read_bytes(), str(architecture))
        version = _version_of(config, version)
    try:
        document = _assemble(file, config, version)
        if architecture and not whole and (mismatch := size_mismatch(document.model)):
            raise legacy.ConfigMismatch(mismatch)
    except legacy.ConfigMismatch as error:
        if architecture and not whole:
            raise UsageError(f"{architecture} does not describe {file.what}: {error}") from None
        raise
    checkpoint.form = "whole model" if whole else "weights only"
    if document.container == "store":
        checkpoint.form = "Keras 3 shards" if isinstance(file, Shards) else "Keras 3 weights"
    if architecture:
        document.evidence = architecture.name
    elif not config:
        use_evidence(
            checkpoint.path,
            document,
            lambda beside: _assemble(file, beside, _version_of(beside, version)),
        )
    if not architecture and (stated := root.text(STATED)):
        document.stated = {name: dict(facts) for name, facts in load_json(stated, STATED).items()}
    return document


def _version_of(config: dict[str, Any], of_weights: str) -> str:
    """Keras 2 signs what `to_json` returns, and Keras 3 does not."""
    if "keras_version" in config:
        return str(config["keras_version"])
    return "3" if '"batch_shape"' in json.dumps(config) else of_weights


def _assemble(file: Hdf5 | Shards, config: dict[str, Any] | None, version: str) -> KerasFile:
    root = file.root
    group = root if legacy.has_layer_list(root) else root.groups.get("model_weights", root)
    stored = legacy.read_groups(file, group) if legacy.has_layer_list(group) else None
    _refuse_unnamed_weights(file, stored, version)
    if stored is None and not store.is_store(root):
        found = listed([*root.groups, *root.datasets]) or "nothing"
        raise UnreadableSource(
            f"{file.what} is HDF5, but no Keras model or weights: it holds {found}"
        )
    # Of the files without a version, only those of Keras 3 name their layers.
    named = any("name" in group.attributes for path, group in root.walk() if "vars/" in path)
    states_generation = bool(version or stored or named or config)
    old_config = bool(config and is_keras_1_config(config))
    signature = root.text("keras_version") or group.text("keras_version")
    old_weights = bool(stored and are_keras_1_weights(stored, signature))
    old_version = version
    if old_config or (old_weights and not config):
        version = "2.0.0"
    version = version or ("2" if stored else "3")
    defaults = defaults_of(version)
    major = 3 if defaults is KERAS_3 else 2
    notes: list[Note] = []
    model = KerasLayer("", "model", builtin=False)
    if config:
        model = (
            parse_keras_1(config, old_version, notes) if old_config else parse_model(config, major)
        )
    trained = "optimizer_weights" in root.groups
    beside = _extras(file, stored, "" if group is root else "model_weights")
    backend = group.text("backend") or "tensorflow"
    if stored and old_weights:
        backend = backend_of(stored)
        translate_weights(stored, model)
    try:
        if stored is None:
            tree, trained = store.tidied(extras.without(root, beside))
            store.assign(file, model, tree)
        elif model.is_model:
            legacy.assign(model, stored)
        else:
            model.builtin, model.layers, model.weights = False, stored.layers, stored.weights
    except legacy.ConfigMismatch as error:
        raise legacy.ConfigMismatch(f"{file.what} and its config disagree: {error}") from None
    compiled = "training_config" in root.attributes or model.envelope.get("compile_config")
    training = {"optimizer state": trained, "training settings": compiled}
    document = KerasFile(
        model,
        "legacy" if stored else "store",
        version,
        defaults,
        major,
        has_config=bool(config),
        states_generation=states_generation,
        training=" and ".join(part for part, present in training.items() if present),
        extras=beside,
        backend=backend,
        from_keras_1=old_config or old_weights,
        notes=notes,
    )
    discover(document)
    return document


def _extras(file: Hdf5 | Shards, stored: KerasLayer | None, folder: str) -> list[extras.Extras]:
    if isinstance(file, Shards):
        return [extras.in_store(shard) for shard in file.files]
    if stored is None:
        return [extras.in_store(file)]
    groups = {layer.name: layer for layer in stored.layers} | {legacy.TOP_LEVEL: stored}
    names = {name: [weight.name for weight in layer.weights] for name, layer in groups.items()}
    return [extras.in_legacy(file, folder, names)]


def _report_extras(checkpoint: Checkpoint, document: KerasFile) -> None:
    names = [str(extra) for beside in document.extras for extra in beside.items]
    names += [*document.assets, *(f"{key} in {METADATA}" for key in document.metadata)]
    if names:
        message = f"beside the model, and kept only by a rewrite to Keras: {listed(names, 20)}"
        checkpoint.notes.append(Note("surroundings", "", message))


def _refuse_unnamed_weights(file: WeightsFile, stored: KerasLayer | None, version: str) -> None:
    names = [w.name for layer in (stored.layers if stored else ()) for w in layer.weights]
    unnamed = names and not version and all(re.fullmatch(r"param_[0-9]+", name) for name in names)
    if unnamed or version.startswith("0.") or "nb_layers" in file.root.attributes:
        raise Refused(
            f"{file.what} has the unnamed weights of Keras 0.x. Keras 1 still loads them: "
            "save them there, and convert that file"
        )
