"""Step 8: puts all that a run learned into a Result."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_trt.graph.formats import BF16, FP16, Format
from bisect_trt.result import Cure, Finding, Result, Verdict
from bisect_trt.settings import Precision
from bisect_trt.steps import remarks
from bisect_trt.steps.intake import Intake
from bisect_trt.steps.locate import Located

_GRAVEST_FIRST: list[Verdict] = ["crash", "hang", "build_failure", "miscompile", "precision"]
_LOW_PRECISIONS: dict[Format, Precision] = {FP16: "fp16", BF16: "bf16"}


def summarize(
    intake: Intake, located: Located, found: Sequence[Finding], cure: Cure | None, notes: Sequence[str]
) -> Result:
    engine, examination = intake.engine, located.examination
    graph, target = examination.subject.as_given.graph, examination.subject.target
    findings = [_completed(finding, intake, cure) for finding in found]
    findings.sort(key=lambda finding: graph.position[finding.node])
    verdicts = sorted((finding.verdict for finding in findings), key=_GRAVEST_FIRST.index)
    all_notes = (
        *remarks.run_notes(intake, located, cure),
        *notes,
        *remarks.notes(examination, bool(findings)),
    )
    rows = remarks.output_rows(located.examinations, bool(findings))
    outputs = tuple(row for row in rows if row.name not in intake.unobserved)
    tensors = tuple(remarks.tensor_rows(examination))
    fp32_model = intake.original if target.is_typed else intake.model
    # With no output to compare, nothing shows that the model is right.
    is_tested = not engine.fallback and bool(outputs)
    engine.tracker.begin("done")
    return Result(
        verdict=verdicts[0] if verdicts else "healthy" if is_tested else "untested",
        name=intake.model.name,
        precision=_LOW_PRECISIONS.get(target.format, intake.options.precision or "fp32"),
        runtime=engine.runtime,
        settings=target.settings,
        node_count=len(graph.nodes),
        findings=tuple(findings),
        cure=cure,
        outputs=outputs,
        tensors=tensors,
        left_in_fp32=remarks.nodes_left_in_fp32(examination),
        notes=all_notes,
        samples=len(located.examinations),
        sample=located.sample,
        fallback=engine.fallback,
        stopped=engine.is_stopped,
        include_data=intake.options.include_data,
        fp32_file=str(fp32_model.path) if fp32_model and fp32_model.path else None,
        probes=engine.tracker.probes,
        seconds={step: round(seconds, 3) for step, seconds in engine.tracker.seconds.items()},
    )


def _completed(finding: Finding, intake: Intake, cure: Cure | None) -> Finding:
    # A loss of precision that the cure could leave as it is did no harm.
    harmful = cure.keep_fp32 if cure and finding.verdict == "precision" else finding.repeats
    repeats = tuple(name for name in finding.repeats if name in harmful)
    return replace(finding, repeats=repeats, module=intake.model.modules.get(finding.node))
