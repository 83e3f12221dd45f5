"""Says, in the user's numbers, what is wrong with one quantizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from bisect_trt.case.criterion import Criterion
from bisect_trt.case.scales import Scales
from bisect_trt.compare import OUTPUT_BOUND, distance, rms
from bisect_trt.judge.allowance import typical_size
from bisect_trt.report.quantizers import percent
from bisect_trt.tensors.spec import Array
from bisect_trt.text import number

Kind = Literal["clipping", "coarse", "outliers", "mismatch", "noise"]

# A range this many times wider than the values need is a wrong scale.
_TOO_WIDE = 3
# Channels this many times larger than most are outliers, if they are no more than this share of all.
_STANDS_OUT, _FEW = 8, 1 / 16
# Calibration may clip a little on purpose. Nothing is a flaw while the error stays under this.
_HARMLESS = 0.01
# A type with fewer steps than this is coarse whatever its scale.
_COARSE_BY_NATURE = 16


@dataclass(frozen=True)
class Flaw:
    kind: Kind
    # Empty for noise, which is not one quantizer's doing.
    text: str
    clipped: float | None
    zeroed: float


@np.errstate(all="ignore")
def flaw_of(scales: Scales | None, actual: Array, criterion: Criterion) -> Flaw:
    """`criterion` holds the float values that came back as `actual`."""
    ((name, floats),) = criterion.expected.items()
    zeroed = float(np.sum((actual == 0) & (floats != 0)) / np.sum(floats != 0).clip(1))
    if not scales or not floats.size:
        return Flaw("noise", "", None, zeroed)
    seen = _Seen(scales, name, actual, criterion, zeroed)
    tests: list[tuple[Kind, Callable[[], str]]] = [
        ("mismatch", seen.mismatch),
        ("clipping", seen.clipping),
        ("coarse", seen.unused_range),
        ("outliers", seen.outliers),
        ("coarse", seen.small_values),
    ]
    flaws = (Flaw(kind, text, seen.clipped, zeroed) for kind, test in tests if (text := test()))
    noise = Flaw("noise", "", seen.clipped, zeroed)
    return noise if seen.size < _HARMLESS else next(flaws, noise)


class _Seen:
    """Each test gives a sentence, or none where that is not the flaw."""

    def __init__(self, scales: Scales, name: str, actual: Array, criterion: Criterion, zeroed: float) -> None:
        floats, code = criterion.expected[name], scales.code
        codes = scales.in_steps(floats)
        self._scales, self._actual, self._floats, self._codes = scales, actual, floats, codes
        self._parts, self._zeroed = criterion.parts(name), percent(zeroed)
        self._steps, self._errors = scales.steps_at(codes), np.abs(actual - floats)
        self._beyond = np.abs(codes - codes.clip(code.low, code.high)) > code.step_at(np.array(code.high)) / 2
        self._largest = number(float(np.abs(floats).max()))
        self.clipped, self.size = float(self._beyond.mean()), criterion.size(name, actual)

    @cached_property
    def _step(self) -> float:
        return typical_size(self._steps.reshape(-1))

    def mismatch(self) -> str:
        """Rounding moves no value by more than half a step."""
        strays = ~self._beyond & (self._errors > self._steps)
        if self._share_of_error(strays) < 1 / 100:
            return ""
        factor = number(float(np.median((self._actual / self._floats)[strays])), 2)
        return f"Its values come back {factor} times as large: they were quantized with another scale."

    def clipping(self) -> str:
        if self._share_of_error(self._beyond) < 1 / 2:
            return ""
        end = number(float(np.abs(self._actual[self._beyond]).max()), 2)
        end = end if self._scales.values.size == 1 else "the range of their scales"
        share = percent(self.clipped)
        return f"{share} of the values lie beyond {end} and are clipped. They reach {self._largest}."

    def unused_range(self) -> str:
        scales, code = self._scales, self._scales.code
        reach = float(np.abs(self._codes - scales.spread(scales.zeros, self._codes.shape)).max())
        # A float's steps are as fine for small values, until they leave its range.
        is_fine = code.mantissa is not None and self.size < 2.0 ** -(code.mantissa + 1)
        if is_fine or reach * _TOO_WIDE > (code.high - code.low) / 2:
            return ""
        return (
            f"Its steps of {number(self._step, 2)} are too coarse: the values reach only {self._largest}, "
            f"which is {percent(reach / code.high)} of its range, and {self._zeroed} of them become 0."
        )

    def outliers(self) -> str:
        """Channels lie along the last axes, or along the second in an image."""
        floats = self._floats
        if self._scales.values.size > 1 or self._scales.code.mantissa or self.size < OUTPUT_BOUND / 2:
            return ""
        for axis in (1, floats.ndim - 1) if floats.ndim > 3 else range(floats.ndim)[:-3:-1]:
            peaks = np.moveaxis(np.abs(floats), axis, 0).reshape(floats.shape[axis], -1).max(axis=1)
            usual = float(np.median(peaks))
            count = int(np.sum(peaks > _STANDS_OUT * usual))
            if usual and 0 < count <= max(_FEW * peaks.size, 1):
                others = f", with {count - 1} more," * (count > 1)
                return (
                    f"Channel {peaks.argmax()} of axis {axis}{others} holds outliers of up to "
                    f"{self._largest}. They set a step of {number(self._step, 2)}, while most channels stay "
                    f"under {number(usual, 2)}."
                )
        return ""

    def small_values(self) -> str:
        floats, actual = self._floats.reshape(-1), self._actual.reshape(-1)
        for part in self._parts:
            if distance(actual[part.places], floats[part.places]).error > OUTPUT_BOUND:
                step = float(np.median(self._steps.reshape(-1)[part.places]))
                span = float(np.ptp(floats[part.places])) / step
                amount = "less than one step" if span < 1 else f"only {number(span, 2)} steps"
                return (
                    f"The values in {part.name(self._floats.shape)} span {amount} of {number(step, 2)}, "
                    f"since they share a scale with others that reach {self._largest}."
                )
        usual = typical_size(np.abs(floats))
        if usual >= self._step or self.size < OUTPUT_BOUND or self._scales.code.high < _COARSE_BY_NATURE:
            return ""
        return (
            f"Its steps of {number(self._step, 2)} are too coarse: a typical value is {number(usual, 2)}, "
            f"though some reach {self._largest}, and {self._zeroed} of them become 0."
        )

    def _share_of_error(self, flags: Array) -> float:
        return (rms((self._errors * flags).reshape(-1)) / (rms(self._errors.reshape(-1)) or 1)) ** 2
