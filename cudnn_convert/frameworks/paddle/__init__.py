"""PaddlePaddle: state dicts from paddle.save, pickled or as safetensors."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from cudnn_convert.checkpoint.format import Format, Parts
from cudnn_convert.checkpoint.open_facts import WEIGHT_NEUTRAL
from cudnn_convert.checkpoint.settings import LAYER_KEY
from cudnn_convert.containers.limits import MAX_TEXT_BYTES
from cudnn_convert.containers.probe import Probe, is_pickle

NAME_TABLE = "StructuredToParameterName@@"
"""The last entry of a pickled state dict. It has each tensor's own name, like linear_0.w_0."""

_TABLE_WITHIN = 4 << 20
# In a dict around the state dict, each tensor is pickled as a tuple that starts with its own name.
_NAMED_TENSOR = re.compile(rb"tuple.{1,80}_[0-9]+\.[wb]_[0-9]+.{1,60}numpy", re.DOTALL)
_NESTED_CELL = re.compile(r"(.*\.|)([0-9]+)\.cell(?:_fw)?\.weight_hh", re.DOTALL)


def _recognise(probe: Probe) -> bool:
    if is_pickle(probe.head):
        return _is_pickled_state(probe)
    length = int.from_bytes(probe.head[:8], "little")
    if probe.head[8:9] != b"{" or length > MAX_TEXT_BYTES:
        return False
    try:
        return _is_paddle_header(json.loads(bytes(probe.data[8 : 8 + length])))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False  # the next reader of safetensors reports the damage


def _is_pickled_state(probe: Probe) -> bool:
    has_name_table = NAME_TABLE.encode() in bytes(probe.data[-_TABLE_WITHIN:])
    if has_name_table or _NAMED_TENSOR.search(probe.head):
        return True
    # paddle.load also takes a plain dict of arrays, which only its file's name tells from others.
    return probe.path.suffix.lower() == ".pdparams" and b"numpy" in probe.head


def _is_paddle_header(header: dict[str, Any]) -> bool:
    stated = (header.pop("__metadata__", None) or {}).get("format")
    if stated in ("pd", "paddle", "pt"):
        return bool(stated != "pt")
    for name in header:
        cell = _NESTED_CELL.fullmatch(name)
        if cell and f"{cell[1]}weight_hh_l{cell[2]}" in header:
            return True
        if name.endswith("._variance") and name.removesuffix("variance") + "mean" in header:
            return True
    has_cell = any(name.endswith("weight_hh") for name in header)
    return has_cell and _has_transposed_linears({n: entry["shape"] for n, entry in header.items()})


def _has_transposed_linears(shapes: Mapping[str, list[int]]) -> bool:
    """Whether every oblong matrix with a bias is (inputs, outputs), and there is one."""
    verdicts = [
        bias == shape[1:]
        for name, shape in shapes.items()
        if name.endswith(".weight") and len(shape) == 2 and shape[0] != shape[1]
        if (bias := shapes.get(name.removesuffix("weight") + "bias"))
    ]
    return bool(verdicts) and all(verdicts)


PADDLE = Format(
    "paddle",
    "PaddlePaddle state dict, pickled or as safetensors",
    (".pdparams",),
    _recognise,
    Parts(__name__, read="read", write="write"),
    layouts=("gemm",),
    fact_keys=LAYER_KEY,
    can_stay_open=WEIGHT_NEUTRAL,
    carries=True,
    takes_layers=True,
)
