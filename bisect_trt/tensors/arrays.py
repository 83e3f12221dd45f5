"""Makes numpy arrays of torch tensors, other libraries' arrays and nested lists."""

from typing import Any

import ml_dtypes
import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.tensors.refusal import refused_as
from bisect_trt.tensors.spec import Array

_NUMBER_TYPES = (int, float, np.bool_, np.integer, np.floating, ml_dtypes.bfloat16)


def is_array(value: object) -> bool:
    """Whether the value has an element type of its own, which nested lists and Python scalars do not."""
    return _is_torch_tensor(value) or hasattr(value, "__array__")


def typed_array(value: object) -> Array:
    """The value of which `is_array` is true, in its own type, C-contiguous and in native byte order."""
    with refused_as("cannot be made a numpy array"):
        array = _from_torch(value) if _is_torch_tensor(value) else np.asarray(value)
    if array.dtype.kind == "O" and not holds_only(array, str, bytes):
        raise InputError("is an object array that holds more than strings; pass a numeric array")
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, native, ["C_CONTIGUOUS", "ALIGNED"])


def literal_array(value: object) -> Array:
    """Nested lists or a scalar as an object array: numpy's own guess at a type would round large integers."""
    with refused_as("is not a rectangular array"):
        array = np.array(value, dtype=object)
    if holds_only(array, *_NUMBER_TYPES) or holds_only(array, str, bytes):
        return array
    found = _element_types(array)
    if found & {list, tuple, np.ndarray}:
        raise InputError("is not a rectangular array: its rows differ in length or are nested too deeply")
    names = sorted("null" if kind is type(None) else kind.__name__ for kind in found)
    raise InputError(f"must hold only numbers or only strings, but holds {', '.join(names)}")


def holds_only(objects: Array, *types: type) -> bool:
    return all(issubclass(kind, types) for kind in _element_types(objects))


def _element_types(objects: Array) -> set[type]:
    return set(map(type, objects.ravel()))


def _is_torch_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "numpy")


def _from_torch(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    # torch will not hand bf16 or fp8 to numpy, and ml_dtypes has them under the same names.
    extended = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    return np.asarray(tensor.float().numpy().astype(extended) if extended else tensor.numpy())
