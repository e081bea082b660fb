"""Running Keras files in Keras 3, and changing copies of them."""

import json
import shutil
from contextlib import contextmanager

import h5py
import numpy as np

from tests.cases import DATA, assert_close, case

MORE = DATA / "keras" / "more"


def more(name):
    """A checkpoint and its recorded arrays."""
    return next((MORE / name).glob("model.*")), dict(np.load(MORE / name / "probes.npz"))


def arrays(probes, side):
    return [probes[key] for key in sorted(probes) if key.startswith(f"model.{side}")]


def outputs(model, inputs):
    result = model(inputs if len(inputs) > 1 else inputs[0])
    return [np.asarray(y) for y in (result if isinstance(result, list | tuple) else [result])]


def assert_runs(path, probes, tolerance=5e-5, **options):
    import keras

    model = keras.models.load_model(path, **options)
    found = outputs(model, arrays(probes, "x"))
    for y, expected in zip(found, arrays(probes, "y"), strict=True):
        assert_close(y, expected, tolerance)
    return model


def randomised(model):
    dice = np.random.default_rng(0)
    model.set_weights([dice.uniform(-0.7, 0.7, weight.shape) for weight in model.get_weights()])
    return model


def copy_of(name, folder):
    entry = case(f"keras/{name}").entry
    return shutil.copyfile(entry, folder / entry.name)


@contextmanager
def edited_config(path):
    """The `config` of the model in an .h5, which is written back."""
    with h5py.File(path, "a") as file:
        model = json.loads(file.attrs["model_config"])
        yield model["config"]
        file.attrs["model_config"] = json.dumps(model)


def messages(report, kind):
    return "\n".join(str(note) for note in report.notes if note.kind == kind)
