"""How far each element of one tensor may stray, given the ways in which rounding was seen to move it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from bisect_trt.case.parts import Part
from bisect_trt.compare import MASK_SIZE, as_numbers, became_ordinary, extremes, rms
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
    """`parts` each get an allowance at their own scale. In a `result`, masks and NaNs are judged too."""

    def __init__(
        self,
        expected: Array,
        held: Format,
        is_quantity: bool = False,
        parts: Sequence[Part] = (),
        is_result: bool = False,
    ) -> None:
        """An integer that is no quantity is a choice, such as ArgMax's, and has no near misses."""
        self.expected, self.parts, self._held = expected, parts, held
        self._is_float, self._is_quantity = is_float(expected.dtype), is_quantity
        self._values = as_numbers(expected)
        self._sizes = np.abs(self._values)
        self._typical = self._by_part(lambda at: typical_size(self._sizes[at])) if self._is_float else 0.0
        # For each element, the furthest and the second furthest that an emulation moved it.
        self._furthest: Array = np.zeros((), np.float32)
        self._second: Array = self._furthest
        # The masks and the like that no emulation has turned into an ordinary number.
        self._must_stay = extremes(expected) if is_result else None
        # The most elements that an emulation had more or fewer.
        self._size_change: int | None = None
        self._has_no_negatives = not (self._is_float or is_quantity or (self._values < 0).any())

    @np.errstate(all="ignore")
    def widen(self, emulated: Array, gain: float = 1) -> None:
        """`gain` says how much stronger than real rounding the emulation's noise was."""
        if emulated.shape == self.expected.shape:
            moved = self._errors(emulated)
            if self._must_stay is not None:
                self._must_stay &= ~became_ordinary(emulated, self.expected)
        else:
            moved, self._must_stay = np.array(np.inf, np.float32), None
            self._size_change = max(self._size_change or 0, abs(emulated.size - self.expected.size))
        if self._is_float:
            moved = moved / np.float32(gain)
        elif not self._is_quantity:
            moved = np.where(moved > 0, np.inf, 0)
            self._has_no_negatives &= not (emulated < 0).any()
        self._second = np.maximum(self._second, np.minimum(self._furthest, moved))
        self._furthest = np.maximum(self._furthest, moved)

    def explains_shape(self, actual: Array) -> bool:
        """Whether near ties changed the number of elements about as much."""
        change = abs(actual.size - self.expected.size)
        is_seen = self._size_change is not None and actual.ndim == self.expected.ndim
        return is_seen and change <= MARGIN * (self._size_change or 0)

    @np.errstate(all="ignore")
    def allowed(self) -> Array:
        moved = self._furthest
        if not self._is_float:
            return np.broadcast_to(MARGIN * moved, self._sizes.shape)
        if moved.ndim:
            # One element's few emulations may all be lucky, so its neighbours' count too.
            ordinary = (moved < np.inf) & (self._sizes <= _OUTLIER * typical_size(self._sizes))
            moved = np.maximum(moved, self._by_part(lambda at: self._neighbours(at, ordinary)))
        allowed: Array = MARGIN * (moved + self._floor())
        # No value is wrong where the true one is not finite, or is about to leave the format.
        allowed[~(self._sizes + allowed <= self._held.largest) & ~self._is_mask()] = np.inf
        return allowed

    @np.errstate(all="ignore")
    def excess(self, actual: Array) -> Array:
        """Each element's error as a multiple of what is allowed."""
        errors, allowed = self._errors(actual), self.allowed()
        excess = np.where((errors > 0) & (allowed < np.inf), errors / allowed, 0)
        excess[self.impossible(actual)] = np.inf
        return excess

    def impossible(self, actual: Array) -> Array:
        """The elements that no near tie can account for."""
        if self._must_stay is not None:
            return np.asarray(self._must_stay & became_ordinary(actual, self.expected))
        return actual.reshape(-1) < 0 if self._has_no_negatives else np.zeros(actual.size, bool)

    @np.errstate(all="ignore")
    def are_flips(self, actual: Array, wrong: Array, gain: float) -> bool:
        """Where single emulations flipped elements, the engine may flip a few others about as far."""
        usual = self._second + self._floor() if self._is_float else self._second * self._is_quantity
        flipped = np.count_nonzero(self._furthest > MARGIN * usual)
        is_near = self._errors(actual)[wrong].max(initial=0) <= MARGIN * gain * self._furthest.max(initial=0)
        is_few = np.count_nonzero(wrong) <= flipped * _FURTHER_FLIPS
        return bool(is_near and is_few and not self.impossible(actual).any())

    def _by_part(self, figure: Callable[[Array | slice], float]) -> Array | float:
        """For each element, the least of the figure for the whole tensor and for the parts that it is in."""
        whole = figure(slice(None))
        if not self.parts:
            return whole
        least = np.full(self._sizes.size, whole, np.float32)
        for part in self.parts:
            least[part.places] = np.minimum(least[part.places], figure(part.places))
        return least

    def _neighbours(self, places: Array | slice, ordinary: Array) -> float:
        moved = self._furthest[places][ordinary[places]]
        return rms(moved) if moved.size or isinstance(places, slice) else math.inf

    def _errors(self, array: Array) -> Array:
        if not self._is_float:
            # Large int64 values can differ and still be the same float.
            differs = (array != self.expected).reshape(-1)
            return np.asarray(np.maximum(np.abs(as_numbers(array) - self._values), differs))
        errors: Array = np.abs(as_numbers(array) - self._values)
        errors[np.isnan(errors)] = np.inf
        return errors

    def _floor(self) -> Array:
        unit = self._held.unit
        return np.asarray(unit * self._sizes + (unit * self._typical + self._held.smallest))

    def _is_mask(self) -> Array:
        return np.asarray((self._sizes >= MASK_SIZE) & (self._sizes <= self._held.largest))


