"""The judge of most other tests must itself fail when it should."""

import pytest
from safetensors.numpy import load_file, save_file

import cudnn_convert
from tests.cases import assert_recorded_outputs, case


def test_swapped_names_do_not_pass(tmp_path):
    recorded, path = case("cntk/two_stacks"), tmp_path / "swapped.safetensors"
    cudnn_convert.convert(recorded.entry, path)
    other = {"encoder": "decoder", "decoder": "encoder"}
    swapped = {}
    for key, array in load_file(path).items():
        name, dot, rest = key.partition(".")
        swapped[other.get(name, name) + dot + rest] = array.copy()
    path.unlink()
    save_file(swapped, path)
    with pytest.raises(AssertionError, match="encoder"):
        assert_recorded_outputs(recorded, path, tmp_path, assume_defaults=True)
