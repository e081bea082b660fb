"""Limits on what a file may ask for. All lie far above what real models need."""

from __future__ import annotations

from cudnn_convert.errors import UnreadableSource

MAX_DEPTH = 200
"""Nesting of configs, messages, pickled containers and subgraphs."""
MAX_OBJECTS = 5_000_000
"""Objects, nodes or records in one file."""
MAX_RANK = 32
MAX_TEXT_BYTES = 256 << 20
"""One JSON or text document."""
MAX_EXPANSION = 1000
"""Bytes in memory per byte of file, through compression, strides or fill values..."""
FREE_EXPANSION_BYTES = 256 << 20
"""...once the result is larger than this."""


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnreadableSource(f"{what} is {count:,}, past the limit of {limit:,}")


def check_expansion(claimed: int, stored: int, what: str) -> None:
    """Refuses a small file that claims to hold a huge thing."""
    limit = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored)
    check_limit(claimed, limit, f"the expanded size in bytes of {what}")
