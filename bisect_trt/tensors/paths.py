"""Picks the reader for a file or a folder."""

import re
import stat
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from bisect_trt.errors import InputError
from bisect_trt.tensors.json_file import read_json
from bisect_trt.tensors.numpy_file import read_npy, read_npz
from bisect_trt.tensors.refusal import located, quoted, refused_as
from bisect_trt.tensors.safetensors_file import read_safetensors
from bisect_trt.tensors.sample import Sample
from bisect_trt.tensors.tensor_proto_file import decode_tensor_proto, read_tensor_proto

# Which half of an ONNX test_data_set folder is wanted.
Role = Literal["input", "output"]

_READERS: dict[str, Callable[[bytes], list[Sample]]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".pb": read_tensor_proto,
    ".safetensors": read_safetensors,
}
_PICKLE_SUFFIXES = {".ckpt", ".pickle", ".pkl", ".pt", ".pth"}


def read_path(path: Path, role: Role) -> list[Sample]:
    with located(str(path)), refused_as("cannot be read"):
        is_folder = path.is_dir()
    return _read_folder(path, role) if is_folder else _read_file(path)


def _read_file(path: Path) -> list[Sample]:
    suffix = path.suffix.lower()
    with located(str(path)):
        if suffix in _PICKLE_SUFFIXES:
            raise InputError("pickles and torch.save files are never read; save as .npz or safetensors")
        samples = _READERS.get(suffix, read_json)(_contents(path))
        if not samples:
            raise InputError("holds no samples")
    return [replace(sample, origin=str(path)) for sample in samples]


def _read_folder(folder: Path, role: Role) -> list[Sample]:
    if _numbered(folder, rf"{role}_(\d+)\.pb"):
        return [_read_test_data_set(folder, role)]
    if data_sets := _numbered(folder, r"test_data_set_(\d+)"):
        return [_read_test_data_set(data_set, role) for data_set in data_sets]
    if iterations := _numbered(folder, r"(\d+)\.json"):
        return [sample for iteration in iterations for sample in _read_file(iteration)]
    with located(str(folder)):
        raise InputError(f"the folder has no 0000000000.json, {role}_0.pb or test_data_set_0")


def _read_test_data_set(folder: Path, role: Role) -> Sample:
    values: dict[str, object] = {}
    for file in _numbered(folder, rf"{role}_(\d+)\.pb"):
        with located(str(file)):
            name, array = decode_tensor_proto(_contents(file))
            if name in values:
                raise InputError(f"an earlier file also holds a tensor named {quoted(name)}")
        values[name or file.name] = array
    return Sample(values, positional=True, origin=str(folder))


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """The entries that match, in the order of the number in their name, so that 10 follows 9."""
    with located(str(folder)), refused_as("cannot be read"):
        matches = [(re.fullmatch(pattern, entry.name), entry) for entry in folder.iterdir()]
    return [entry for _, entry in sorted((int(match[1]), entry) for match, entry in matches if match)]


def _contents(path: Path) -> bytes:
    with refused_as("cannot be read"):
        # A device or a pipe may never end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("not a regular file")
        return path.read_bytes()
