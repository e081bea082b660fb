"""Reads whole models, weights alone and .keras archives."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.archive import Archive
from cudnn_convert.containers.binary import followed, inside, map_file
from cudnn_convert.containers.hdf5 import Group, Hdf5, WeightsFile
from cudnn_convert.containers.probe import is_pickle, refuse_mistake
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import Refused, UnreadableSource, UsageError, reading
from cudnn_convert.frameworks.keras import CONFIG, HDF5_MAGIC, METADATA, WEIGHTS, on_demand
from cudnn_convert.frameworks.keras.file import extras, keras1, legacy
from cudnn_convert.frameworks.keras.file.model import KerasFile, KerasLayer
from cudnn_convert.frameworks.keras.file.parse import load_json, parse_model
from cudnn_convert.frameworks.keras.read.cells import KERAS_3, defaults_of
from cudnn_convert.frameworks.keras.read.other_weights import other_computation, read_others
from cudnn_convert.frameworks.keras.read.stacks import read_stacks

if TYPE_CHECKING:
    from cudnn_convert.frameworks.keras.read.shards import Shards

STATED = "cudnn_convert_layers"
"""An attribute of ours: what CuDNN layers computed, which their plain weights no longer show."""
ARCHITECTURE = "cudnn_convert_architecture"
"""An attribute of ours: the config of the model whose weights a .weights.h5 holds."""


def read(path: Path, facts: Facts) -> Checkpoint:
    checkpoint = Checkpoint(path)
    data = memoryview(b"") if path.is_dir() else map_file(path)
    if pickled := is_pickle(bytes(data[:256])):
        data = on_demand.pickled.saved_model(data, str(path), checkpoint.notes)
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
        document.notes += on_demand.backends.adapt_theano(document.model)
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
    path, head = checkpoint.path, bytes(data[:64])
    is_text = path.suffix == ".json" or head.lstrip().startswith(b"{")
    is_index = is_text and not head.startswith(HDF5_MAGIC)
    file = on_demand.shards.Shards(path) if is_index else Hdf5(data, str(path))
    root, version = file.root, _signature(file.root)
    if not is_index and not _list_group(root) and _has_tree(root):
        on_demand.shards.refuse_single_shard(path, root)
    whole = "model_config" in root.attributes
    if architecture and not whole:
        document = _with_architecture(file, architecture, version)
    else:
        text = root.text("model_config" if whole else ARCHITECTURE)
        config = load_json(text, f"the config in {file.what}") if text else None
        document = _assemble(file, config, version)
        if not config:
            on_demand.evidence.use_evidence(
                path, document, lambda beside: _assemble(file, beside, _version_of(beside, version))
            )
        if stated := root.text(STATED):
            document.stated = {name: dict(own) for name, own in load_json(stated, STATED).items()}
    checkpoint.form = "whole model" if whole else "weights only"
    if document.container == "store":
        checkpoint.form = "Keras 3 shards" if is_index else "Keras 3 weights"
    return document


def _with_architecture(file: Hdf5 | Shards, architecture: Path, version: str) -> KerasFile:
    with reading(architecture):
        refuse_mistake(architecture)
        config = load_json(architecture.read_bytes(), str(architecture))
    try:
        document = _assemble(file, config, _version_of(config, version))
        on_demand.sizes.check_sizes(document.model)
    except legacy.ConfigMismatch as error:
        raise UsageError(f"{architecture} does not describe {file.what}: {error}") from None
    document.evidence = architecture.name
    return document


def _list_group(root: Group) -> Group | None:
    """The group that lists the layers, in Keras 2's container."""
    groups = (root, root.groups.get("model_weights", root))
    return next(filter(legacy.has_layer_list, groups), None)


def _has_tree(root: Group) -> bool:
    """Whether this is Keras 3's container."""
    return any("vars" in group.groups for _, group in root.walk())


def _signature(root: Group) -> str:
    return root.text("keras_version") or (_list_group(root) or root).text("keras_version")


def _version_of(config: dict[str, Any], of_weights: str) -> str:
    """Keras 2 signs what `to_json` returns, and Keras 3 does not."""
    if "keras_version" in config:
        return str(config["keras_version"])
    return "3" if '"batch_shape"' in json.dumps(config) else of_weights


