"""The nn modules that compute what cudnn's other layers do. A `Refused` says why there is none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from cudnn_convert.containers.limits import MAX_DEPTH
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused
from cudnn_convert.frameworks.torch7.file.objects import LuaInstance, TensorView
from cudnn_convert.frameworks.torch7.read import layers
from cudnn_convert.frameworks.torch7.read.document import Torch7File
from cudnn_convert.frameworks.torch7.read.flow import ModuleFlow
from cudnn_convert.frameworks.torch7.read.layers import kind_of
from cudnn_convert.frameworks.torch7.read.wiring import has_own_code
from cudnn_convert.frameworks.torch7.rewrite import cudnn_pooling
from cudnn_convert.frameworks.torch7.rewrite.replacement import (
    factory_for,
    recast,
    recast_batch_norm,
    window_fields,
)
from cudnn_convert.frameworks.torch7.write.modules import longs
from cudnn_convert.graph.layers import ConvTranspose

_KEEPING_SHAPE = ("ReLU", "ClippedReLU", "Tanh", "Sigmoid", "Dropout", "Identity", "MulConstant")
_MODES = {
    "ReLU": "CUDNN_ACTIVATION_RELU",
    "ClippedReLU": "CUDNN_ACTIVATION_CLIPPED_RELU",
    "Tanh": "CUDNN_ACTIVATION_TANH",
    "Sigmoid": "CUDNN_ACTIVATION_SIGMOID",
    "SpatialSoftMax": "CUDNN_SOFTMAX_MODE_CHANNEL",
    "SpatialLogSoftMax": "CUDNN_SOFTMAX_MODE_CHANNEL",
}
_GIVING_ROWS = ("Linear", "LinearNoBias", "BatchNormalization")


def _nn_name(module: LuaInstance) -> str:
    return f"nn.{kind_of(module)}"


def _temporal_convolution(module: LuaInstance, __: Torch7File) -> LuaInstance:
    found, make = layers.convolution_of(module), factory_for(module)
    spatial = dict.fromkeys(("kH", "dH", "padW", "padH", "nInputPlane", "nOutputPlane"))
    outputs, _, width = found.weight.shape
    fields = {"kW": width, "dW": found.strides[0], "outputFrameSize": outputs, **spatial}
    if found.bias is None:  # nn's class always has one
        fields |= make.parameters(bias=Tensor.full((outputs,), 0.0, found.weight.dtype))
    convolution = recast(module, _nn_name(module), **fields)
    return make.chain(*make.padding(1, module.integer("padH", 0, 0), 2), convolution)


def _convolution(module: LuaInstance, _: Torch7File) -> LuaInstance:
    found, make = layers.convolution_of(module), factory_for(module)
    fields = window_fields(module)
    scratch = ("finput", "fgradInput", "ones") if isinstance(found, ConvTranspose) else ()
    if found.groups == 1:
        return recast(module, _nn_name(module), *scratch, **fields)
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
        convolution = recast(module, _nn_name(module), *scratch, **fields, **parts, **planes)
        branches.append(make.sequential(make.narrow(-3, group * inputs, inputs), convolution))
    return make.sequential(make.each(*branches), make.join(1, 3))


def _part(module: LuaInstance, view: TensorView, group: int, groups: int) -> TensorView:
    """One group's rows, on the same storage."""
    rows, rest = divmod(view.size[0], groups)
    if rest:
        raise module.damaged(f"a tensor of shape {view.size} makes no {groups} groups")
    offset = view.offset + group * rows * view.stride[0]
    return replace(view, size=(rows, *view.size[1:]), offset=offset)


def _batch_norm(module: LuaInstance, _: Torch7File) -> LuaInstance:
    return recast_batch_norm(module, _nn_name(module))


def check_settings(module: LuaInstance) -> None:
    """Refuses a cudnn layer that does not compute what its class's name says."""
    kind = kind_of(module)
    if kind in _MODES and module.get("mode") not in (None, _MODES[kind]):
        raise Refused(f"has a mode other than {_MODES[kind]}")
    takes_logarithm = module.get("algorithm") == "CUDNN_SOFTMAX_LOG"
    if kind.endswith("SoftMax") and kind != "LogSoftMax" and takes_logarithm != ("Log" in kind):
        raise Refused("has the algorithm of another class")


def _relu(module: LuaInstance, _: Torch7File) -> LuaInstance:
    return recast(module, "nn.ReLU", threshold=0, val=0, inplace=module.flag("inplace"))


def _clipped_relu(module: LuaInstance, _: Torch7File) -> LuaInstance:
    return recast(module, "nn.HardTanh", min_val=0, max_val=module.number("ceiling"))


def _same(module: LuaInstance, _: Torch7File) -> LuaInstance:
    return recast(module, _nn_name(module), inplace=None)


def _squashing(module: LuaInstance, document: Torch7File) -> LuaInstance:
    """nn.Tanh and nn.Sigmoid cannot work in place, which matters if the input is read again."""
    if module.flag("inplace") and document.is_visible(module):
        reused = document.flow.is_input_reused(module)
        if reused is None:
            found_in = "another layer that reads the tensor which this one changes in place"
            about = document.about(module)
            reused = about.ask("input_reused", (False, True), found_in, has_default=False)
        if reused:
            raise Refused("changes in place what another layer reads, which nn's class cannot")
    return _same(module, document)


def _softmax(module: LuaInstance, document: Torch7File) -> LuaInstance:
    """cudnn normalises a whole sample and nn only its channels, so the sample becomes one row."""
    plain, make = _same(module, document), factory_for(module)
    if _gets_rows(module, document.flow):
        return plain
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
    return make.merge("nn.CAddTable", make.zeros(), make.sequential(*batching, rows, plain))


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


def _response_norm(module: LuaInstance, _: Torch7File) -> LuaInstance:
    if module.integer("size") % 2 == 0:
        raise Refused("has a window of even size, which nn cannot centre")
    return recast(module, _nn_name(module), k=module.number("K", module.get("k")), K=None)


def _batch_brnn(module: LuaInstance, _: Torch7File) -> LuaInstance:
    """Its class resizes two views at each call to fold time into the batch, as nn.Bottle does."""
    modules, make = module.children(), factory_for(module)
    if modules[:1] != [module.get("view_in")] or module.get("view_out") not in modules[1:]:
        raise Refused("is not built as in deepspeech.torch")
    end = modules.index(module.get("view_out"))
    return make.sequential(make.bottle(make.sequential(*modules[1:end]), 2), *modules[end + 1 :])


BATCH_BRNNS = ("BatchBRNN", "BatchBRNNReLU")
REPLACEMENTS: dict[str, Callable[[LuaInstance, Torch7File], LuaInstance]] = {
    **dict.fromkeys(set(layers.CONVOLUTIONS) - {"SpatialConvolutionMM"}, _convolution),
    "TemporalConvolution": _temporal_convolution,
    **dict.fromkeys(layers.BATCH_NORMS, _batch_norm),
    **dict.fromkeys(layers.POOLINGS, lambda module, _: cudnn_pooling.on_cpu(module)),
    "ReLU": _relu,
    "ClippedReLU": _clipped_relu,
    **dict.fromkeys(("Tanh", "Sigmoid"), _squashing),
    **dict.fromkeys(("SpatialSoftMax", "SpatialLogSoftMax"), _same),
    **dict.fromkeys(("SoftMax", "LogSoftMax"), _softmax),
    "SpatialCrossMapLRN": _response_norm,
    **dict.fromkeys(BATCH_BRNNS, _batch_brnn),
}
"""By the class without its package."""
