import pytest
import torch

import cudnn_convert
from cudnn_convert import UnreadableSource
from cudnn_convert.containers.json_text import parse_json


def test_growth_is_summed_over_the_file(tmp_path):
    state = {f"t{index}": torch.zeros(1).expand(50_000_000) for index in range(40)}
    torch.save(state, tmp_path / "small.pt")
    with pytest.raises(UnreadableSource, match=r"all of .*past the limit"):
        cudnn_convert.convert(tmp_path / "small.pt", tmp_path / "huge.safetensors")


def test_the_nesting_of_json_is_limited_but_brackets_in_text_do_not_count():
    assert parse_json('["' + '[\\"' * 999 + '"]', "text") == ['["' * 999]
    with pytest.raises(UnreadableSource, match="nesting of text is 201"):
        parse_json("[" * 201 + "]" * 201, "text")
