"""Flax: the variables of flax.linen modules, as flax.serialization writes them."""

from __future__ import annotations

import re

from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL
from cudnn_convert.checkpoint.settings import BOOLEAN, LAYER_KEY

# A MessagePack map with a text key, and soon an array: its shape, its type's name and its bytes.
_TREE = re.compile(
    rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9].*?\x93[\x90-\x9f].{0,50}?(float|int)[0-9]+[\xc4-\xc6]",
    re.DOTALL,
)

FLAX = Format(
    "flax",
    "Flax variables as MessagePack",
    (".msgpack", ".flax"),
    lambda probe: bool(_TREE.match(probe.head)),
    Parts(__name__, read="read", write="write"),
    layouts=("gemm",),
    # Whether a SimpleCell adds its state before the activation.
    fact_keys={"residual": BOOLEAN, **LAYER_KEY},
    can_stay_open=WEIGHT_NEUTRAL,
    carries=True,
    takes_layers=True,
)
