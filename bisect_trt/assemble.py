"""Puts all that a run learned into a Result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.case.bound import tolerance_for
from bisect_trt.case.prepare import Workload
from bisect_trt.compare import distance
from bisect_trt.graph.cast import left_in_fp32
from bisect_trt.graph.formats import BF16, FP16, FP32, TF32_UNIT, Format
from bisect_trt.judge.allowance import MARGIN
from bisect_trt.judge.observation import Observation
from bisect_trt.locate.layers import layer_of
from bisect_trt.notes import all_notes
from bisect_trt.result import Cure, Finding, OutputRow, Result, TensorRow, Verdict
from bisect_trt.settings import Precision
from bisect_trt.state import RunState

_GRAVEST_FIRST: list[Verdict] = ["crash", "hang", "build_failure", "miscompile", "precision"]
_LOW_PRECISIONS: dict[Format, Precision] = {FP16: "fp16", BF16: "bf16"}


def assemble(
    observations: Sequence[Observation],
    found: Sequence[Finding],
    cure: Cure | None,
    workload: Workload,
    state: RunState,
) -> Result:
    engine, observation = state.engine, observations[found[0].sample if found else 0]
    graph, target = observation.case.as_given.graph, observation.case.target
    findings = [_completed(finding, observations[finding.sample], workload, cure) for finding in found]
    findings.sort(key=lambda finding: graph.position[finding.node])
    verdicts = sorted((finding.verdict for finding in findings), key=_GRAVEST_FIRST.index)
    notes = tuple(all_notes(observations, found, cure, workload, state))
    rows = _output_rows(observations, bool(findings))
    outputs = tuple(row for row in rows if row.name not in workload.unobserved)
    tensors = tuple(_tensor_rows(observation))
    fp32_model = workload.original if target.is_typed else workload.model
    # With no output to compare, nothing shows that the model is right.
    is_tested = not engine.fallback and bool(outputs)
    state.progress.begin("done")
    return Result(
        verdict=verdicts[0] if verdicts else "healthy" if is_tested else "untested",
        name=workload.model.name,
        precision=_LOW_PRECISIONS.get(target.format, workload.options.precision or "fp32"),
        runtime=engine.runtime,
        settings=target.settings,
        node_count=len(graph.nodes),
        findings=tuple(findings),
        cure=cure,
        outputs=outputs,
        tensors=tensors,
        left_in_fp32=_nodes_left_in_fp32(observation),
        notes=notes,
        samples=len(observations),
        sample=observation.sample,
        fallback=engine.fallback,
        stopped=state.is_stopped,
        include_data=workload.options.include_data,
        fp32_file=str(fp32_model.path) if fp32_model and fp32_model.path else None,
        probes=state.progress.probes,
        seconds={step: round(seconds, 3) for step, seconds in state.progress.seconds.items()},
    )


def _completed(finding: Finding, observation: Observation, workload: Workload, cure: Cure | None) -> Finding:
    # A loss of precision that the cure could leave as it is did no harm.
    harmful = cure.keep_fp32 if cure and finding.verdict == "precision" else finding.repeats
    repeats = tuple(name for name in finding.repeats if name in harmful)
    layer = layer_of(finding.node, observation.inspected().layers)
    return replace(
        finding,
        repeats=repeats,
        layer=layer.name if layer else None,
        module=workload.model.modules.get(finding.node),
    )


def _output_rows(observations: Sequence[Observation], is_faulty: bool) -> Iterator[OutputRow]:
    ran = [observation for observation in observations if not observation.run.failure]
    for name in dict.fromkeys(name for observation in ran for name in observation.bound.expected):
        target = ran[0].case.target
        unit = TF32_UNIT if target.format is FP32 and target.settings.tf32 else target.format.unit
        errors, predicted, tolerances = [], [], []
        for observation in (each for each in ran if name in each.bound.expected):
            expected = observation.bound.expected[name]
            actual, emulated = observation.run.outputs.get(name), observation.emulated.outputs.get(name)
            errors.append(distance(actual, expected))
            predicted.append(distance(emulated, expected).error)
            results = [result for result in (actual, emulated) if result is not None]
            tolerances.append(tolerance_for(expected, results, MARGIN * unit))
        tolerance = None if is_faulty else max(tolerances, key=lambda tolerance: tolerance.atol)
        worst = max(error.error for error in errors)
        yield OutputRow(name, worst, max(predicted), max(error.max_abs for error in errors), tolerance)


def _tensor_rows(observation: Observation) -> Iterator[TensorRow]:
    marked = observation.marked
    for name, row in observation.emulated.rows.items():
        yield replace(row, engine_error=marked.errors.get(name), replay_excess=marked.excess.get(name))


def _nodes_left_in_fp32(observation: Observation) -> dict[str, str]:
    case, target = observation.case.as_given, observation.case.target
    if target.format is FP32:
        return {}
    reasons = (
        dict.fromkeys(case.graph.position, "the model has it so") if target.is_typed else dict(target.pinned)
    )
    reasons |= dict.fromkeys(target.keep_fp32, "it was asked for")
    return left_in_fp32(case.graph, case.typed, target.format.dtype, reasons)
