"""Our metadata in files with torch.nn's names: what the names cannot say."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from cudnn_convert.errors import UnreadableSource
from cudnn_convert.rnn.stack import GATES, Stack

KEY = "cudnn_convert"
VERSION = 1


@dataclass(frozen=True)
class Described:
    """What a file says about the stack under one prefix."""

    cell: str
    go_backwards: bool | None = None
    batch_first: bool | None = None
    cell_assumed: bool = False
    """So that passing through a file never turns an assumption into a fact."""


def encode(stacks: Mapping[str, Stack]) -> str:
    """The stacks, by prefix and in order, as JSON."""
    described = {
        prefix: asdict(
            Described(s.cell, s.go_backwards, s.batch_first, s.origins.get("cell") == "assumed")
        )
        for prefix, s in stacks.items()
    }
    return json.dumps({"version": VERSION, "stacks": described}, separators=(",", ":"))


def decode(text: str | None) -> dict[str, Described]:
    if text is None:
        return {}
    try:
        document = json.loads(text)
        if document["version"] != VERSION:
            raise UnreadableSource(
                f"the file's {KEY} metadata has version {document['version']}: "
                "a later cudnn-convert wrote it, so upgrade"
            )
        described = {prefix: Described(**facts) for prefix, facts in document["stacks"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as fault:
        raise UnreadableSource(f"the file's {KEY} metadata is damaged ({fault!r})") from None
    if any(facts.cell not in GATES for facts in described.values()):
        raise UnreadableSource(f"the file's {KEY} metadata names an unknown cell")
    return described
