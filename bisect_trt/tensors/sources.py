"""Splits whatever the caller passed, paths or objects, into samples."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bisect_trt.errors import InputError
from bisect_trt.tensors.arrays import is_array
from bisect_trt.tensors.paths import Role, read_path
from bisect_trt.tensors.sample import Sample


def read_samples(source: object, role: Role) -> list[Sample]:
    samples = _split(source, role)
    if not samples:
        raise InputError(f"the list of {role}s holds no samples")
    if len(samples) == 1:
        return samples
    return [
        replace(sample, origin=f"{sample.origin}, sample {number}".removeprefix(", "))
        for number, sample in enumerate(samples, start=1)
    ]


def _split(source: object, role: Role) -> list[Sample]:
    if isinstance(source, str | os.PathLike):
        return read_path(Path(source), role)
    if isinstance(source, Mapping):
        return [Sample({str(name): value for name, value in source.items()})]
    if isinstance(source, list) and all(isinstance(item, str | os.PathLike | Mapping) for item in source):
        return [sample for item in source for sample in _split(item, role)]
    # Torch-TensorRT takes its positional inputs as a list.
    if isinstance(source, tuple) or (isinstance(source, list) and all(map(is_array, source))):
        return [Sample.unnamed(source)]
    return [Sample.unnamed([source])]
