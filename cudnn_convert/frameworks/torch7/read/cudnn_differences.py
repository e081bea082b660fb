"""Where a cudnn layer does not compute what nn's layer of the same name does.

That is so if its mode was changed, and for pooling in ceil mode at some sizes of input.
"""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.layers import kind_of, paddings, per_axis

_MODES = {
    "ReLU": "CUDNN_ACTIVATION_RELU",
    "ClippedReLU": "CUDNN_ACTIVATION_CLIPPED_RELU",
    "Tanh": "CUDNN_ACTIVATION_TANH",
    "Sigmoid": "CUDNN_ACTIVATION_SIGMOID",
    "SpatialSoftMax": "CUDNN_SOFTMAX_MODE_CHANNEL",
    "SpatialLogSoftMax": "CUDNN_SOFTMAX_MODE_CHANNEL",
}


def altered_setting(module: LuaInstance) -> str | None:
    """Why a cudnn layer does not compute what its class's name says, if it does not."""
    kind = kind_of(module)
    if kind in _MODES and module.get("mode") not in (None, _MODES[kind]):
        return f"has a mode other than {_MODES[kind]}"
    takes_logarithm = module.get("algorithm") == "CUDNN_SOFTMAX_LOG"
    if kind.endswith("SoftMax") and kind != "LogSoftMax" and takes_logarithm != ("Log" in kind):
        return "has the algorithm of another class"
    return None


def may_overhang(pooling: LuaInstance) -> bool:
    """Whether the last window can reach past the padding."""
    return pooling.flag("ceil_mode") and max(per_axis(pooling, "d")) > 1


def may_start_in_padding(pooling: LuaInstance) -> bool:
    """nn leaves such a last window out, and cudnn keeps it."""
    pads = paddings(pooling)
    axes = zip(per_axis(pooling, "k"), per_axis(pooling, "d"), pads, strict=True)
    return may_overhang(pooling) and any(pads) and any(d + pad > k for k, d, pad in axes)


def depends_on_size(module: LuaInstance) -> bool:
    """Whether some size of input gives a last window for which cuDNN documents no result."""
    return may_overhang(module) if "Average" in module.name else may_start_in_padding(module)


def is_undefined_at(module: LuaInstance, sizes: Sequence[int | None]) -> bool:
    """For an input whose last axes have these sizes. None is a free axis, so any size."""
    if not depends_on_size(module):
        return False
    geometry = per_axis(module, "k"), per_axis(module, "d"), paddings(module)
    for size, k, d, pad in zip(sizes[-len(geometry[0]) :], *geometry, strict=False):
        for length in [size] if size else range(k, k + min(d, 1000)):
            steps, overhang = divmod(length + 2 * pad - k, d)
            if overhang and ("Average" in module.name or (steps + 1) * d >= length + pad):
                return True
    return False
