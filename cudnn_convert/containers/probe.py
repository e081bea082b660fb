"""A first look at a path, from which each format recognises its own."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path

from cudnn_convert.containers.binary import map_file
from cudnn_convert.errors import UnreadableSource

_HEAD_BYTES = 4096

_MISTAKES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model: run `git lfs pull`"),
    (b"/annex/objects/", "a git-annex pointer, not the model: run `git annex get`"),
    (b"\x28\xb5\x2f\xfd", "zstd-compressed: unpack it first"),
    (b"7z\xbc\xaf", "a 7z archive: unpack it first"),
    (b"Rar!", "a RAR archive: unpack it first"),
    (b"GGUF", "a GGUF file, which is not a supported format"),
)
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(+[dl]p\d|\(*[}\]]q|\(*c[\w.]+\n\w+\n")
_PICKLE_MARKS = (
    (
        re.compile(rb"joblib\.numpy_pickle"),
        "a joblib file of arrays, which is not a supported format. If you trust it, load it "
        "with joblib and save it with pickle.dump",
    ),
)


def is_pickle(head: bytes) -> bool:
    """The length of a safetensors header may start like a pickle, but its upper half is zero."""
    return bool(_PICKLE.match(head)) and head[4:9] != b"\0\0\0\0{"


class Probe:
    """A file, a folder, or a prefix that is neither. Only a file has bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = map_file(path) if path.is_file() else memoryview(b"")
        self.head = bytes(self.data[:_HEAD_BYTES])

    @cached_property
    def zip_names(self) -> list[str]:
        """The members, if this is a zip."""
        if not self.head.startswith(b"PK\x03\x04"):
            return []
        from cudnn_convert.containers.archive import Archive

        return list(Archive(self.data, str(self.path)).members)

    def mistake(self) -> str | None:
        """What this is, if it is something that people pass in place of a model."""
        text = self.head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if self.path.is_file() and not self.head:
            return "empty, as after a failed download"
        if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--", b"<error")):
            return "an HTML or XML page, not the model: the download gave an error or login page"
        if self.head.startswith(b"././@PaxHeader") and b"sys_info" in self.head:
            return "in PyTorch's tar form of 2016: load and save it with a later PyTorch"
        if self.head[4:8] == b"TFL3":
            return "a TFLite model, which is not a supported format"
        if is_pickle(self.head):
            return next((what for mark, what in _PICKLE_MARKS if mark.search(self.data)), None)
        return next((what for magic, what in _MISTAKES if self.head.startswith(magic)), None)


def refuse_mistake(path: Path) -> None:
    """For a companion file, which detection never looks at."""
    if mistake := Probe(path).mistake():
        raise UnreadableSource(f"{path} is {mistake}")
