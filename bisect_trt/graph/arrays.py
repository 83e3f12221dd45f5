"""Things derived from a weight or a graph, made once for as long as that lives."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, cast

import ml_dtypes
import numpy as np

from bisect_trt.tensors.spec import Array

_derived: dict[int, dict[Hashable, Any]] = {}


def derived[Derived](array: object, key: Hashable, make: Callable[[], Derived]) -> Derived:
    if id(array) not in _derived:
        _derived[id(array)] = {}
        weakref.finalize(array, _derived.pop, id(array), None)
    known = _derived[id(array)]
    if key not in known:
        known[key] = make()
    return cast(Derived, known[key])


def as_type(array: Array, dtype: np.dtype[Any]) -> Array:
    # Overflow to inf is what the engine would be given, so it is no cause for a warning.
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, copy=False)


def stored(constant: Array, dtype: np.dtype[Any]) -> Array:
    """As TensorRT and the usual converters store a constant: one that is too large stays finite."""
    result = as_type(constant, dtype)
    if constant.dtype == np.float32 and dtype.itemsize == 2 and constant.size:
        largest = np.float32(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call, unused-ignore]
        if not -largest <= constant.min() <= constant.max() <= largest:
            return as_type(np.where(np.isinf(constant), constant, constant.clip(-largest, largest)), dtype)
    return result


def rounded(array: Array, dtype: np.dtype[Any]) -> Array:
    """The fp32 values that are left after a round trip through `dtype`."""
    return as_type(as_type(array, dtype), np.dtype(np.float32))
