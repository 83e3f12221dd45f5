"""Finds the samples in a file, a folder or a pattern, and picks the reader for each."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from bisect_trt.errors import InputError
from bisect_trt.tensors.files import check_regular, contents, entries, is_pattern, matches
from bisect_trt.tensors.json_file import read_json
from bisect_trt.tensors.loader_script import script_call
from bisect_trt.tensors.numpy_file import read_npy, read_npz
from bisect_trt.tensors.raw_file import RawBytes, raw_files
from bisect_trt.tensors.refusal import located, quoted, refused_as
from bisect_trt.tensors.safetensors_file import read_safetensors
from bisect_trt.tensors.sample import Found, Sample
from bisect_trt.tensors.tensor_proto_file import decode_tensor_proto, read_tensor_proto
from bisect_trt.tensors.trtexec_file import is_trtexec_output, read_trtexec_output

# Which half of an ONNX test_data_set folder is wanted.
Role = Literal["input", "output"]

# Each of these formats holds one sample, so a file can be counted without being read.
_READERS: dict[str, Callable[[bytes], list[Sample]]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".pb": read_tensor_proto,
    ".safetensors": read_safetensors,
}
_SAMPLE_SUFFIXES = (".json", *_READERS)
_SAMPLE_KINDS = f"{', '.join(_SAMPLE_SUFFIXES[:-1])} or {_SAMPLE_SUFFIXES[-1]}"
_PICKLE_SUFFIXES = {".ckpt", ".pickle", ".pkl", ".pt", ".pth"}
_RAW_SUFFIXES = {".bin", ".dat", ".raw"}


def find_in_path(path: Path, role: Role) -> Iterator[Found]:
    if files := raw_files(path):
        with located(str(path)):
            if len(files) <= str(path).count(","):
                raise InputError("names an input twice")
        yield Found.in_hand(Sample({name: _raw(file) for name, file in files.items()}), str(path), False)
        return
    for each in _matched(path) if is_pattern(path) else [path]:
        with located(str(each)), refused_as("cannot be read"):
            is_folder = each.is_dir()
        yield from _find_in_folder(each, role) if is_folder else _find_in_file(each)


def paths_named(path: Path) -> list[Path]:
    """The files and folders that a source stands for, as far as they exist."""
    if call := script_call(path):
        named = [call[0]]
    else:
        named = list(raw_files(path).values()) or (matches(path) if is_pattern(path) else [path])
    return list(filter(os.path.exists, named))


def paths_among(source: object) -> tuple[str, ...]:
    """The files and folders in an argument of the library, wherever the caller's folder is later."""
    if isinstance(source, list | tuple):
        return tuple(path for each in source for path in paths_among(each))
    named = paths_named(Path(source)) if isinstance(source, str | os.PathLike) else []
    return tuple(map(os.path.abspath, named))


def _matched(pattern: Path) -> list[Path]:
    matched = matches(pattern)
    if found := _sample_files(matched) or list(filter(os.path.isdir, matched)):
        return found
    with located(str(pattern)):
        raise InputError(f"no {_SAMPLE_KINDS} file has this name or matches it as a pattern")


def _find_in_folder(folder: Path, role: Role) -> Iterator[Found]:
    listed = entries(folder)
    if _named_like(listed, rf"{role}_\d+\.pb"):
        yield _data_set(folder, role)
    elif data_sets := _named_like(listed, r"test_data_set_\d+"):
        yield from (_data_set(data_set, role) for data_set in data_sets)
    elif files := _sample_files(_named_like(listed, r"(?!(in|out)put_\d+\.pb$).*")):
        for file in files:
            yield from _find_in_file(file)
    else:
        with located(str(folder)):
            raise InputError(f"the folder has no {_SAMPLE_KINDS} file of {role}s, and no test_data_set_0")


def _sample_files(paths: Sequence[Path]) -> list[Path]:
    """Beside 0.npz and cat.npz, a labels.npy is no sample. Beside any sample, neither is a config.json."""
    files = [path for path in paths if path.suffix.lower() in _SAMPLE_SUFFIXES]
    numbered = {file for file in files if file.stem.isdecimal()}
    suffixes = {file.suffix.lower() for file in numbered or files} - {".json"}
    return [file for file in files if file in numbered or file.suffix.lower() in suffixes] or files


def _find_in_file(path: Path) -> Iterator[Found]:
    suffix = path.suffix.lower()
    with located(str(path)):
        if suffix in _PICKLE_SUFFIXES:
            raise InputError("pickles and torch.save files are never read; save as .npz or safetensors")
        check_regular(path)
    if suffix in _READERS:
        yield Found(partial(_read_file, path.absolute(), str(path)), str(path))
    else:
        yield from (Found.in_hand(sample, str(path), can_wait=False) for sample in _read_json_file(path))


def _read_file(path: Path, origin: str) -> Sample:
    with located(origin):
        return _READERS[path.suffix.lower()](contents(path))[0]


def _read_json_file(path: Path) -> list[Sample]:
    with located(str(path)):
        data = contents(path)
        try:
            samples = read_trtexec_output(data) if is_trtexec_output(data) else read_json(data)
        except InputError as error:
            if path.suffix.lower() not in _RAW_SUFFIXES:
                raise
            raise InputError(f"a raw file needs its input's name in front, as in NAME:{path.name}") from error
        if not samples:
            raise InputError("holds no samples")
    return samples


def _raw(file: Path) -> RawBytes:
    with located(str(file)):
        if file.suffix.lower() in (*_SAMPLE_SUFFIXES, *_PICKLE_SUFFIXES):
            raise InputError("only a raw file, with no header, takes an input's name in front")
        return RawBytes(contents(file))


def _data_set(folder: Path, role: Role) -> Found:
    files = [(file.absolute(), str(file)) for file in _named_like(entries(folder), rf"{role}_\d+\.pb")]
    return Found(partial(_read_data_set, files), str(folder))


def _read_data_set(files: Sequence[tuple[Path, str]]) -> Sample:
    values: dict[str, object] = {}
    for file, origin in files:
        with located(origin):
            name, array = decode_tensor_proto(contents(file))
            if name in values:
                raise InputError(f"an earlier file also holds a tensor named {quoted(name)}")
        values[name or file.name] = array
    return Sample(values, positional=True)


def _named_like(paths: Sequence[Path], pattern: str) -> list[Path]:
    return [path for path in paths if re.fullmatch(pattern, path.name, re.DOTALL)]
