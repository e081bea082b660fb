"""What users have added to the modules that a rewrite replaces as a whole.

A Lua object takes any field, so labels and settings are often stored on the model itself.
"""

from __future__ import annotations

from typing import Any

from cudnn_convert.frameworks.torch7.file.objects import NODES, LuaInstance
from cudnn_convert.frameworks.torch7.read.cpu_cells import is_cpu_cell
from cudnn_convert.frameworks.torch7.read.cudnn_cells import has_stock_class, is_cudnn_rnn
from cudnn_convert.frameworks.torch7.read.paths import ObjectMap, is_module, is_scratch, key_text
from cudnn_convert.frameworks.torch7.read.wiring import DEVICE_WRAPPERS, TRANSPARENT
from cudnn_convert.frameworks.torch7.rewrite.edits import Edits
from cudnn_convert.frameworks.torch7.rewrite.replacement import factory_for

_CONTAINERS = (
    *("nn.Sequential", "nn.Sequencer", "nn.ConcatTable", "nn.Concat"),
    *("cudnn.BatchBRNN", "cudnn.BatchBRNNReLU", *TRANSPARENT, *DEVICE_WRAPPERS),
)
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


def added_fields(module: object) -> dict[Any, Any]:
    """The fields of a recurrent module or a plain container that its class does not make."""
    if not isinstance(module, LuaInstance):
        return {}
    if not (module.name in _CONTAINERS or is_cudnn_rnn(module) or is_cpu_cell(module)):
        return {}
    return {
        key: value
        for key, value in module.fields.items()
        if key not in _STOCK_FIELDS and not (isinstance(value, NODES) and is_scratch(module, key))
    }


def extra_parts(cell: LuaInstance) -> list[str]:
    """Trained tensors and layers that the class whose fields it has would not use."""
    added = added_fields(cell)
    gradients = {str(key).lower().replace("_", "") for key in cell.fields}
    parts = [
        key
        for key, value in added.items()
        if (cell.view(key) and f"grad{str(key).lower().replace('_', '')}" in gradients)
        or (is_module(value) and not has_stock_class(cell))
    ]
    if is_cudnn_rnn(cell):
        parts += [key for key in ("modules", "module", "bias") if cell.get(key)]
    return sorted(map(key_text, parts))


def fields_to_keep(
    module: LuaInstance, object_map: ObjectMap, stack_parts: set[Any]
) -> dict[Any, Any]:
    """The added fields, without further names for the modules inside a stack."""
    return {
        key: value
        for key, value in added_fields(module).items()
        if not (
            is_module(value)
            and value in stack_parts
            and module in stack_parts
            and any(place.node is module for place in object_map.places[value].ancestors())
        )
    }


def keep_added_fields(edits: Edits, object_map: ObjectMap, stack_parts: set[Any]) -> None:
    """Puts them on each replacement, where Lua code will look for them."""
    for old, new in edits.replaced.items():
        if added := fields_to_keep(old, object_map, stack_parts):
            if new in object_map.places:  # a module that was unwrapped has fields of its own
                new = edits.replaced[old] = factory_for(old).sequential(new)
            new.fields.update(added)
