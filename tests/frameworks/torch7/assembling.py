"""Torch7 files made from torch.nn's modules, and ways to look at and run the results."""

import numpy as np
import onnxruntime
import torch
from torch import nn

import cudnn_convert
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.frameworks.torch7.file.decode import decode
from cudnn_convert.frameworks.torch7.file.encode import encode
from cudnn_convert.frameworks.torch7.file.objects import Encoding, LuaInstance, Table
from cudnn_convert.frameworks.torch7.read.object_map import ObjectMap
from cudnn_convert.frameworks.torch7.write.factory import Factory, longs


def lua(value, on_gpu=False):
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray):
        return Factory(value.dtype, on_gpu).view(Tensor.of(value))
    if isinstance(value, tuple):
        return longs(*value)
    if isinstance(value, list):
        return Table.of(lua(entry, on_gpu) for entry in value)
    if type(value) is dict:
        return Table({key: lua(entry, on_gpu) for key, entry in value.items()})
    return value


def module(name, /, *children, **fields):
    """A name without a package is nn's. Tuples become LongStorages, and lists tables."""
    on_gpu = name.startswith("cudnn.")
    fields = {key: lua(value, on_gpu) for key, value in fields.items()}
    make = Factory(np.dtype(np.float32), on_gpu)
    modules = Table.of(children) if children else None
    return make.module(name if "." in name else f"nn.{name}", modules=modules, **fields)


def chain(*children):
    return module("Sequential", *children)


def graph(*nodes):
    """Each node is its data and the numbers of those that feed it; 0 is the input."""
    datas = [Table()]
    for data, *sources in nodes:
        datas.append(Table(data, mapindex=Table.of(datas[source] for source in sources)))
    made = [LuaInstance("nngraph.Node", [Table(data=data)]) for data in datas]
    layers = (data["module"] for data in datas if "module" in data)
    return module("gModule", *layers, forwardnodes=made, innode=made[0], outnode=made[-1])


def parameters(layer):
    """With room for their gradients."""
    own = dict(layer.named_parameters())
    return own | {f"grad{key.title()}": torch.zeros_like(value) for key, value in own.items()}


def linear(layer):
    return module("Linear", **parameters(layer))


def batch_norm(name, layer):
    for parameter in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        parameter.data.uniform_(0.5, 1.5)
    state = {key: value for key, value in layer.eval().state_dict().items() if value.ndim}
    made = module(name, eps=layer.eps, momentum=layer.momentum, **state | parameters(layer))
    made.version = "V 2"
    return made


def window(layer, axes="HW"):
    """The fields of a convolution or pooling."""
    settings = {"k": "kernel_size", "d": "stride", "pad": "padding", "adj": "output_padding"}
    fields = {
        prefix + axis: int(size)
        for prefix, attribute in {**settings, "dilation": "dilation"}.items()
        if hasattr(layer, attribute)
        for axis, size in zip(
            axes, np.broadcast_to(getattr(layer, attribute), len(axes)), strict=True
        )
    }
    if not hasattr(layer, "weight"):
        return {**fields, "ceil_mode": layer.ceil_mode}
    planes = {"nInputPlane": layer.in_channels, "nOutputPlane": layer.out_channels}
    return {**fields, **planes, "groups": layer.groups, **parameters(layer)}


WINDOWS = {
    "SpatialDilatedConvolution": lambda: nn.Conv2d(4, 6, (2, 3), (1, 2), (0, 1), (2, 3), 2),
    "SpatialFullConvolution": lambda: nn.ConvTranspose2d(4, 6, (2, 3), (3, 2), 1, (2, 1), 2),
    "VolumetricConvolution": lambda: nn.Conv3d(4, 3, (2, 1, 3), (1, 2, 1), (1, 0, 2)),
    "VolumetricFullConvolution": lambda: nn.ConvTranspose3d(4, 3, (2, 1, 3), (1, 2, 2)),
    "VolumetricMaxPooling": lambda: nn.MaxPool3d((3, 2, 3), 2, (1, 0, 1), ceil_mode=True),
    "VolumetricAveragePooling": lambda: nn.AvgPool3d((2, 3, 3), (2, 1, 2), (1, 0, 1)),
}
IN_CEIL_MODE = {
    "SpatialMaxPooling in ceil mode": lambda: nn.MaxPool2d(2, 2, 1, ceil_mode=True),
    "SpatialAveragePooling in ceil mode": lambda: nn.AvgPool2d(4, 2, 1, ceil_mode=True),
    "VolumetricAveragePooling in ceil mode": lambda: nn.AvgPool3d(2, 2, ceil_mode=True),
}
"""Their last window overhangs an input of odd size."""
SOFTMAX_SHAPES = [(5,), (1,), (3, 4), (1, 4), (2, 3, 4), (1, 3, 4), (2, 3, 4, 5), (1, 1, 2, 3)]


