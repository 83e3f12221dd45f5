"""Builds the model here, to see whether a fault that was found elsewhere is the model's and TensorRT's."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bisect_trt.case.prepare import Workload
from bisect_trt.case.ranges import given_profile
from bisect_trt.case.samples import SampleSet
from bisect_trt.compare import as_numbers, rms
from bisect_trt.errors import InputError, MachineError
from bisect_trt.outside.call import Call
from bisect_trt.outside.saved import noting
from bisect_trt.pipeline import diagnose_with_prefetching
from bisect_trt.result import Rebuild, Result
from bisect_trt.settings import Profile
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array

# Values this many times the largest true one are all alike, with inf and NaN.
_HUGE = 10


def rebuilt(theirs: Result, workload: Workload, state: RunState) -> Result:
    """Our own result, with its reproducer and cure, if it has their verdict. Else theirs, which stands."""
    try:
        if not _can_build(state):
            return theirs
        own = _to_build(workload)
        ours = diagnose_with_prefetching(own, replace(state, options=own.options))
    except (InputError, MachineError) as error:
        return noting(theirs, f"The model could not be built here to compare: {error}")
    if ours.verdict != theirs.verdict:
        is_known = ours.faults or not ours.stopped
        return replace(theirs, rebuild=Rebuild(ours.runtime, ours.verdict, False) if is_known else None)
    first = theirs.faults[0]
    is_same = first.node in {node for each in ours.faults for node in (each.node, *each.repeats)}
    if first.verdict == "miscompile" and not ours.stopped and (call := Call(workload, first.sample)).wrong:
        is_same = gives_the_same(call, state, ours.settings.profile)
    elif first.verdict in ("build_failure", "crash", "hang"):
        is_same = True
    return replace(
        ours, saved_engine=theirs.saved_engine, rebuild=Rebuild(ours.runtime, ours.verdict, is_same)
    )


def gives_the_same(call: Call, state: RunState, profile: Profile = ()) -> bool:
    """Whether our own engine is wrong in the same way as the saved outputs are."""
    with suppress(InputError, MachineError):
        if _can_build(state):
            case = SampleSet(_to_build(call.workload), state.engine.can_type_weakly).case(call.index).as_given
            case = case.with_profile(profile) if profile else case
            return any(
                all(
                    name in run.outputs and _is_nearer(each.actual, run.outputs[name], each.expected)
                    for name, each in call.wrong.items()
                )
                for run in state.engine.run(case.build).executions
            )
    return False


def _can_build(state: RunState) -> bool:
    """The emulator is right by definition, so it would prove nothing."""
    return state.engine.can.miscompile and not state.engine.fallback


def _to_build(workload: Workload) -> Workload:
    options = replace(workload.options, observed=None, engine=None)
    profile = given_profile(options, workload.model.specs, workload.samples[0])
    return replace(workload, observed=[], options=options, profile=profile)


def _is_nearer(saved: Array, ours: Array, expected: Array) -> bool:
    """Whether the saved tensor is much nearer to ours than to the true one."""
    if saved.shape != expected.shape or ours.shape != expected.shape:
        return saved.shape == ours.shape
    limit = _HUGE * (np.abs(np.nan_to_num(as_numbers(expected), posinf=0, neginf=0)).max(initial=0) + 1.0)
    got, own, true = (
        np.nan_to_num(as_numbers(each).astype(float), nan=limit).clip(-limit, limit)
        for each in (saved, ours, expected)
    )
    return 2 * rms(got - own) <= rms(got - true)
