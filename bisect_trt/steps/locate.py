"""Steps 3 to 5: runs and judges every sample, and says where the first that fails goes wrong."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Stopped
from bisect_trt.diagnose.causes import first_nonfinite
from bisect_trt.diagnose.chance import with_fixed_ties
from bisect_trt.diagnose.examine import Examination, examine, examine_observed
from bisect_trt.diagnose.precision import PrecisionFaults
from bisect_trt.diagnose.subject import Subject
from bisect_trt.errors import InputError
from bisect_trt.steps import suspects
from bisect_trt.steps.intake import Intake
from bisect_trt.steps.rounding import Rounding
from bisect_trt.steps.suspects import Rehearse, Suspect
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.tensors.spec import Tensors


@dataclass(frozen=True)
class Located:
    examinations: list[Examination]
    # The sample that is looked into, and its faults.
    sample: int = 0
    suspects: list[Suspect] = field(default_factory=list)
    precision: PrecisionFaults | None = None
    # What there is to say of the other 16-bit type, if this one has a precision fault.
    other_type: Future[list[str]] | None = None

    @property
    def examination(self) -> Examination:
        return self.examinations[self.sample]

    @property
    def failing_first(self) -> list[Examination]:
        return sorted(self.examinations, key=lambda examination: examination is not self.examination)


def examine_samples(intake: Intake, rehearse: Rehearse = lambda _: None) -> Located:
    examinations, rounding = [], Rounding(intake, rehearse)

    def look_ahead(early: Examination) -> None:
        if len(intake.samples) > 1 or intake.engine.jobs <= 2:
            return
        if early.is_miscompiled:
            rehearse(suspects.of_engine(early))
        else:
            rounding.forecast(early)

    for index, feeds in enumerate(intake.samples):
        subject = intake.subject(feeds, intake.options.precision)
        intake.engine.tracker.begin("run")
        if intake.observed:
            examinations.append(
                examine_observed(subject, intake.bound(subject, feeds), intake.observed[index])
            )
        else:
            examinations.append(_examine(intake, subject, feeds, look_ahead))
        # Only one sample is looked into, and the tensors of many would not fit in memory.
        for other in _gravest_first(examinations)[1:]:
            examinations[other].subject.reference.release()
    intake.engine.tracker.begin("locate")
    for sample in _gravest_first(examinations):
        located = _locate(intake, Located(examinations, sample), rounding)
        if not located.precision:
            rounding.drop_forecast()
        if located.suspects:
            return located
    return Located(examinations)


def _examine(
    intake: Intake, subject: Subject, feeds: Tensors, look_ahead: Callable[[Examination], None]
) -> Examination:
    engine = intake.engine

    def examined(variant: Subject) -> Examination:
        return examine(variant, intake.bound(variant, feeds), engine, look_ahead)

    # An engine may fail on the random nodes themselves.
    if subject.whole and not engine.is_emulator and engine.run(subject.whole.build).failure:
        return examined(subject.whole)
    examination = examined(subject)
    # A draw that is fed no longer fits once a near tie changes a shape, and the outputs cannot be compared.
    misfit = subject.whole if examination.run.failure else None
    has_flipped = examination.is_misshapen and not (examination.run.failure or examination.bound.tolerance)
    if (misfit or has_flipped) and (steady := with_fixed_ties(subject)) is not subject:
        second = examined(steady)
        # A miscompile that needs the nodes which were taken out must not be lost with them.
        if not second.run.failure and (misfit or second.is_miscompiled or not examination.is_miscompiled):
            return second
    return examined(misfit) if misfit else examination


def _gravest_first(examinations: list[Examination]) -> list[int]:
    return sorted(
        range(len(examinations)),
        key=lambda at: (not examinations[at].is_miscompiled, not examinations[at].is_damaged),
    )


def _locate(intake: Intake, located: Located, rounding: Rounding) -> Located:
    examination, engine = located.examination, intake.engine
    subject = examination.subject
    if examination.run.failure:
        return replace(located, suspects=[suspects.failed(subject, examination.run.failure)])
    found = suspects.of_engine(examination)
    _announced(engine, [suspect for suspect in found if suspect.is_located])
    if loss := first_nonfinite(subject):
        if subject.target.is_typed and not intake.original:
            return replace(located, suspects=found + list(suspects.imprecise(examination, [loss], {})))
        floats = (array for array in examination.bound.expected.values() if not is_text(array.dtype))
        if not any(np.isfinite(array).any() for array in floats):
            raise InputError(
                f"Even in fp32 the model gives only inf or NaN, starting at node {loss.source!r}."
            )
    try:
        precision = rounding.faults(examination)
    except (Stopped, KeyboardInterrupt):
        if not found:
            raise
        engine.stop()
        precision = None
    if not precision:
        return replace(located, suspects=found)
    losses = suspects.imprecise(examination, precision.losses, precision.keeping.own_errors)
    found += _announced(engine, list(losses))
    other_type = None if intake.observed else rounding.other_type_notes(located.examinations)
    return replace(located, suspects=found, precision=precision, other_type=other_type)


def _announced(engine: Engine, found: list[Suspect]) -> list[Suspect]:
    for suspect in found:
        engine.tracker.news(suspect.finding.headline)
    return found
