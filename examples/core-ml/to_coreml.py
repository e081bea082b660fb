"""A generated PyTorch module to Core ML. The result is converted, and not run."""

import runpy
import sys

import coremltools as ct
import numpy as np
import torch

source, recording, destination = sys.argv[1:]
example = torch.from_numpy(np.load(recording)["model.x"][:1]).float()
traced = torch.jit.trace(runpy.run_path(source)["load"](), example)
converted = ct.convert(
    traced,
    inputs=[ct.TensorType("tokens", example.shape)],
    compute_precision=ct.precision.FLOAT32,
    skip_model_load=True,  # only a Mac can load it
)
converted.save(destination)
print(f"{destination} was converted, and not run")
