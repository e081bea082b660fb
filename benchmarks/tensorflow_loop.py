"""A rewritten Keras 3 GPU export beside Keras's own CPU export, at 1,000 steps.

No GPU is needed: Keras is told that it has one while the export is traced.
"""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import cudnn_convert

TARGET = 3.0


def export_as_on_a_gpu(model: Any, path: Path) -> None:
    import tensorflow as tf

    build = {**tf.sysconfig.get_build_info(), "is_cuda_build": True}
    with (
        mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=True),
        mock.patch.object(tf.sysconfig, "get_build_info", return_value=build),
    ):
        model.export(path, verbose=False)


def cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def compare(cell: str, steps: int, batch: int, units: int, repeats: int) -> list[float]:
    """The best times of Keras's export and of ours, run in turns."""
    import keras
    import tensorflow as tf

    layer = getattr(keras.layers, cell)(units, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 64)), layer])
    x = tf.constant(np.random.default_rng(0).standard_normal((batch, steps, 64), np.float32))
    with tempfile.TemporaryDirectory() as folder:
        own, gpu, ours = (Path(folder, name) for name in ("own", "gpu", "ours"))
        with mock.patch("keras.src.backend.tensorflow.rnn._is_gpu_available", return_value=False):
            model.export(own, verbose=False)
        export_as_on_a_gpu(model, gpu)
        if not cudnn_convert.convert(gpu, ours).gpu_only:
            raise SystemExit("Keras traced no cuDNN op, so there is nothing to compare")
        loaded = [tf.saved_model.load(path) for path in (own, ours)]
    calls = [functools.partial(model.serve, x) for model in loaded]
    np.testing.assert_allclose(calls[1](), calls[0](), atol=1e-5)
    rounds = [[cpu_seconds(call) for call in calls] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print(
        f"| {options.steps:,} steps, CPU time | Keras's CPU export | Rewritten | Ratio | Target |"
    )
    print("|---|---|---|---|---|")
    for cell, batch, units in (("LSTM", 8, 256), ("GRU", 8, 256), ("LSTM", 1, 32)):
        own, ours = compare(cell, options.steps, batch, units, options.repeats)
        times = f"{own:.3f} s | {ours:.3f} s | {ours / own:.2f} | at most {TARGET:g}"
        print(f"| {cell} of {units}, batch {batch} | {times} |", flush=True)


if __name__ == "__main__":
    main()
