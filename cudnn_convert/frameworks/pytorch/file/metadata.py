"""Our metadata in files with torch.nn's names: what the names cannot say."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.errors import UnreadableSource
from cudnn_convert.rnn.stack import GATES, PLAIN_CELL, Stack

KEY = "cudnn_convert"
VERSION = 2
"""Version 1 has no cell "rnn" and no `direction_unknown`, and reads as it is."""


@dataclass(frozen=True)
class Described:
    """What a file says about the stack under one prefix."""

    cell: str
    """It is "rnn" where tanh or ReLU is unknown."""
    go_backwards: bool | None = None
    batch_first: bool | None = None
    cell_assumed: bool = False
    """So that passing through a file never turns an assumption into a fact."""
    direction_unknown: bool = False

    @staticmethod
    def of(stack: Stack) -> Described:
        assumed = {key for key, origin in stack.origins.items() if origin == "assumed"}
        direction_unknown = stack.is_unknown("go_backwards") or "go_backwards" in assumed
        return Described(
            stack.known_cell,
            None if direction_unknown else stack.go_backwards,
            stack.batch_first,
            stack.cell.startswith("rnn") and bool(assumed & {"cell", "activation"}),
            direction_unknown,
        )


def encode(stacks: Mapping[str, Stack]) -> str:
    """The stacks, by prefix and in order, as JSON."""
    described = {prefix: asdict(Described.of(stack)) for prefix, stack in stacks.items()}
    return json.dumps({"version": VERSION, "stacks": described}, separators=(",", ":"))


def decode(text: str | None) -> dict[str, Described]:
    if text is None:
        return {}
    try:
        document = parse_json(text, f"the file's {KEY} metadata")
        if document["version"] not in (1, VERSION):
            raise UnreadableSource(
                f"the file's {KEY} metadata has version {document['version']}: "
                "a later cudnn-convert wrote it, so upgrade"
            )
        described = {prefix: Described(**facts) for prefix, facts in document["stacks"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableSource(f"the file's {KEY} metadata is damaged ({error!r})") from None
    if any(facts.cell not in (*GATES, PLAIN_CELL) for facts in described.values()):
        raise UnreadableSource(f"the file's {KEY} metadata names an unknown cell")
    return described
