"""Step 5 for precision faults. The engine's outputs decide if there is one, and the emulator which kind."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bisect_trt.backends.pool import Stopped
from bisect_trt.diagnose.chance import with_fixed_ties
from bisect_trt.diagnose.examine import Examination
from bisect_trt.diagnose.judge import judge
from bisect_trt.diagnose.keeping import Keeping
from bisect_trt.diagnose.precision import PrecisionFaults, find_precision_faults
from bisect_trt.diagnose.survey import emulated_outputs
from bisect_trt.errors import BisectError
from bisect_trt.graph.formats import FP16, FP32
from bisect_trt.parallel import Guesses, in_background
from bisect_trt.settings import Precision
from bisect_trt.steps.intake import Intake
from bisect_trt.steps.suspects import Rehearse, imprecise


@dataclass(frozen=True)
class _Forecast:
    emulated: Examination
    faults: Future[PrecisionFaults | None]
    notes: Future[list[str]]

    def holds_for(self, examination: Examination) -> bool:
        is_alike = examination.subject is self.emulated.subject
        return is_alike and np.array_equal(examination.damage > 1, self.emulated.damage > 1)


class Rounding:
    def __init__(self, intake: Intake, rehearse: Rehearse) -> None:
        self._intake, self._rehearse, self._guesses = intake, rehearse, Guesses()
        self._forecast: _Forecast | None = None

    def forecast(self, emulated: Examination) -> None:
        """An engine nearly always has the emulator's faults, so look into those while it is being built."""
        intake = self._intake
        if emulated.is_damaged and not self._forecast:
            faults = self._guesses.start(lambda: _precision_faults(intake, emulated))
            notes = self._guesses.start(lambda: _other_type_notes(intake, [emulated]))
            self._guesses.start(lambda: self._follow_up(emulated, faults.result()))
            self._forecast = _Forecast(emulated, faults, notes)

    def _follow_up(self, emulated: Examination, found: PrecisionFaults | None) -> None:
        if found:
            self._rehearse(imprecise(emulated, found.losses, found.keeping.own_errors))
            found.keeping.cure()

    def faults(self, examination: Examination) -> PrecisionFaults | None:
        engine = self._intake.engine
        if examination.is_damaged and not self._intake.observed:
            engine.expect_probes(examination.subject.target.settings)
        if not (self._forecast and self._forecast.holds_for(examination)):
            self.drop_forecast()
            return _precision_faults(self._intake, examination)
        try:
            return self._forecast.faults.result()
        except KeyboardInterrupt:
            # The search then ends with what it has.
            engine.stop()
            with suppress(Stopped):
                return self._forecast.faults.result()
            raise

    def other_type_notes(self, examinations: Sequence[Examination]) -> Future[list[str]]:
        if self._forecast:
            return self._forecast.notes
        return in_background(lambda: _other_type_notes(self._intake, examinations))

    def drop_forecast(self) -> None:
        self._guesses.abandon()
        self._forecast = None


def _precision_faults(intake: Intake, examination: Examination) -> PrecisionFaults | None:
    subject, bound, engine = examination.subject, examination.bound, intake.engine
    actual, emulated = examination.damage, examination.emulated_damage
    if intake.observed and _is_reshaped_by_a_tie(intake, examination):
        return None
    if ((actual > 1) & (emulated > 1)).any():
        damage = np.where(actual > 1, emulated, 0)
        return find_precision_faults(Keeping(subject, examination.survey, bound, damage, engine))
    # Only the engine shows this damage, so it is asked which nodes cure it, where there is one to ask.
    if (actual > 1).any() and not examination.is_miscompiled:
        return find_precision_faults(
            Keeping(subject, examination.survey, bound, actual, engine, not intake.observed)
        )
    return None


def _is_reshaped_by_a_tie(intake: Intake, examination: Examination) -> bool:
    """No engine can be fed the choices of saved tensors, so the emulator says whether all else is sound."""
    subject = examination.subject
    if not examination.is_misshapen or examination.bound.tolerance:
        return False
    steady = with_fixed_ties(subject)
    return (
        steady is not subject
        and not (intake.bound(steady, subject.feeds).damage(emulated_outputs(steady)) > 1).any()
    )


def _other_type_notes(intake: Intake, examinations: Sequence[Examination]) -> list[str]:
    """Says so if the other 16-bit type has no precision fault."""
    target = examinations[0].subject.target
    if target.is_typed or target.format is FP32:
        return []
    # Rounding the weights to a second type would take as much memory again.
    if sum(array.nbytes for array in examinations[0].subject.graph.constants.values()) > 1 << 30:
        return []
    other: Precision = "bf16" if target.format is FP16 else "fp16"
    for feeds, examination in zip(intake.samples, examinations, strict=True):
        try:
            subject = intake.subject(feeds, other)
            if (examination.bound.damage(emulated_outputs(subject)) > 1).any():
                return []
            outputs = intake.engine.run(subject.build).outputs
        except BisectError:  # Such as a GPU without bf16.
            return []
        if (examination.bound.damage(outputs) > 1).any() or judge(subject, outputs).deviations:
            return []
    return [f"In {other} the outputs are healthy, with no cure needed."]
