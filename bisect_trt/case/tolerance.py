"""Tolerances for the user's own tests."""

from collections.abc import Iterable, Sequence

import numpy as np

from bisect_trt.case.parts import Part
from bisect_trt.compare import as_numbers, distance, extremes, rms
from bisect_trt.result import Tolerance
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array

# Another build rounds in other places, and may stray this many times as far.
_ROOM = 3
# The least atol, as a share of what rtol allows a typical element. An exact 0 needs some.
_LEAST_ATOL = 1e-3


@np.errstate(all="ignore")
def tolerance_for(expected: Array, results: Iterable[Array], rtol: float) -> Tolerance:
    """A tolerance that all `results` meet with room for another build's rounding."""
    if not is_float(expected.dtype):
        gaps = (distance(result, expected).max_abs for result in results)
        return Tolerance(max((gap for gap in gaps if gap < np.inf), default=0), 0)
    wanted, extreme = as_numbers(expected), extremes(expected)
    atol = rtol * _LEAST_ATOL * rms(wanted if extreme is None else wanted[~extreme])
    for result in results:
        if result.shape == expected.shape:
            spare = _ROOM * np.abs(as_numbers(result) - wanted) - rtol * np.abs(wanted)
            atol = max(atol, float(spare[np.isfinite(spare)].max(initial=0)))
    return Tolerance(_round_up(atol), _round_up(rtol))


def rejects_nonsense(tolerance: Tolerance, expected: Array, parts: Sequence[Part]) -> bool:
    """Whether zeros fail it, and so do the right values shuffled, in the output and in each of its parts."""
    wanted, extreme = as_numbers(expected), extremes(expected)

    def rejects(values: Array) -> bool:
        allowed = tolerance.atol + tolerance.rtol * np.abs(values)
        nonsense = np.zeros_like(values), np.random.default_rng(0).permutation(values)
        # Any index can be the right one, so a tolerance for them has to reject most of the nonsense.
        least = 0 if is_float(expected.dtype) else 0.9
        return all(
            np.sum(np.abs(each - values) > allowed) > least * np.sum(each != values) or (each == values).all()
            for each in nonsense
        )

    ordinary = wanted if extreme is None else wanted[~extreme]
    return rejects(ordinary) and all(rejects(wanted[part.places]) for part in parts)


def _round_up(value: float) -> float:
    """To the next of 1, 2 and 5 times a power of ten, as people write tolerances."""
    if not 0 < value < np.inf:
        return 0.0
    power = int(np.floor(np.log10(value)))
    return next(step for step in (float(f"{digit}e{power}") for digit in (1, 2, 5, 10)) if step >= value)
