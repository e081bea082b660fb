"""python -m tests.differential --seeds 0:1000 --targets onnx keras

Converts many random Keras models, prints each fault as it is found, and then the counts.
"""

import argparse
import logging
import os
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np


def seeds(text):
    """`7`, `0:100` or `3,8,20:30`"""
    spans = [[int(bound) for bound in part.split(":")] for part in text.split(",")]
    return [seed for span in spans for seed in (range(*span) if span[1:] else span)]


def reason(detail):
    """A refusal's first cause, without the names and sizes that vary from model to model."""
    lines = detail.splitlines() or [""]
    cause = lines[1] if lines[1:] and lines[0].endswith(":") else lines[0]
    return re.sub(r"\S+/|_\d+\b", "", cause).strip()[:150]


def main():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from tests.differential.judge import FAULTS, TARGETS, judge, save
    from tests.differential.models import random_sample

    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:100", help=seeds.__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--show", action="store_true", help="print every model and verdict")
    parser.add_argument("--keep", type=Path, help="a folder in which the files stay")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    tally = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            folder = Path(options.keep or scratch) / str(seed)
            folder.mkdir(parents=True, exist_ok=True)
            sample = random_sample(seed)
            source = save(sample, folder)
            if options.keep:
                (folder / "recipe.txt").write_text("\n".join(sample.recipe))
                np.savez(folder / "inputs.npz", *sample.inputs)
                np.savez(folder / "outputs.npz", *sample.outputs)
            if options.show:
                print(f"seed {seed}:", *sample.recipe, sep="\n    ")
            for target in options.targets:
                kind, detail = judge(sample, source, target)
                tally[target, kind]["" if kind in FAULTS else reason(detail)].append(seed)
                if options.show or kind in FAULTS:
                    route = f"{sample.package} {source and source.suffix} to .{target}"
                    print(f"seed {seed}, {route}: {kind} {detail}", flush=True)
    for (target, kind), by_reason in sorted(tally.items()):
        print(f"{target}: {sum(map(len, by_reason.values()))} {kind}")
        for cause, found in sorted(by_reason.items(), key=lambda item: -len(item[1])):
            if kind != "right":
                print(f"  {len(found):5}  {cause} (seeds {','.join(map(str, found[:8]))})")
    return any(kind in FAULTS for _, kind in tally)


sys.exit(main())
