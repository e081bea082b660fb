"""Finds the files that belong to whatever the user named."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from cudnn_convert.checkpoint.facts import Facts
from cudnn_convert.containers.binary import followed, inside, map_file
from cudnn_convert.containers.limits import MAX_DEPTH, MAX_TEXT_BYTES, check_limit
from cudnn_convert.containers.probe import Probe, refuse_mistake
from cudnn_convert.core.notes import Note, listed
from cudnn_convert.errors import UnreadableSource, UsageError
from cudnn_convert.frameworks.tensorflow import (
    SAVED_MODEL_NAMES,
    STATE_NAME,
    is_graph,
    is_part,
    is_state,
    is_table,
    is_text_graph,
    parts_of,
    prefix_of,
)
from cudnn_convert.frameworks.tensorflow.file.library import CheckpointState


@dataclass
class Files:
    form: Literal["checkpoint", "frozen graph", "SavedModel"]
    graph: Path | None = None
    prefix: Path | None = None
    """Of the variables."""
    text: bool = False
    """Whether the graph is in protobuf's text form."""
    in_folder: bool = False
    """Whether a checkpoint was named by its training folder."""
    notes: list[Note] = field(default_factory=list)


def locate(path: Path, facts: Facts) -> Files:
    if path.is_dir():
        for name in SAVED_MODEL_NAMES:
            if os.path.lexists(path / name):
                return _saved_model(inside(path, name))
        return _training_folder(path, path / STATE_NAME, facts)
    if not path.is_file():
        return _checkpoint(path)
    if path.name in SAVED_MODEL_NAMES and not is_graph(Probe(path)):
        return _saved_model(path)
    if is_state(Probe(path)):
        return _training_folder(path.parent, path, facts)
    if is_part(path):
        return _checkpoint(prefix_of(path))
    if is_table(path):
        return _checkpoint(path)
    return Files("frozen graph", path, text=is_text_graph(Probe(path)))


def companion(path: Path) -> Path:
    """A file that the user did not name: it must be there, in the folder, and not a stand-in."""
    refuse_mistake(inside(path.parent, path.name))
    return path


def beside(prefix: Path, suffix: str) -> Path:
    return prefix.parent / (prefix.name + suffix)


def parse_file(path: Path, message: Any, text: bool = False) -> Any:
    refuse_mistake(path)
    data = map_file(path)
    try:
        if text:
            check_limit(len(data), MAX_TEXT_BYTES, f"the size of {path}")
            return text_format.Parse(
                str(data, "utf-8-sig"), message(), max_recursion_depth=MAX_DEPTH
            )
        return message.FromString(data)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise UnreadableSource(f"{path} is cut off or damaged ({str(error)[:200]})") from None


def _saved_model(graph: Path) -> Files:
    variables = graph.parent / "variables"
    prefix = followed(graph.parent, variables) / "variables" if variables.is_dir() else None
    has_files = prefix and (parts_of(prefix) or prefix.is_file())
    return Files("SavedModel", graph, prefix if has_files else None, graph.suffix == ".pbtxt")


def _checkpoint(prefix: Path) -> Files:
    meta = beside(prefix, ".meta")
    return Files("checkpoint", companion(meta) if os.path.lexists(meta) else None, prefix)


def is_latest(prefix: Path) -> bool:
    """Whether the file `checkpoint` beside it names this checkpoint."""
    with suppress(UnreadableSource):
        return _named_prefix(prefix.parent, _stated_path(prefix.parent / STATE_NAME)) == prefix
    return False


def _training_folder(folder: Path, state: Path, facts: Facts) -> Files:
    named = _stated_path(state)
    if prefix := _named_prefix(folder, named):
        files = _checkpoint(prefix)
    else:
        problem = f"{state} names {named!r}, which is not there" if named else ""
        files = _chosen_step(folder, problem, facts)
    files.in_folder = True
    return files


def _stated_path(state: Path) -> str:
    if not state.is_file():
        return ""
    parsed = parse_file(followed(state.parent, state), CheckpointState, text=True)
    return str(parsed.model_checkpoint_path)


def _named_prefix(folder: Path, named: str) -> Path | None:
    """The path is often another machine's. Only its end can be in this folder."""
    steps = [step for step in re.split(r"[/\\]", named.replace("?????", "00000")) if step != "."]
    for way in (steps, steps[-1:]):
        if way and all(way) and ".." not in way:
            prefix = prefix_of(folder.joinpath(*way))
            followed(folder, prefix.parent)
            if parts_of(prefix) or prefix.is_file():
                return followed(folder, prefix)
    return None


def _chosen_step(folder: Path, problem: str, facts: Facts) -> Files:
    visible = folder.glob("[!.]*")  # macOS puts a ._NAME beside each file that it copies
    found = {prefix_of(path).name for path in visible if is_part(path) or is_table(path)}
    stems = {name.rstrip("0123456789") for name in found}
    if len(stems) != 1:
        choice = f"name one of {listed(sorted(found))}" if found else "it holds no checkpoint"
        raise UnreadableSource(f"{problem or f'{folder} has no file `checkpoint`'}; {choice}")
    (stem,) = stems
    steps = {int(name.removeprefix(stem) or 0): name for name in sorted(found)}
    step = max(steps)
    if len(found) > 1:
        why = problem or "the folder has no file `checkpoint`"
        found_in = f"the step that you mean ({why}), or name that checkpoint itself"
        step = facts.about("").ask("step", sorted(steps, reverse=True), found_in)
    if step not in steps:
        raise UsageError(f"--set step={step}: {folder} holds only {listed(sorted(found))}")
    files = _checkpoint(followed(folder, folder / steps[step]))
    if problem and len(found) == 1:
        files.notes.append(Note("caution", "", f"{problem}; its only checkpoint is {steps[step]}"))
    return files
