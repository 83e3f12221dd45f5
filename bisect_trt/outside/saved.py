"""Judges saved outputs with no engine."""

from dataclasses import replace

from bisect_trt.backends.engine import Engine
from bisect_trt.cache import Cache
from bisect_trt.case.prepare import Workload
from bisect_trt.compare import OUTPUT_BOUND
from bisect_trt.outside.call import Call
from bisect_trt.pipeline import diagnose
from bisect_trt.result import Result
from bisect_trt.state import RunState
from bisect_trt.text import few_names

UNLIKE = (
    "is not in the reference's result. A near tie comes before it, so the outputs alone cannot show whether "
    "that is rounding. Save or mark the tensors before the choice too, or run on the model alone."
)


def judge_outputs(workload: Workload, state: RunState) -> Result:
    """With no engine, as on a machine that has no GPU."""
    options = replace(workload.options, observed=workload.observed, engine=None, backend=None)
    quiet = state.quiet()
    engine = Engine(options, None, state.stop_flag, quiet.progress)
    try:
        result = diagnose(workload, replace(quiet, options=options, engine=engine, cache=Cache(None)))
    finally:
        engine.close()
    return _unless_unlike(result, workload) if result.verdict == "healthy" else result


def _unless_unlike(result: Result, workload: Workload) -> Result:
    """One flipped choice can change all that follows, so such outputs prove no fault. Nor are they right."""
    far = [row for row in result.outputs if row.error > OUTPUT_BOUND and row.name not in workload.metrics]
    if not far or workload.tolerance:
        return result
    calls = [Call(workload, index) for index in {0, far[0].worst_sample}]
    if not (names := [row.name for row in far if all(row.name in call.wrong for call in calls)]):
        return result
    return noting(replace(result, verdict="untested"), f"Most of {few_names(names)} {UNLIKE}")


def noting(result: Result, *notes: str) -> Result:
    return replace(result, notes=(*result.notes, *notes))
