import json

import pytest

from cudnn_convert import Refused, UnreadableSource
from cudnn_convert.core.notes import listed
from cudnn_convert.errors import reading


def test_a_parsers_error_is_damage():
    with pytest.raises(UnreadableSource, match=r"model.h5 is damaged"), reading("model.h5"):
        json.loads("{")


def test_an_error_in_our_own_code_is_not():
    with (
        pytest.raises(Refused, match=r"does not understand.*notes") as refusal,
        reading("model.h5"),
    ):
        listed([1])
    assert "damaged" not in str(refusal.value)
