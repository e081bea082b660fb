"""Gives a module another class, for a rewrite in either direction."""

from __future__ import annotations

from typing import Any

from cudnn_convert.core.arrays import FLOAT32, is_float
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, LuaNode, Table, TensorView
from cudnn_convert.frameworks.torch7.read.field_roles import is_scratch
from cudnn_convert.frameworks.torch7.read.layers import axes_of, paddings, variance_of
from cudnn_convert.frameworks.torch7.write.factory import Factory

_MASKS = ("zeroMask", "_zeroMask", "_maskbyte", "_maskindices")
INDEX_BUFFERS = {
    "nn.SeqReverseSequence": ("outputIndices", "gradIndices"),
    "nn.ReverseSequence": ("_range",),
    **dict.fromkeys(("nn.CMaxTable", "nn.CMinTable"), ("maskByteTensor",)),
    "nn.OneHot": ("_input", "__input", "_single"),
    **dict.fromkeys(("nn.Max", "nn.Min", "nn.ArgMax", "nn.Normalize"), ("_indices",)),
    **dict.fromkeys(
        ("nn.MaskZero", "nn.TrimZero", "nn.SeqLSTM", "nn.SeqLSTMP", "nn.SeqGRU"), _MASKS
    ),
}
"""Scratch whose type depends on the device. A module makes it again when it is missing."""

_SECOND_VERSION = ("BatchNormalization", "VolumetricMaxPooling")
"""With an earlier version number, these would change their fields as they load."""
_CUDNN_SETTINGS = {
    *("iSize", "oSize", "nElem", "mode", "algorithm", "fmode", "bdmode", "bwmode", "groups"),
    *("fastest_mode", "workspace_limit", "extraBuffer", "extraBufferSizeInBytes", "ceiling"),
    *("input_offset", "output_offset", "weight_offset", "autotunerHash", "pad", "stride"),
}


def factory_for(module: LuaInstance) -> Factory:
    """Makes tensors of the module's own type, which the copy then changes like all others."""
    views = (module.get(key) for key in ("weight", "output"))
    dtypes = (view.element.dtype for view in views if isinstance(view, TensorView))
    return Factory(next(filter(is_float, dtypes), FLOAT32))


def recast(module: LuaInstance, name: str, /, *empty: str, **fields: Any) -> LuaInstance:
    """The module in another class, with its parameters and whatever a user added to it.

    Scratch and cuDNN's own settings go, and so does a field that is given as None.
    """
    kept = {
        key: value
        for key, value in module.fields.items()
        if key in ("gradWeight", "gradBias")
        or not (key in _CUDNN_SETTINGS or (isinstance(value, LuaNode) and is_scratch(module, key)))
    }
    made = factory_for(module).module(name, *empty).fields
    if "gradInput" not in module.fields:  # how users switch off the first layer's gradient
        del made["gradInput"]
    merged = {**made, **kept, **fields}
    table = Table({key: value for key, value in merged.items() if value is not None})
    return LuaInstance(name, [table], "V 2" if name.endswith(_SECOND_VERSION) else "V 1")


def recast_batch_norm(module: LuaInstance, name: str) -> LuaInstance:
    old = module.view("running_std")
    variance = factory_for(module).view(variance_of(module)) if old else module.get("running_var")
    return recast(module, name, running_var=variance, running_std=None)


def window_fields(module: LuaInstance) -> dict[str, Any]:
    """The settings of a convolution or pooling that early releases left out."""
    axes = axes_of(module)
    fields: dict[str, Any] = {"padding": None}
    fields |= {f"pad{axis}": pad for axis, pad in zip(axes, paddings(module), strict=True)}
    if "Full" in module.name:
        fields |= {f"adj{axis}": module.integer(f"adj{axis}", 0) for axis in axes}
    if "Pooling" in module.name:
        fields["ceil_mode"] = module.flag("ceil_mode")
    return fields
