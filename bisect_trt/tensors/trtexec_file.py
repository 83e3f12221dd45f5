"""Reads the file of trtexec's --exportOutput."""

import json
import math
import re
from dataclasses import dataclass

import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.tensors.convert import to_own_type, to_type
from bisect_trt.tensors.dtypes import DType, is_float
from bisect_trt.tensors.refusal import located, quoted, refused_as
from bisect_trt.tensors.sample import Sample
from bisect_trt.tensors.spec import Array

_OPENING = re.compile(rb'\s*\[\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"dimensions"\s*:\s*"')
# C++ prints these in a way that JSON does not take. Strings are matched only to be passed over.
_NOT_FINITE = re.compile(rb'"[^"]*"|-?nan(?:\(\w*\))?|inf')


@dataclass(frozen=True)
class Printed:
    """Numbers whose type the file does not tell: a float may read `3`."""

    numbers: Array

    def held_in(self, dtype: DType | None) -> Array:
        if dtype is None:
            return self.numbers
        return to_type(self.numbers.astype(np.float64) if is_float(dtype) else self.numbers, dtype, True)


def is_trtexec_output(data: bytes) -> bool:
    return _OPENING.match(data) is not None


def read_trtexec_output(data: bytes) -> list[Sample]:
    with refused_as("not a valid trtexec output file"):
        tensors = json.loads(_NOT_FINITE.sub(_as_json, data))
        return [Sample({str(tensor["name"]): _shaped(**tensor) for tensor in tensors})]


def _as_json(match: re.Match[bytes]) -> bytes:
    return match[0] if match[0].startswith(b'"') else b"Infinity" if match[0] == b"inf" else b"NaN"


def _shaped(name: str, dimensions: str, values: object, **_: object) -> Printed:
    with located(f"tensor {quoted(name)}"):
        shape, array = [int(size) for size in re.findall(r"\d+", dimensions)], to_own_type(values)
        if array.size != math.prod(shape):
            raise InputError(f"has {array.size:,} values, which do not fill {quoted(dimensions)}")
        return Printed(array.reshape(shape))
