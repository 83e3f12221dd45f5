"""The families of element type that convert differently."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from bisect_trt.tensors.spec import Array

DType = np.dtype[Any]


def is_text(dtype: DType) -> bool:
    """ONNX's strings are object arrays in memory and fixed-width arrays in .npy files."""
    return dtype.kind in "OSU"


@cache
def is_float(dtype: DType) -> bool:
    """bf16 and fp8 too, which numpy does not count as floating."""
    return "float" in dtype.name


def type_name(dtype: DType) -> str:
    return "string" if is_text(dtype) else dtype.name


def widened(array: Array) -> Array:
    """Moves bf16, fp8 and int4, which numpy itself lacks, to fp32. It holds all their values."""
    return array.astype(np.float32) if array.dtype.type.__module__ == ml_dtypes.__name__ else array
