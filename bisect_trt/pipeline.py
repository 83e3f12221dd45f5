"""The steps of a run, top to bottom."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bisect_trt.assemble import assemble
from bisect_trt.case.prepare import Workload, prepare
from bisect_trt.cure import find_cure
from bisect_trt.errors import MachineError
from bisect_trt.locate.screen import observe_samples
from bisect_trt.locate.suspects import locate
from bisect_trt.opaque.resolve import past_opaque_nodes
from bisect_trt.parallel import Stopped, outlasting_an_interrupt, stoppable
from bisect_trt.prefetch import prefetching
from bisect_trt.result import Finding, Result
from bisect_trt.state import RunState
from bisect_trt.triage import hidden_behind, left_by, minimize_each

# Each finds a fault that the last one hid, at the cost of several builds of the whole model.
_MOST_ROUNDS = 8


def diagnose(workload: Workload, state: RunState) -> Result:
    observations = observe_samples(workload, state)
    suspects, findings, cure = locate(observations.views, state), list[Finding](), None
    for _ in range(_MOST_ROUNDS):
        if not suspects:
            break
        findings = minimize_each(suspects, findings, observations, state)
        if not (cure := find_cure(observations, findings, state)):
            suspects = hidden_behind(findings, observations, state)
        elif (left := left_by(cure, observations, state)) is None:
            break
        else:
            # A new scale can spoil a sample that has no fault of its own, and then the cure is made again.
            suspects, cure = left or suspects * bool(cure.rescaled), None
    return assemble(observations, findings, cure, state)


def diagnose_with_prefetching(workload: Workload, state: RunState) -> Result:
    with prefetching(workload, state) as listener:
        return diagnose(workload, replace(state, emit=listener))


def run_pipeline(
    model: Any,
    inputs: Any,
    state: RunState,
    steps: Callable[[Workload, RunState], Result] = diagnose_with_prefetching,
) -> Result:
    """The steps run in another thread, so that Ctrl-C only sets the flag, as the time limit does."""
    alarm = threading.Timer(state.options.time_limit or 0, state.stop)
    if state.options.time_limit:
        alarm.start()
    interrupted = threading.Event()

    def interrupt() -> None:
        interrupted.set()
        state.stop()

    try:
        workload = prepare(model, inputs, state.options)
        running = stoppable(lambda: steps(past_opaque_nodes(workload, state.engine), state), state.stop_flag)
        return outlasting_an_interrupt(running, interrupt)
    except Stopped:
        if interrupted.is_set():
            raise KeyboardInterrupt from None
        raise MachineError("The time limit ran out before there was a verdict.") from None
    finally:
        alarm.cancel()
        state.close()
