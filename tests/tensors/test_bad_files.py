import base64
import io
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy

from bisect_trt.errors import InputError
from bisect_trt.tensors import refusal
from bisect_trt.tensors.feeds import load_feeds
from bisect_trt.tensors.spec import InputSpec
from bisect_trt.tensors.write import inputs_json

X = np.zeros((20, 30), np.float32)


class FailsIfUnpickled:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def written(save, *arguments):
    stream = io.BytesIO()
    save(stream, *arguments)
    return stream.getvalue()


def zipped(name, data, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.writestr(name, data)
    return stream.getvalue()


def polygraphy_file(kind, field, data):
    return json.dumps([{"x": {field: base64.b64encode(data).decode(), "polygraphy_class": kind}}]).encode()


def npy_header(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, header)


def tensor_proto(**fields):
    return onnx.TensorProto(name="x", data_type=onnx.TensorProto.FLOAT, **fields).SerializeToString()


def refusal_of(path):
    with pytest.raises(InputError) as refusal:
        load_feeds(path, [InputSpec("x", X.dtype, None)])
    [message] = str(refusal.value).splitlines()
    assert message.startswith(str(path))
    return message.removeprefix(str(path))


PICKLE = pickle.dumps(FailsIfUnpickled())
OBJECT_NPY = written(np.save, np.array([FailsIfUnpickled()]))
HUGE_NPY = npy_header((10**6, 10**6))
BAD_FILES = {
    "inputs.pt": (PICKLE, "never read"),
    "pickle.json": (PICKLE, "never read"),
    "object.npy": (OBJECT_NPY, "never read"),
    "object.npz": (zipped("x.npy", OBJECT_NPY), "never read"),
    "torch.npz": (zipped("archive/data.pkl", PICKLE), "never read"),
    "object.json": (polygraphy_file("ndarray", "array", OBJECT_NPY), "never read"),
    "torch.json": (polygraphy_file("Tensor", "tensor", PICKLE), "never read"),
    "formatted.json": (polygraphy_file("FormattedArray", "array", b""), "engine's own layout"),
    "old.json": (b'[{"x": {"array": "", "__polygraphy_encoded_ndarray": ""}}]', "save it again"),
    "huge.npy": (HUGE_NPY, "header claims"),
    "huge.npz": (zipped("x.npy", HUGE_NPY), "header claims"),
    "huge.json": (polygraphy_file("ndarray", "array", HUGE_NPY), "header claims"),
    "huge.pb": (tensor_proto(dims=[10**6, 10**6]), "claims shape"),
    "huge.safetensors": (struct.pack("<Q", 2**60) + b"{}", "not a valid safetensors"),
    "deep.npy": (b"\x93NUMPY\x01\x00" + struct.pack("<H", 9001) + b"-" * 9000 + b"1", "not a valid .npy"),
    "vast_and_empty.npy": (npy_header((0, 2**61), "<V2"), "cannot be converted"),
    "negative.npy": (npy_header((-1,)), "header claims"),
    "sizeless.npy": (npy_header((10**12,), "<U0"), "neither numbers nor strings"),
    "wrapped_size.npy": (npy_header((2,), f"<U{2**64}"), "<U"),
    "bzip2.npz": (zipped("x.npy", written(np.save, X), zipfile.ZIP_BZIP2), "numpy does not use"),
    "external.pb": (tensor_proto(data_location=onnx.TensorProto.EXTERNAL), "another file"),
    "deep.json": (b"[" * 1_000_000, "nested too deeply"),
    "high_rank.json": (b"[" * 100 + b"1" + b"]" * 100, "nested too deeply"),
    "empty.json": (b"", "not valid JSON"),
    "no_samples.json": (b"[]", "no samples"),
}
GOOD_FILES = {
    "x.npy": written(np.save, X),
    "x.npz": written(np.savez, X),
    "x.json": inputs_json({"x": X}),
    "x.safetensors": safetensors.numpy.save({"x": X}),
    "x.pb": onnx.numpy_helper.from_array(X, "x").SerializeToString(),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_in_one_line(tmp_path, name):
    data, reason = BAD_FILES[name]
    (tmp_path / name).write_bytes(data)
    assert reason in refusal_of(tmp_path / name)


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("name", GOOD_FILES)
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    (tmp_path / name).write_bytes(GOOD_FILES[name][: int(kept * len(GOOD_FILES[name]))])
    message = refusal_of(tmp_path / name)
    assert "valid" in message or "truncated" in message


def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(refusal, "MAX_EXPANDED_BYTES", X.nbytes - 1)
    np.savez_compressed(tmp_path / "x.npz", x=X)
    assert "over the limit" in refusal_of(tmp_path / "x.npz")


@pytest.mark.parametrize("name", ["absent.json", "n" * 300, "nul\0.json"])
def test_an_unreadable_path_is_refused(tmp_path, name):
    assert "cannot be read" in refusal_of(tmp_path / name)


def test_a_folder_without_tensors_is_refused(tmp_path):
    assert "the folder has no .json, .npy" in refusal_of(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal_of(tmp_path / "pipe")
