"""Judges a saved engine by the outputs that it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from bisect_trt.backends.protocol import Failure, Run
from bisect_trt.case.prepare import Workload
from bisect_trt.case.profile import POINTS, shapes_at
from bisect_trt.case.ranges import at_points, given_profile, given_shapes
from bisect_trt.case.samples import SampleSet
from bisect_trt.errors import InputError
from bisect_trt.options import Options
from bisect_trt.outside.call import Call
from bisect_trt.outside.guess import in_its_precision
from bisect_trt.outside.saved import noting
from bisect_trt.report.wording import ranges
from bisect_trt.result import Finding, Result
from bisect_trt.settings import Precision, Profile, Runtime
from bisect_trt.state import RunState
from bisect_trt.tensors.made_up import make_up_feeds
from bisect_trt.tensors.sequence import LazySamples
from bisect_trt.tensors.spec import Tensors, is_fixed
from bisect_trt.tensors.spool import Spool
from bisect_trt.text import few_names

# Each trip to a worker loads the engine anew, and holds all of its samples' outputs.
_CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class Judged:
    # With the engine's outputs, and the options that it seems to have been built with.
    workload: Workload
    result: Result
    # They hold for a rebuild too.
    notes: list[str] = field(default_factory=list)


def judge_engine(workload: Workload, state: RunState, then: Callable[[Workload, Result], Result]) -> Result:
    """On the user's samples, and at the ends of its range. `then` looks further into what was found."""
    path = Path(workload.options.engine or "")
    built_for = _with_shapes(workload, state.engine.saved_profile(path))
    if not any(given_shapes(workload.options)):
        workload = replace(workload, options=built_for)
    if workload.inputs_made_up:
        shapes = {**built_for.opt_shapes, **workload.options.opt_shapes, **workload.options.shapes}
        workload = replace(workload, samples=[make_up_feeds(workload.model.specs, shapes)])
    own = _judged(path, replace(workload, profile=()), state)
    ends, notes = (None, []) if own.result.faults else _at_the_ends(path, own.workload, built_for, state)
    # A metric holds for the user's samples together, and says nothing of one that was resized.
    if ends and ends.result.verdict not in (("healthy", "precision") if workload.metrics else ("healthy",)):
        result = _of_first_sample(then(ends.workload, ends.result), ends.workload, own.result.samples)
        return noting(result, *(ends.notes or own.notes), *notes)
    return noting(then(own.workload, own.result), *own.notes, *notes)


def _with_shapes(workload: Workload, profile: Profile) -> Options:
    """The engine's own, for each input whose shape the model leaves open."""
    specs = workload.model.specs
    dynamic = {spec.name for spec in specs if spec.shape is None or not all(map(is_fixed, spec.shape))}
    profile = tuple(each for each in profile if each.input in dynamic)
    least, best, most = (shapes_at(profile, point) for point in POINTS)
    return replace(workload.options, min_shapes=least, opt_shapes=best, max_shapes=most)


def _judged(path: Path, workload: Workload, state: RunState) -> Judged:
    spool, samples, outputs = Spool(), SampleSet(workload, False), list[Callable[[], Tensors]]()
    for index, run in enumerate(_runs(path, samples, state)):
        if run.failure:
            return Judged(workload, replace(_failed(samples, index, run.failure), saved_engine=path.name))
        if run.outputs.keys().isdisjoint(workload.model.graph.outputs):
            raise InputError(
                f"The engine is of another model: it returns {few_names(list(run.outputs))}, and the model "
                f"{few_names(workload.model.graph.outputs)}."
            )
        outputs.append(spool.keep(_worst_outputs(run, samples, index)))
    workload, result, notes = in_its_precision(replace(workload, observed=LazySamples(outputs)), state)
    return Judged(workload, replace(result, saved_engine=path.name), notes)


def _at_the_ends(
    path: Path, workload: Workload, built_for: Options, state: RunState
) -> tuple[Judged | None, list[str]]:
    """The first sample, resized to each point of the engine's profile. The notes say what was tested."""
    specs, feeds = workload.model.specs, workload.samples[0]
    try:
        profile = given_profile(built_for, specs, feeds)
        if not profile or not (points := at_points(Call(workload, 0).case, specs, feeds, profile).values()):
            return None, []
        resized = replace(workload, samples=[each for each in points if each], observed=[])
        ends = _judged(path, resized, state) if resized.samples else None
    except InputError as error:
        return None, [f"The engine was not run at the ends of its range. {error}"]
    if None in points:
        lack = "onnxruntime cannot run the inputs when they are resized to every point of it"
        return ends, [f"Not all of {ranges(profile)} was tested: {lack}. Give samples of those shapes."]
    return ends, [f"The engine was also run at the ends of its range: {ranges(profile)}."]


def _of_first_sample(result: Result, resized: Workload, count: int) -> Result:
    def named(finding: Finding) -> Finding:
        feeds = resized.samples[finding.sample]
        shapes = {name: feeds[name].shape for name in resized.options.opt_shapes}
        return replace(finding, sample=0, shapes=finding.shapes or shapes)

    outputs = tuple(replace(row, worst_sample=0) for row in result.outputs)
    findings = tuple(map(named, result.findings))
    return replace(result, findings=findings, outputs=outputs, samples=count, sample=0)


def _runs(path: Path, samples: SampleSet, state: RunState) -> Iterator[Run]:
    """One for each sample, up to the first that fails."""
    feeds = samples.workload.samples
    series = samples.series(0, feeds[0])
    size = sum(array.nbytes for array in (*feeds[0].values(), *series.criterion.expected.values()))
    length = _CHUNK_BYTES // (size + 1) + 1
    for start in range(0, len(feeds), length):
        yield from state.engine.run_saved(path, list(feeds[start : start + length]))


def _worst_outputs(run: Run, samples: SampleSet, index: int) -> Tensors:
    """Where executions of one engine differ, each output as it was when furthest from the reference."""
    if len(run.executions) == 1:
        return run.outputs
    feeds = samples.workload.samples[index]
    series = samples.series(index, feeds)
    criterion = series.criterion.of_another(series.expected(feeds))
    return run.outputs | {
        name: max((each.outputs[name] for each in run.executions), key=lambda a: criterion.size(name, a))
        for name in run.outputs.keys() & criterion.expected.keys()
    }


def _failed(samples: SampleSet, index: int, failure: Failure) -> Result:
    workload = samples.workload
    case = samples.series(index, workload.samples[index]).case
    reason = failure.first_line or "No reason was given."
    low: dict[str, Precision] = {"fp16": "fp16", "bf16": "bf16"}
    return Result(
        failure.verdict,
        workload.model.name,
        low.get(case.target.format.name, workload.options.precision or "fp32"),
        Runtime("observed"),
        case.target.settings,
        len(case.as_given.graph.nodes),
        findings=(Finding(failure.verdict, failure.verdict, "", "", "", "", reason, sample=index),),
        samples=len(workload.samples),
        sample=index,
    )
