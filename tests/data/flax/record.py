"""Writes the cases in this folder. Run it with Flax 0.12."""

import json
from pathlib import Path

import flax
import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

HERE = Path(__file__).parent
RANDOM = np.random.RandomState(0)
VERSION = f"Flax {flax.__version__}, CPU"
STACKS = {
    "back": ("gru", 3, 4, False),
    "both": ("lstm", 5, 2, True),
    "relu": ("rnn_relu", 2, 3, False),
}


def noise(*shape):
    return RANDOM.uniform(-0.6, 0.6, shape).astype(np.float32)


class Model(nn.Module):
    def setup(self):
        self.back = nn.RNN(nn.GRUCell(4), reverse=True, keep_order=True)
        self.both = nn.Bidirectional(nn.RNN(nn.LSTMCell(2)), nn.RNN(nn.OptimizedLSTMCell(2)))
        self.relu = nn.RNN(nn.SimpleCell(3, activation_fn=nn.relu))
        self.out = nn.Dense(4)

    def __call__(self, inputs):
        outputs = {name: getattr(self, name)(x) for name, x in inputs.items()}
        return outputs | {"out": self.out(outputs["both"])}


inputs = {name: noise(3, 6, stack[1]) for name, stack in STACKS.items()}
shapes = jax.eval_shape(Model().init, jax.random.key(0), inputs)
variables = jax.tree.map(lambda leaf: noise(*leaf.shape), shapes)
outputs = Model().apply(variables, inputs)
state = TrainState.create(apply_fn=None, params=variables["params"], tx=optax.sgd(0.1, 0.9))

folder = HERE / "train_state"
folder.mkdir(exist_ok=True)
(folder / "checkpoint_0").write_bytes(flax.serialization.to_bytes(state))
probes = {f"{name}.x": x for name, x in inputs.items()} | {f"{n}.y": y for n, y in outputs.items()}
np.savez(folder / "probes.npz", **{name: np.swapaxes(a, 0, 1) for name, a in probes.items()})
stacks = [
    {"name": name, "probe": name, "cell": cell, "layout": "gemm", "input_size": size}
    | {"hidden_size": hidden, "num_layers": 1, "bidirectional": bidirectional}
    | {"go_backwards": name == "back"}
    for name, (cell, size, hidden, bidirectional) in STACKS.items()
]
usual = {"activation": "tanh", "recurrent_activation": "sigmoid"}
unstated = {
    "back": usual | {"go_backwards": True},
    "both": usual,
    "relu": {"activation": "relu", "residual": False, "go_backwards": False},
}
case = {"entry": "checkpoint_0", "written_by": VERSION, "truth": VERSION, "stacks": stacks}
case |= {"unstated": unstated, "refuse": None}
(folder / "case.json").write_text(json.dumps(case, indent=1) + "\n")
