"""Ways to make up values. They learn nothing of an array but its shape, its signs and powers of two."""

import math
from collections.abc import Callable

import numpy as np

from bisect_trt.compare import MASK_SIZE, as_numbers, magnitudes, rms
from bisect_trt.graph.arrays import rounded
from bisect_trt.graph.formats import BF16
from bisect_trt.reduce.passes.private import is_limit
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array

Recipe = Callable[[Array, np.random.Generator], Array]


def power_of_two(size: float) -> float:
    return float(2.0 ** math.floor(math.log2(size))) if 0 < size < math.inf else 1.0


def _extreme(array: Array) -> float:
    """The power of two under the largest finite element, with that element's sign."""
    largest = magnitudes(array)[1]
    return power_of_two(largest) * (-1 if largest and not (as_numbers(array) == largest).any() else 1)


def _mask_level(array: Array) -> float:
    values = as_numbers(array)
    furthest = float(values[np.argmax(np.abs(np.where(np.isnan(values), 0, values)))])
    return furthest if is_limit(abs(furthest)) else _extreme(array)


def _ordinary(array: Array) -> Array:
    values = as_numbers(array)
    return np.asarray(values[np.abs(values) < MASK_SIZE])


def _small_integers(array: Array, random: np.random.Generator) -> Array:
    return random.choice([-3, -2, -1, 1, 2, 3] if is_float(array.dtype) else [0, 1], array.shape)


def _small_positives(array: Array, random: np.random.Generator) -> Array:
    """For variances, divisors, and whatever a root or logarithm is taken of."""
    return random.integers(1, 4, array.shape) if array.dtype.kind != "b" else np.ones(array.shape)


def _counting(array: Array, _: np.random.Generator) -> Array:
    """No two are equal along any axis, as a TopK's values and a Scatter's indices should be."""
    return np.asarray(sum(np.indices(array.shape, sparse=True)))


def _noise(array: Array, random: np.random.Generator) -> Array:
    values = _ordinary(array)
    noise = rounded(
        np.array(random.standard_normal(array.shape) * power_of_two(rms(values)) * 1.5), BF16.numpy
    )
    return noise if (values < 0).any() else np.abs(noise)


def _around_extreme(array: Array, random: np.random.Generator) -> Array:
    """For overflow, and for underflow where even the largest element is tiny."""
    return rounded(np.array(random.uniform(0.5, 2, array.shape) * _extreme(array)), BF16.numpy)


def _past_extreme(array: Array, _: np.random.Generator) -> Array:
    """For sums that only just overflow."""
    return np.full(array.shape, _extreme(array) * 1.99)


def _offset(array: Array, random: np.random.Generator) -> Array:
    """Close together and far from 0, for cancellation."""
    values = _ordinary(array)
    mean = float(values.mean(dtype=np.float64)) if values.size else 0
    centre = math.copysign(1.5 * power_of_two(abs(mean)), mean)
    spread = power_of_two(rms(values - mean) or abs(mean) / 256)
    return np.asarray(centre + random.standard_normal(array.shape) * spread)


def _ramp(array: Array, _: np.random.Generator) -> Array:
    """For positions and the angles made of them."""
    extreme = _extreme(array)
    ramp = np.linspace(0, 1.99 * extreme, array.size).reshape(array.shape)
    return np.trunc(ramp) if abs(extreme) > 2 else ramp


def _decades(array: Array, _: np.random.Generator) -> Array:
    """From the smallest size to the largest, for underflow and for frequencies."""
    smallest, extreme = power_of_two(magnitudes(array)[0]), _extreme(array)
    return np.geomspace(extreme, math.copysign(smallest, extreme), array.size).reshape(array.shape)


def _mask(array: Array, random: np.random.Generator) -> Array:
    return np.where(random.random(array.shape) < 0.5, _mask_level(array), 0)


def _full(array: Array, _: np.random.Generator) -> Array:
    return np.full(array.shape, _mask_level(array))


def _zeros(array: Array, _: np.random.Generator) -> Array:
    return np.zeros(array.shape)


# The plainest first. A recipe is listed twice where another draw may show what the first did not.
RECIPES: list[Recipe] = [
    *(_small_integers, _small_positives, _small_integers, _counting, _noise, _around_extreme, _full, _zeros),
    *(_mask, _past_extreme, _offset, _ramp, _decades, _noise, _offset),
]
# So many of the first give small integers.
PLAIN_RECIPES = 3
