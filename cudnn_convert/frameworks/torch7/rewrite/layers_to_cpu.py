"""The nn modules that compute what cudnn's other layers do. A `Refused` says why there is none."""

from __future__ import annotations

from dataclasses import replace

from cudnn_convert.containers.limits import MAX_DEPTH
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, TensorView
from cudnn_convert.frameworks.torch7.read import layers
from cudnn_convert.frameworks.torch7.read.classes import BATCH_BRNNS, has_own_code
from cudnn_convert.frameworks.torch7.read.cudnn_differences import (
    altered_setting,
    depends_on_size,
    is_undefined_at,
)
from cudnn_convert.frameworks.torch7.read.data_flow import ModuleFlow
from cudnn_convert.frameworks.torch7.read.layers import kind_of, paddings
from cudnn_convert.frameworks.torch7.read.torch7_file import Torch7File
from cudnn_convert.frameworks.torch7.rewrite.change_class import (
    factory_for,
    recast,
    recast_batch_norm,
    window_fields,
)
from cudnn_convert.frameworks.torch7.write.factory import longs
from cudnn_convert.graph.layers import ConvTranspose

_KEEPING_SHAPE = ("ReLU", "ClippedReLU", "Tanh", "Sigmoid", "Dropout", "Identity", "MulConstant")
_GIVING_ROWS = ("Linear", "LinearNoBias", "BatchNormalization")


def on_cpu(module: LuaInstance, document: Torch7File) -> LuaInstance:
    kind = kind_of(module)
    if has_own_code(module):
        raise Refused("carries Lua code of its own")
    if cause := altered_setting(module):
        raise Refused(cause)
    if kind == "TemporalConvolution":
        return _temporal_convolution(module)
    if kind in layers.CONVOLUTIONS and kind != "SpatialConvolutionMM":  # only nn has that one
        return _convolution(module)
    if kind in layers.BATCH_NORMS:
        return recast_batch_norm(module, f"nn.{kind}")
    if kind in layers.POOLINGS:
        return _pooling(module)
    if kind == "ReLU":
        return recast(module, "nn.ReLU", threshold=0, val=0, inplace=module.flag("inplace"))
    if kind == "ClippedReLU":
        return recast(module, "nn.HardTanh", min_val=0, max_val=module.number("ceiling"))
    if kind == "SpatialCrossMapLRN":
        return _response_norm(module)
    if module.name in BATCH_BRNNS:
        return _batch_brnn(module)
    plain = recast(module, f"nn.{kind}", inplace=None)
    if kind in ("Tanh", "Sigmoid"):
        _check_input_is_not_reused(module, document)
    elif kind in ("SoftMax", "LogSoftMax"):
        return plain if _gets_rows(module, document.flow) else _over_whole_sample(plain)
    elif kind not in ("SpatialSoftMax", "SpatialLogSoftMax"):
        raise Refused("has no counterpart in nn")
    return plain


def _temporal_convolution(module: LuaInstance) -> LuaInstance:
    found, make = layers.convolution_of(module), factory_for(module)
    spatial = dict.fromkeys(("kH", "dH", "padW", "padH", "nInputPlane", "nOutputPlane"))
    outputs, _, width = found.weight.shape
    fields = {"kW": width, "dW": found.strides[0], "outputFrameSize": outputs, **spatial}
    if found.bias is None:  # nn's class always has one
        fields |= make.parameters(bias=Tensor.full((outputs,), 0.0, found.weight.dtype))
    convolution = recast(module, "nn.TemporalConvolution", **fields)
    return make.chain(*make.padding(1, module.integer("padH", 0, 0), 2), convolution)


def _convolution(module: LuaInstance) -> LuaInstance:
    found, make = layers.convolution_of(module), factory_for(module)
    name, fields = f"nn.{kind_of(module)}", window_fields(module)
    scratch = ("finput", "fgradInput", "ones") if isinstance(found, ConvTranspose) else ()
    if found.groups == 1:
        return recast(module, name, *scratch, **fields)
    inputs, outputs = (
        module.integer(f"n{side}Plane") // found.groups for side in ("Input", "Output")
    )
    branches = []
    for group in range(found.groups):
        parts = {
            key: _part(module, view, group, found.groups)
            for key in ("weight", "bias", "gradWeight", "gradBias")
            if (view := module.view(key))
        }
        planes = {"nInputPlane": inputs, "nOutputPlane": outputs}
        convolution = recast(module, name, *scratch, **fields, **parts, **planes)
        branches.append(make.sequential(make.narrow(-3, group * inputs, inputs), convolution))
    return make.sequential(make.concat_table(*branches), make.join(1, 3))


