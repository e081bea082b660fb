"""What ten times the size costs in each format, along four axes. Prints a Markdown table."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measure import CUDNN_CONVERT, Cost, measure

from cudnn_convert.frameworks import FORMATS, Format

# Width, layers and stacks of bidirectional LSTMs, and tensors beside them:
# the small size, then ten times that.
AXES = {
    "bytes": [(512, 1, 1, 0), (1619, 1, 1, 0)],
    "layers": [(8, 40, 1, 0), (8, 400, 1, 0)],
    "stacks": [(8, 1, 40, 0), (8, 1, 400, 0)],
    "tensors": [(8, 1, 1, 5_000), (8, 1, 1, 50_000)],
}
ROUND_TRIPS = [name for name in FORMATS if FORMATS[name].is_written and name != "torch-module"]
ONE_STACK_ONLY = {"raw": ("stacks",), "crosstalk": ("layers", "stacks")}


def write_source(path: Path, width: int, layers: int, stacks: int, others: int) -> None:
    dice = np.random.default_rng(0)
    arrays = {f"other{index}": dice.random(3, np.float32) for index in range(others)}
    for stack, layer, direction in np.ndindex(stacks, layers, 2):
        inputs = 2 * width if layer else width
        sizes = {"weight_ih": [inputs], "weight_hh": [width], "bias_ih": [], "bias_hh": []}
        for part, columns in sizes.items():
            values = dice.random((4 * width, *columns), np.float32) - 0.5
            arrays[f"rnn{stack}.{part}_l{layer}{'_reverse' * direction}"] = values / width**0.5
    np.savez(path, **arrays)  # type: ignore[arg-type]


def cost_of(entry: Format, source: Path, width: int, layers: int) -> Cost:
    """Writes the format in cuDNN's layout where it has one, then converts that file to itself."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = (Path(folder, f"{name}-0000{entry.extension}") for name in "ab")
        facts = {"cell": "lstm", "input_size": width, "hidden_size": width, "num_layers": layers}
        flags = [f"--set={key}={value}" for key, value in (facts | {"bidirectional": 1}).items()]
        convert = [CUDNN_CONVERT, "convert", "--to", entry.name]
        write = measure([*convert, source, first, "--layout", entry.layouts[-1]])
        rewrite = measure([*convert, first, second, "--assume-defaults", *flags])
    return Cost(write.seconds + rewrite.seconds, max(write.megabytes, rewrite.megabytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FORMATS, action="append")
    options = parser.parse_args()
    print(f"| Format | {' | '.join(f'10x {axis}' for axis in AXES)} |\n|---|{'---|' * len(AXES)}")
    with tempfile.TemporaryDirectory() as folder:
        sources = {size: Path(folder, f"{size}.npz") for sizes in AXES.values() for size in sizes}
        for size, path in sources.items():
            write_source(path, *size)
        for name in options.only or ROUND_TRIPS:
            cells = []
            for axis, sizes in AXES.items():
                if axis in ONE_STACK_ONLY.get(name, ()) or (
                    axis == "tensors" and not FORMATS[name].carries
                ):
                    cells.append("-")
                    continue
                small, large = (cost_of(FORMATS[name], sources[s], *s[:2]) for s in sizes)
                time, memory = large.seconds / small.seconds, large.megabytes / small.megabytes
                cells.append(f"{time:.1f} / {memory:.1f} ({large})")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
