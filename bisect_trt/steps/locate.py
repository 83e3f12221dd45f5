"""Steps 3 to 5: runs and judges every sample, and says where the first that fails goes wrong."""

from dataclasses import dataclass, field, replace

import numpy as np

from bisect_trt.backends.engine import Engine
from bisect_trt.diagnose.causes import first_nonfinite
from bisect_trt.diagnose.chance import with_fixed_ties
from bisect_trt.diagnose.examine import Examination, examine, examine_observed
from bisect_trt.diagnose.judge import judge
from bisect_trt.diagnose.keeping import Keeping
from bisect_trt.diagnose.precision import PrecisionFaults, find_precision_faults
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import emulated_outputs
from bisect_trt.errors import BisectError, InputError
from bisect_trt.graph.formats import FP16, FP32
from bisect_trt.settings import Precision
from bisect_trt.steps import suspects
from bisect_trt.steps.intake import Intake
from bisect_trt.steps.suspects import Suspect
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.tensors.spec import Tensors


@dataclass(frozen=True)
class Located:
    examinations: list[Examination]
    # The sample that is looked into, and its faults.
    sample: int = 0
    suspects: list[Suspect] = field(default_factory=list)
    precision: PrecisionFaults | None = None

    @property
    def examination(self) -> Examination:
        return self.examinations[self.sample]

    @property
    def failing_first(self) -> list[Examination]:
        return sorted(self.examinations, key=lambda examination: examination is not self.examination)


def examine_samples(intake: Intake) -> Located:
    examinations = []
    for index, feeds in enumerate(intake.samples):
        subject = intake.subject(feeds, intake.options.precision)
        intake.engine.tracker.begin("run")
        if intake.observed:
            examinations.append(
                examine_observed(subject, intake.bound(subject, feeds), intake.observed[index])
            )
        else:
            examinations.append(_examine(intake, subject, feeds))
        # Only one sample is looked into, and the tensors of many would not fit in memory.
        for other in _gravest_first(examinations)[1:]:
            examinations[other].subject.reference.release()
    intake.engine.tracker.begin("locate")
    for sample in _gravest_first(examinations):
        located = _locate(intake, Located(examinations, sample))
        if located.suspects:
            return located
    return Located(examinations)


def _examine(intake: Intake, subject: Subject, feeds: Tensors) -> Examination:
    engine = intake.engine

    def examined(variant: Subject) -> Examination:
        return examine(variant, intake.bound(variant, feeds), engine)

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


def _locate(intake: Intake, located: Located) -> Located:
    examination, engine = located.examination, intake.engine
    subject = examination.subject
    if examination.run.failure:
        return replace(located, suspects=[suspects.failed(subject, examination.run.failure)])
    found = _announced(engine, list(suspects.located(examination)))
    wrong = [deviation.tensor for deviation in examination.inside.deviations]
    if unexplained := suspects.unexplained(subject, examination.deviations, wrong):
        found.append(suspects.hidden(subject, unexplained, was_marked=bool(examination.inside.errors)))
    if loss := first_nonfinite(subject):
        if subject.target.is_typed and not intake.original:
            return replace(located, suspects=found + list(suspects.imprecise(examination, [loss], {})))
        floats = (array for array in examination.bound.expected.values() if not is_text(array.dtype))
        if not any(np.isfinite(array).any() for array in floats):
            raise InputError(
                f"Even in fp32 the model gives only inf or NaN, starting at node {loss.source!r}."
            )
    precision = _precision_faults(intake, examination)
    if precision:
        found += _announced(
            engine, list(suspects.imprecise(examination, precision.losses, precision.keeping.own_errors))
        )
    return replace(located, suspects=found, precision=precision)


def _precision_faults(intake: Intake, examination: Examination) -> PrecisionFaults | None:
    """The engine's outputs decide whether there is a fault, and the emulator decides its kind."""
    subject, bound, engine = examination.subject, examination.bound, intake.engine
    actual, emulated = examination.damage, examination.emulated_damage
    if intake.observed and _is_reshaped_by_a_tie(intake, examination):
        return None
    if ((actual > 1) & (emulated > 1)).any():
        if not intake.observed:
            engine.expect_probes(subject.target.settings)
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


def _announced(engine: Engine, found: list[Suspect]) -> list[Suspect]:
    for suspect in found:
        engine.tracker.news(suspect.finding.headline)
    return found


def other_type_notes(intake: Intake, located: Located) -> list[str]:
    """Says so if the other 16-bit type has no precision fault."""
    target = located.examination.subject.target
    if not located.precision or target.is_typed or target.format is FP32:
        return []
    # Rounding the weights to a second type would take as much memory again.
    if sum(array.nbytes for array in located.examination.subject.graph.constants.values()) > 1 << 30:
        return []
    other: Precision = "bf16" if target.format is FP16 else "fp16"
    for feeds, examination in zip(intake.samples, located.examinations, strict=True):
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
