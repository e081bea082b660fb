"""Apache MXNet: .params files and their symbols."""

from __future__ import annotations

from itertools import permutations
from pathlib import Path

from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.settings import BOOLEAN, NUMBER, Key, at_least, one_of
from cudnn_convert.containers.probe import Probe
from cudnn_convert.frameworks.mxnet.file.paths import MAGIC, is_symbol, params_of, symbol_of

FACT_KEYS = {
    "epoch": at_least(0),
    "cell_clip": NUMBER,  # 0 is none
    "one_stack": BOOLEAN,
    "gate_order": Key(
        one_of(map("".join, permutations("ifgo"))).parse,
        "the letters i, f, g (the candidate) and o in any order",
    ),
}


def _recognise(probe: Probe) -> bool:
    prefix = not probe.path.exists() and params_of(probe.path)
    return bool(probe.head.startswith(MAGIC) or is_symbol(probe.head) or prefix)


def _companions(path: Path) -> list[Path]:
    if path.exists():
        params = [path] if Probe(path).head.startswith(MAGIC) else []
    else:  # a prefix stands for its latest epoch
        params = params_of(path)[-1:]
    return [*params, *filter(None, map(symbol_of, params))]


def _rewritten_ending(checkpoint: Checkpoint) -> str | None:
    unusual = checkpoint.refusals or any(stack.departures() for stack in checkpoint.stacks)
    return None if unusual else "-0000.params"


MXNET = Format(
    "mxnet",
    "MXNet .params, with or without its symbol",
    (".params",),
    _recognise,
    Parts(
        __name__,
        read="read.reader",
        write="write.writer",
        rewrite="rewrite.rewriter",
        read_model="model.build",
    ),
    fact_keys=FACT_KEYS,
    carries=True,
    runnable=True,
    other_extensions=(".json",),
    companions=_companions,
    rewritten_ending=_rewritten_ending,
)
