"""TensorFlow: checkpoints, frozen graphs and SavedModels."""

from __future__ import annotations

import os
import re
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.settings import BOOLEAN, NUMBER, at_least, one_of
from cudnn_convert.containers.probe import Probe

FACT_KEYS = {
    "cell_clip": NUMBER,  # 0 is none
    "proj_clip": NUMBER,
    "residual": BOOLEAN,
    # Which of a cuDNN layer's two copies counts, where they differ.
    "cudnn_copy": one_of(("canonical", "opaque")),
    # Whether moving averages stand in for weights that the checkpoint lacks.
    "moving_averages": BOOLEAN,
    # Which checkpoint of a folder is meant.
    "step": at_least(0),
}

TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
"""The last bytes of a V2 checkpoint's index and of a V1 checkpoint."""
SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
STATE_NAME = "checkpoint"
PART = re.compile(r"(\.index|\.meta|(\.data)?-[0-9]{5}-of-[0-9]{5})\Z")
"""What the files of a checkpoint add to its prefix."""

_TEXT_START = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*"
_TEXT_GRAPH = re.compile(_TEXT_START + rb"(node|library|versions)[\s:]*[{<]")
_STATE = re.compile(_TEXT_START + rb"(all_)?model_checkpoint_paths?\s*:")
_LATEST = re.compile(rb'model_checkpoint_path: "(?:[^"]*[/\\])?([^"/\\\0]+)"')
_FIRST_NODE = re.compile(rb"\x0a[\x80-\xff]{0,4}[\0-\x7f]\x0a([\x80-\xff]?[\0-\x7f])")
_NAME_AND_OP = re.compile(rb"[\w.][\w./>-]*\x12[\x01-\x7f][A-Za-z_]")


def _recognise(probe: Probe) -> bool:
    path = probe.path
    if path.is_dir():
        names = os.listdir(path)
        marked = any((path / name).is_file() for name in (*SAVED_MODEL_NAMES, STATE_NAME))
        found = marked or any(map(_only_tensorflow_names, names))
        found = found or any(name.endswith(".index") and is_table(path / name) for name in names)
    elif path.is_file():
        # ONNX and CNTK files start as a SavedModel does, but TensorFlow insists on its name.
        named = path.name in SAVED_MODEL_NAMES and probe.head.startswith((b"\x08", b"\x12", b"s"))
        found = named or is_table(path) or is_state(probe) or is_graph(probe) or is_part(path)
    else:
        found = bool(parts_of(path))
    return found


def parts_of(prefix: Path) -> list[Path]:
    """The files that have this prefix."""
    names = sorted(os.listdir(prefix.parent)) if prefix.parent.is_dir() else []
    return [prefix.parent / n for n in names if PART.sub("", n) == prefix.name != n]


def prefix_of(path: Path) -> Path:
    return path.parent / (PART.sub("", path.name) or path.name)


def is_part(path: Path) -> bool:
    """By its name and its neighbours: a data shard and a .meta have no magic number."""
    prefix = prefix_of(path)
    if prefix == path:
        return False
    family = [prefix, *parts_of(prefix)]
    if any(_only_tensorflow_names(part.name) or is_table(part) for part in family):
        return True
    return path.suffix == ".meta" and b"SaveV2" in Probe(path).data[: 1 << 20].tobytes()


def is_table(path: Path) -> bool:
    return Probe(path).data[-8:] == TABLE_MAGIC


def is_state(probe: Probe) -> bool:
    return bool(_STATE.match(probe.head))


def is_text_graph(probe: Probe) -> bool:
    return bool(_TEXT_GRAPH.match(probe.head))


def is_graph(probe: Probe) -> bool:
    """A GraphDef starts with a node, and that with its name and its op."""
    start = _FIRST_NODE.match(probe.head)
    if start and (rest := _NAME_AND_OP.match(probe.head, start.end())):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(start[1]))
        return len(rest[0]) == length + 3
    return is_text_graph(probe)


def _only_tensorflow_names(name: str) -> bool:
    return bool(re.search(r"\.data-[0-9]{5}-of-[0-9]{5}\Z", name))


def _companions(path: Path) -> list[Path]:
    folder = path.parent
    if path.name in SAVED_MODEL_NAMES:
        inner = ("variables", "assets", "assets.extra", "debug")
        files = [file for name in inner for file in (folder / name).rglob("*")]
        return [*files, folder / "fingerprint.pb", folder / "keras_metadata.pb"]
    parts = parts_of(prefix_of(path))
    if not (parts or is_table(path)):
        return []
    latest = _LATEST.match(Probe(folder / STATE_NAME).head)
    named = folder / os.fsdecode(latest[1]) if latest else path
    names_another = prefix_of(named) != prefix_of(path) and parts_of(prefix_of(named))
    state = [] if names_another else [folder / STATE_NAME]
    # An Estimator writes the graph that its checkpoints belong to as graph.pbtxt.
    return [*parts, *state, folder / "graph.pbtxt"]


def _rewritten_ending(checkpoint: Checkpoint) -> str | None:
    endings = {"frozen graph": ".pb", "SavedModel": ""}
    return None if checkpoint.refusals else endings.get(checkpoint.form, ".ckpt")


TENSORFLOW = Format(
    "tensorflow",
    "TensorFlow checkpoints, frozen graphs and SavedModels",
    (".ckpt", ".pb"),
    _recognise,
    Parts(
        __name__,
        read="read.reader",
        write="write",
        rewrite="rewrite.rewriter",
        read_model="model.build",
        run="run",
    ),
    extra="tensorflow",
    source_flags=frozenset({"--signature", "--input-node", "--output-node", "--constant"}),
    target_flags=frozenset({"--target-forget-bias"}),
    fact_keys=FACT_KEYS,
    carries=True,
    reverses_backward_output=True,
    other_extensions=(".pbtxt",),
    single_file_extension=".pb",
    checkpoint_name=lambda name: prefix_of(Path(name)).name,
    companions=_companions,
    rewritten_ending=_rewritten_ending,
)