def _part(module: LuaInstance, view: TensorView, group: int, groups: int) -> TensorView:
    """One group's rows, on the same storage."""
    rows, rest = divmod(view.size[0], groups)
    if rest:
        raise module.damaged(f"a tensor of shape {view.size} makes no {groups} groups")
    offset = view.offset + group * rows * view.stride[0]
    return replace(view, size=(rows, *view.size[1:]), offset=offset)


def _pooling(module: LuaInstance) -> LuaInstance:
    sizes = module.sizes("iSize")[2:]  # of its last input; zeros if it has not run
    if all(sizes) and is_undefined_at(module, sizes):
        raise Refused(f"has a last window that overhangs its input of size {sizes}")
    plain = _plain_pooling(module)
    if not depends_on_size(module):
        return plain
    # Zeros in the size of cudnn's output are added, which fails where nn's is smaller.
    make, fields = factory_for(module), dict.fromkeys(window_fields(module), 0)
    name = f"nn.{kind_of(module).replace('Average', 'Max')}"
    sizer = recast(module, name, **fields | {"padding": None, "ceil_mode": True})
    zeros = make.sequential(*_zero_padding(module), sizer, make.zeros())
    return make.merge("nn.CAddTable", plain, zeros)


def _plain_pooling(module: LuaInstance) -> LuaInstance:
    name, fields = f"nn.{kind_of(module)}", window_fields(module)
    if "Max" in name:
        return recast(module, name, **fields)
    if "Volumetric" in name:  # nn's class has neither padding nor ceil mode
        pooling = recast(module, name, **dict.fromkeys(fields))
        return factory_for(module).chain(*_zero_padding(module), pooling)
    # cudnn counts the padding, whatever its field says.
    fields |= {"ceil_mode": False, "divide": True, "count_include_pad": True}
    return recast(module, name, **fields)


def _zero_padding(module: LuaInstance) -> list[LuaInstance]:
    make, pads = factory_for(module), paddings(module)
    return [
        end for axis, pad in enumerate(pads, 2) for end in make.padding(axis, pad, len(pads) + 1)
    ]


def _check_input_is_not_reused(module: LuaInstance, document: Torch7File) -> None:
    """nn.Tanh and nn.Sigmoid cannot work in place, which matters if the input is read again."""
    if module.flag("inplace") and document.is_visible(module):
        reused = document.flow.is_input_reused(module)
        if reused is None:
            found_in = "another layer that reads the tensor which this one changes in place"
            about = document.about(module)
            reused = about.ask("input_reused", (False, True), found_in, has_default=False)
        if reused:
            raise Refused("changes in place what another layer reads, which nn's class cannot")


def _over_whole_sample(softmax: LuaInstance) -> LuaInstance:
    """cudnn normalises a whole sample and nn only its channels, so the sample becomes one row."""
    make = factory_for(softmax)
    # One or three axes are a lone sample. An nn.Squeeze that takes its input for a batch leaves
    # the first axis alone, so each pair adds a batch axis at exactly that rank.
    # nn.Unsqueeze would not do in place of nn.Replicate: it keeps the rank of its first input.
    batching = [
        layer
        for rank in (3, 1)
        for layer in (
            make.module("nn.Replicate", nfeatures=1, dim=1),
            make.module("nn.Squeeze", dim=1, numInputDims=rank),
        )
    ]
    sizes = {"size": longs(-1), "batchsize": longs(1, -1), "nelement": -1}
    rows = make.module("nn.Reshape", batchMode=True, **sizes)
    # A sum has the shape of its first term.
    return make.merge("nn.CAddTable", make.zeros(), make.sequential(*batching, rows, softmax))


def _gets_rows(module: LuaInstance, flow: ModuleFlow) -> bool:
    """Whether the layers before it can give nothing but a vector or a matrix."""
    for _ in range(MAX_DEPTH):
        feeder = flow.feeder(module)
        if feeder is None or has_own_code(feeder) or flow.object_map.uses[module] > 1:
            return False
        kind = kind_of(feeder)
        if kind not in _KEEPING_SHAPE:
            is_flat = kind in ("View", "Reshape") and len(feeder.sizes("size")) == 1
            return is_flat or kind in _GIVING_ROWS
        module = feeder
    return False


def _response_norm(module: LuaInstance) -> LuaInstance:
    if module.integer("size") % 2 == 0:
        raise Refused("has a window of even size, which nn cannot centre")
    return recast(module, "nn.SpatialCrossMapLRN", k=module.number("K", module.get("k")), K=None)


def _batch_brnn(module: LuaInstance) -> LuaInstance:
    """Its class resizes two views at each call to fold time into the batch, as nn.Bottle does."""
    modules, make = module.children(), factory_for(module)
    if modules[:1] != [module.get("view_in")] or module.get("view_out") not in modules[1:]:
        raise Refused("is not built as in deepspeech.torch")
    end = modules.index(module.get("view_out"))
    return make.sequential(make.bottle(make.sequential(*modules[1:end]), 2), *modules[end + 1 :])
