"""How far each element of one tensor may stray, given the ways in which rounding was seen to move it."""

import math

import numpy as np

from bisect_trt.compare import MASK_SIZE, as_numbers, rms
from bisect_trt.graph.formats import Format
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array

# An engine may stray this many times further than any emulation did.
MARGIN = 4
# An element this many times the typical size says nothing of its neighbours' error.
_OUTLIER = 1000
# As a share of the elements that only one emulation flipped.
_FURTHER_FLIPS = 1 / 4
# Enough elements for a median.
_SAMPLED = 2048


class Allowance:
    def __init__(self, expected: Array, held: Format, is_quantity: bool) -> None:
        """An integer that is no quantity is a choice, such as ArgMax's, and has no near misses."""
        self.expected, self._held = expected, held
        self._is_float, self._is_quantity = is_float(expected.dtype), is_quantity
        self._values = as_numbers(expected)
        self._sizes = np.abs(self._values)
        self._typical = _typical_size(self._sizes) if self._is_float else 0.0
        # For each element, the furthest and the second furthest that an emulation moved it.
        self._furthest: Array = np.zeros((), np.float32)
        self._second: Array = self._furthest

    @np.errstate(all="ignore")
    def widen(self, emulated: Array, gain: float = 1) -> None:
        """`gain` says how much stronger than real rounding the emulation's noise was."""
        moved = (
            self._errors(emulated) if emulated.shape == self.expected.shape else np.array(np.inf, np.float32)
        )
        if self._is_float:
            moved = moved / np.float32(gain)
        elif not self._is_quantity:
            moved = np.where(moved > 0, np.inf, 0)
        self._second = np.maximum(self._second, np.minimum(self._furthest, moved))
        self._furthest = np.maximum(self._furthest, moved)

    @property
    def is_blind(self) -> bool:
        return bool(np.isinf(self._furthest).all())

    @np.errstate(all="ignore")
    def allowed(self) -> Array:
        moved = self._furthest
        if not self._is_float:
            return np.broadcast_to(MARGIN * moved, self._sizes.shape)
        if moved.ndim:
            # One element's few emulations may all be lucky, so its neighbours' count too.
            ordinary = (moved < np.inf) & (self._sizes <= _OUTLIER * self._typical)
            moved = np.maximum(moved, rms(moved[ordinary]))
        allowed: Array = MARGIN * (moved + self._floor())
        # No value is wrong where the true one is not finite, or is about to leave the format.
        allowed[~(self._sizes + allowed <= self._held.largest) & ~self._is_mask()] = np.inf
        return allowed

    @np.errstate(all="ignore")
    def excess(self, actual: Array) -> Array:
        """Each element's error as a multiple of what is allowed."""
        errors, allowed = self._errors(actual), self.allowed()
        return np.where((errors > 0) & (allowed < np.inf), errors / allowed, 0)

    @np.errstate(all="ignore")
    def are_flips(self, actual: Array, wrong: Array, gain: float) -> bool:
        """Where single emulations flipped elements, the engine may flip a few others about as far."""
        usual = self._second + self._floor() if self._is_float else self._second * self._is_quantity
        flipped = np.count_nonzero(self._furthest > MARGIN * usual)
        is_near = self._errors(actual)[wrong].max(initial=0) <= MARGIN * gain * self._furthest.max(initial=0)
        return bool(is_near and np.count_nonzero(wrong) <= flipped * _FURTHER_FLIPS)

    def _errors(self, array: Array) -> Array:
        if not self._is_float:
            # Large int64 values can differ and still be the same float.
            differs = (array != self.expected).reshape(-1)
            return np.asarray(np.maximum(np.abs(as_numbers(array) - self._values), differs))
        errors: Array = np.abs(as_numbers(array) - self._values)
        errors[np.isnan(errors)] = np.inf
        return errors

    def _floor(self) -> Array:
        return np.asarray(
            self._held.unit * self._sizes + (self._held.unit * self._typical + self._held.smallest)
        )

    def _is_mask(self) -> Array:
        return np.asarray((self._sizes >= MASK_SIZE) & (self._sizes <= self._held.largest))


def _typical_size(sizes: Array) -> float:
    # An odd stride does not fall in step with the tensor's axes.
    sample = sizes[:: sizes.size // _SAMPLED | 1]
    sample = np.sort(sample[(sample > 0) & (sample < MASK_SIZE)])
    return float(sample[math.floor((sample.size - 1) / 2)]) if sample.size else 0.0