class IndexAllowance(Allowance):
    """For the result of an ArgMax or a TopK, which may flip only to a candidate that was about as good."""

    def __init__(self, expected: Array, held: Format, candidates: Array, axis: int) -> None:
        super().__init__(expected, held)
        self._candidates, self._axis = candidates, axis % candidates.ndim
        self._picks = Allowance(self._picked(expected), held)

    def widen(self, emulated: Array, gain: float = 1) -> None:
        super().widen(emulated, gain)
        if emulated.shape == self.expected.shape:
            # With no gain: a pick moves by a whole gap or not at all, however strong the noise.
            self._picks.widen(self._picked(emulated))

    def impossible(self, actual: Array) -> Array:
        is_outside = (actual < 0) | (actual >= self._candidates.shape[self._axis])
        return np.asarray(is_outside.reshape(-1) | (self._picks.excess(self._picked(actual)) > 1))

    def _picked(self, indices: Array) -> Array:
        shape, axis = self._candidates.shape, self._axis
        within = (
            indices.astype(np.int64).clip(0, shape[axis] - 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])
        )
        return np.take_along_axis(self._candidates, within, axis)


class CodeAllowance(Allowance):
    """For a quantizer's whole numbers. One at a rounding boundary may take the next step, but only that."""

    def __init__(self, expected: Array, held: Format) -> None:
        super().__init__(expected, held, is_quantity=True)

    def impossible(self, actual: Array) -> Array:
        # Where a quantizer lies behind others, emulations move codes further, and so may the engine.
        furthest = float(self._furthest.max(initial=0))
        return self._errors(actual) > (MARGIN * furthest if furthest > 1 else 1)


def typical_size(sizes: Array) -> float:
    # An odd stride does not fall in step with the tensor's axes.
    sample = sizes[:: sizes.size // _SAMPLED | 1]
    sample = np.sort(sample[(sample > 0) & (sample < MASK_SIZE)])
    return float(sample[math.floor((sample.size - 1) / 2)]) if sample.size else 0.0
