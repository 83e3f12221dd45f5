"""Puts all that a run learned into a Result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from bisect_trt.advice.autocast import autocast_patterns
from bisect_trt.advice.limits import with_limits
from bisect_trt.graph.bodies import as_in_file, is_glue, users_node
from bisect_trt.graph.cast import left_in_fp32
from bisect_trt.graph.formats import BF16, FP16, FP32, Format
from bisect_trt.graph.ops import random_tensors
from bisect_trt.judge.observation import Observation, Observations
from bisect_trt.locate.layers import layer_of
from bisect_trt.notes import all_notes
from bisect_trt.opaque.report import refusals, with_the_whole_model
from bisect_trt.quantization.losses import quantizer_rows, rows_against_float
from bisect_trt.result import Cure, Finding, Result, TensorRow, Verdict
from bisect_trt.settings import Precision
from bisect_trt.state import RunState

_GRAVEST_FIRST: list[Verdict] = ["crash", "hang", "build_failure", "miscompile", "precision", "integration"]
_LOW_PRECISIONS: dict[Format, Precision] = {FP16: "fp16", BF16: "bf16"}
_TEXTS = ("node", "tensor", "symptom", "explanation")


def assemble(
    observations: Observations, found: Sequence[Finding], cure: Cure | None, state: RunState
) -> Result:
    engine, workload = state.engine, observations.samples.workload
    findings = _completed_and_sorted(found, observations, cure)
    verdicts = sorted((each.verdict for each in findings if not each.harmless), key=_GRAVEST_FIRST.index)
    observation = observations.of(findings[0].sample if findings else 0)
    target = observation.case.target
    notes = tuple(all_notes(observations, observation, findings, cure, state))
    outputs = observations.tally.rows(is_faulty=bool(verdicts))
    tensors = tuple(_tensor_rows(observation.views[0]))
    fp32_model = workload.original if target.is_typed else workload.model
    fp32_file = fp32_model.path.absolute() if fp32_model and fp32_model.path else None
    unjudged = _unjudged(observations)
    # With no output to compare, nothing shows that the model is right.
    is_tested = not engine.fallback and bool(outputs) and not unjudged
    whole, in_fp32 = observation.case.as_given, _nodes_left_in_fp32(observation)
    if cure:
        cure = replace(
            with_the_whole_model(cure, workload, observation.case),
            autocast=autocast_patterns(cure, whole.graph, in_fp32, fp32_file, target.format.name),
            shapes={name: array.shape for name, array in whole.feeds.items()},
        )
    state.progress.begin("done")
    result = Result(
        verdict=verdicts[0] if verdicts else "healthy" if is_tested else "untested",
        name=workload.model.name,
        precision=_LOW_PRECISIONS.get(target.format, "tf32" if target.settings.tf32 else "fp32"),
        runtime=engine.runtime,
        settings=target.settings,
        node_count=len((workload.opaque.model if workload.opaque else whole).graph.at_any_depth),
        findings=tuple(_of_users_sample(finding, observations) for finding in findings),
        cure=cure,
        outputs=outputs,
        tensors=tensors,
        partition=observation.run.partition,
        quantizers=tuple(quantizer_rows(observation.views[0].case, state)),
        left_in_fp32=in_fp32,
        notes=notes,
        unjudged=unjudged,
        samples=len(workload.samples),
        sample=observation.sample if observations.samples.is_users(observation.sample) else 0,
        fallback=engine.fallback,
        stopped=state.is_stopped,
        include_data=workload.options.include_data,
        fp32_file=str(fp32_file) if fp32_file else None,
        probes=state.progress.probes,
        seconds={step: round(seconds, 3) for step, seconds in state.progress.seconds.items()},
    )
    return _with_names_as_in_file(result)


def _completed_and_sorted(
    found: Sequence[Finding], observations: Observations, cure: Cure | None
) -> list[Finding]:
    case, opaque = observations.of(0).case.as_given, observations.samples.workload.opaque
    position = {name: at for at, name in enumerate(case.graph.at_any_depth)}
    # The limits are those of TensorRT's ONNX parser, which a torch compiler does not use.
    found = found if case.target.settings.compilation else with_limits(found, case.graph)
    findings = [_completed(finding, observations, cure) for finding in found]
    findings.sort(key=lambda finding: (finding.harmless, not finding.verified, position[finding.node]))
    if opaque and all(finding.harmless for finding in findings):
        findings[:0] = with_limits(list(refusals(opaque)), opaque.model.graph)
    return findings


def _unjudged(observations: Observations) -> tuple[str, ...]:
    """The outputs, nodes and shapes for which there was nothing to compare."""
    samples, graph = observations.samples, observations.of(0).case.graph
    opaque, drawn = samples.workload.opaque, random_tensors(graph)
    names = [
        *samples.workload.unobserved,
        *((*opaque.unjudged, *opaque.lost_outputs) if opaque else ()),
        *(name for name in graph.outputs if name in drawn),
        *(f"the {point} shapes" for point in samples.missed_points),
    ]
    return tuple(dict.fromkeys(names))


def _with_names_as_in_file(result: Result) -> Result:
    def names(old: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(as_in_file, old)))

    def renamed(old: Finding) -> Finding:
        texts: dict[str, Any] = {key: as_in_file(getattr(old, key)) for key in _TEXTS}
        within = tuple(replace(each, node=as_in_file(each.node)) for each in old.within)
        repeats = tuple(name for name in names(old.repeats) if name != texts["node"])
        return replace(old, **texts, within=within, nodes=names(old.nodes), repeats=repeats)

    return replace(
        result,
        findings=tuple(map(renamed, result.findings)),
        cure=result.cure and replace(result.cure, keep_fp32=names(result.cure.keep_fp32)),
        tensors=tuple(
            replace(row, node=as_in_file(row.node)) if "#" in row.node else row for row in result.tensors
        ),
        left_in_fp32={as_in_file(name): reason for name, reason in result.left_in_fp32.items()},
        notes=names(result.notes),
    )


def _completed(finding: Finding, observations: Observations, cure: Cure | None) -> Finding:
    # A loss of precision that the cure could leave as it is did no harm.
    is_rounding = finding.verdict == "precision" and finding.cause != "quantization"
    harmful = cure.keep_fp32 if cure and is_rounding else finding.repeats
    repeats = tuple(name for name in finding.repeats if name in harmful)
    observation, workload = observations.of(finding.sample), observations.samples.workload
    layer = layer_of(finding.node, observation.inspected().layers)
    return replace(
        finding,
        repeats=repeats,
        is_plugin=bool(workload.opaque and observation.case.as_given.graph.node(finding.node).oracle),
        layer=layer.name if layer else None,
        module=workload.model.modules.get(finding.node),
    )


def _of_users_sample(finding: Finding, observations: Observations) -> Finding:
    if observations.samples.is_users(finding.sample):
        return finding
    feeds = observations.samples.feeds(finding.sample)
    shapes = {each.input: feeds[each.input].shape for each in observations.samples.profile}
    return replace(finding, sample=0, shapes=shapes)


def _tensor_rows(observation: Observation) -> Iterator[TensorRow]:
    marked = observation.marked
    for name, row in rows_against_float(observation).items():
        if not is_glue(name):
            row = replace(row, node=users_node(row.node))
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