def _assemble(file: Hdf5 | Shards, config: dict[str, Any] | None, version: str) -> KerasFile:
    """Pairs a config, if there is one, with the weights."""
    root, group = file.root, _list_group(file.root)
    stored = legacy.read_groups(file, group) if group else None
    _refuse_unknown_weights(file, stored, version)
    # Of the files without a version, only those of Keras 3 name their layers.
    named = any("name" in below.attributes for path, below in root.walk() if "vars/" in path)
    states_generation = bool(version or stored or named or config)
    old_config = bool(config and keras1.is_keras_1_config(config))
    old_weights = bool(stored and keras1.are_keras_1_weights(stored, _signature(root)))
    stated_version = version
    if old_config or (old_weights and not config):
        version = "2.0.0"
    version = version or ("2" if stored else "3")
    defaults = defaults_of(version)
    document = KerasFile(
        KerasLayer("", "model", builtin=False),
        "legacy" if stored else "store",
        version,
        defaults,
        major=3 if defaults is KERAS_3 else 2,
        has_config=bool(config),
        states_generation=states_generation,
        extras=_extras(file, stored, "" if group is root else "model_weights"),
        backend=(group or root).text("backend") or "tensorflow",
        from_keras_1=old_config or old_weights,
    )
    if config and old_config:
        parse = on_demand.keras1_config.parse_keras_1
        document.model = parse(config, stated_version, document.notes)
    elif config:
        document.model = parse_model(config, document.major)
    if stored and old_weights:
        document.backend = on_demand.keras1_weights.backend_of(stored)
        on_demand.keras1_weights.translate_weights(stored, document.model)
    _assign_weights(file, document, stored)
    return document


def _assign_weights(file: Hdf5 | Shards, document: KerasFile, stored: KerasLayer | None) -> None:
    """Also notes what the file holds for training."""
    root, model = file.root, document.model
    trained = "optimizer_weights" in root.groups
    try:
        if stored is None:
            tree, trained = on_demand.store.tidied(extras.without(root, document.extras))
            on_demand.store.assign(file, model, tree)
        elif model.is_model:
            legacy.assign(model, stored)
        else:
            model.builtin, model.layers, model.weights = False, stored.layers, stored.weights
    except legacy.ConfigMismatch as error:
        raise legacy.ConfigMismatch(f"{file.what} and its config disagree: {error}") from None
    if any(layer.weights and not layer.builtin for layer in model.walk()):
        on_demand.discover.discover(document)
    compiled = "training_config" in root.attributes or model.envelope.get("compile_config")
    training = {"optimizer state": trained, "training settings": compiled}
    document.training = " and ".join(part for part, present in training.items() if present)


def _extras(file: Hdf5 | Shards, stored: KerasLayer | None, folder: str) -> list[extras.Extras]:
    if not isinstance(file, Hdf5):
        return [extras.in_store(shard) for shard in file.files]
    if stored is None:
        return [extras.in_store(file)]
    groups = {layer.name: layer for layer in stored.layers} | {legacy.TOP_LEVEL: stored}
    names = {name: [weight.name for weight in layer.weights] for name, layer in groups.items()}
    return [extras.in_legacy(file, folder, names)]


def _report_extras(checkpoint: Checkpoint, document: KerasFile) -> None:
    names = [str(extra) for beside in document.extras for extra in beside.items]
    names += document.archive_extras
    if names:
        message = f"beside the model, and kept only by a rewrite to Keras: {listed(names, 20)}"
        checkpoint.notes.append(Note("surroundings", "", message))


def _refuse_unknown_weights(file: WeightsFile, stored: KerasLayer | None, version: str) -> None:
    names = [w.name for layer in (stored.layers if stored else ()) for w in layer.weights]
    unnamed = names and not version and all(re.fullmatch(r"param_[0-9]+", name) for name in names)
    if unnamed or version.startswith("0.") or "nb_layers" in file.root.attributes:
        raise Refused(
            f"{file.what} has the unnamed weights of Keras 0.x. Keras 1 still loads them: "
            "save them there, and convert that file"
        )
    if stored is None and not _has_tree(file.root):
        found = listed([*file.root.groups, *file.root.datasets]) or "nothing"
        raise UnreadableSource(
            f"{file.what} is HDF5, but no Keras model or weights: it holds {found}"
        )
