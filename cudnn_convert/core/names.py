"""Names that we make up. Where they must differ, a taken NAME becomes NAME_1, then NAME_2."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

_SHORT_KINDS = {
    "Convolution": "conv",
    "Pooling": "pool",
    "BatchNorm": "batch_norm",
    "LayerNorm": "layer_norm",
    "Lookup": "embedding",
    "Linear": "linear",
    "SoftMax": "softmax",
}


def short_kind(kind: str) -> str:
    """What to call a layer without a name: `conv` for a SpatialConvolution."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", re.split(r"[.:]", kind)[-1]).lower()
    return next((short for part, short in _SHORT_KINDS.items() if part in kind), words)


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts layer_2 before layer_10."""
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d{0,9})", name, re.A)]


def unique_name(name: str, taken: Container[str]) -> str:
    """For a few names. `UniqueNames` stays fast for many."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


class UniqueNames:
    """Hands out each name once, in constant time however often one is asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name
