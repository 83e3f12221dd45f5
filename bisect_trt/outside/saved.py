"""Judges saved outputs with no engine."""

from dataclasses import replace

from bisect_trt.backends.engine import Engine
from bisect_trt.cache import Cache
from bisect_trt.case.prepare import Workload
from bisect_trt.pipeline import diagnose
from bisect_trt.result import Result
from bisect_trt.state import RunState


def judge_outputs(workload: Workload, state: RunState) -> Result:
    """With no engine, as on a machine that has no GPU."""
    options = replace(workload.options, observed=workload.observed, engine=None, backend=None)
    quiet = state.quiet()
    engine = Engine(options, None, state.stop_flag, quiet.progress)
    try:
        return diagnose(workload, replace(quiet, options=options, engine=engine, cache=Cache(None)))
    finally:
        engine.close()


def noting(result: Result, *notes: str) -> Result:
    return replace(result, notes=(*result.notes, *notes))
