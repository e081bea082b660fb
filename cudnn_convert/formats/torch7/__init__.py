"""Torch7: serialised Lua objects.

`objects`, `decode` and `encode` are the codec. `document` holds what `survey`, `flow`, `recurrent`
and `weights` find in a file. `to_cpu` and `to_cudnn` plan the edits of a rewrite.
"""

from __future__ import annotations

import re

from cudnn_convert.containers.probe import Probe
from cudnn_convert.settings import BOOLEAN

# There is no magic number: a file starts with a table or an instance, whose index is 1.
_START = re.compile(rb"\x03\0\0\0\x01\0\0\0|\x04\0\0\0\x01\0\0\0.\0\0\0|[34]\n1\n\d+\n", re.DOTALL)

FACT_KEYS = {
    # Whether an nn.View or Reshape gets several samples, and puts a batch axis before its sizes.
    "adds_batch_axis": BOOLEAN,
    # Whether another layer reads the input of a cudnn.Tanh or Sigmoid that works in place.
    "input_reused": BOOLEAN,
    # False says that a cudnn.RNN whose last input was packed will get plain tensors.
    "packed_input": BOOLEAN,
    # Whether the free axis at which an nn.Squeeze looks has the size 1.
    "removes_axis": BOOLEAN,
    # Whether an nn.Sequencer gets a table of steps, not a tensor.
    "takes_table": BOOLEAN,
}


def recognise(probe: Probe) -> str | None:
    return "torch7" if _START.match(probe.head) else None
