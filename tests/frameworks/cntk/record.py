"""Makes tests/data/cntk/recorded. Run it in CNTK 2.7, whose Python is 3.6:

    python tests/frameworks/cntk/record.py tests/data/cntk/recorded [NAME...]

Each model is saved, loaded again and evaluated on the CPU. NAME.npz holds its inputs x0, x1... in
the order of `arguments` and its outputs y0, y1..., batch-major and padded with zeros. Where a
model cannot run on a CPU, its function returns it with a twin that is evaluated in its place.
"""

import pathlib
import sys
import zlib

import cntk as C
import numpy as np
import scipy.sparse
from models import cells, layers, special  # noqa: F401 (they fill MODELS)
from models.parts import BATCH, MODELS, STEPS, random


def sample(variable):
    dynamic = (BATCH, STEPS - 2 * (variable.name == "other"))[: len(variable.dynamic_axes)]
    shape = dynamic + tuple(size if size > 0 else 12 for size in variable.shape)
    if variable.name == "lengths":
        return np.array([4, STEPS, 3], "f")
    if variable.name.startswith("ids"):
        return random.randint(6, size=shape).astype("f")
    return random.uniform(-1, 1, shape).astype("f")


def padded(rows):
    if not isinstance(rows, list):
        return rows
    result = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), "f")
    for target, row in zip(result, rows):  # noqa: B905
        target[: len(row)] = row
    return result


def record(name, folder):
    random.seed(zlib.crc32(name.encode()))
    made = MODELS[name]()
    made, twin = made if isinstance(made, tuple) else (made, None)
    made = C.combine(made) if isinstance(made, list) else made
    for variable in () if twin else (*made.parameters, *made.constants):
        if variable.is_parameter or variable.name in ("aggregate_mean", "aggregate_variance"):
            low = 0.5 if variable.name in ("aggregate_variance", "alpha") else -0.5
            variable.value = np.array(random.uniform(low, low + 1, variable.shape), "f")
    made.save(str(folder / (name + ".cntk")))
    loaded = twin or C.load_model(str(folder / (name + ".cntk")))
    feeds = [(variable, sample(variable)) for variable in loaded.arguments]
    data = {v: [scipy.sparse.csr_matrix(s) for s in x] if v.is_sparse else x for v, x in feeds}
    found = loaded.forward(data, loaded.outputs)[1]
    arrays = {f"x{index}": x for index, (_, x) in enumerate(feeds)}
    arrays.update({f"y{index}": padded(found[y]) for index, y in enumerate(loaded.outputs)})
    np.savez_compressed(str(folder / (name + ".npz")), **arrays)


def record_legacy(folder):
    """The v1 form of two of the models."""
    for name in ("tagger", "stacked"):
        loaded = C.load_model(str(folder / (name + ".cntk")))
        C.debugging.save_as_legacy_model(loaded, str(folder / (name + ".dnn")))


if __name__ == "__main__":
    for wanted in sys.argv[2:] or MODELS:
        record(wanted, pathlib.Path(sys.argv[1]))
    if not sys.argv[2:]:
        record_legacy(pathlib.Path(sys.argv[1]))
