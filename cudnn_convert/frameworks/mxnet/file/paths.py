"""The file names of a checkpoint: PREFIX-NNNN.params and PREFIX-symbol.json."""

from __future__ import annotations

import os
import re
from pathlib import Path

from cudnn_convert.containers.probe import Probe

MAGIC = b"\x12\x01" + bytes(14)

_SYMBOL_START = re.compile(rb'\s*\{\s*"(nodes|arg_nodes|heads|node_row_ptr|attrs)"\s*:')
_SYMBOL_MARK = re.compile(rb'"(op|arg_nodes|mxnet_version)"\s*:')
_PARAMS_NAME = re.compile(r"(.*?)(?:-([0-9]{4,}))?(?:\.[^.]*)?", re.DOTALL)
_SYMBOL_ENDING = re.compile(r"(-symbol)?\.json\Z", re.IGNORECASE)


def is_symbol(head: bytes) -> bool:
    head = head.removeprefix(b"\xef\xbb\xbf")
    return bool(_SYMBOL_START.match(head) and _SYMBOL_MARK.search(head))


def prefix_and_epoch(params_name: str) -> tuple[str, str | None]:
    prefix, epoch = _PARAMS_NAME.fullmatch(params_name).groups()  # type: ignore[union-attr]
    return prefix, epoch


def prefix_of_symbol(name: str) -> str:
    """A name that is not a symbol's is a prefix already."""
    return _SYMBOL_ENDING.sub("", name)


def symbol_of(params: Path) -> Path | None:
    prefix, _ = prefix_and_epoch(params.name)
    if found := _siblings(params, prefix, r"-symbol\.json"):
        return found[0]
    others = _siblings(params, prefix, r"\.json")
    return next((other for other in others if is_symbol(Probe(other).head)), None)


def params_of(symbol_or_prefix: Path) -> list[Path]:
    """A file without an epoch comes first, and the latest epoch last."""
    prefix = prefix_of_symbol(symbol_or_prefix.name)
    found = _siblings(symbol_or_prefix, prefix, r"(-[0-9]{4,})?\.params")
    return sorted(found, key=lambda path: int(prefix_and_epoch(path.name)[1] or -1))


def _siblings(path: Path, prefix: str, ending: str) -> list[Path]:
    pattern = re.compile(f"{re.escape(prefix)}(?i:{ending})")
    try:
        names = sorted(filter(pattern.fullmatch, os.listdir(path.parent)))
    except OSError:
        return []
    return [path.parent / name for name in names if (path.parent / name).is_file()]
