"""cudnn's pooling as nn's. In ceil mode, the two agree only for some sizes of input."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance
from cudnn_convert.frameworks.torch7.read.layers import kind_of, paddings, per_axis
from cudnn_convert.frameworks.torch7.rewrite.replacement import (
    factory_for,
    last_input_size,
    may_overhang,
    may_start_in_padding,
    recast,
    window_fields,
)


def depends_on_size(module: LuaInstance) -> bool:
    """Whether some size of input gives a last window for which cuDNN documents no result."""
    return may_overhang(module) if "Average" in module.name else may_start_in_padding(module)


def is_undefined_at(module: LuaInstance, sizes: Sequence[int | None]) -> bool:
    """For an input whose last axes have these sizes. None is a free axis, so any size."""
    if not depends_on_size(module):
        return False
    geometry = per_axis(module, "k", None, 1), per_axis(module, "d", None, 1), paddings(module)
    for size, k, d, pad in zip(sizes[-len(geometry[0]) :], *geometry, strict=False):
        for length in [size] if size else range(k, k + min(d, 1000)):
            steps, overhang = divmod(length + 2 * pad - k, d)
            if overhang and ("Average" in module.name or (steps + 1) * d >= length + pad):
                return True
    return False


def on_cpu(module: LuaInstance) -> LuaInstance:
    if is_undefined_at(module, sizes := last_input_size(module)[2:]):
        raise Refused(f"has a last window that overhangs its input of size {list(sizes)}")
    plain = _plain(module)
    if not depends_on_size(module):
        return plain
    # Zeros in the size of cudnn's output are added, which fails where nn's is smaller.
    make, fields = factory_for(module), dict.fromkeys(window_fields(module), 0)
    name = f"nn.{kind_of(module).replace('Average', 'Max')}"
    sizer = recast(module, name, **fields | {"padding": None, "ceil_mode": True})
    return make.merge("nn.CAddTable", plain, make.sequential(*_padded(module), sizer, make.zeros()))


def _plain(module: LuaInstance) -> LuaInstance:
    name, fields = f"nn.{kind_of(module)}", window_fields(module)
    if "Max" in name:
        return recast(module, name, **fields)
    if "Volumetric" in name:  # nn's class has neither padding nor ceil mode
        pooling = recast(module, name, **dict.fromkeys(fields))
        return factory_for(module).chain(*_padded(module), pooling)
    # cudnn counts the padding, whatever its field says.
    fields |= {"ceil_mode": False, "divide": True, "count_include_pad": True}
    return recast(module, name, **fields)


def _padded(module: LuaInstance) -> list[LuaInstance]:
    make, pads = factory_for(module), paddings(module)
    return [
        end for axis, pad in enumerate(pads, 2) for end in make.padding(axis, pad, len(pads) + 1)
    ]
