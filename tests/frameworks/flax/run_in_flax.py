"""Does the jobs of `tests.frameworks.exported` in the working folder."""

import json
from pathlib import Path

import flax
import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict


class Model(nn.Module):
    """As the report says to build it."""

    attribute: str
    code: str

    def setup(self):
        setattr(self, self.attribute, eval(self.code, {"nn": nn}))

    def __call__(self, x):
        return getattr(self, self.attribute)(x)


for index, job in enumerate(json.loads(Path("jobs.json").read_text())):
    variables = flax.serialization.msgpack_restore(Path(job["path"]).read_bytes())
    model, x = Model(job["name"], job["code"]), np.load(f"x{index}.npy")
    if "time_major=True" in job["code"]:
        axis, place = 0, 1
    elif "backwards" in job or x.ndim < 3:
        axis, place = 0, 0
    else:
        axis, place = 1, -1
    x = np.moveaxis(x, axis, place)
    wanted = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), x))
    assert wanted.keys() == {key for key in flatten_dict(variables) if key[1] == job["name"]}, job
    np.save(f"y{index}.npy", np.moveaxis(jax.jit(model.apply)(variables, x), place, axis))
