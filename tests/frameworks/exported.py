"""Runs what a writer printed in the target's real library, in that library's own Python."""

import json
import os
import subprocess

import numpy as np
import torch
from torch import nn

import cudnn_convert
from cudnn_convert.checkpoint.checkpoint import Checkpoint
from cudnn_convert.checkpoint.export import Export
from cudnn_convert.checkpoint.options import Options
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.graph import layers
from tests.cases import assert_close


class Trials:
    """Each is a file, the name and constructor of a module in it, an input and its output.

    Inputs are batch-major, and an ordinary layer's have their channels first.
    """

    def __init__(self, folder):
        self.folder, self.jobs, self.expected = folder, [], []

    def add(self, path, name, code, x, y, **more):
        np.save(self.folder / f"x{len(self.jobs)}.npy", x)
        self.jobs.append({"path": str(path), "name": name, "code": code, **more})
        self.expected.append(y)

    def add_stacks(self, recorded, file_name, names=(), **options):
        path = self.folder / f"{len(self.jobs)}{file_name}"
        report = cudnn_convert.convert(
            recorded.entry, path, facts=recorded.facts, stacks=names, **options
        )
        for index, stack in enumerate(report.stacks):
            if not stack.usage:
                continue
            if len(recorded.stacks) > 1:
                index = [due["name"] for due in recorded.stacks].index(stack.name)
            x, y = (array.swapaxes(0, 1) for array in recorded.probe(index))
            self.add(path, stack.target_name, stack.usage, x, y, backwards=stack.go_backwards)

    def add_layers(self, target):
        """Against torch.nn."""
        path, cases = self.folder / f"layers{target.extension}", list(_layer_cases())
        export = Export(Checkpoint(path), [], {}, [layer for layer, _, _ in cases])
        written = target.writer().write(export, path, Options())
        for layer, x, y in cases:
            self.add(path, layer.name, written.modules[layer.name], x, y)

    def check(self, variable, script):
        (self.folder / "jobs.json").write_text(json.dumps(self.jobs))
        words = [os.environ[variable], script]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        for index, y in enumerate(self.expected):
            print(self.jobs[index])
            assert_close(np.load(self.folder / f"y{index}.npy"), y)


def _layer_cases():
    torch.manual_seed(0)
    causal = nn.Sequential(nn.ConstantPad1d((4, 0), 0.0), nn.Conv1d(4, 3, 3, dilation=2))
    cases = {
        "linear": (nn.Linear(4, 4), layers.Linear, {}, (2, 4)),
        "unbiased": (nn.Linear(4, 3, bias=False), layers.Linear, {}, (2, 4)),
        "embedding": (nn.Embedding(5, 5), layers.Embedding, {}, None),
        "limited": (
            nn.Embedding(5, 4, max_norm=2.4, norm_type=1),
            layers.Embedding,
            {"max_norm": 2.4, "norm_type": 1.0},
            None,
        ),
        "grouped": (
            nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), groups=2),
            layers.Conv,
            {"strides": (2, 1), "pads": (1, 2), "groups": 2},
            (2, 4, 7, 5),
        ),
        "causal": (causal, layers.Conv, {"pads": [(4, 0)], "dilations": [2]}, (2, 4, 7)),
        "same": (
            nn.Conv1d(4, 3, 3, padding="same", dilation=2),
            layers.Conv,
            {"pads": "same", "dilations": [2]},
            (2, 4, 7),
        ),
        "transposed": (
            nn.ConvTranspose2d(4, 3, (3, 2), 2, (1, 0), (1, 0)),
            layers.ConvTranspose,
            {"strides": (2, 2), "pads": (1, 0), "extra": (1, 0)},
            (2, 4, 3, 5),
        ),
        "batch": (nn.BatchNorm1d(4, 0.1), layers.BatchNorm, {"epsilon": 0.1}, (2, 4, 7)),
        "layer": (nn.LayerNorm(4, 1e-3), layers.LayerNorm, {"epsilon": 1e-3}, (2, 4)),
        "group": (
            nn.GroupNorm(2, 4, 0.1),
            layers.GroupNorm,
            {"epsilon": 0.1, "groups": 2},
            (2, 4, 7),
        ),
        "prelu": (nn.PReLU(), layers.PReLU, {}, (2, 4)),
    }
    for name, (module, kind, settings, shape) in cases.items():
        weights = {
            key.rpartition(".")[2]: Tensor.of(value.uniform_(0.2, 1).numpy().copy())
            for key, value in module.state_dict().items()
            if value.ndim
        }
        x = torch.randn(shape) if shape else torch.tensor([1, 4, 0])
        y = module.eval()(x).detach().numpy()
        yield kind(**weights, **settings, name=name), x.numpy(), y
