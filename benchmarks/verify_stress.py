"""What `verify` costs when the two sides differ (Linux only). Prints a Markdown table."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from measure import CUDNN_CONVERT, Command
from safetensors.numpy import save_file

LARGE, SMALL = 2048, 326
"""The widths at which an LSTM of one layer takes 134 MB and 3.4 MB."""
STEPS, BATCH = 100, 8


def write_lstm(path: Path, width: int, seed: int, gates: tuple[int, ...] = (0, 1, 2, 3)) -> Path:
    """With torch.nn's initial values, and the gates in this order."""
    dice, arrays = np.random.default_rng(seed), {}
    sizes = {"weight_ih": [width], "weight_hh": [width], "bias_ih": [], "bias_hh": []}
    for part, columns in sizes.items():
        values = (2 * dice.random((4, width, *columns), np.float32) - 1) / np.float32(width**0.5)
        arrays[f"rnn.{part}_l0"] = values[list(gates)].reshape(4 * width, *columns)
    save_file(arrays, path)
    return path


def write_recording(folder: Path, width: int) -> list[object]:
    """Noise of the size of an LSTM's input and output. Gives the flags that pass it."""
    dice = np.random.default_rng(2)
    x, y = dice.standard_normal((2, STEPS, BATCH, width), np.float32)
    inputs, expect = folder / f"x{width}.npy", folder / f"y{width}.npy"
    np.save(inputs, x)
    np.save(expect, np.tanh(y) / 4)
    return ["--inputs", inputs, "--expect", expect]


def cost_of_mismatch(arguments: Command) -> tuple[float, float]:
    """The seconds, and the megabytes of resident memory, mapped files included.

    The memory is the sum of the peaks of the command and its worker.
    """
    words = [CUDNN_CONVERT, "verify", *map(str, arguments)]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _peak_kilobytes(process.pid))
            time.sleep(0.003)
    if process.returncode != 1:
        sys.exit(f"{words} gave exit {process.returncode}, not a mismatch")
    return time.perf_counter() - started, peak * 1024 / 1e6


def _peak_kilobytes(pid: int) -> int:
    with suppress(OSError, IndexError):  # the process may end at any moment
        own = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(own) + sum(_peak_kilobytes(int(child)) for child in children)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    print("| Case | File | Time | Resident memory | Times the file |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        large = write_lstm(folder / "large.safetensors", LARGE, 0)
        small = write_lstm(folder / "small.safetensors", SMALL, 0)
        unrelated = write_lstm(folder / "unrelated.safetensors", LARGE, 1)
        reordered = write_lstm(folder / "reordered.safetensors", LARGE, 0, (0, 2, 1, 3))
        cases: dict[str, tuple[Path, Command]] = {
            "Two unrelated LSTMs": (large, [unrelated]),
            "The same LSTM in another gate order": (large, [reordered]),
            "A large LSTM and an unrelated recording": (large, write_recording(folder, LARGE)),
            "A small LSTM and an unrelated recording": (small, write_recording(folder, SMALL)),
        }
        for label, (source, other) in cases.items():
            costs = [cost_of_mismatch([source, *other]) for _ in range(runs)]
            seconds, megabytes = map(statistics.median, zip(*costs, strict=True))
            size = source.stat().st_size / 1e6
            cells = f"{size:.1f} MB | {seconds:.1f} s | {megabytes:.0f} MB | {megabytes / size:.1f}"
            print(f"| {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
