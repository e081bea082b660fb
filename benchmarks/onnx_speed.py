"""Our ONNX beside tf2onnx's and torch.onnx.export's for the same LSTM, in onnxruntime."""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from tensorflow_loop import cpu_seconds, export_as_on_a_gpu

import cudnn_convert

FEATURES, UNITS, CLASSES = 64, 256, 32


def write_models(folder: Path) -> list[Path]:
    """A Keras export that holds a cuDNN op, by our route, by tf2onnx's and by PyTorch's."""
    import keras
    import torch

    lstm, dense = keras.layers.LSTM(UNITS, return_sequences=True), keras.layers.Dense(CLASSES)
    export_as_on_a_gpu(
        keras.Sequential([keras.Input((None, FEATURES)), lstm, dense]), folder / "gpu"
    )
    ours, looped, torchs = (folder / f"{name}.onnx" for name in ("ours", "tf2onnx", "torch"))
    if not cudnn_convert.convert(folder / "gpu", ours).gpu_only:
        raise SystemExit("Keras traced no cuDNN op, so there is nothing to compare")

    cudnn_convert.convert(folder / "gpu", folder / "cpu")
    words = ["tf2onnx.convert", "--saved-model", folder / "cpu", "--opset", 17, "--output", looped]
    subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True)

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm = torch.nn.LSTM(FEATURES, UNITS, batch_first=True)
            self.dense = torch.nn.Linear(UNITS, CLASSES)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.dense(self.lstm(x)[0])

    network = Network().eval()
    weights = [*lstm.get_weights(), np.zeros(4 * UNITS), *dense.get_weights()]
    pairs = zip(network.state_dict(), weights, strict=True)
    network.load_state_dict({name: torch.tensor(array.T) for name, array in pairs})
    example, free = (torch.zeros(1, 5, FEATURES),), {"x": {0: "batch", 1: "time"}}
    torch.onnx.export(network, example, torchs, input_names=["x"], dynamic_axes=free, dynamo=False)
    return [ours, looped, torchs]


def best_times(paths: list[Path], x: np.ndarray, repeats: int) -> list[float]:
    """In turns, on one thread, so that waiting threads do not count as processor time."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    calls = [functools.partial(s.run, None, {s.get_inputs()[0].name: x}) for s in sessions]
    for call in calls[1:]:
        np.testing.assert_allclose(call()[0], calls[0]()[0], atol=1e-4)
    rounds = [[cpu_seconds(call) for call in calls] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as folder:
        paths = write_models(Path(folder))
        goals = "Its time / ours (at least 1.5) | torch.onnx.export | Ours / its time (at most 1.1)"
        print(f"| Batch | Ours | Rewrite and tf2onnx | {goals} |")
        print("|---|---|---|---|---|---|")
        for batch in (1, 8):
            shape = batch, options.steps, FEATURES
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            ours, looped, torchs = (1000 * t for t in best_times(paths, x, options.repeats))
            times = f"{looped:.1f} ms | {looped / ours:.2f} | {torchs:.1f} ms | {ours / torchs:.2f}"
            print(f"| {batch} | {ours:.1f} ms | {times} |", flush=True)


if __name__ == "__main__":
    main()
