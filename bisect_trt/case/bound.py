"""How far an output may move before rounding counts as a fault."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from bisect_trt.compare import (
    MASK_SIZE,
    allowance,
    as_numbers,
    describe,
    distance,
    has_new_nonfinite,
    outside,
    rms,
)
from bisect_trt.result import Mismatch, Tolerance
from bisect_trt.tensors.dtypes import is_float, is_text
from bisect_trt.tensors.spec import Array, Tensors

# Healthy models in bf16 are off by up to 0.07, and angles that lose their position by 0.17 or more.
OUTPUT_BOUND = 0.1
# About this share of the choices that a healthy model makes are near ties.
_TIES = 0.01
# The damage of integers in which that share differs.
TIES_ONLY = 2


@dataclass(frozen=True)
class Bound:
    # The outputs of the user's fp32 model, less those that are random.
    expected: Tensors
    # The user's own bound.
    tolerance: Tolerance | None = None

    def damage(self, outputs: Tensors) -> Array:
        """Each output's error as a multiple of the bound."""
        return np.array([self._damage(outputs.get(name), wanted) for name, wanted in self.expected.items()])

    def worst_error(self, outputs: Tensors) -> float:
        return max(
            (distance(outputs.get(name), array).error for name, array in self.expected.items()), default=0
        )

    def past(self, damage: Array) -> list[str]:
        return [name for name, size in zip(self.expected, damage, strict=True) if size > 1]

    @np.errstate(all="ignore")
    def worst_output(self, outputs: Tensors, among: Container[str]) -> Mismatch | None:
        """How the output that is furthest past the bound is wrong."""
        damage = dict(zip(self.expected, self.damage(outputs), strict=True))
        past = [name for name in outputs if name in among and damage.get(name, 0) > 1]
        if not past:
            return None
        name = max(past, key=damage.__getitem__)
        actual, expected = outputs[name], self.expected[name]
        if actual.shape != expected.shape or is_text(expected.dtype):
            return None
        own = self.tolerance
        allowed = (
            own.atol + own.rtol * np.abs(as_numbers(expected)) if own else allowance(expected, OUTPUT_BOUND)
        )
        return describe(name, actual, expected, outside(actual, expected, allowed))

    @np.errstate(all="ignore")
    def _damage(self, actual: Array | None, expected: Array) -> float:
        if actual is None or actual.shape != expected.shape or has_new_nonfinite(actual, expected):
            return np.inf
        if is_float(expected.dtype) and not self.tolerance:
            return distance(actual, expected).size / OUTPUT_BOUND
        if not self.tolerance or is_text(expected.dtype):
            # One wrong integer is past the bound, but a cure has to show though a few near ties still flip.
            share = distance(actual, expected).error
            return share and 1 + (TIES_ONLY - 1) * share / _TIES
        wanted = as_numbers(expected)
        errors = np.abs(as_numbers(actual) - wanted)
        allowed = np.maximum(self.tolerance.atol + self.tolerance.rtol * np.abs(wanted), 1e-30)
        return float(np.nan_to_num(errors / allowed)[np.isfinite(wanted)].max(initial=0))


@np.errstate(all="ignore")
def tolerance_for(expected: Array, results: list[Array], rtol: float) -> Tolerance:
    """A tolerance that all `results` meet with room for another build's rounding."""
    wanted = as_numbers(expected)
    if not is_float(expected.dtype):
        gaps = (distance(result, expected).max_abs for result in results)
        return Tolerance(max((gap for gap in gaps if gap < np.inf), default=0), 0)
    atol = rtol * 1e-3 * rms(wanted[np.abs(wanted) < MASK_SIZE])
    for result in results:
        if result.shape == expected.shape:
            spare = 3 * np.abs(as_numbers(result) - wanted) - rtol * np.abs(wanted)
            atol = max(atol, float(spare[np.isfinite(spare)].max(initial=0)))
    return Tolerance(round_up(atol), round_up(rtol))


def round_up(value: float) -> float:
    """To the next of 1, 2 and 5 times a power of ten, as people write tolerances."""
    if not 0 < value < np.inf:
        return 0.0
    power = int(np.floor(np.log10(value)))
    return next(step for step in (float(f"{digit}e{power}") for digit in (1, 2, 5, 10)) if step >= value)
