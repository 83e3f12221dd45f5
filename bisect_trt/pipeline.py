"""The steps of a run, top to bottom."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bisect_trt import remarks, suspects
from bisect_trt.backends.choose import Choice
from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Stopped
from bisect_trt.backends.protocol import Run
from bisect_trt.cure import Curer
from bisect_trt.diagnose.bound import Bound
from bisect_trt.diagnose.causes import first_nonfinite
from bisect_trt.diagnose.delta import in_background
from bisect_trt.diagnose.examine import Examination, examine, examine_observed
from bisect_trt.diagnose.formats import FP16, FP32
from bisect_trt.diagnose.judge import Deviation, judge
from bisect_trt.diagnose.layers import first_wrong_layer, layer_of
from bisect_trt.diagnose.precision import PrecisionFaults, find_precision_faults
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import emulated_outputs
from bisect_trt.errors import BisectError, InputError, MachineError
from bisect_trt.intake import Intake, take_in
from bisect_trt.investigate import Investigation, investigate
from bisect_trt.options import Options
from bisect_trt.progress import Tracker
from bisect_trt.reduce.probes import ProbeLog
from bisect_trt.result import Cure, Result, Verdict
from bisect_trt.settings import Precision
from bisect_trt.suspects import Suspect
from bisect_trt.tensors.spec import Tensors

# Further faults are reported too, but without a reproducer.
_MOST_REDUCED = 8


def run_pipeline(model: Any, inputs: Any, options: Options, choice: Choice, tracker: Tracker) -> Result:
    engine = Engine(choice, options, tracker)
    alarm = threading.Timer(options.time_limit or 0, engine.stop)
    if options.time_limit:
        alarm.start()
    try:
        return _Run(take_in(model, inputs, options, engine)).result()
    except Stopped:
        raise MachineError("The time limit ran out before there was a verdict.") from None
    finally:
        alarm.cancel()
        engine.close()


class _Run:
    def __init__(self, intake: Intake) -> None:
        self._intake, self._engine, self._options = intake, intake.engine, intake.options
        self._tracker = intake.engine.tracker
        self._log = ProbeLog(intake.options.resume)
        self._examinations: list[Examination] = []
        self._precision: PrecisionFaults | None = None
        self._investigations: list[Investigation] = []
        self._notes = [
            "The inputs were made up. Real ones may reach values that these do not."
        ] * intake.inputs_made_up

    def result(self) -> Result:
        sample, found = self._judge_samples()
        examination, cure = self._examinations[sample], None
        self._investigations = [Investigation(suspect.finding) for suspect in found]
        if found and not self._intake.observed:
            try:
                cure = self._reduce_and_cure(sample, found)
            except (Stopped, KeyboardInterrupt):
                self._engine.stop()
        elif self._precision and self._precision.keep_fp32:
            kept = ", ".join(self._precision.keep_fp32)
            self._notes.append(f"Keeping these in fp32 cures it on the emulator; no engine was run: {kept}.")
        return self._report(examination, sample, cure)

    def _judge_samples(self) -> tuple[int, list[Suspect]]:
        """Steps 3 to 5 for every sample. The first that fails is the one to look into."""
        failing: list[tuple[int, list[Suspect]]] = []
        for index, feeds in enumerate(self._intake.samples):
            subject = self._intake.subject(feeds, self._options.precision)
            self._tracker.begin("run")
            examination = self._examine(index, subject, self._intake.bound(subject, feeds))
            self._examinations.append(examination)
            if not failing or (
                examination.is_miscompiled and not self._examinations[failing[0][0]].is_miscompiled
            ):
                failing = [(index, found)] if (found := self._locate(examination)) else failing
        return failing[0] if failing else (0, [])

    def _examine(self, index: int, subject: Subject, bound: Bound) -> Examination:
        def examined(subject: Subject) -> Examination:
            if self._intake.observed:
                return examine_observed(subject, bound, self._intake.observed[index])
            return examine(subject, bound, self._engine)

        examination, target = examined(subject), subject.target
        # Only TensorRT can be told to turn TF32 off. Anything else may have it on.
        if examination.is_miscompiled and not (target.settings.tf32 or self._engine.runtime.is_tensorrt):
            with_tf32 = replace(target, settings=replace(target.settings, tf32=True))
            if (
                not examination.run.failure
                and not (again := examined(replace(subject, target=with_tf32))).is_miscompiled
            ):
                return again
        return examination

    def _locate(self, examination: Examination) -> list[Suspect]:
        subject = examination.subject
        self._tracker.begin("locate")
        if examination.run.failure:
            return [suspects.failed(subject, examination.run.failure)]
        found = list(suspects.located(examination))
        wrong = [deviation.tensor for deviation in examination.inside.deviations]
        if unexplained := suspects.unexplained(subject, examination.deviations, wrong):
            found.append(suspects.hidden(subject, unexplained, bool(examination.inside.errors)))
        self._announce(found)
        return found + self._announce(self._imprecise(examination))

    def _imprecise(self, examination: Examination) -> list[Suspect]:
        subject, bound = examination.subject, examination.bound
        if loss := first_nonfinite(subject):
            if subject.target.is_typed and not self._intake.original:
                return list(suspects.imprecise(subject, [loss], {}))
            if not any(
                np.isfinite(array).any() for array in bound.expected.values() if array.dtype.kind not in "OSU"
            ):
                raise InputError(
                    f"Even in fp32 the model gives only inf or NaN, starting at node {loss.source!r}."
                )
        actual, emulated = bound.damage(examination.run.outputs), bound.damage(examination.survey.outputs)
        self._precision = None
        # The engine decides whether there is a fault, and the emulator decides its kind.
        if ((actual > 1) & (emulated > 1)).any():
            self._engine.expect_probes(subject.target.settings)
            self._precision = self._find_precision_faults(
                examination, emulated * (actual > 1), on_engine=False
            )
        elif (actual > 1).any() and not examination.is_miscompiled:
            self._precision = self._find_precision_faults(
                examination, actual, on_engine=not self._intake.observed
            )
        return (
            list(suspects.imprecise(subject, self._precision.losses, self._precision.own_errors))
            if self._precision
            else []
        )

    def _find_precision_faults(
        self, examination: Examination, damage: Any, on_engine: bool
    ) -> PrecisionFaults | None:
        def outputs(subject: Subject) -> Tensors:
            self._engine.raise_if_stopped()
            return self._engine.run(subject.build).outputs if on_engine else emulated_outputs(subject)

        subject, bound = examination.subject, examination.bound
        return find_precision_faults(subject, examination.survey, bound, damage, outputs, self._engine.jobs)

    def _announce(self, found: list[Suspect]) -> list[Suspect]:
        for finding in (suspect.finding for suspect in found if suspect.is_located):
            self._tracker.news(f"{finding.verdict} at {finding.node} ({finding.op_type})")
        return found

    def _reduce_and_cure(self, sample: int, found: list[Suspect]) -> Cure | None:
        examination, engine = self._examinations[sample], self._engine
        subject = examination.subject
        engine.expect_probes(subject.target.settings)
        inspection = self._inspect(examination)
        other_type = in_background(partial(self._try_other_type, sample)) if self._precision else None
        # A precision fault blinds the judge to all that follows it, so the cured model is judged again.
        rejudged = in_background(partial(self._judge_cured, examination))
        self._reduce(found, subject, examination.deviations, examination, inspection)
        cured, deviations = rejudged.result()
        if deviations := suspects.unexplained(cured, deviations, self._wrong_tensors(examination)):
            self._reduce([suspects.hidden(cured, deviations, True)], cured, deviations, examination, None)
        if inspection:
            self._name_layers(inspection.result())
        self._tracker.begin("cure")
        cure = self._cure(sample)
        if other_type:
            self._notes += other_type.result()
        return cure

    def _inspect(self, examination: Examination) -> Future[Run] | None:
        if examination.run.failure or not (examination.is_miscompiled and self._engine.runtime.is_tensorrt):
            return None
        return in_background(lambda: self._engine.run(examination.subject.build, inspect=True))

    def _reduce(
        self,
        found: list[Suspect],
        subject: Subject,
        deviations: list[Deviation],
        examination: Examination,
        inspection: Future[Run] | None,
    ) -> None:
        known = [done.finding for done in self._investigations]
        self._investigations += [
            Investigation(s.finding) for s in found if not any(s.finding is f for f in known)
        ]
        for suspect in found:
            at = next(at for at, done in enumerate(self._investigations) if done.finding is suspect.finding)
            if at >= _MOST_REDUCED:
                break
            is_hidden = suspect.finding.verdict == "miscompile" and not suspect.is_located
            if (
                is_hidden
                and inspection
                and (layer := first_wrong_layer(subject, examination.survey, inspection.result()))
            ):
                suspect = replace(
                    suspect, hints=[[name for name in layer.nodes if name in subject.graph.position]]
                )
            self._investigations[at] = investigate(suspect, self._engine, self._log, self._options.anonymize)
            self._engine.raise_if_stopped()
            finding = self._investigations[at].finding
            if not suspect.is_located and finding.reproducer:
                self._tracker.news(f"{finding.verdict} at {finding.node} ({finding.op_type})")
            rest = suspects.unexplained(subject, deviations, self._wrong_tensors(examination))
            if is_hidden and finding.reproducer and rest:
                self._reduce([suspects.hidden(subject, rest, True)], subject, rest, examination, None)

    def _wrong_tensors(self, examination: Examination) -> list[str]:
        findings = (done.finding for done in self._investigations if done.finding.verdict == "miscompile")
        return [
            *(found.tensor for found in examination.inside.deviations),
            *(finding.tensor for finding in findings),
        ]

    def _judge_cured(self, examination: Examination) -> tuple[Subject, list[Deviation]]:
        cured = examination.subject.keeping(self._precision.keep_fp32 if self._precision else ())
        if not self._precision or self._engine.is_emulator:
            return cured, []
        return cured, judge(cured, self._engine.run(cured.build).outputs).deviations

    def _name_layers(self, inspected: Run) -> None:
        for at, done in enumerate(self._investigations):
            if layer := layer_of(done.finding.node, inspected.layers):
                self._investigations[at] = replace(done, finding=replace(done.finding, layer=layer.name))

    def _try_other_type(self, sample: int) -> list[str]:
        examination = self._examinations[sample]
        target = examination.subject.target
        if target.is_typed or target.format is FP32:
            return []
        other: Precision = "bf16" if target.format is FP16 else "fp16"
        try:
            subject = self._intake.subject(self._intake.samples[sample], other)
            if (examination.bound.damage(emulated_outputs(subject)) > 1).any():
                return []
            run = self._engine.run(subject.build)
        except BisectError:
            return []
        is_healthy = (examination.bound.damage(run.outputs) <= 1).all() and not judge(
            subject, run.outputs
        ).deviations
        return [f"In {other} the outputs are healthy, with no node kept in fp32."] * bool(is_healthy)

    def _cure(self, sample: int) -> Cure | None:
        examination = self._examinations[sample]
        faults = [
            (done.finding, done.hiding)
            for done in self._investigations
            if done.finding.verdict != "precision"
        ]
        if not faults and not (self._precision and self._precision.keep_fp32):
            return None
        others = [other for other in self._examinations if other is not examination]
        samples = [(each.subject, each.bound) for each in (examination, *others)]

        def attempt() -> Cure | None:
            precision, bound = self._precision, examination.bound
            limits = precision.limits if precision else 2 * bound.damage(examination.survey.outputs)
            keep = precision.keep_fp32 if precision else ()
            return Curer(self._engine, samples, limits).cure(keep, faults, self._intake.model.metadata)

        cure = attempt()
        if not cure and self._precision and not faults and not self._engine.is_emulator:
            # The engine rounds more than the emulator does, so it has to be asked itself.
            damage = examination.bound.damage(examination.run.outputs)
            self._precision = self._find_precision_faults(examination, damage, on_engine=True)
            cure = attempt() if self._precision and self._precision.keep_fp32 else None
        return cure

    def _report(self, examination: Examination, sample: int, cure: Cure | None) -> Result:
        subject, engine, model = examination.subject, self._engine, self._intake.model
        findings = [
            replace(done.finding, module=model.modules.get(done.finding.node))
            for done in self._investigations
        ]
        findings.sort(key=lambda finding: subject.graph.position[finding.node])
        # An engine's own fault outranks one of the format.
        verdicts: list[Verdict] = sorted(
            (finding.verdict for finding in findings), key=lambda v: v == "precision"
        )
        held, settings = subject.target.format, subject.target.settings
        self._tracker.begin("done")
        return Result(
            verdict=verdicts[0] if verdicts else "untested" if engine.fallback else "healthy",
            name=model.name,
            precision="fp16"
            if held is FP16
            else "bf16"
            if held is not FP32
            else self._options.precision or "fp32",
            runtime=engine.runtime,
            settings=settings,
            node_count=len(subject.graph.nodes),
            findings=tuple(findings),
            cure=cure,
            outputs=tuple(remarks.output_rows(self._examinations, bool(findings))),
            tensors=tuple(remarks.tensor_rows(examination)),
            left_in_fp32=remarks.nodes_left_in_fp32(examination),
            notes=(*self._notes, *remarks.notes(examination, bool(findings))),
            samples=len(self._examinations),
            sample=sample,
            fallback=engine.fallback,
            stopped=engine.is_stopped,
            include_data=self._options.include_data,
            probes=self._tracker.probes,
            seconds={step: round(seconds, 3) for step, seconds in self._tracker.seconds.items()},
        )
