"""The files of trtexec's --loadInputs and --exportOutput, written here as its source writes them."""

from pathlib import Path

import numpy as np
import pytest

from bisect_trt.errors import InputError
from bisect_trt.tensors.feeds import load_feeds, load_observed
from bisect_trt.tensors.spec import InputSpec

X = np.arange(6, dtype=np.float32).reshape(2, 3)
EXPORTED = """[
  { "name" : "info_nan"
  , "dimensions" : "2x3"
  , "values" : [ 0.5, 1e-05, inf, -inf, nan, -nan ]
  }
, { "name" : "count"
  , "dimensions" : ""
  , "values" : [ 7 ]
  }
]
"""


@pytest.fixture(autouse=True)
def raw_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X.tofile("x.bin")


def test_raw_files_take_the_type_and_shape_of_their_inputs():
    np.int64(5).tofile("ids")
    specs = [InputSpec("x", X.dtype, ("n", 3)), InputSpec("in:0", np.dtype(np.int64), ())]
    [feeds] = load_feeds("x:x.bin,'in:0':ids", specs)
    np.testing.assert_array_equal(feeds["x"], X, strict=True)
    np.testing.assert_array_equal(feeds["in:0"], np.int64(5), strict=True)


def test_a_given_shape_settles_several_dynamic_axes():
    specs = [InputSpec("x", X.dtype, ("n", "m"))]
    assert load_feeds("x:x.bin", specs, shapes={"x": (3, 2)})[0]["x"].shape == (3, 2)
    with pytest.raises(InputError, match="has a shape of its own"):
        load_feeds({"x": X}, specs, shapes={"x": (3, 2)})


@pytest.mark.parametrize(
    ("source", "dtype", "shape", "message"),
    [
        ("x:x.bin", "f2", (2, 3), r"float16 of shape \[2, 3\] takes 12 bytes, but its file has 24"),
        ("x:x.bin", "f4", ("n", 4), "a multiple of 16 bytes"),
        ("x:x.bin", "f4", ("n", "m"), "--shape x:"),
        ("x:x.bin,y:absent.bin", "f4", (2, 3), "absent.bin: cannot be read"),
        ("x:x.bin,x:x.bin", "f4", (2, 3), "names an input twice"),
        ("x.bin", "f4", (2, 3), "NAME:x.bin"),
    ],
)
def test_a_raw_file_that_does_not_fit_is_refused(source, dtype, shape, message):
    with pytest.raises(InputError, match=message):
        load_feeds(source, [InputSpec("x", np.dtype(dtype), shape)])


def test_exported_outputs_are_read_with_their_inf_and_nan():
    Path("out.json").write_text(EXPORTED)
    [observed] = load_observed("out.json")
    np.testing.assert_equal(observed["info_nan"], [[0.5, 1e-5, np.inf], [-np.inf, np.nan, np.nan]])
    assert (observed["count"].shape, observed["count"]) == ((), 7)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_exported_outputs_take_the_models_types(dtype):
    Path("out.json").write_text(EXPORTED)
    assert load_observed("out.json", dtypes={"count": np.dtype(dtype)})[0]["count"].dtype == dtype


@pytest.mark.parametrize(
    ("text", "message"),
    [(EXPORTED[:-9], "not a valid trtexec"), (EXPORTED.replace("2x3", "4"), "do not fill")],
)
def test_damaged_outputs_are_refused(text, message):
    Path("out.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_observed("out.json")
