import shlex

import numpy as np
import pytest

import cudnn_convert
from cudnn_convert import Refused
from tests.cases import assert_recorded_outputs, case, cases


@pytest.mark.parametrize("recorded", cases("raw"), ids=str)
def test_a_buffer_comes_back_from_torchs_names_bit_for_bit(recorded, tmp_path):
    cudnn_convert.convert(recorded.entry, tmp_path / "named.npz", facts=recorded.facts)
    report = cudnn_convert.convert(tmp_path / "named.npz", tmp_path / "packed.npy")
    assert np.array_equal(np.load(tmp_path / "packed.npy"), np.load(recorded.entry).ravel())
    printed = shlex.split(report.stacks[0].usage)[1::2]
    assert_recorded_outputs(recorded, tmp_path / "packed.npy", tmp_path, printed)


def test_any_shape_and_byte_order_is_flattened_in_c_order(tmp_path):
    recorded = case("raw/lstm_1layer")
    np.save(tmp_path / "in.npy", np.load(recorded.entry).reshape(7, -1).astype(">f4", order="F"))
    assert_recorded_outputs(recorded, tmp_path / "in.npy", tmp_path)


def test_sizes_that_do_not_fit_are_refused(tmp_path):
    recorded = case("raw/lstm_1layer")
    facts = recorded.facts | {"hidden_size": 6}
    with pytest.raises(Refused, match="392"):
        cudnn_convert.convert(recorded.entry, tmp_path / "out.npz", facts=facts)
