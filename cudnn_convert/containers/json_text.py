"""JSON from a file, within the limits on size, nesting and objects."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnn_convert.containers.limits import MAX_DEPTH, MAX_OBJECTS, MAX_TEXT_BYTES, check_limit

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def parse_json(
    text: str | bytes, what: str, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> Any:
    """`json.loads`, after a look at the brackets. Raises its `ValueError` for bad syntax."""
    check_limit(len(text), MAX_TEXT_BYTES, f"the size of {what}")
    data = text.encode(errors="replace") if isinstance(text, str) else text
    brackets = np.frombuffer(_STRING.sub(b"", data).translate(None, _NOT_BRACKETS), np.uint8)
    check_limit(len(brackets) // 2, MAX_OBJECTS, f"the number of objects in {what}")
    depths = np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum()
    check_limit(int(depths.max(initial=0)), MAX_DEPTH, f"the nesting of {what}")
    return json.loads(text, object_hook=object_hook)
