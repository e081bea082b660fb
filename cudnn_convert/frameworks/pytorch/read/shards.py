"""Checkpoints that are cut into shards, with a JSON index that says where each tensor lies."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.containers.binary import inside
from cudnn_convert.containers.json_text import parse_json
from cudnn_convert.containers.limits import MAX_TEXT_BYTES, check_limit
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import UnreadableSource

_SHARD_NAME = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)(\.\w+)+$")


def read_shards(
    index: Path, read_file: Callable[[Path], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    places = _weight_map(index)
    tensors: dict[str, Tensor] = {}
    for shard in dict.fromkeys(places.values()):
        found = read_file(inside(index.parent, shard))
        tensors |= {name: t for name, t in found.items() if places.get(name, shard) == shard}
    for name, shard in places.items():
        if name not in tensors:
            raise UnreadableSource(f"{index} places {name} in {shard}, which does not hold it")
    return tensors


def refuse_lone_shard(checkpoint: Checkpoint, file: Path) -> None:
    """Shards are cut by size, so a stack's upper layers or reverse half may lie in the next."""
    if found := _index_beside(file):
        index, count = found
        remedy = f"pass {index} instead"
    elif named := _SHARD_NAME.search(file.name):
        count = int(named[1])
        remedy = "put the other shards and their .index.json beside it, and pass that index"
    else:
        return
    message = f"{file.name} is one of {count} shards, and holds only part of the model: {remedy}"
    checkpoint.refusals.insert(0, message)


def _index_beside(file: Path) -> tuple[Path, int] | None:
    """An index that lists the file among others, and the number of its shards."""
    for index in sorted(filter(Path.is_file, file.parent.glob("*.index*.json"))):
        try:
            shards = set(_weight_map(index).values())
        except (UnreadableSource, OSError):
            continue  # some other JSON file
        if file.name in shards and len(shards) > 1:
            return index, len(shards)
    return None


def _weight_map(index: Path) -> dict[str, str]:
    check_limit(index.stat().st_size, MAX_TEXT_BYTES, f"the size of {index}")
    try:
        places = dict(parse_json(index.read_bytes(), str(index))["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableSource(f"{index} is not JSON with a weight_map: {error}") from None
    if not all(isinstance(shard, str) for shard in places.values()):
        raise UnreadableSource(f"the weight_map of {index} does not give a file for each tensor")
    return places
