import numpy as np
import pytest

from cudnn_convert.containers import spill
from cudnn_convert.core import arrays
from cudnn_convert.core.tensor import Tensor
from cudnn_convert.errors import Refused

BFLOAT16 = arrays.dtype_named("bfloat16")


@pytest.mark.parametrize("shape", [(1, 1), (300, 5), (129, 517)])
def test_contiguous_keeps_the_values_of_a_transposed_view(shape):
    view = np.random.default_rng(0).standard_normal(shape).T
    result = arrays.contiguous(view)
    assert result.flags.c_contiguous
    assert np.array_equal(result, view)


def test_overflow_is_refused_but_infinity_passes():
    assert arrays.cast(np.float32([np.inf, 1]), arrays.FLOAT16).tolist() == [np.inf, 1]
    with pytest.raises(Refused, match="70000 is too large for float16"):
        arrays.cast(np.float32([1, 70000]), arrays.FLOAT16)


def test_identical_sees_one_element_and_accepts_nan():
    first = np.full((700, 900), np.nan, np.float32)
    second = first.astype(np.float64, order="F")
    assert arrays.identical(first, second)
    second[-1, -1] = 0
    assert not arrays.identical(first, second)


@pytest.mark.parametrize("row", [0, 255, 256, 511, 512, 599])
def test_identical_sees_every_band_of_a_transposed_matrix(row):
    first = np.random.default_rng(0).random((600, 1100), np.float32)
    second = np.asfortranarray(first)
    assert arrays.identical(first, second)
    second[row, -1] += 1
    assert not arrays.identical(first, second)
    assert not arrays.identical(second, first)


def test_the_two_half_types_meet_in_float32():
    assert arrays.common_dtype([arrays.FLOAT16, BFLOAT16]) == np.float32
    assert arrays.nearest_dtype(BFLOAT16, [arrays.FLOAT16, arrays.FLOAT32]) == np.float32


def test_arrays_past_the_memory_budget_come_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_IN_MEMORY_BYTES", 10)
    values = {"a": np.arange(3, dtype=np.int8), "b": np.arange(15.0).reshape(3, 5).T}
    values["c"] = np.arange(7).astype(BFLOAT16)
    found = spill.load_all({name: Tensor.of(array) for name, array in values.items()}, tmp_path)
    assert all(np.array_equal(found[name], values[name]) for name in values)
    assert not found["b"].flags.writeable
    assert not list(tmp_path.iterdir())
