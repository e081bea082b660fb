"""Builds a small random Keras model from a seed, with weights and padded inputs."""

import importlib
import random
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tests.differential.steps import ENDINGS, LAYERS, STEPS

PACKAGES = ("keras", "tf_keras")
BATCH, TIME, IDS = 4, 6, 9
_PADDINGS = np.array(
    [[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 0], [0] * 6], bool
)
"""Whole, padded behind, padded in front, full of holes, and empty."""


@dataclass
class Sample:
    seed: int
    package: str
    model: object
    inputs: list
    outputs: list
    """What Keras computes for these inputs."""
    recipe: list[str]
    """The calls that built the model, for whoever reads a failure."""


def random_sample(seed):
    """Even seeds use Keras 3, odd ones Keras 2. What Keras itself cannot run is drawn again."""
    package = PACKAGES[seed % 2]
    keras = importlib.import_module(package)
    for attempt in range(50):
        keras.backend.clear_session(**({"free_memory": False} if package == "keras" else {}))
        draft = Draft(keras, random.Random(f"{seed}/{attempt}"))
        try:
            model = draft.model()
            draft.randomise(model)
            outputs = run(model, draft.arrays)
        except Exception:
            continue
        if all(y.size and np.abs(y).max() < 1e3 for y in outputs):
            return Sample(seed, package, model, draft.arrays, outputs, draft.recipe)
    raise AssertionError(f"the seed {seed} gives no model that Keras can run")


def run(model, arrays):
    tensors = [tf.constant(x) for x in arrays]
    results = model(tensors if tensors[1:] else tensors[0], training=False)
    return [np.asarray(y).astype("float64") for y in tf.nest.flatten(results)]


class Draft:
    """A model under construction. The functions in `steps.py` add to it."""

    def __init__(self, keras, dice):
        self.keras, self.dice = keras, dice
        self.is_keras_3 = hasattr(keras, "ops")
        self.numbers = np.random.default_rng(dice.getrandbits(32))
        self.time = dice.choice([TIME, TIME, None])
        self.inputs, self.arrays, self.recipe = [], [], []
        self.seen = []
        """The sequences so far, in the model that is being built."""
        self.depth = 0
        self.to_freeze = []

    def pick(self, *choices):
        return self.dice.choice(choices)

    def chance(self, probability):
        return self.dice.random() < probability

    def some(self, probability=0.3, **options):
        """A few of these options, each with one of its values."""
        return {key: self.pick(*v) for key, v in options.items() if self.chance(probability)}

    def log(self, text):
        self.recipe.append("  " * self.depth + text)

    def layer(self, kind, *args, **options):
        shown = [getattr(arg, "name", arg) for arg in args]
        layer = getattr(self.keras.layers, kind)(*args, **options)
        self.log(f"{layer.name} = {kind}{shown} {options or ''}")
        if self.chance(0.1):
            self.to_freeze.append(layer)
        return layer

    def call(self, layer, *args, **keywords):
        self.log(f"{layer.name}({', '.join(map(self._describe, (*args, keywords)))})")
        return layer(*args, **keywords)

    def _describe(self, argument):
        def source(x):
            return x._keras_history[0].name if hasattr(x, "_keras_history") else x

        return str(tf.nest.map_structure(source, argument))

    def add_input(self, array):
        shape = (self.time, *array.shape[2:])
        name = f"{self.pick(*'amz')}_input{len(self.inputs)}"
        self.inputs.append(self.keras.Input(shape, dtype=array.dtype.name, name=name))
        self.arrays.append(array)
        self.log(f"{name} = Input({shape}, {array.dtype})")
        return self.inputs[-1]

    def padding(self):
        rows = range(len(_PADDINGS) if self.chance(0.2) else BATCH)
        return _PADDINGS[self.dice.sample(rows, BATCH)]

    def source(self):
        """A new input, and the layers that make a sequence of it."""
        kept = self.padding()
        if self.chance(0.5):
            ids = self.numbers.integers(1, IDS, kept.shape) * kept
            x = self.add_input(ids.astype(self.pick("int32", "float32")))
            embedding = self.layer("Embedding", IDS, 3, mask_zero=self.chance(0.7))
            return x, [embedding]
        filler = self.pick(0.0, 0.0, 2.5)
        steps = np.where(kept[..., None], self.numbers.normal(size=(BATCH, TIME, 3)), filler)
        x = self.add_input(steps.astype("float32"))
        return x, [self.layer("Masking", filler)] if self.chance(0.5) else []

    def sequence(self):
        x, layers = self.source()
        for layer in layers:
            x = self.call(layer, x)
        self.seen.append(x)
        return x

    def grow(self, x, count):
        """Adds this many steps, each from a sequence to a sequence."""
        for _ in range(count):
            (step,) = self.dice.choices(list(STEPS), list(STEPS.values()))
            x = step(self, x)
            self.seen.append(x)
        return x

    def model(self):
        if self.chance(0.15):
            x, layers = self.source()
            layers += [self.pick(*LAYERS)(self) for _ in range(self.pick(1, 2, 3))]
            self.log("Sequential of the above")
            return self.keras.Sequential([x, *layers, LAYERS[0](self)])
        x = self.grow(self.sequence(), self.pick(1, 2, 2, 3, 4))
        outputs = tf.nest.flatten(self.pick(*ENDINGS)(self, x))
        if self.chance(0.4):
            outputs.append(x)
        inputs = self.inputs if self.inputs[1:] else self.inputs[0]
        return self.keras.Model(inputs, outputs if outputs[1:] else outputs[0])

    def randomise(self, model):
        """No weight is zero, so that none can go missing unnoticed."""
        for layer in self.to_freeze:
            self.log(f"{layer.name}.trainable = False")
            layer.trainable = False
        for weight in model.weights:
            low = 0.3 if "variance" in weight.name else -0.7
            weight.assign(self.numbers.uniform(low, 0.7, weight.shape).astype(weight.numpy().dtype))
