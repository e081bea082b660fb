"""run_samples.py MODULE [FILE.npz...]: replaces each file's inputs by the outputs."""

import importlib.machinery
import importlib.util
import sys

import numpy as np
import torch

loader = importlib.machinery.SourceFileLoader("converted", sys.argv[1])
spec = importlib.util.spec_from_file_location(loader.name, loader.path, loader=loader)
module = importlib.util.module_from_spec(spec)
loader.exec_module(module)
model = module.load()
for file in sys.argv[2:]:
    with torch.no_grad():
        outputs = model(*map(torch.from_numpy, np.load(file).values()))
    each = outputs if isinstance(outputs, tuple) else (outputs,)
    np.savez(file, *(y.numpy() for y in each))
