"""The source's format by its content, and the target's by its name."""

from __future__ import annotations

import os
from pathlib import Path

from cudnn_convert.containers.probe import Probe
from cudnn_convert.errors import UnreadableSource, reading
from cudnn_convert.formats import FORMATS, Format, format_named
from cudnn_convert.notes import listed


def source_format(path: Path, name: str | None = None) -> Format:
    """The format that recognises the path, or the one that --from names."""
    named = format_named(name) if name else None
    with reading(path):
        probe = Probe(path)
        for candidate in FORMATS.values():
            # --from settles the package; the content still tells .keras from .h5.
            if (not named or candidate.package == named.package) and candidate.recognises(probe):
                return candidate
        if named and path.exists() and not probe.mistake():
            return named
        raise UnreadableSource(f"{path} {_why_unknown(probe)}")


def target_format(destination: Path, name: str | None, source: Format) -> Format:
    if name:
        return format_named(name)
    extension = destination.suffix.lower()
    if extension == ".ckpt" and source.name == "pytorch":
        return source
    return next((entry for entry in FORMATS.values() if extension in entry.extensions), source)


def _why_unknown(probe: Probe) -> str:
    path = probe.path
    if not path.exists():
        return "is a link to a missing file" if path.is_symlink() else "does not exist"
    if path.is_dir():
        found = listed(sorted(os.listdir(path))) or "nothing"
        return f"is a folder that is not itself a checkpoint; name a file in it (it holds {found})"
    if not path.is_file():
        return "is not a regular file; for a pipe, pass - and use standard input"
    if mistake := probe.mistake():
        return f"is {mistake}"
    if probe.zip_names:
        return f"is a zip around other files ({listed(probe.zip_names)}): unpack it first"
    return (
        f"is in no known format (it starts with the bytes {probe.head[:8].hex(' ')}), or is "
        "cut off. `cudnn-convert formats` lists the formats; --from skips detection"
    )