def windowed(kind):
    """One of `WINDOWS` or `IN_CEIL_MODE` in torch.nn and in cudnn's class, and an input."""
    layer, axes = (WINDOWS | IN_CEIL_MODE)[kind](), "THW" if "Volumetric" in kind else "HW"
    x = torch.randn(2, 4, *((7, 8, 9) if kind in WINDOWS else (4, 6, 8))[-len(axes) :])
    return layer, module(f"cudnn.{kind.split()[0]}", **window(layer, axes)), x


def log_softmax_of_samples(x):
    """For cudnn.torch, one or three axes are a lone sample, and two or four a batch."""
    return x.reshape(1 if x.ndim % 2 else len(x), -1).log_softmax(1).view_as(x)


def cudnn_rnn(rnn, name="cudnn.RNN", leave_out=(), **fields):
    """All matrices in torch.nn's order, then all biases, is cuDNN's buffer."""
    state = {key: value for key, value in rnn.state_dict().items() if key not in leave_out}
    parts = [v.flatten() for kind in ("weight", "bias") for k, v in state.items() if kind in k]
    settings = {
        "weight": torch.cat(parts),
        "mode": f"CUDNN_{rnn.mode}",
        "bidirectional": "CUDNN_BIDIRECTIONAL" if rnn.bidirectional else "CUDNN_UNIDIRECTIONAL",
        "numDirections": 1 + rnn.bidirectional,
        "inputSize": rnn.input_size,
        "hiddenSize": rnn.hidden_size,
        "numLayers": rnn.num_layers,
        "batchFirst": rnn.batch_first,
        "inputMode": "CUDNN_LINEAR_INPUT",
    }
    return module(name, **settings | fields)


def seq_lstm(lstm, **fields):
    """Gates i, f, o, g in columns, and the input's rows above the state's."""

    def reordered(rows):
        i, f, g, o = rows.chunk(4)
        return torch.cat([i, f, o, g])

    weight = reordered(torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1)).T
    bias = reordered(lstm.bias_ih_l0 + lstm.bias_hh_l0)
    return module("SeqLSTM", weight=weight, bias=bias, **fields)


def recurrence(rnn, function="Tanh"):
    """One step of a plain cell, in the form that the rnn package's manual shows."""
    products = module(
        "ParallelTable",
        module("Linear", weight=rnn.weight_ih_l0, bias=rnn.bias_ih_l0),
        module("Linear", weight=rnn.weight_hh_l0, bias=rnn.bias_hh_l0),
    )
    step = chain(products, module("CAddTable"), module(function))
    return module("Recurrence", step, recurrentModule=step, outputSize=[rnn.hidden_size])


def batch_brnn(dense, norm, rnn, leave_out=()):
    """deepspeech.torch's layer as a call with 10 steps of 4 left it. Makes `rnn` skip its input."""
    size = rnn.hidden_size
    views = {
        "view_in": module("View", size=(40, -1), numInputDims=3),
        "view_out": module("View", size=(10, 4, -1), numInputDims=2),
    }
    inner = cudnn_rnn(rnn, leave_out=leave_out, inputMode="CUDNN_SKIP_INPUT")
    rnn.weight_ih_l0.data, rnn.weight_ih_l0_reverse.data = torch.eye(size), torch.eye(size)
    return module(
        "cudnn.BatchBRNNReLU",
        views["view_in"],
        linear(dense),
        batch_norm("BatchNormalization", norm),
        views["view_out"],
        inner,
        module("cudnn.ClippedReLU", ceiling=2, inplace=True),
        module("View", size=(-1, 2, size), numInputDims=2, numElements=2 * size),
        module("Sum", dimension=3),
        rnn=inner,
        **views,
    )


def backward_first(folder):
    """A file whose bidirectional layer has its backward half first, an input, and its output."""
    behind, ahead, x = nn.LSTM(5, 7), nn.LSTM(5, 7), torch.randn(6, 3, 5)
    first, last = (module("SeqReverseSequence", dim=1) for _ in range(2))
    halves = module("ConcatTable", chain(first, seq_lstm(behind), last), seq_lstm(ahead))
    path = save(chain(halves, module("JoinTable", dimension=3)), folder / "backward_first.t7")
    y = torch.cat([behind(x.flip(0))[0].flip(0), ahead(x)[0]], 2)
    return path, x.numpy(), y.detach().numpy()


def save(root, path, encoding=None):
    with path.open("wb") as file:
        encode(lua(root), file, encoding or Encoding())
    return path


def load(path):
    return decode(memoryview(path.read_bytes()), str(path))[0]


def instances(path, name=None):
    return [found for found in ObjectMap(load(path)).instances if name in (None, found.name)]


def onnx_session(source, folder, **options):
    path = folder / "lowered.onnx"
    cudnn_convert.convert(source, path, force=True, dtype="float32", **options)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def run(session, *inputs):
    ports = zip(session.get_inputs(), inputs, strict=True)
    feeds = {p.name: np.asarray(x, np.int64 if "int" in p.type else np.float32) for p, x in ports}
    outputs = session.run(None, feeds)
    return outputs[0] if len(outputs) == 1 else outputs


def forward(source, folder, *inputs, **options):
    """What a Torch7 file computes, by way of ONNX."""
    return run(onnx_session(source, folder, **options), *inputs)
