"""The recorded cases in tests/data, and torch.nn as the judge of converted weights."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"


@dataclass(frozen=True)
class Case:
    """A checkpoint that a real framework wrote, with the outputs that it computed."""

    folder: Path

    def __str__(self):
        return f"{self.folder.parent.name}/{self.folder.name}"

    @cached_property
    def about(self):
        return json.loads((self.folder / "case.json").read_text(encoding="utf-8"))

    @cached_property
    def probes(self):
        path = self.folder / "probes.npz"
        return dict(np.load(path)) if path.exists() else {}

    @property
    def entry(self):
        return self.folder / self.about["entry"]

    @property
    def stacks(self):
        return self.about["stacks"]

    @property
    def refuse(self):
        return self.about.get("refuse")

    @property
    def facts(self):
        """What the file does not state, as the API's `facts`."""
        facts = {}
        for key, value in (self.about.get("unstated") or {}).items():
            nested = isinstance(value, dict)
            facts |= {f"{key}:{k}": v for k, v in value.items()} if nested else {key: value}
        return facts

    @property
    def flags(self):
        return [f"--set={key}={value}" for key, value in self.facts.items()]

    @property
    def tolerance(self):
        half = any(mark in self.folder.name for mark in ("half", "float16", "fp16", "bf16"))
        return self.about.get("tolerance", 2e-3 if half else 5e-5)

    def probe(self, index=0):
        """The input and output of one stack, time-major, with output t belonging to input t."""
        stack = self.stacks[index]
        x, y = (self.probes[f"{stack['probe']}.{side}"] for side in "xy")
        in_processing_order = stack.get("go_backwards") and self.folder.parent.name == "keras"
        return x, y[::-1] if in_processing_order else y


def case(name):
    return Case(DATA / name)


def cases(*families):
    """Of these families, or of all."""
    folders = (path.parent for path in sorted(DATA.glob("*/*/case.json")))
    return [Case(folder) for folder in folders if not families or folder.parent.name in families]


def convertible(*families):
    return [found for found in cases(*families) if found.stacks and not found.refuse]


def error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return np.abs(found - expected).max() / max(1.0, np.abs(expected).max())


def assert_close(found, expected, tolerance=5e-5):
    assert np.shape(found) == np.shape(expected)
    assert error(found, expected) <= tolerance


def run_in_torch(state, stack, x):
    """Builds the constructor that the report printed, loads the stack into it and runs it."""
    import torch

    module = eval(stack.usage, {"nn": torch.nn}).double()
    module.batch_first = False
    prefix = f"{stack.target_name}." if stack.target_name else ""
    module.load_state_dict(
        {key: torch.as_tensor(state[prefix + key]) for key in module.state_dict()}
    )
    x = torch.from_numpy(np.array(x, np.float64))
    with torch.no_grad():
        y = module(x.flip(0))[0].flip(0) if stack.go_backwards else module(x)[0]
    return y.numpy()


def assert_recorded_outputs(recorded, source, scratch, facts=None, names=None, **options):
    """Exports `source` to safetensors; torch.nn must give each of the case's recorded outputs.

    Stacks are matched by name. A case's only stack may have become a run of stacks, or two halves.
    `names` are those in `source`, if they are not the recorded ones.
    """
    from safetensors.torch import load_file

    import cudnn_convert

    path = scratch / "judged.safetensors"
    facts = recorded.facts if facts is None else facts
    report = cudnn_convert.convert(source, path, facts=facts, force=True, **options)
    state = load_file(path)
    names = names or [stack["name"] for stack in recorded.stacks]
    for index, stacks in enumerate(_by_name(names, report.stacks)):
        x, y = recorded.probe(index)
        errors = [error(output, y) for output in _outputs(state, stacks, x)]
        assert min(errors, default=np.inf) <= recorded.tolerance, names[index]
    return report


def _by_name(names, stacks):
    """For each recorded stack, those that it has become."""
    if len(names) == 1:
        return [stacks]
    # TensorFlow puts the model's name before a layer's, and may number it.
    groups = [
        [stack for stack in stacks if stack.name == name]
        or [stack for stack in stacks if re.fullmatch(rf".*/{re.escape(name)}(_\d+)?", stack.name)]
        for name in names
    ]
    if any(groups):
        return groups
    assert len(stacks) == len(names)  # the file holds none of the names, so the order decides
    return [[stack] for stack in stacks]


def _outputs(state, stacks, x):
    """Of all the stacks one after another, and of two as the halves of a bidirectional layer."""
    if len(stacks) == 2 and all(stack.input_size == x.shape[2] for stack in stacks):
        yield np.concatenate([run_in_torch(state, stack, x) for stack in stacks], axis=2)
    for stack in stacks:
        if stack.input_size != x.shape[2]:
            return
        x = run_in_torch(state, stack, x)
    yield x
