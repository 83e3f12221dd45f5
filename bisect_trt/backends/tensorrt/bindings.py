"""Between arrays and the bytes that an engine reads and writes."""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_trt.errors import InputError, MachineError
from bisect_trt.tensors.spec import Array, Tensors

NUMPY_TYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
ML_DTYPES = {
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "E8M0": "float8_e8m0fnu",
    "INT4": "int4",
    "FP4": "float4_e2m1fn",
}
TWO_TO_A_BYTE = ("INT4", "FP4")


@dataclass(frozen=True)
class Binding:
    name: str
    # The name of a member of trt.DataType.
    type: str
    shape: tuple[int, ...]
    on_host: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type in NUMPY_TYPES:
            return np.dtype(NUMPY_TYPES[self.type])
        if self.type not in ML_DTYPES:
            raise MachineError(f"The tensor '{self.name}' has the type {self.type}, which numpy cannot hold")
        # Imported late, because it is slow to load and few engines need it.
        dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), ML_DTYPES[self.type]))
        return dtype

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape)
        return (count + 1) // 2 if self.type in TWO_TO_A_BYTE else count * self.dtype.itemsize

    def encode(self, array: Array) -> Array:
        """The conversion matters for doubles, which TensorRT binds as float32."""
        data = np.ascontiguousarray(array, self.dtype).reshape(-1).view(np.uint8)
        if self.type in TWO_TO_A_BYTE:
            nibbles = np.pad(data & 15, (0, data.size % 2))
            data = nibbles[::2] | nibbles[1::2] << 4
        return data

    def decode(self, data: Array) -> Array:
        if self.type in TWO_TO_A_BYTE:
            data = np.stack([data & 15, data >> 4], axis=1).reshape(-1)[: math.prod(self.shape)]
        # As a bool, an unwritten or corrupt byte would pass for True.
        invalid_bool = self.type == "BOOL" and (data > 1).any()
        return (data if invalid_bool else data.view(self.dtype)).reshape(self.shape)


def io_names(engine: Any, mode: Any) -> list[str]:
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return [name for name in names if engine.get_tensor_mode(name) == mode]


def feed_name(name: str, feeds: Tensors) -> str:
    """The parser renames an input that is also an output."""
    return name if name in feeds else name.removeprefix("__")


def feed_for(name: str, shape: tuple[int, ...], feeds: Tensors) -> Array:
    if (key := feed_name(name, feeds)) not in feeds:
        raise InputError(f"The engine needs the input '{key}', which was not given")
    feed = np.asarray(feeds[key])
    if feed.ndim != len(shape) or any(dim not in (-1, feed.shape[axis]) for axis, dim in enumerate(shape)):
        raise InputError(f"The input '{key}' has the shape {feed.shape}, and the engine takes {shape}")
    return feed
