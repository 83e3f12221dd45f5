"""A sample at other sizes, made of its own values."""

from collections.abc import Container, Mapping

import numpy as np

from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array, Tensors


def resized(feeds: Tensors, shapes: Mapping[str, tuple[int, ...]], ids: Container[str] = ()) -> Tensors:
    """Each axis is cut short, or repeated. `ids` are the inputs that are looked up in a table."""
    return {
        name: _resized(array, shapes.get(name, array.shape), name in ids) for name, array in feeds.items()
    }


def _resized(array: Array, shape: tuple[int, ...], is_id: bool) -> Array:
    if array.shape == shape:
        return array
    if not array.size:
        return np.zeros(shape, array.dtype)
    grown = array[np.ix_(*(np.arange(new) % old for old, new in zip(array.shape, shape, strict=True)))]
    # In a batch of equal items, one that is taken for another would pass. These changes keep them valid.
    for item in range(1, shape[0]) if array.shape[0] == 1 else ():
        if is_id:
            grown[item] = np.roll(grown[item], item)
        elif is_float(array.dtype):
            grown[item] *= array.dtype.type(0.5 ** (item % 3))
    return grown
