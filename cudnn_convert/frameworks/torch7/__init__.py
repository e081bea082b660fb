"""Torch7: serialised Lua objects."""

from __future__ import annotations

import re

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.settings import BOOLEAN
from cudnn_convert.containers.probe import Probe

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


def _recognise(probe: Probe) -> bool:
    return bool(_START.match(probe.head))


def _rewritten_ending(checkpoint: Checkpoint) -> str | None:
    from cudnn_convert.frameworks.torch7.rewrite.plan_for_cpu import can_be_planned

    bare_buffer = checkpoint.stacks and not checkpoint.has_graph
    return None if bare_buffer or not can_be_planned(checkpoint) else ".t7"


TORCH7 = Format(
    "torch7",
    "Torch7 objects, binary or ASCII",
    (".t7",),
    _recognise,
    Parts(
        __name__,
        read="read.reader",
        write="write.writer",
        rewrite="rewrite.rewriter",
        read_model="model.build",
    ),
    source_flags=frozenset({"--model"}),
    fact_keys=FACT_KEYS,
    runnable=True,
    other_extensions=(".th", ".t7b"),
    rewritten_ending=_rewritten_ending,
)
