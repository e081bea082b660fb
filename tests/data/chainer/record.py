"""Writes the cases in this folder. Run it with Chainer 7.8, h5py and NumPy below 1.24."""

import json
import shutil
import tempfile
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import serializers, training

HERE = Path(__file__).parent
RANDOM = np.random.RandomState(0)
VERSION = f"Chainer {chainer.__version__}, CPU"
chainer.global_config.train = False


def noise(*shape):
    return RANDOM.uniform(-0.6, 0.6, shape).astype(np.float32)


def chain(**links):
    model = chainer.Chain()
    for name, link in links.items():
        model.add_link(name, link)
    for _, parameter in sorted(model.namedparams(include_uninit=False)):
        parameter.array[...] = noise(*parameter.shape)
    return model


def run(link, x):
    """Time-major, from a zero state."""
    if isinstance(link, chainer.ChainList):
        ys = link(*[None] * link.n_cells, list(x.transpose(1, 0, 2)))[-1]
        return np.stack([y.array for y in ys], 1)
    if isinstance(link, L.StatelessGRU):
        states = [np.zeros((x.shape[1], link.U.out_size), np.float32)]
        for step in x:
            states.append(link(states[-1], step).array)
        return np.stack(states[1:])
    link.reset_state()
    return np.stack([link(step).array for step in x])


def record(name, model, stacks, save, entry, probes=(), **about):
    folder = HERE / name
    folder.mkdir(parents=True, exist_ok=True)
    save(str(folder / entry), model)
    probes, described = dict(probes), []
    for key, (cell, inputs, hidden, depth, bidirectional) in stacks.items():
        probes[f"{key}.x"] = x = noise(6, 3, inputs)
        probes[f"{key}.y"] = run(model[key], x)
        sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": depth}
        stack = {"name": key, "probe": key, "cell": cell, "layout": "gemm"}
        described.append(stack | sizes | {"bidirectional": bidirectional})
    np.savez(folder / "probes.npz", **probes)
    case = {"entry": entry, "written_by": VERSION, "truth": VERSION, "stacks": described}
    case |= {"unstated": {}, "refuse": None} | about
    (folder / "case.json").write_text(json.dumps(case, indent=1) + "\n")


def n_step():
    links = {
        "bigru": (L.NStepBiGRU, "gru", 3, 4, 2, True),
        "bilstm": (L.NStepBiLSTM, "lstm", 5, 3, 2, True),
        "birelu": (L.NStepBiRNNReLU, "rnn_relu", 2, 5, 1, True),
        "bitanh": (L.NStepBiRNNTanh, "rnn_tanh", 4, 4, 2, True),
        "gru": (L.NStepGRU, "gru", 6, 2, 1, False),
        "lstm": (L.NStepLSTM, "lstm", 7, 3, 2, False),
        "relu": (L.NStepRNNReLU, "rnn_relu", 6, 6, 3, False),
        "tanh": (L.NStepRNNTanh, "rnn_tanh", 8, 4, 2, False),
    }
    model = chain(**{key: kind(n, i, h, 0.0) for key, (kind, _, i, h, n, _) in links.items()})
    stacks = {key: value[1:] for key, value in links.items()}
    unstated = {key: {"cell": s[0]} for key, s in stacks.items() if s[0].startswith("rnn")}
    record("n_step", model, stacks, serializers.save_npz, "model.npz", unstated=unstated)


def square():
    model = chain(deep=L.NStepGRU(2, 3, 3, 0.0), wide=L.NStepBiGRU(1, 4, 4, 0.0))
    stacks = {"deep": ("gru", 3, 3, 2, False), "wide": ("gru", 4, 4, 1, True)}
    unstated = {"deep": {"bidirectional": False}, "wide": {"bidirectional": True}}
    record("square", model, stacks, serializers.save_npz, "model.npz", unstated=unstated)


def ordinary_layers():
    model = chain(
        embed=L.EmbedID(9, 4),
        conv=L.Convolution1D(4, 5, 3, pad=1),
        norm=L.BatchNormalization(5),
        lstm=L.LSTM(5, 3),
        zoneout=L.StatefulZoneoutLSTM(3, 6),
        out=L.Linear(6, 6),
        unused=L.Linear(None, 2, nobias=True),
    )
    model.norm.avg_mean[...], model.norm.avg_var[...] = noise(5), 1 + noise(5)
    ids = RANDOM.randint(0, 9, (2, 7)).astype(np.int32)
    x = model.norm(model.conv(F.swapaxes(model.embed(ids), 1, 2))).array.transpose(2, 0, 1)
    y = model.out(run(model.zoneout, run(model.lstm, x)), n_batch_axes=2).array
    stacks = {"lstm": ("lstm", 5, 3, 1, False), "zoneout": ("lstm", 3, 6, 1, False)}
    probes = {"model.x": ids, "model.y": y}
    record("lstm_npz", model, stacks, serializers.save_npz, "model.npz", probes)
    record("lstm_hdf5", model, stacks, serializers.save_hdf5, "model.h5", probes)


def snapshots():
    for name, save in (("npz", serializers.save_npz), ("hdf5", serializers.save_hdf5)):
        model = chain(rnn=L.NStepRNNTanh(1, 2, 3, 0.0), lstm=L.LSTM(3, 2))

        def loss(x, model=model):
            model.lstm.reset_state()
            return F.sum(model.lstm(model.rnn(None, [x])[1][0]))

        optimizer = chainer.optimizers.MomentumSGD().setup(model)
        batches = chainer.iterators.SerialIterator(noise(4, 2), 2)
        updater = training.StandardUpdater(batches, optimizer, loss_func=loss)
        with tempfile.TemporaryDirectory() as out, chainer.using_config("train", True):
            trainer = training.Trainer(updater, (2, "iteration"), out)
            if name == "npz":  # save_hdf5 cannot hold the log
                trainer.extend(training.extensions.LogReport())
            trainer.extend(training.extensions.snapshot(savefun=save), trigger=(2, "iteration"))
            trainer.run()
            record(
                f"snapshot_{name}",
                model,
                {"lstm": ("lstm", 3, 2, 1, False), "rnn": ("rnn_tanh", 2, 3, 1, False)},
                lambda path, _, out=out: shutil.copyfile(f"{out}/snapshot_iter_2", path),
                "snapshot_iter_2",
                unstated={"rnn": {"cell": "rnn_tanh"}},
            )


def other_cells():
    stacks, refuse = {"gru": ("gru", 3, 4, 1, False)}, "the reset gate comes before the matrix"
    unbiased = chain(gru=L.GRU(3, 4))
    unbiased.gru.U.b.array[...] = unbiased.gru.U_z.b.array[...] = 0
    for name, model in {
        "stateless_gru": chain(gru=L.StatelessGRU(3, 4)),
        "stateful_gru": chain(gru=L.GRU(3, 4)),
        "unbiased_gru": unbiased,
    }.items():
        record(f"cells/{name}", model, stacks, serializers.save_npz, "model.npz", refuse=refuse)
    for kind in (L.StatefulPeepholeLSTM, L.StatefulMGU, L.ChildSumTreeLSTM, L.NaryTreeLSTM):
        serializers.save_npz(str(HERE / f"cells/{kind.__name__}.npz"), chain(cell=kind(2, 3)))


for write in (n_step, square, ordinary_layers, snapshots, other_cells):
    write()
