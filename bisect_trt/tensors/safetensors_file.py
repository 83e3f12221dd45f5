"""Reads safetensors files."""

from typing import Any

import ml_dtypes
import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.tensors.refusal import quoted, refused_as
from bisect_trt.tensors.sample import Sample
from bisect_trt.tensors.spec import Array

# safetensors.numpy has a table like this one, without bf16 and fp8.
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
}


def read_safetensors(data: bytes) -> list[Sample]:
    import safetensors

    with refused_as("not a valid safetensors file"):
        entries = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
        # The library's order changes from run to run.
        return [Sample({name: _to_array(name, entries[name]) for name in sorted(entries)})]


def _to_array(name: str, entry: dict[str, Any]) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise InputError(f"{quoted(name)} has the unsupported type {entry['dtype']}")
    array: Array = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return array
