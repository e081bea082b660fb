"""Torch7: serialised Lua objects.

`objects`, `decode` and `encode` are the codec. `document` holds what `survey`, `flow`, `recurrent`
and `weights` find in a file. `to_cpu` and `to_cudnn` plan the edits of a rewrite.
"""

from __future__ import annotations

import re

from cudnn_convert.containers.probe import Probe

# There is no magic number: a file starts with a table or an instance, whose index is 1.
_START = re.compile(rb"\x03\0\0\0\x01\0\0\0|\x04\0\0\0\x01\0\0\0.\0\0\0|[34]\n1\n\d+\n", re.DOTALL)


def recognise(probe: Probe) -> str | None:
    return "torch7" if _START.match(probe.head) else None
