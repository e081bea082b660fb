"""What the two directions of a rewrite have in common."""

from __future__ import annotations

from typing import Any

from cudnn_convert.core.arrays import FLOAT32, is_float
from cudnn_convert.frameworks.torch7.file.objects import NODES, LuaInstance, Table, TensorView
from cudnn_convert.frameworks.torch7.read.layers import axes_of, paddings, per_axis, variance_of
from cudnn_convert.frameworks.torch7.read.paths import is_scratch
from cudnn_convert.frameworks.torch7.write.modules import Factory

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
LOOKUP_TABLES = ("nn.LookupTable", "nn.LookupTableMaskZero")

_SECOND_VERSION = ("BatchNormalization", "VolumetricMaxPooling")
"""Of an earlier version, these would change their fields as they load."""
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
        or not (key in _CUDNN_SETTINGS or (isinstance(value, NODES) and is_scratch(module, key)))
    }
    made = factory_for(module).module(name, *empty).fields
    if "gradInput" not in module.fields:  # how users switch off the first layer's gradient
        del made["gradInput"]
    merged = {**made, **kept, **fields}
    table = Table({key: value for key, value in merged.items() if value is not None})
    return LuaInstance(name, [table], f"V {1 + name.endswith(_SECOND_VERSION)}")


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


def last_input_size(module: LuaInstance) -> tuple[int, ...]:
    """Of a cudnn module, with a batch axis; empty if it has not run."""
    sizes = module.sizes("iSize")
    return tuple(sizes) if all(sizes) else ()


def may_overhang(pooling: LuaInstance) -> bool:
    """Whether the last window can reach past the padding."""
    return pooling.flag("ceil_mode") and max(per_axis(pooling, "d", 1, 1)) > 1


def may_start_in_padding(pooling: LuaInstance) -> bool:
    """nn leaves such a last window out, and cudnn keeps it."""
    pads = paddings(pooling)
    axes = zip(per_axis(pooling, "k", None, 1), per_axis(pooling, "d", 1, 1), pads, strict=True)
    return may_overhang(pooling) and any(pads) and any(d + pad > k for k, d, pad in axes)
