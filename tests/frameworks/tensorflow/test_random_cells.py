"""Random cells and wrappers, with and without their graph: right or refused, never wrong."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import cudnn_convert
from cudnn_convert.errors import Refused
from tests.cases import assert_close, run_in_torch
from tests.frameworks.tensorflow import graphs, random_cells


def exported(source, facts):
    """The stacks, their weights, and whether we claim that they are the whole model."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "out.safetensors")
        report = cudnn_convert.convert(source, path, facts=facts)
        state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    checkpoint = cudnn_convert.load(source, facts=facts)
    return report.stacks, state, not (checkpoint.other_computation or checkpoint.tensors)


def judge(folder, with_graph):
    """Returns what happened, and fails if that is wrong."""
    about = json.loads((folder / "about.json").read_text())
    x, y = np.load(folder / "probes.npz").values()
    facts = {}
    if not with_graph:
        bare = shutil.copytree(folder, folder / "bare", ignore=shutil.ignore_patterns("*.meta"))
        if not about["summary"]["kind"].startswith("cudnn"):  # those cells have no options
            with pytest.raises(Refused):
                cudnn_convert.convert(bare / "model.ckpt", bare / "out.safetensors")
        if about["facts"] is None:
            return "refused"
        folder, facts = bare, about["facts"]
    try:
        stacks, state, is_whole = exported(folder / "model.ckpt", facts)
    except Refused as refusal:
        assert "cannot express" in str(refusal) or (not with_graph and "lacks" in str(refusal))
        assert not (about["is_standard"] and with_graph)
        return "refused"
    if not about["is_plain"]:
        assert not is_whole
        if not about["layers_feed"]:
            # The layers on one side of a projection wrapper may still be one stack.
            is_cut = "projection" in about["summary"]["wrappers"]
            deepest = max(len(about["summary"]["pattern"]) - 1, 1) if is_cut else 1
            assert all(stack.num_layers <= deepest for stack in stacks)
        return "parts"
    if about["has_surroundings"]:
        assert not (is_whole and with_graph)
        return "parts"
    # The two towers of a deep bidirectional model are two stacks, side by side.
    stacks = sorted(stacks, key=lambda stack: stack.go_backwards)
    assert_close(np.concatenate([run_in_torch(state, stack, x) for stack in stacks], 2), y)
    if with_graph:
        assert is_whole == (len(stacks) == 1 and not about["has_lengths"])
    return "exact"


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("seed", range(24))
def test_tensorflow_2s_copies_of_the_cells(seed, tmp_path):
    random_cells.record(seed, tmp_path / "model")
    for with_graph in (True, False):
        judge(tmp_path / "model", with_graph)


@graphs.needs_tensorflow_1
def test_tensorflow_1(tmp_path):
    graphs.in_tensorflow_1(Path(random_cells.__file__).read_text(), tmp_path, "0", "19")
    verdicts = [judge(folder, graph) for folder in tmp_path.iterdir() for graph in (True, False)]
    assert {*verdicts} == {"exact", "parts", "refused"}
