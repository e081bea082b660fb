"""cudnn-convert beside what people would use otherwise. Prints a Markdown table."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from measure import CUDNN_CONVERT, Cost, measure, side_by_side

SMALL_MODEL = Path(__file__).parent.parent / "examples/cudnn-lstm.h5"

TF_KERAS = """
import sys, tf_keras as keras
model = keras.models.load_model(sys.argv[1], {"CuDNNLSTM": keras.layers.LSTM}, compile=False)
model.save(sys.argv[2])
"""
MAKE_CNTK = """
import sys, cntk
x = cntk.sequence.input_variable(1024)
weights = cntk.parameter((-1, 1024), init=cntk.glorot_uniform(seed=1))
cntk.optimized_rnnstack(x, weights, 1024, 2, bidirectional=True).save(sys.argv[1])
"""
CNTK_CONVERTER = """
import sys, cntk
cntk.misc.convert_optimized_rnnstack(cntk.load_model(sys.argv[1])).save(sys.argv[2])
"""

Row = tuple[str, Cost, str, Cost]


def small_keras(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    works = {"h5": "rewritten", "onnx": "whole to ONNX", "py": "whole to PyTorch source"}
    commands = [[CUDNN_CONVERT, "convert", "-f", SMALL_MODEL, folder / f"out.{e}"] for e in works]
    commands.append([sys.executable, "-c", TF_KERAS, SMALL_MODEL, folder / "peer.h5"])
    *costs, peer = side_by_side(commands, options.runs)
    for work, ours in zip(works.values(), costs, strict=True):
        yield f"A small CuDNNLSTM `.h5`, {work}", ours, "tf-keras: load and save", peer


def large_cntk(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    if not options.cntk_python:
        print("cntk: skipped without --cntk-python", file=sys.stderr)
        return
    source, out = folder / "in.cntk", folder / "out.cntk"
    measure([options.cntk_python, "-c", MAKE_CNTK, source])
    commands = [CUDNN_CONVERT, "convert"], [options.cntk_python, "-c", CNTK_CONVERTER]
    ours, peer = side_by_side([[*c, source, out] for c in commands], options.runs, out)
    work = f"A {source.stat().st_size / 1e6:.0f} MB CNTK model, rewritten"
    yield work, ours, "`convert_optimized_rnnstack`", peer


def huge_keras(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    source, out = folder / "in.h5", folder / "out.safetensors"
    _write_huge_keras(source)
    capped = ["sh", "-c", 'ulimit -d 1048576; exec "$@"', "sh", CUDNN_CONVERT, "convert"]
    copy = ["sh", "-c", 'cp --reflink=never "$1" "$2" && sync', "sh"]
    ours, peer = side_by_side([[*c, source, out] for c in (capped, copy)], options.runs, out)
    yield "A 2 GB Keras file to safetensors, `ulimit -d` 1 GB", ours, "`cp` and `sync`", peer
    commands = [CUDNN_CONVERT, "inspect", source], [sys.executable, "-c", "import numpy, h5py"]
    ours, peer = side_by_side(commands, 3 * options.runs)
    yield "`inspect` of that file", ours, "`import numpy, h5py`", peer


def _write_huge_keras(path: Path) -> None:
    layers = {
        "embedding": {"embeddings": (1_000_000, 512)},
        "rnn": {"kernel": (512, 4096), "recurrent_kernel": (1024, 4096), "bias": (8192,)},
        "dense": {"kernel": (1024, 10_000), "bias": (10_000,)},
    }
    dice = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=np.array(list(layers), "S"), keras_version="2.2.4")
        for layer, weights in layers.items():
            group = file.create_group(layer)
            group.attrs["weight_names"] = np.array([f"{layer}/{w}:0" for w in weights], "S")
            for weight, shape in weights.items():
                group[f"{layer}/{weight}:0"] = (dice.random(shape, np.float32) - 0.5) / 10


def main() -> None:
    works = {"keras": small_keras, "cntk": large_cntk, "huge": huge_keras}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=works, action="append")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cntk-python", help="an interpreter that can import CNTK 2.7")
    options = parser.parse_args()
    print("| Work | cudnn-convert | Peer | Its cost | Our time / its time |\n|---|---|---|---|---|")
    for name in options.only or works:
        with tempfile.TemporaryDirectory() as folder:
            for work, ours, label, peer in works[name](Path(folder), options):
                ratio = ours.seconds / peer.seconds
                print(f"| {work} | {ours} | {label} | {peer} | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    main()
