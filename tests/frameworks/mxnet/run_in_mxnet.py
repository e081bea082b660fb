"""Run by MXNet's own Python: JOBS.json lists checkpoints and inputs; outputs go beside them."""

import json
import sys
from pathlib import Path

import mxnet as mx
import numpy as np

for job in json.loads(Path(sys.argv[1]).read_text()):
    symbol, args, aux = mx.model.load_checkpoint(job["prefix"], job["epoch"])
    feeds = dict(np.load(job["prefix"] + "-feeds.npz"))
    shapes = {name: value.shape for name, value in feeds.items()}
    bound = symbol.simple_bind(mx.cpu(), grad_req="null", **shapes)
    bound.copy_params_from(args, aux)
    outputs = bound.forward(**{name: mx.nd.array(value) for name, value in feeds.items()})
    np.savez(job["prefix"] + "-outputs.npz", *(output.asnumpy() for output in outputs))
