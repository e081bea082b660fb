"""Does the jobs of `tests.frameworks.exported` in the working folder."""

import json
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

for index, job in enumerate(json.loads(Path("jobs.json").read_text())):
    options = {"safetensors": True} if job["path"].endswith(".safetensors") else {}
    prefix = job["name"] + "."
    loaded = paddle.load(job["path"], **options)
    layer = eval(job["code"], {"nn": nn})
    state = {key.removeprefix(prefix): loaded[key] for key in loaded if key.startswith(prefix)}
    assert layer.set_state_dict(state) == ([], []), job
    layer.eval()
    x = np.load(f"x{index}.npy")
    if "backwards" in job:
        step = -1 if job["backwards"] else 1
        axes = (1, 0, 2) if layer.time_major else (0, 1, 2)
        y = layer(paddle.to_tensor(x[:, ::step].transpose(axes).copy()))[0]
        y = y.numpy().transpose(axes)[:, ::step]
    else:
        y = layer(paddle.to_tensor(x)).numpy()
    np.save(f"y{index}.npy", y)
