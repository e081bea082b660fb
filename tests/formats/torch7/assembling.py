"""Torch7 files made from torch.nn's modules, and ways to look at and run the results."""

import numpy as np
import onnxruntime
import torch

import cudnn_convert
from cudnn_convert.formats.torch7.decode import decode
from cudnn_convert.formats.torch7.encode import encode
from cudnn_convert.formats.torch7.modules import Factory, longs
from cudnn_convert.formats.torch7.objects import Encoding, Table
from cudnn_convert.formats.torch7.survey import Survey
from cudnn_convert.tensor import Tensor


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


def linear(layer):
    return module("Linear", weight=layer.weight, bias=layer.bias)


def batch_norm(name, layer):
    for parameter in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        parameter.data.uniform_(0.5, 1.5)
    state = {key: value for key, value in layer.eval().state_dict().items() if value.ndim}
    made = module(name, eps=layer.eps, **state)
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
    return {**fields, **planes, "groups": layer.groups, "weight": layer.weight, "bias": layer.bias}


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
        module("View", size=(-1, 2, size), numInputDims=2),
        module("Sum", dimension=3),
        rnn=inner,
        **views,
    )


def save(root, path, encoding=None):
    with path.open("wb") as file:
        encode(lua(root), file, encoding or Encoding())
    return path


def load(path):
    return decode(memoryview(path.read_bytes()), str(path))[0]


def instances(path, name=None):
    return [found for found in Survey(load(path)).instances if name in (None, found.name)]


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
