"""Random models of TensorFlow 1's cells and wrappers, with the outputs that TensorFlow computes.

Runs in TensorFlow 1.15 and, with tf_keras's copies of those cells, in TensorFlow 2:

    python random_cells.py FOLDER FIRST_SEED LAST_SEED

Python 3.7 must be able to run this file.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
IS_TF1 = tf.__version__.startswith("1.")
if IS_TF1:
    CELLS = WRAPPERS = v1.nn.rnn_cell
else:
    from tf_keras.src.layers.rnn import legacy_cell_wrappers as WRAPPERS
    from tf_keras.src.layers.rnn import legacy_cells as CELLS

STEPS, BATCH = 4, 2
REVERSALS = {
    "slice": lambda x, axis: x[:, ::-1] if axis else x[::-1],
    "ellipsis": lambda x, axis: x[..., ::-1, :] if axis else x[::-1, ...],
    "reverse": lambda x, axis: tf.reverse(x, [axis]),
    "negative": lambda x, axis: tf.reverse(x, [axis - 3]),
}


class Model:
    """`facts` is what its author could tell from its code, or None if --set cannot say it all."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.facts = {"residual": False, "cell_clip": 0, "proj_clip": 0, "go_backwards": False}
        self.is_plain = True
        """Whether one torch.nn module computes it."""
        self.is_described = True
        self.layers_feed = True
        """Whether nothing lies between its layers, or goes round one."""
        self.width, self.units = dice.choice([(4, 4), (4, 4), (3, 4), (8, 4)])
        kinds = ["basic", "basic", "lstm", "lstm", "rnn", "rnn", "gru"]
        self.kind = dice.choice(kinds + ["block", "cudnn_lstm", "cudnn_gru"] * IS_TF1)
        self.facts["forget_bias"] = dice.choice([1.0, 0.0, 0.5])
        relu = dice.random() < (0.5 if self.kind == "rnn" else 0.06)
        self.facts["activation"] = "relu" if relu else "tanh"
        self.facts["cell_clip"] = 0.3 if dice.random() < 0.08 else 0
        self.projection = 2 if self.kind == "lstm" and dice.random() < 0.25 else None
        self.facts["proj_clip"] = 0.1 if dice.random() < 0.2 else 0
        self.joined_state = self.kind in ("basic", "lstm") and dice.random() < 0.12
        self.form = dice.choice(["one", "one", "both", "both", "shared", "stacked"])
        self.is_static, self.time_axis = dice.random() < 0.35, dice.randrange(2)
        self.reversal = dice.choice([None, None, *REVERSALS]) if self.form == "one" else None
        self.has_lengths = dice.random() < 0.15
        self.pattern = dice.choice(["a", "a", "ab", "ab", "abc", "aa", "aaa", "abb", "aba", "aab"])
        self.wrappers = [dice.choice(self._wrapper_names()) for _ in self.pattern]
        self.has_state = self.form == "one" and dice.random() < 0.1
        self.after = dice.choice([None] * 9 + [tf.nn.softmax])
        self.before = dice.choice([None] * 9 + [lambda x: x * 0.5])
        self.between = dice.choice([None] * 4 + [tf.nn.relu])

    def _wrapper_names(self):
        names = [None] * 12 + ["dropout", "dropout", "residual", "residual"]
        return names + ["highway", "input_projection", "output_projection"] * IS_TF1

    def is_standard(self):
        """Whether torch.nn has its cell."""
        facts, kind = self.facts, self.kind
        clips = kind in ("lstm", "block") and facts["cell_clip"]
        is_reused = self.form == "shared" or len(set(self.pattern)) < len(self.pattern)
        if self.joined_state and self.is_static and is_reused:
            return False  # one joined state does not show which use of the cell a step continues
        odd_activation = kind != "rnn" and facts["activation"] != "tanh"
        return not (
            kind == "gru" or clips or odd_activation or (self.projection and facts["proj_clip"])
        )

    def cell(self):
        facts, units = self.facts, self.units
        activation = tf.nn.relu if facts["activation"] == "relu" else tf.tanh
        common = {"forget_bias": facts["forget_bias"], "state_is_tuple": not self.joined_state}
        clip = facts["cell_clip"] or None
        if self.kind == "basic":
            return CELLS.BasicLSTMCell(units, activation=activation, **common)
        if self.kind == "lstm":
            options = {"num_proj": self.projection, "proj_clip": facts["proj_clip"] or None}
            return CELLS.LSTMCell(units, cell_clip=clip, activation=activation, **options, **common)
        if self.kind in ("rnn", "gru"):
            return (CELLS.GRUCell if self.kind == "gru" else CELLS.BasicRNNCell)(units, activation)
        facts["activation"] = "tanh"
        if self.kind == "block":
            return tf.contrib.rnn.LSTMBlockCell(units, facts["forget_bias"], cell_clip=clip)
        name = "CudnnCompatible" + self.kind[len("cudnn_") :].upper() + "Cell"
        return getattr(tf.contrib.cudnn_rnn, name)(units)

    def wrapped(self, cell, name, inputs):
        if name == "dropout":
            keep = v1.placeholder_with_default(1.0, [])
            return WRAPPERS.DropoutWrapper(cell, keep, keep)
        if name is None or (name in ("residual", "highway") and inputs != cell.output_size):
            return cell
        self.is_plain = False
        if name == "residual":
            self.facts["residual"] = True
            return WRAPPERS.ResidualWrapper(cell)
        if name == "highway":
            return tf.contrib.rnn.HighwayWrapper(cell)
        if name == "input_projection":
            return tf.contrib.rnn.InputProjectionWrapper(cell, inputs)
        return tf.contrib.rnn.OutputProjectionWrapper(cell, cell.output_size)

    def layers(self, directions):
        """A cell for each letter of the pattern; the same one for a letter that is repeated."""
        made, cells, names, inputs = {}, [], [], self.width
        for letter, wrapper in zip(self.pattern, self.wrappers):  # noqa: B905
            cell = made.setdefault((letter, inputs), self.cell())
            names.append(list(made).index((letter, inputs)))
            cells.append(self.wrapped(cell, wrapper, inputs))
            outer = {"input_projection": 1, "output_projection": len(self.pattern)}
            if cells[-1] is not cell and wrapper != "dropout" and outer.get(wrapper) != len(cells):
                self.layers_feed = False
            inputs = directions * cell.output_size
        self.facts["num_layers"] = len(cells)
        self.is_described &= names == sorted(names)
        return cells

    def tower(self):
        cells = self.layers(1)
        if len(cells) == 1 and self.time_axis:
            return cells[0]
        return CELLS.MultiRNNCell(cells, state_is_tuple=not self.joined_state)

    def one_way(self, x, options):
        cell, axis = self.tower(), self.time_axis
        if self.has_state:
            zeros = cell.zero_state(BATCH, tf.float32)
            options["initial_state"] = tf.nest.map_structure(lambda state: state + 0.5, zeros)
        if self.is_static:
            steps = tf.unstack(x, axis=axis)
            return tf.stack(v1.nn.static_rnn(cell, steps, **options)[0], axis)
        return v1.nn.dynamic_rnn(cell, x, time_major=not axis, **options)[0]

    def both_ways(self, forward, backward, x, options):
        axis = self.time_axis
        if self.is_static:
            steps = tf.unstack(x, axis=axis)
            outputs = v1.nn.static_bidirectional_rnn(forward, backward, steps, **options)[0]
            return tf.stack(outputs, axis)
        run = v1.nn.bidirectional_dynamic_rnn
        return tf.concat(run(forward, backward, x, time_major=not axis, **options)[0], 2)

    def stacked(self, x, options):
        """As tf.contrib's stack_bidirectional_dynamic_rnn."""
        for number, pair in enumerate(zip(self.layers(2), self.layers(2))):  # noqa: B905
            if number and self.between:
                x, self.is_plain, self.is_described = self.between(x), False, False
                self.layers_feed = False
            with v1.variable_scope(f"stack_bidirectional_rnn/cell_{number}"):
                x = self.both_ways(*pair, x, options)
        return x

    def __call__(self, x):
        options = {"dtype": tf.float32}
        if self.has_lengths:
            options["sequence_length"] = v1.placeholder_with_default([STEPS] * BATCH, [BATCH])
        x = self.before(x) if self.before else x
        if self.reversal:
            self.facts["go_backwards"] = True
            reverse = REVERSALS[self.reversal]
            y = reverse(self.one_way(reverse(x, self.time_axis), options), self.time_axis)
        elif self.form == "one":
            y = self.one_way(x, options)
        elif self.form == "stacked":
            y = self.stacked(x, options)
        else:
            self.facts["bidirectional"] = True
            forward = self.tower()
            y = self.both_ways(
                forward, forward if self.form == "shared" else self.tower(), x, options
            )
        return self.after(y) if self.after else y


