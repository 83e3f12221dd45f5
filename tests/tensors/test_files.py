import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from ml_dtypes import bfloat16

from bisect_trt.tensors.feeds import load_feeds, load_observed
from bisect_trt.tensors.spec import InputSpec
from bisect_trt.tensors.write import inputs_json

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SPECS = [InputSpec("x", X.dtype, (2, 3))]
WRITERS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "named.npz": lambda path, x: np.savez_compressed(path, extra=x[0], x=x),
    "unnamed.npz": np.savez,
    "x.safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path),
    "named.pb": lambda path, x: onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), path),
    "object.json": lambda path, x: path.write_text(json.dumps({"x": x.tolist()})),
    "list.json": lambda path, x: path.write_text(json.dumps([{"x": x.astype(int).tolist()}])),
    "bare.json": lambda path, x: path.write_text(json.dumps(x.tolist())),
    "polygraphy.json": lambda path, x: path.write_bytes(inputs_json({"x": x})),
}


def save_data_set(folder, role, arrays, names):
    folder.mkdir(exist_ok=True)
    for index, (array, name) in enumerate(zip(arrays, names, strict=True)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"{role}_{index}.pb")


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int64, bool])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_back_what_was_saved(tmp_path, name, dtype):
    path = tmp_path / "données d'entrée" / name
    path.parent.mkdir()
    WRITERS[name](path, X.astype(dtype))
    [feeds] = load_feeds(path, [InputSpec("x", np.dtype(dtype), (2, 3))])
    assert list(feeds) == ["x"]
    np.testing.assert_array_equal(feeds["x"], X.astype(dtype), strict=True)
    assert feeds["x"].flags.c_contiguous


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_encoding_and_line_ends_make_no_difference(tmp_path, encoding):
    path = tmp_path / "inputs.json"
    path.write_text(json.dumps({"x": X.tolist()}, indent=1), encoding=encoding, newline="\r\n")
    np.testing.assert_array_equal(load_feeds(path, SPECS)[0]["x"], X)


def test_strings_in_a_file_are_values_and_never_paths(tmp_path):
    (tmp_path / "inputs.json").write_text('["a.npy", "b.npy"]')
    [feeds] = load_feeds(tmp_path / "inputs.json", [InputSpec("text", np.dtype(object), (2,))])
    assert feeds["text"].tolist() == ["a.npy", "b.npy"]


def test_a_test_data_set_goes_by_name_where_names_match(tmp_path):
    save_data_set(tmp_path, "input", [X + 1, X], ["y", "x"])
    save_data_set(tmp_path, "output", [X + 2], ["z"])
    np.testing.assert_array_equal(load_feeds(tmp_path, SPECS)[0]["x"], X)
    np.testing.assert_array_equal(load_observed(tmp_path)[0]["z"], X + 2)


def test_a_test_data_set_goes_by_number_where_they_do_not(tmp_path):
    save_data_set(tmp_path, "input", [X + index for index in range(11)], [""] * 11)
    [feeds] = load_feeds(tmp_path, [InputSpec(f"in{index}", X.dtype, None) for index in range(11)])
    assert [array[0, 0] for array in feeds.values()] == list(range(11))


def test_a_folder_of_test_data_sets_gives_a_sample_each(tmp_path):
    for index in (10, 2, 0):
        save_data_set(tmp_path / f"test_data_set_{index}", "input", [X + index], ["x"])
    assert [feeds["x"][0, 0] for feeds in load_feeds(tmp_path, SPECS)] == [0, 2, 10]
