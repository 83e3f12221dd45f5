"""Sizes of tensors, and distances between them."""

import math
from dataclasses import dataclass

import numpy as np

from bisect_trt.result import Element, Mismatch
from bisect_trt.tensors.dtypes import is_float, is_text
from bisect_trt.tensors.spec import Array

# Healthy models in bf16 are off by up to 0.07, and angles that lose their position by 0.17 or more.
OUTPUT_BOUND = 0.1
# A value this large stands for infinity, as in an attention mask. It would drown every other in a norm.
MASK_SIZE = 1e30
# Outputs also mask with -10000 and the like. Such a level is a mask if it is this far from all other values.
_MASK_LEVEL, _MASK_GAP = -9900, 100
# Whatever a format makes of a mask, it is one for as long as it stays this large.
_STILL_A_MASK = 5000
# One element's error counts as a quarter of that in all of them, and so one wrong integer as 1.
_ONE_ELEMENT = 4
_WORST_SHOWN = 5
_MAP_ROWS, _MAP_COLUMNS = 32, 64


@dataclass(frozen=True)
class Distance:
    # Relative L2. For integers and bools, the share of elements that differ.
    error: float
    # The largest error of one element, against its own size plus the tensor's root mean square.
    worst: float
    max_abs: float

    @property
    def size(self) -> float:
        """One figure, in which a few ruined elements count even in a large tensor."""
        return max(self.error, self.worst / _ONE_ELEMENT)


_RUINED = Distance(math.inf, math.inf, math.inf)


def as_numbers(array: Array) -> Array:
    """Flat, and in a type that numpy computes in quickly."""
    return array.reshape(-1).astype(
        np.float32 if is_float(array.dtype) and array.itemsize <= 4 else np.float64, copy=False
    )


def rms(values: Array) -> float:
    return math.sqrt(np.einsum("i,i", values, values, dtype=np.float64) / values.size) if values.size else 0.0


def magnitudes(array: Array) -> tuple[float, float]:
    """The smallest and largest size of a finite, non-zero element, or zeros."""
    if is_text(array.dtype) or not array.size:
        return 0.0, 0.0
    sizes = np.abs(as_numbers(array))
    smallest, largest = float(sizes.min()), float(sizes.max())
    if not (smallest > 0 and largest < math.inf):
        sizes = sizes[(sizes > 0) & (sizes < np.inf)]
        return (float(sizes.min()), float(sizes.max())) if sizes.size else (0.0, 0.0)
    return smallest, largest


@np.errstate(all="ignore")
def distance(actual: Array | None, expected: Array) -> Distance:
    """Elements where `expected` is not finite, or is a mask, are left out."""
    if actual is None or actual.shape != expected.shape:
        return _RUINED
    if not is_float(expected.dtype):
        differing = np.count_nonzero(actual != expected)
        if not differing:
            return Distance(0, 0, 0)
        gap = math.inf if is_text(expected.dtype) else np.abs(as_numbers(actual) - as_numbers(expected)).max()
        return Distance(float(differing / expected.size), _ONE_ELEMENT, float(gap))
    wanted = as_numbers(expected)
    sizes, errors = np.abs(wanted), np.abs(as_numbers(actual) - wanted)
    if not sizes.max(initial=0) < MASK_SIZE:
        ordinary = sizes < MASK_SIZE
        sizes, errors = sizes[ordinary], errors[ordinary]
    largest = float(errors.max(initial=0))
    if not largest < math.inf:
        return _RUINED
    if not largest:
        return Distance(0, 0, 0)
    if not (scale := rms(sizes)):
        return Distance(1, 1, largest)
    return Distance(rms(errors) / scale, float((errors / (sizes + scale)).max()), largest)


def extremes(expected: Array) -> Array | None:
    """Flags the elements that are masks, inf or NaN, in flat order. None where there are none."""
    if not is_float(expected.dtype) or not expected.size:
        return None
    values = as_numbers(expected)
    if values.min() > _MASK_LEVEL and values.max() < MASK_SIZE:
        return None
    found = ~(np.abs(values) < MASK_SIZE)
    low = ~found & (values <= _MASK_LEVEL)
    if low.any():
        level, rest = values[low].max(), np.abs(values[~found & ~low]).max(initial=0)
        # What is added to a mask moves it by no more than the other values are large.
        if -level >= _MASK_GAP * rest and level - values[low].min() <= 2 * rest:
            found |= low
    return found if found.any() else None


@np.errstate(all="ignore")
def became_ordinary(actual: Array, expected: Array) -> Array:
    """For the elements that `extremes` flags: a mask has to stay huge, and inf or NaN no ordinary number."""
    got, wanted = as_numbers(actual), as_numbers(expected)
    is_huge = np.where(np.isnan(wanted), np.abs(got), got * np.sign(wanted)) >= _STILL_A_MASK
    return np.asarray(~is_huge & ~(np.isnan(got) & ~np.isfinite(wanted)))


def allowance(expected: Array, size: float) -> Array:
    """For each element, an error that some element exceeds if the distance's size exceeds `size`."""
    sizes, extreme = np.abs(as_numbers(expected)), extremes(expected)
    scale = rms(sizes if extreme is None else sizes[~extreme])
    return np.asarray(is_float(expected.dtype) * size / 2 * (sizes + scale))


@np.errstate(all="ignore")
def outside(actual: Array, expected: Array, allowed: Array) -> Array:
    wanted = as_numbers(expected)
    return np.asarray(np.isfinite(wanted) & ~(np.abs(as_numbers(actual) - wanted) <= allowed))


def has_new_nonfinite(actual: Array, expected: Array) -> bool:
    if not is_float(expected.dtype) or actual.shape != expected.shape:
        return False
    return bool((np.isfinite(as_numbers(expected)) & ~np.isfinite(as_numbers(actual))).any())


@np.errstate(all="ignore")
def describe(tensor: str, actual: Array, expected: Array, wrong: Array | None) -> Mismatch:
    """`wrong` flags elements in flat order. It is None where the shape or type is what is wrong."""
    kinds = (tensor, expected.shape, expected.dtype.name, actual.shape, actual.dtype.name)
    if wrong is None:
        return Mismatch(*kinds, wrong_elements=expected.size)
    got, wanted, places = as_numbers(actual), as_numbers(expected), np.flatnonzero(wrong)
    gaps = np.nan_to_num(np.abs(got[places] - wanted[places]), nan=np.inf, posinf=np.inf)
    worst = places[np.argsort(-gaps, kind="stable")[:_WORST_SHOWN]]
    elements = tuple(
        Element(
            tuple(map(int, np.unravel_index(place, expected.shape))), float(wanted[place]), float(got[place])
        )
        for place in worst
    )
    return Mismatch(*kinds, len(places), elements, _wrong_map(wrong, expected.shape))


def _wrong_map(wrong: Array, shape: tuple[int, ...]) -> tuple[tuple[float, ...], ...]:
    if not wrong.size:
        return ()
    grid = wrong.reshape(-1, shape[-1] if shape else 1).astype(np.float32)
    for axis, most in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        edges = np.linspace(0, grid.shape[axis], min(grid.shape[axis], most) + 1).astype(int)
        grid = np.add.reduceat(grid, edges[:-1], axis) / np.expand_dims(np.diff(edges), 1 - axis)
    return tuple(tuple(float(f"{share:.2g}") for share in row) for row in grid)
