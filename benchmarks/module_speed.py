"""A generated PyTorch module beside a hand-written one with the same weights."""

from __future__ import annotations

import argparse
import functools
import os
import runpy
import tempfile
from pathlib import Path

import torch
from tensorflow_loop import cpu_seconds
from torch import Tensor, nn

import cudnn_convert

WORDS, FEATURES, CLASSES = 5000, 64, 32


class ByHand(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, FEATURES)
        self.encoder = nn.LSTM(FEATURES, units, batch_first=True, bidirectional=True)
        self.summary = nn.GRU(2 * units, units, batch_first=True)
        self.output = nn.Linear(units, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        x, _ = self.encoder(self.embedding(tokens))
        _, h = self.summary(x)
        return self.output(h[0]).softmax(-1)


def generated(units: int) -> nn.Module:
    """The same network, built in Keras and converted."""
    import keras
    from keras import layers

    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int64"),
            layers.Embedding(WORDS, FEATURES, name="embedding"),
            layers.Bidirectional(layers.LSTM(units, return_sequences=True), name="encoder"),
            layers.GRU(units, name="summary"),
            layers.Dense(CLASSES, "softmax", name="output"),
        ]
    )
    with tempfile.TemporaryDirectory() as folder:
        source, module = Path(folder, "source.keras"), Path(folder, "model.py")
        model.save(source)
        cudnn_convert.convert(source, module)
        return runpy.run_path(str(module))["load"]()


def infer(model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.no_grad():
        return model.eval()(tokens)


def train(model: nn.Module, tokens: Tensor) -> None:
    model.train().zero_grad()
    model(tokens)[:, 0].log().sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    torch.set_num_threads(1)  # waiting threads would count as processor time
    print("| Work | By hand | Generated | Ratio (at most 1.1) |")
    print("|---|---|---|---|")
    for units, batch, steps in ((256, 8, 100), (32, 1, 20)):
        models = ByHand(units), generated(units)
        models[0].load_state_dict(models[1].state_dict())
        tokens = torch.randint(WORDS, (batch, steps))
        torch.testing.assert_close(*(infer(model, tokens) for model in models))
        for label, work in (("Inference", infer), ("Forward and backward", train)):
            calls = [functools.partial(work, model, tokens) for model in models]
            rounds = [[cpu_seconds(call) for call in calls] for _ in range(options.repeats)]
            by_hand, ours = (1000 * min(times) for times in zip(*rounds, strict=True))
            times = f"{by_hand:.2f} ms | {ours:.2f} ms | {ours / by_hand:.2f}"
            print(f"| {label}, {units} units, {batch} x {steps} steps | {times} |", flush=True)


if __name__ == "__main__":
    main()
