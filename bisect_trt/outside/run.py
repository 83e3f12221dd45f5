"""The steps of a run that is given saved outputs or a saved engine, top to bottom."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bisect_trt.backends.pool import Pool
from bisect_trt.case.prepare import Workload
from bisect_trt.options import Options
from bisect_trt.outside.call import Call
from bisect_trt.outside.engine_file import judge_engine
from bisect_trt.outside.explain import explain
from bisect_trt.outside.guess import precision_hints
from bisect_trt.outside.rebuild import gives_the_same, rebuilt
from bisect_trt.outside.saved import UNLIKE, judge_outputs, noting
from bisect_trt.parallel import Stopped
from bisect_trt.pipeline import run_pipeline
from bisect_trt.progress import Tracker
from bisect_trt.result import Finding, Result
from bisect_trt.state import RunState

# A mistake in code shows on every sample, so a few are enough to test it on.
_MOST_CALLS = 4


def run_outside(model: Any, inputs: Any, options: Options, workers: Pool | None, progress: Tracker) -> Result:
    """The state's engine is the one that builds here."""
    state = RunState.open(replace(options, observed=None), workers, progress)
    return run_pipeline(model, inputs, replace(state, options=options), _steps)


def _steps(workload: Workload, state: RunState) -> Result:
    state.progress.begin("run")
    if state.options.engine is not None:
        # Our own code runs it, so no mistake is sought.
        result = judge_engine(workload, state, partial(_beside_our_build, state))
    else:
        result = judge_outputs(workload, state)
        with suppress(Stopped):
            result = _explained(result, workload, state)
        result = _beside_our_build(state, workload, result)
    state.progress.begin("done")
    seconds = {step: round(seconds, 3) for step, seconds in state.progress.seconds.items()}
    return replace(result, stopped=state.is_stopped, probes=state.progress.probes, seconds=seconds)


def _beside_our_build(state: RunState, workload: Workload, result: Result) -> Result:
    with suppress(Stopped):
        if result.faults and result.verdict != "integration":
            return rebuilt(result, workload, state)
    return result


def _explained(result: Result, workload: Workload, state: RunState) -> Result:
    """With the verdict `integration`, if a mistake around the engine reproduces the wrong outputs."""
    samples = [each.sample for each in result.faults if each.verdict == "miscompile"]
    if not samples and not (result.verdict == "untested" and result.outputs):
        return result
    state.progress.begin("locate")
    last = len(workload.samples) - 1
    indices = list(dict.fromkeys([*samples, last, min(1, last), 0]))[:_MOST_CALLS]
    if not (calls := [call for index in indices if (call := Call(workload, index)).wrong]):
        return result
    explanation, call = explain(calls), calls[0]
    wrong = next(iter(call.wrong.values()))
    if not (mistake := explanation.named):
        if possible := explanation.possible:
            doubt = "A faulty engine could give these outputs, but so could this mistake in your code."
            result = noting(result, f"{doubt} {possible.happened}", possible.fix)
        return noting(result, *precision_hints(call))
    # An engine can itself mix up a layout, or leave a part of a batch out.
    if gives_the_same(call, state):
        return result
    finding = Finding(
        "integration", mistake.cause, "", "", mistake.tensors[0], "", mistake.happened,
        mismatch=wrong.mismatch, sample=call.index, fix=mistake.fix,
    )  # fmt: skip
    notes = tuple(note for note in result.notes if not note.endswith(UNLIKE))
    return replace(result, verdict="integration", findings=(finding,), notes=notes, sample=call.index)
