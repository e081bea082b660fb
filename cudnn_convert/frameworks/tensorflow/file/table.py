"""Walks the sorted table in a V2 index or a V1 checkpoint.

TensorFlow trusts the lengths in it, and skips a damaged block without a word, so the table is
checked here before TensorFlow opens it.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from cudnn_convert.containers.binary import Cursor, map_file
from cudnn_convert.containers.limits import check_expansion
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.frameworks.tensorflow import TABLE_MAGIC

_FOOTER_BYTES = 48


def table_entries(path: Path) -> Iterator[tuple[bytes, memoryview]]:
    """Keys and values in order. The place of every block is checked before the first."""
    data, what = map_file(path), str(path)
    if len(data) < _FOOTER_BYTES or data[-8:] != TABLE_MAGIC:
        raise UnreadableSource(f"{path} is cut off or damaged: it does not end as a checkpoint")
    footer = Cursor(data, what, len(data) - _FOOTER_BYTES)
    _block(data, footer)
    handles = _entries(_block(data, footer), what)
    blocks = [_block(data, Cursor(handle, what)) for _, handle in handles]
    if sum(map(len, blocks)) > len(data):
        raise UnreadableSource(f"{path} is damaged: its blocks overlap")
    return (entry for block in blocks for entry in _entries(block, what))


def _block(data: memoryview, handle: Cursor) -> memoryview:
    cursor = Cursor(data, handle.what, handle.varint())
    block = cursor.take(handle.varint())
    compression, _ = cursor.unpack("BI")
    if compression:
        raise UnreadableSource(f"{handle.what} is damaged: a block claims to be compressed")
    return block


def _entries(block: memoryview, what: str) -> Iterator[tuple[bytes, memoryview]]:
    restarts = Cursor(block, what, len(block) - 4).integer("I")
    cursor = Cursor(Cursor(block, what).take(len(block) - 4 * (restarts + 1)), what)
    key, total = b"", 0
    while cursor.remaining:
        shared, fresh, length = cursor.varint(), cursor.varint(), cursor.varint()
        key = key[:shared] + cursor.take(fresh)
        total += len(key)
        check_expansion(total, len(block), f"the names in {what}")
        yield key, cursor.take(length)
