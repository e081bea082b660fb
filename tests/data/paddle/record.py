"""Writes the cases in this folder. Run it with PaddlePaddle 3.3 and safetensors."""

import json
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

HERE = Path(__file__).parent
RANDOM = np.random.RandomState(0)
VERSION = f"PaddlePaddle {paddle.__version__}, CPU"


def noise(*shape):
    return RANDOM.uniform(-0.6, 0.6, shape).astype(np.float32)


def model_of(**layers):
    model = nn.LayerDict(layers)
    for name, parameter in model.named_parameters():
        if "_variance" in name:
            parameter.set_value(1 + noise(*parameter.shape))
        elif not parameter.stop_gradient or "_mean" in name:
            parameter.set_value(noise(*parameter.shape))
    model.eval()
    return model


def run(layer, x):
    layer = nn.RNN(layer) if isinstance(layer, nn.RNNCellBase) else layer
    return layer(paddle.to_tensor(x.transpose(1, 0, 2)))[0].numpy().transpose(1, 0, 2)


def record(name, model, stacks, entry="model.pdparams", saved=None, probes=(), unstated=None):
    folder = HERE / name
    folder.mkdir(parents=True, exist_ok=True)
    options = {"safetensors": True} if entry.endswith(".safetensors") else {}
    paddle.save(saved or model.state_dict(), str(folder / entry), **options)
    probes, described = dict(probes), []
    for key, (cell, inputs, hidden, depth, bidirectional, *more) in stacks.items():
        probes[f"{key}.x"] = x = noise(6, 3, inputs)
        probes[f"{key}.y"] = run(model[key], x)
        sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": depth}
        stack = {"name": key, "probe": key, "cell": cell, "layout": "gemm"}
        described.append(stack | sizes | {"bidirectional": bidirectional} | dict(*more))
    np.savez(folder / "probes.npz", **probes)
    case = {"entry": entry, "written_by": VERSION, "truth": VERSION, "stacks": described}
    case |= {"unstated": unstated or {}, "refuse": None}
    (folder / "case.json").write_text(json.dumps(case, indent=1) + "\n")


def whole_layers():
    model = model_of(
        bigru=nn.GRU(3, 4, 2, "bidirect"),
        lstm=nn.LSTM(7, 3, 2),
        projected=nn.LSTM(4, 5, 2, "bidirect", proj_size=2),
        relu=nn.SimpleRNN(6, 4, 2, activation="relu"),
        tanh=nn.SimpleRNN(2, 5, 1, "bidirect"),
    )
    stacks = {
        "bigru": ("gru", 3, 4, 2, True),
        "lstm": ("lstm", 7, 3, 2, False),
        "projected": ("lstm", 4, 5, 2, True, {"proj_size": 2}),
        "relu": ("rnn_relu", 6, 4, 2, False),
        "tanh": ("rnn_tanh", 2, 5, 1, True),
    }
    unstated = {"relu": {"cell": "rnn_relu"}, "tanh": {"cell": "rnn_tanh"}}
    record("stacks", model, stacks, unstated=unstated)


def wrappers():
    model = model_of(
        back=nn.RNN(nn.GRUCell(3, 4), is_reverse=True),
        both=nn.BiRNN(nn.LSTMCell(5, 2), nn.LSTMCell(5, 2)),
        step=nn.LSTMCell(6, 3, bias_hh_attr=False),
        out=nn.Linear(3, 2),
    )
    stacks = {
        "back": ("gru", 3, 4, 1, False, {"go_backwards": True}),
        "both": ("lstm", 5, 2, 1, True),
        "step": ("lstm", 6, 3, 1, False),
    }
    record("cells", model, stacks, "model.safetensors", unstated={"back": {"go_backwards": True}})


def ordinary_layers():
    model = model_of(
        embedding=nn.Embedding(9, 4),
        conv=nn.Conv1D(4, 5, 3, padding=1),
        norm=nn.BatchNorm1D(5),
        act=nn.PReLU(5),
        rnn=nn.LSTM(5, 3, 1, "bidirect"),
        layer_norm=nn.LayerNorm(6),
        mix=nn.Linear(6, 6, bias_attr=False),
        out=nn.Linear(6, 6),
    )
    ids = RANDOM.randint(0, 9, (2, 7))
    x = model["embedding"](paddle.to_tensor(ids)).transpose([0, 2, 1])
    x = model["act"](model["norm"](model["conv"](x))).transpose([0, 2, 1])
    y = model["out"](model["mix"](model["layer_norm"](model["rnn"](x)[0])))
    stacks, probes = {"rnn": ("lstm", 5, 3, 1, True)}, {"model.x": ids, "model.y": y.numpy()}
    record("tagger", model, stacks, probes=probes)
    record("layers/safetensors", model, stacks, "model.safetensors", probes=probes)


def training_checkpoint():
    model = model_of(rnn=nn.GRU(2, 3))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model.train()
    model["rnn"](paddle.to_tensor(noise(2, 4, 2)))[0].sum().backward()
    optimizer.step()
    model.eval()
    saved = {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    record("training", model, {"rnn": ("gru", 2, 3, 1, False)}, "epoch_3.pdz", saved)


def single_files():
    class PeepingCell(nn.LSTMCell):
        pass

    paddle.save(model_of(own=PeepingCell(2, 3)).state_dict(), str(HERE / "layers/own.pdparams"))
    state = model_of(rnn=nn.GRU(2, 3, 2, bias_ih_attr=False)).state_dict()
    paddle.save(state, str(HERE / "layers/one_bias.pdparams"), protocol=2)
    state = {key: value.astype("bfloat16") for key, value in state.items()}
    paddle.save(state, str(HERE / "layers/bfloat16.pdparams"))


def like_pytorchs():
    model = model_of(cell=nn.GRUCell(3, 4), out=nn.Linear(4, 4))
    paddle.save(model.state_dict(), str(HERE / "layers/square.safetensors"), safetensors=True)
    x = noise(2, 4)
    np.savez(HERE / "layers/square.npz", x=x, y=model["out"](paddle.to_tensor(x)).numpy())


for write in (whole_layers, wrappers, ordinary_layers, training_checkpoint, single_files):
    write()
like_pytorchs()
