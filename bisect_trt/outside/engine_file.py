"""Judges a saved engine by the outputs that it gives."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from bisect_trt.backends.protocol import Failure, Run
from bisect_trt.case.prepare import Workload
from bisect_trt.case.profile import POINTS, shapes_at
from bisect_trt.case.ranges import given_shapes
from bisect_trt.case.samples import SampleSet
from bisect_trt.errors import InputError
from bisect_trt.outside.guess import in_its_precision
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


def judge_engine(workload: Workload, state: RunState) -> tuple[Workload, Result, list[str]]:
    """The workload has the engine's outputs and how it was built. The notes say what of that is a guess."""
    path, spool = Path(workload.options.engine or ""), Spool()
    outputs: list[Callable[[], Tensors]] = []
    workload = _with_shapes(workload, state.engine.saved_profile(path))
    samples = SampleSet(workload, False)
    for index, run in enumerate(_runs(path, samples, state)):
        if run.failure:
            return workload, replace(_failed(samples, index, run.failure), saved_engine=path.name), []
        if run.outputs.keys().isdisjoint(workload.model.graph.outputs):
            raise InputError(
                f"The engine is of another model: it returns {few_names(list(run.outputs))}, and the model "
                f"{few_names(workload.model.graph.outputs)}."
            )
        outputs.append(spool.keep(_worst_outputs(run, samples, index)))
    workload, result, notes = in_its_precision(replace(workload, observed=LazySamples(outputs)), state)
    return workload, replace(result, saved_engine=path.name), notes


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


def _with_shapes(workload: Workload, profile: Profile) -> Workload:
    """So that made-up inputs and a rebuild have the engine's own shapes, unless the user gave others."""
    options, specs = workload.options, workload.model.specs
    if any(given_shapes(options)):
        return workload
    dynamic = {spec.name for spec in specs if spec.shape is None or not all(map(is_fixed, spec.shape))}
    least, best, most = (
        shapes_at(tuple(each for each in profile if each.input in dynamic), at) for at in POINTS
    )
    workload = replace(workload, options=replace(options, min_shapes=least, opt_shapes=best, max_shapes=most))
    if workload.inputs_made_up:
        return replace(workload, samples=[make_up_feeds(specs, {**best, **options.shapes})])
    return workload


def _failed(samples: SampleSet, index: int, failure: Failure) -> Result:
    workload = samples.workload
    case = samples.series(index, workload.samples[index]).case
    reason = failure.message.strip().partition("\n")[0] or "No reason was given."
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
