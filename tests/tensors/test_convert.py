import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from ml_dtypes import bfloat16, float8_e4m3fn, int4

from bisect_trt.errors import InputError
from bisect_trt.tensors.convert import to_type

NUMBER_TYPES = st.sampled_from(["?", "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]).map(np.dtype)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (np.array([0.1]), np.float32, [np.float32(0.1)]),
        (np.array([0.5, np.nan, -np.inf], np.float32), bfloat16, [0.5, np.nan, -np.inf]),
        (np.array([1.5], bfloat16), float8_e4m3fn, [1.5]),
        (np.array([-8, 7]), int4, [-8, 7]),
        (np.array([0, 1]), bool, [False, True]),
        ([0.1, 1], np.float16, [np.float16(0.1), 1]),
        ([0.1, 257], bfloat16, [0.10009765625, 256]),
        ([1.0, 2**53 + 1], np.int64, [1, 2**53 + 1]),
        ([2**64 - 1], np.uint64, [2**64 - 1]),
        ([True, 0, 1.0], bool, [True, False, True]),
        (["a", "é"], object, ["a", "é"]),
        (np.array(["é"]), object, ["é"]),
        (np.array(["é".encode()], object), object, ["é"]),
    ],
)
def test_converts(value, dtype, expected):
    converted = to_type(value, np.dtype(dtype))
    assert converted.dtype == dtype
    np.testing.assert_equal(converted.tolist(), expected)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.array([0.1], np.float32), np.float16, "expected float16, which cannot hold its value 0.1"),
        (np.array([0.1]), bfloat16, "cannot hold its value 0.1"),
        (np.array([1, 1e300]), np.float32, r"cannot hold its value 1e\+300"),
        (np.array([2**53 + 1]), np.float64, "cannot hold its value 9007199254740993"),
        (np.array([-1]), np.uint64, "cannot hold its value -1"),
        (np.array([np.nan]), np.int32, "cannot hold its value nan"),
        (np.array([1j]), np.float32, "expected float32, got complex128"),
        (np.array(["1"]), np.float32, "expected float32, got string"),
        (np.array([1], np.int32), object, "expected string, got int32"),
        (np.array([1.0], object), np.float32, "object array"),
        ([70000.0], np.float16, "cannot hold its value 70000"),
        ([1.5], np.int64, "cannot hold its value 1.5"),
        ([256], np.uint8, "cannot hold its value 256"),
        ([-1], np.uint64, "cannot hold its value -1"),
        ([2], bool, "cannot hold its value 2"),
        ([10**400], np.float32, "a value that float32 cannot"),
        (["1"], np.float32, "expected float32, got '1'"),
        (["\ud800"], object, "not UTF-8"),
        ([1, None], np.float32, "but holds int, null"),
        ([[1], [1, 2]], np.float32, "not a rectangular array"),
    ],
)
def test_refuses(value, dtype, message):
    with pytest.raises(InputError, match=message):
        to_type(value, np.dtype(dtype))


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(arrays(NUMBER_TYPES, 1), NUMBER_TYPES)
def test_an_array_converts_exactly_when_no_value_changes(array, dtype):
    with np.errstate(all="ignore"):
        # Python compares its integers and floats exactly.
        before, after = array.item(), array.astype(dtype).item()
    may_round = (array.dtype, dtype) == (np.float64, np.float32) and np.isfinite(after)
    if before == after or may_round or (np.isnan(float(before)) and dtype.kind == "f"):
        np.testing.assert_equal(to_type(array, dtype).item(), after)
    else:
        with pytest.raises(InputError):
            to_type(array, dtype)
