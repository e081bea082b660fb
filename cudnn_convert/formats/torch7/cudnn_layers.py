"""The nn modules that compute what cudnn's other layers do. A `Refused` says why there is none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from cudnn_convert.containers.limits import MAX_DEPTH
from cudnn_convert.errors import Refused
from cudnn_convert.formats.torch7 import layers
from cudnn_convert.formats.torch7.cudnn_cells import is_cudnn_rnn
from cudnn_convert.formats.torch7.flow import Flow
from cudnn_convert.formats.torch7.layers import kind_of, paddings, per_axis
from cudnn_convert.formats.torch7.objects import Instance, View
from cudnn_convert.formats.torch7.replacement import (
    factory_for,
    last_input_size,
    may_overhang,
    may_start_in_padding,
    recast,
    recast_batch_norm,
    window_fields,
)
from cudnn_convert.notes import Note, NoteKind
from cudnn_convert.tensor import Tensor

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


@dataclass(frozen=True)
class Context:
    flow: Flow
    notes: list[Note]

    def note(self, kind: NoteKind, module: Instance, message: str) -> None:
        self.notes.append(Note(kind, self.flow.survey.label(module), message))


def _nn_name(module: Instance) -> str:
    return f"nn.{kind_of(module)}"


def _temporal_convolution(module: Instance, __: Context) -> Instance:
    found, make = layers.convolution_of(module), factory_for(module)
    spatial = dict.fromkeys(("kH", "dH", "padW", "padH", "nInputPlane", "nOutputPlane"))
    outputs, _, width = found.weight.shape
    fields = {"kW": width, "dW": found.stride[0], "outputFrameSize": outputs, **spatial}
    if found.bias is None:  # nn's class always has one
        fields |= make.parameters(bias=Tensor.full((outputs,), 0.0, found.weight.dtype))
    convolution = recast(module, _nn_name(module), **fields)
    return make.chain(*make.padding(1, found.padding[0], 2), convolution)


def _convolution(module: Instance, _: Context) -> Instance:
    found, make = layers.convolution_of(module), factory_for(module)
    fields = window_fields(module)
    scratch = ("finput", "fgradInput", "ones") if found.transposed else ()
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


def _part(module: Instance, view: View, group: int, groups: int) -> View:
    """One group's rows, on the same storage."""
    rows, rest = divmod(view.size[0], groups)
    if rest:
        raise module.damaged(f"a tensor of shape {view.size} makes no {groups} groups")
    offset = view.offset + group * rows * view.stride[0]
    return replace(view, size=(rows, *view.size[1:]), offset=offset)


def _batch_norm(module: Instance, _: Context) -> Instance:
    return recast_batch_norm(module, _nn_name(module))


def check_settings(module: Instance, context: Context) -> None:
    """Refuses a cudnn layer that may not compute what its class's name says."""
    kind = kind_of(module)
    if kind in layers.POOLINGS:
        _check_pooling(module, context)
    if kind in _MODES and module.get("mode") not in (None, _MODES[kind]):
        raise Refused(f"has a mode other than {_MODES[kind]}")
    if kind.startswith("Spatial") and kind.endswith("SoftMax"):
        algorithm = module.get("algorithm")
        if algorithm is None and "Log" in kind:
            message = "assumed to take the logarithm, which cudnn skips without the field algorithm"
            context.note("assumed", module, message)
        elif (algorithm == "CUDNN_SOFTMAX_LOG") != ("Log" in kind):
            raise Refused("has the algorithm of another class")


def _check_pooling(module: Instance, context: Context) -> None:
    """In ceil mode, cudnn and nn agree only for some sizes of input."""
    average = "Average" in module.name
    if not (may_overhang(module) if average else may_start_in_padding(module)):
        return
    geometry = per_axis(module, "k", None, 1), per_axis(module, "d", 1, 1), paddings(module)
    sizes = last_input_size(module)[2:]
    for size, k, d, pad in zip(sizes, *geometry, strict=False):
        steps, overhang = divmod(size + 2 * pad - k, d)
        if overhang and (average or (steps + 1) * d >= size + pad):
            raise Refused(f"has a last window that overhangs its input of size {list(sizes)}")
    case = "overhangs the input" if average else "starts in the padding"
    message = f"exact only for sizes of input at which no window {case} (ceil mode)"
    context.note("caution" if sizes else "assumed", module, message)