def record(seed, folder):
    """Writes model.ckpt with its .meta, probes.npz (time-major) and about.json."""
    folder.mkdir(parents=True)
    model, dice = Model(seed), np.random.RandomState(seed)
    x = dice.randn(STEPS, BATCH, model.width).astype("f").swapaxes(0, model.time_axis)
    with tf.Graph().as_default(), v1.Session() as session:
        fed = v1.placeholder(tf.float32, x.shape, "x")
        output = tf.identity(model(fed), "y")
        variables = v1.global_variables()
        values = {v.initializer.inputs[1]: dice.randn(*v.shape.as_list()) / 2 for v in variables}
        session.run([v.initializer for v in variables], values)
        v1.train.Saver().save(session, str(folder / "model.ckpt"), write_state=False)
        y = session.run(output, {fed: x})
    axis = model.time_axis
    np.savez(str(folder / "probes.npz"), x=x.swapaxes(0, axis), y=y.swapaxes(0, axis))
    about = {
        "facts": model.facts if model.is_described else None,
        "is_plain": model.is_plain,
        "has_surroundings": bool(model.before or model.after or model.has_state),
        "is_standard": model.is_standard(),
        "layers_feed": model.layers_feed,
        "has_lengths": model.has_lengths,
        "summary": {key: str(value) for key, value in vars(model).items() if key != "dice"},
    }
    (folder / "about.json").write_text(json.dumps(about))


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3]) + 1):
        record(seed, Path(sys.argv[1], str(seed)))
