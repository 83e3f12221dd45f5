"""Brings a value to the type that the model takes, and refuses where that would change it."""

import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.tensors.arrays import holds_only, is_array, literal_array, typed_array
from bisect_trt.tensors.dtypes import DType, is_float, is_text, type_name, widened
from bisect_trt.tensors.refusal import quoted, refused_as
from bisect_trt.tensors.spec import Array


def to_type(value: object, dtype: DType, round_floats: bool = False) -> Array:
    if not is_array(value):
        return _convert_literals(literal_array(value), dtype)
    array = typed_array(value)
    if is_text(array.dtype) and is_text(dtype):
        return _text(array, dtype)
    if array.dtype == dtype:
        return array
    with refused_as(f"cannot be converted to {type_name(dtype)}"):
        numbers = widened(array)
    if numbers.dtype.kind not in "biuf" or is_text(dtype) or dtype.kind == "c":
        raise InputError(f"expected {type_name(dtype)}, got {type_name(array.dtype)}")
    is_float_to_float = is_float(array.dtype) and is_float(dtype)
    if (round_floats and is_float_to_float) or (array.dtype == np.float64 and dtype == np.float32):
        return _rounded(numbers, dtype)
    return _exact(numbers, dtype)


def to_own_type(value: object) -> Array:
    """An array keeps its type. Nested lists take the plainest one that holds them."""
    if is_array(value):
        return typed_array(value)
    literals = literal_array(value)
    if literals.size and holds_only(literals, str, bytes):
        return _text(literals, np.dtype(object))
    if literals.size and holds_only(literals, bool, np.bool_):
        return literals.astype(bool)
    whole = literals.size and holds_only(literals, int, np.integer)
    return _convert_literals(literals, np.dtype(np.int64 if whole else np.float64))


def _convert_literals(literals: Array, dtype: DType) -> Array:
    if literals.size and holds_only(literals, str, bytes) != is_text(dtype):
        raise InputError(f"expected {type_name(dtype)}, got {quoted(literals.item(0))}")
    if is_text(dtype):
        return _text(literals, dtype)
    with refused_as(f"holds a value that {dtype.name} cannot"):
        if is_float(dtype):
            return _rounded(literals.astype(np.float64), dtype)
        # By way of 64 bits, so that the refusal can name the value that does not fit.
        wide = literals.astype(np.uint64 if dtype == np.uint64 and np.all(literals >= 0) else np.int64)
    _refuse_changed(literals, wide.astype(object) != literals, dtype)
    return _exact(wide, dtype)


def _text(array: Array, dtype: DType) -> Array:
    with refused_as("holds text that is not UTF-8"):
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.ravel().tolist()]
        "".join(texts).encode()  # Fails on lone surrogates, which JSON can spell and ONNX cannot.
        return np.array(texts, dtype=dtype).reshape(array.shape)


def _rounded(floats: Array, dtype: DType) -> Array:
    converted = _cast(floats, dtype)
    _refuse_changed(floats, np.isfinite(floats) & ~np.isfinite(converted), dtype)
    return converted


def _exact(numbers: Array, dtype: DType) -> Array:
    converted = _cast(numbers, dtype)
    before, after = _cast(numbers, np.dtype(np.float64)), _cast(converted, np.dtype(np.float64))
    # The round trip misses a sign that wrapped, and fp64 misses the last bits of a large integer.
    same = (_cast(widened(converted), numbers.dtype) == numbers) & (before == after)
    _refuse_changed(numbers, ~(same | (np.isnan(before) & np.isnan(after))), dtype)
    return converted


def _cast(numbers: Array, dtype: DType) -> Array:
    with refused_as(f"cannot be converted to {dtype.name}"), np.errstate(all="ignore"):
        return numbers.astype(dtype)


def _refuse_changed(original: Array, changed: Array, dtype: DType) -> None:
    if np.any(changed):
        first = original.item(int(np.argmax(changed)))
        raise InputError(f"expected {dtype.name}, which cannot hold its value {quoted(first)}")
