"""Reads the headerless files of trtexec's --loadInputs."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.tensors.spec import Array, Axis, InputSpec, is_fixed, shape_text


@dataclass(frozen=True)
class RawBytes:
    """Only the model can say what type and shape they have."""

    data: bytes


def raw_files(path: Path) -> dict[str, Path]:
    """The files that `x:x.bin,'in:0':y.bin` names. Empty for any other path, or where none of them exists."""
    pairs = [re.fullmatch(r"'?(.+?)'?:((?:[A-Za-z]:[\\/])?[^:]+)", piece) for piece in str(path).split(",")]
    files = {pair[1]: Path(pair[2]) for pair in pairs if pair}
    if os.path.lexists(path) or not all(pairs) or not any(map(os.path.lexists, files.values())):
        return {}
    return files


def decode_raw(raw: RawBytes, spec: InputSpec, given_shape: Sequence[int] | None) -> Array:
    """As in trtexec, the bytes are in the input's own type. Their number settles one dynamic axis."""
    if is_text(spec.dtype):
        raise InputError("a raw file cannot hold strings")
    shape: Sequence[Axis] | None = spec.shape if given_shape is None else given_shape
    if shape is None or sum(not is_fixed(axis) for axis in shape) > 1:
        raise InputError(f"a raw file does not tell its shape; give it, as in --shape {spec.name}:1x16")
    step = math.prod(filter(is_fixed, shape)) * spec.dtype.itemsize
    sizes = [axis if is_fixed(axis) else len(raw.data) // max(step, 1) for axis in shape]
    if math.prod(sizes) * spec.dtype.itemsize != len(raw.data):
        needed = f"{step:,}" if all(map(is_fixed, shape)) else f"a multiple of {step:,}"
        raise InputError(
            f"{spec.dtype.name} of shape {shape_text(shape)} takes {needed} bytes, "
            f"but its file has {len(raw.data):,}"
        )
    return np.frombuffer(raw.data, spec.dtype).reshape(sizes).copy()
