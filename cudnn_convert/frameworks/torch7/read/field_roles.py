"""Tells a module's scratch, the fields that its class makes, and those that a user has added.

A Lua object takes any field, so labels and settings are often stored on the model itself.
"""

from __future__ import annotations

import re
from typing import Any

from cudnn_convert.frameworks.torch7.file.objects import STOCK_PACKAGES, LuaInstance, LuaNode
from cudnn_convert.frameworks.torch7.read.classes import BATCH_BRNNS, CHAINS, is_module
from cudnn_convert.frameworks.torch7.read.cpu_cells import is_cpu_cell
from cudnn_convert.frameworks.torch7.read.cudnn_cells import has_stock_class, is_cudnn_rnn
from cudnn_convert.frameworks.torch7.read.object_map import key_text

TRAINED_FIELDS = ("weight", "bias", "weightO")
_CONTAINERS = (*CHAINS, *BATCH_BRNNS, "nn.Sequencer", "nn.ConcatTable", "nn.Concat")
_OF_MODULES = "_type output gradInput train modules module dimension size outputSize"
_OF_CUDNN = """
    weight gradWeight mode bidirectional numDirections numLayers inputSize hiddenSize inputMode
    batchFirst dropout rememberStates hiddenInput cellInput hiddenOutput cellOutput inputPacked
    gradHiddenInput gradCellInput gradHiddenOutput gradCellOutput datatype seqLength miniBatch seed
    sync persistent reserve workspace dropoutStates dropoutStatesSize dw _input _gradOutput
    view_in view_out
"""
_OF_CELLS = """
    bias weightO bias_view inputsize hiddensize outputsize input_dim hidden_dim batchfirst maskzero
    v2 forceLua _remember remember_states recompute_backward _return_grad_h0 _return_grad_c0 h0 c0
    cell cells gates hidden next_h startState userPrevOutput userPrevCell userGradPrevOutput
    userGradPrevCell userNextGradOutput userNextGradCell step updateGradInputStep
    accGradParametersStep rho seqlen nInputDim typeTensor recurrentModule sharedClones nSharedClone
    rmInSharedClones i2g o2g inputGate forgetGate outputGate hiddenLayer cellLayer cell2gate p mono
    bn eps momentum affine usenngraph tablegradInput tablegradinput zeroMaskStep
    forwardModule backwardModule fwdSeq bwdSeq mergeSeq merge mergeModule isSeq dim
"""
_OF_DEVICE_WRAPPERS = """
    gpuAssignments flattenParams flattenedParams usenccl needsSync typeStr impl device outdevice
"""
_STOCK_FIELDS = frozenset(f"{_OF_MODULES} {_OF_CUDNN} {_OF_CELLS} {_OF_DEVICE_WRAPPERS}".split())


_SCRATCH_OF_ANY_MODULE = re.compile(r"output|grad[A-Z_].*")
_SCRATCH = re.compile(
    r"_.*|grad.*|.*[gG]rad([iI]n|Out)put.*|.*[bB]uffer\d*|.*_slice|.*[iI]ndices|(table)?outputs?|"
    r"f?input|noise|ones|zero[A-Z].*|save_(mean|std)|(in|out)Shape|flattenedParams|(in|out)putGpu"
)
_SCRATCH_OF_CLASSES = {
    "BatchNormalization": ("centered", "normalized", "std"),
    "Normalize": ("norm", "normp", "cross"),
    "SoftSign": ("temp", "tempgrad"),
    "CopyGrad": ("norm",),
    "SoftMin": ("mininput",),
    "Bilinear": ("buff1", "buff2"),
    "CosineDistance": ("w", "w1", "w22", "w32"),
    "PairwiseDistance": ("diff", "outExpand"),
    "CrossMapLRN": ("scale", "paddedRatio", "accumRatio"),
    "TrimZero": ("temp",),
    "CMaxTable": ("mask", "maskByteTensor", "maxIdx", "maxVals"),
    "CMinTable": ("mask", "maskByteTensor", "minIdx", "minVals"),
}
"""By the end of the class's name: elsewhere, such a field may be a weight."""


def is_scratch(holder: LuaNode, key: object) -> bool:
    """Whether a module's field of this name only holds what the last call left behind."""
    name = holder.name if isinstance(holder, LuaInstance) else ""
    if name and not name.startswith(STOCK_PACKAGES):  # its `noise` or `_scale` may be a weight
        return isinstance(key, str) and bool(_SCRATCH_OF_ANY_MODULE.fullmatch(key))
    own = any(key in keys for end, keys in _SCRATCH_OF_CLASSES.items() if name.endswith(end))
    return own or (isinstance(key, str) and bool(_SCRATCH.fullmatch(key)))


def added_fields(module: object) -> dict[Any, Any]:
    """The fields of a recurrent module or a plain container that its class does not make."""
    if not isinstance(module, LuaInstance):
        return {}
    if not (module.name in _CONTAINERS or is_cudnn_rnn(module) or is_cpu_cell(module)):
        return {}
    return {
        key: value
        for key, value in module.fields.items()
        if key not in _STOCK_FIELDS and not (isinstance(value, LuaNode) and is_scratch(module, key))
    }


def extra_parts(cell: LuaInstance) -> list[str]:
    """Trained tensors and layers that the class whose fields it has would not use."""

    def plain(key: object) -> str:
        return str(key).lower().replace("_", "")

    keys = set(map(plain, cell.fields))
    parts = []
    for key, value in added_fields(cell).items():
        has_gradient = cell.view(key) and f"grad{plain(key)}" in keys
        if has_gradient or (is_module(value) and not has_stock_class(cell)):
            parts.append(key)
    if is_cudnn_rnn(cell):
        parts += [key for key in ("modules", "module", "bias") if cell.get(key)]
    return sorted(map(key_text, parts))
