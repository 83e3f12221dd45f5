"""What becomes of an array whose bytes are written in one way and read in another.

Each function gives None where that cannot happen to the array, and masks the elements that it cannot know.
"""

import math
from collections.abc import Callable

import numpy as np

from bisect_trt.graph.arrays import as_type
from bisect_trt.tensors.dtypes import DType
from bisect_trt.tensors.spec import Array

# Takes a rank, and gives the order of the axes in memory.
type Order = Callable[[int], tuple[int, ...]]

ORDERS: dict[str, Order] = {
    "with axis 1 last, as in NHWC": lambda rank: (0, *range(2, rank), 1),
    "with the last axis second, as in NCHW": lambda rank: (0, rank - 1, *range(1, rank - 1)),
    "with the axes reversed, as in a transposed or Fortran-ordered array": lambda rank: (*range(rank),)[::-1],
    "with the last two axes swapped": lambda rank: (*range(rank - 2), rank - 1, rank - 2),
    "with the first two axes swapped": lambda rank: (1, 0, *range(2, rank)),
    "with axis 0 last, as in HWC": lambda rank: (*range(1, rank), 0),
    "with the last axis first, as in CHW": lambda rank: (rank - 1, *range(rank - 1)),
}
_CHANNEL_COUNTS = (3, 4)


def written_in(order: Order, array: Array) -> Array | None:
    """Written in that order, and read in the plain one."""
    return array.transpose(order(array.ndim)).reshape(array.shape) if array.ndim > 1 else None


def read_in(order: Order, array: Array) -> Array | None:
    """Written in the plain order, and read in that one. It undoes `written_in`."""
    if array.ndim < 2:
        return None
    axes = order(array.ndim)
    return array.reshape([array.shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())


def red_for_blue(axis: int, array: Array) -> Array | None:
    """A fourth channel is alpha, and stays last."""
    if array.ndim < 3 or (axis == 0 and array.ndim > 3) or array.shape[axis] not in _CHANNEL_COUNTS:
        return None
    return array.take([2, 1, 0, 3][: array.shape[axis]], axis)


def reinterpreted(array: Array, written: DType, read: DType, shape: tuple[int, ...]) -> Array:
    """The array's bytes in one type, taken for a tensor of another."""
    data = np.ascontiguousarray(as_type(array, written)).reshape(-1).view(np.uint8)
    values = np.zeros(math.prod(shape), read)
    known = min(values.size, data.size // read.itemsize)
    values[:known] = data[: known * read.itemsize].view(read)
    return np.ma.array(values, mask=np.arange(values.size) >= known).reshape(shape)


def first_item(array: Array) -> Array | None:
    if not array.ndim or len(array) < 2:
        return None
    unknown = np.ones(array.shape, bool)
    unknown[0] = False
    return np.ma.array(array, mask=unknown)


def holds(dtype: DType, array: Array) -> bool:
    """Whether the type holds every value of the array."""
    back = as_type(as_type(array, dtype), array.dtype)
    return bool(((back == array) | ((back != back) & (array != array))).all())


def known_or(array: Array, others: Array | int) -> Array:
    """With `others` in place of the masked elements."""
    data = np.ma.getdata(array)
    return np.where(np.ma.getmaskarray(array), as_type(np.asarray(others), data.dtype), data)
