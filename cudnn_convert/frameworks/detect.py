"""The source's format, by its content."""

from __future__ import annotations

import os
from pathlib import Path

from cudnn_convert.checkpoint.format import Format
from cudnn_convert.containers.probe import Probe
from cudnn_convert.containers.unpacking import is_archive
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import UnreadableSource, UsageError, reading
from cudnn_convert.frameworks import FORMATS, format_named


def source_format(path: Path, name: str | None = None) -> Format:
    """The format that recognises the path, or the one that --from names."""
    named = format_named(name) if name else None
    if named and not named.recognise:
        raise UsageError(f"{named.name} is only written; convert its weights instead")
    with reading(path):
        probe = Probe(path)
        for candidate in FORMATS.values():
            # --from chooses the reader; the content still tells .keras from .h5.
            is_tried = not named or candidate.parts == named.parts
            if is_tried and candidate.recognise and candidate.recognise(probe):
                return candidate
        if named and path.exists() and not probe.mistake():
            return named
        raise UnreadableSource(f"{path} {_why_unknown(probe)}")


def _why_unknown(probe: Probe) -> str:
    path = probe.path
    if not path.exists():
        return "is a link to a missing file" if path.is_symlink() else "does not exist"
    if path.is_dir():
        found = listed(sorted(os.listdir(path))) or "nothing"
        return f"is a folder without a checkpoint (it holds {found})"
    if not path.is_file():
        return "is not a regular file; for a pipe, pass - and use standard input"
    if mistake := probe.mistake():
        return f"is {mistake}"
    if is_archive(probe.head):
        return "is an archive that lies too deep in other archives: unpack the outer one first"
    return (
        f"is in no known format (it starts with the bytes {probe.head[:8].hex(' ')}), or is "
        "cut off. `cudnn-convert formats` lists the formats; --from skips detection"
    )