def _pooling(module: Instance, _: Context) -> Instance:
    fields = window_fields(module)
    if module.name == "cudnn.VolumetricAveragePooling":
        if may_overhang(module):
            raise Refused("is in ceil mode, which nn's class lacks")
        make, pads = factory_for(module), enumerate(paddings(module), 2)
        zeros = [padding for axis, pad in pads for padding in make.padding(axis, pad, 4)]
        return make.chain(*zeros, recast(module, _nn_name(module), **dict.fromkeys(fields)))
    if "Average" in module.name:  # cudnn counts the padding, whatever its field says
        return recast(module, _nn_name(module), **fields, divide=True, count_include_pad=True)
    return recast(module, _nn_name(module), **fields)


def _relu(module: Instance, _: Context) -> Instance:
    return recast(module, "nn.ReLU", threshold=0, val=0, inplace=module.flag("inplace"))


def _clipped_relu(module: Instance, _: Context) -> Instance:
    return recast(module, "nn.HardTanh", min_val=0, max_val=module.number("ceiling"))


def _same(module: Instance, context: Context) -> Instance:
    if module.flag("inplace"):
        if context.flow.is_forked(module):
            raise Refused("changes in place what another layer reads, which nn's class cannot")
        if context.flow.maker(module) is None:
            message = "assumed that nothing else reads its input: nn's class cannot work in place"
            context.note("assumed", module, message)
    return recast(module, _nn_name(module), inplace=None)


def _softmax(module: Instance, context: Context) -> Instance:
    """Beyond two axes, cudnn normalises a whole sample and nn only its channels."""
    plain, make = _same(module, context), factory_for(module)
    rank, is_stated = _input_rank(module, context.flow)
    if not is_stated:
        axes = f"{rank} axes" if rank > 2 else "1 or 2 axes"
        message = f"assumed that its input has {axes}: the file does not say, and it matters"
        context.note("assumed", module, message)
    if rank <= 2:
        return plain
    whole = make.bottle(plain, 1)
    if rank == 3:
        return whole
    return make.sequential(make.split_steps(), make.map(whole), *make.join_steps())


def _input_rank(module: Instance, flow: Flow) -> tuple[int, bool]:
    """Also whether the file settles it. If not, it is that of a batch from the layer before."""
    if output := module.view("output"):
        return len(output.size), True
    if last_input_size(module)[2:] == (1, 1):
        return 2, True
    for _ in range(MAX_DEPTH):
        feeder = flow.feeder(module)
        if feeder is None:
            break
        kind = kind_of(feeder)
        if kind in _GIVING_ROWS or (kind in ("View", "Reshape") and len(feeder.sizes("size")) == 1):
            return 2, True
        if kind not in _KEEPING_SHAPE:
            is_sequence = kind.startswith(("Temporal", "Bottle", "Seq")) or is_cudnn_rnn(feeder)
            return 4 if kind.startswith("Spatial") else 3 if is_sequence else 2, False
        module = feeder
    outer = flow.survey.owner(module)
    while outer and outer.name == "nn.Sequential":
        outer = flow.survey.owner(outer)
    if outer and outer.name == "nn.Bottle":
        return outer.integer("nInputDim"), True
    return 2, False


def _response_norm(module: Instance, _: Context) -> Instance:
    if module.integer("size") % 2 == 0:
        raise Refused("has a window of even size, which nn cannot centre")
    return recast(module, _nn_name(module), k=module.number("K", module.get("k")), K=None)


def _batch_brnn(module: Instance, _: Context) -> Instance:
    """Its class resizes two views at each call to fold time into the batch, as nn.Bottle does."""
    modules, make = module.children(), factory_for(module)
    if modules[:1] != [module.get("view_in")] or module.get("view_out") not in modules[1:]:
        raise Refused("is not built as in deepspeech.torch")
    end = modules.index(module.get("view_out"))
    return make.sequential(make.bottle(make.sequential(*modules[1:end]), 2), *modules[end + 1 :])


BATCH_BRNNS = ("BatchBRNN", "BatchBRNNReLU")
REPLACEMENTS: dict[str, Callable[[Instance, Context], Instance]] = {
    **dict.fromkeys(set(layers.CONVOLUTIONS) - {"SpatialConvolutionMM"}, _convolution),
    "TemporalConvolution": _temporal_convolution,
    **dict.fromkeys(layers.BATCH_NORMS, _batch_norm),
    **dict.fromkeys(layers.POOLINGS, _pooling),
    "ReLU": _relu,
    "ClippedReLU": _clipped_relu,
    **dict.fromkeys(("Tanh", "Sigmoid", "SpatialSoftMax", "SpatialLogSoftMax"), _same),
    **dict.fromkeys(("SoftMax", "LogSoftMax"), _softmax),
    "SpatialCrossMapLRN": _response_norm,
    **dict.fromkeys(BATCH_BRNNS, _batch_brnn),
}
"""By the class without its package."""
