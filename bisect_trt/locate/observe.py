"""Runs a sample on the emulator, the engine, and the engine with its tensors marked, and judges them."""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.case.determinism import with_fixed_ties
from bisect_trt.case.emulated import emulated_outputs, emulated_run
from bisect_trt.case.prepare import Workload
from bisect_trt.graph.arrays import as_type
from bisect_trt.judge.judge import Deviation, judge, judge_run
from bisect_trt.judge.observation import MarkedRun, Observation
from bisect_trt.locate.marked import judge_marked, run_marked
from bisect_trt.parallel import in_background
from bisect_trt.races import VERDICT_BUILDS
from bisect_trt.state import RunState
from bisect_trt.tensors.dtypes import is_float


@dataclass(frozen=True)
class Preview:
    """What is known while an engine is still being built. The emulator's outputs may stand in for its."""

    observation: Observation


def observe_samples(workload: Workload, state: RunState) -> list[Observation]:
    observations: list[Observation] = []
    for sample, feeds in enumerate(workload.samples):
        case = workload.case(feeds, state.options.precision, state.engine.can_type_weakly)
        state.progress.begin("run")
        observe = _observe_steadily if state.engine.can.build else _observe_saved
        observations.append(observe(sample, case, workload, state))
        # Only one sample is looked into, and the tensors of many would not fit in memory.
        for other in gravest_first(observations)[1:]:
            other.case.reference.release()
    return observations


def gravest_first(observations: Iterable[Observation]) -> list[Observation]:
    return sorted(observations, key=lambda each: (not each.is_miscompiled, not each.is_damaged))


def _observe_steadily(sample: int, case: Case, workload: Workload, state: RunState) -> Observation:
    """Of the case itself, or of a copy whose random draws and near ties cannot get in the way."""

    def observed(variant: Case) -> Observation:
        return _observe(sample, variant, workload, state)

    # An engine may fail on the random nodes themselves.
    if case.whole and state.engine.can.miscompile and state.engine.run(case.whole.build).failure:
        return observed(case.whole)
    observation = observed(case)
    # A draw that is fed no longer fits once a near tie changes a shape, and the outputs cannot be compared.
    misfit = case.whole if observation.run.failure else None
    has_flipped = observation.is_misshapen and not (observation.run.failure or observation.bound.tolerance)
    if (misfit or has_flipped) and (steady := with_fixed_ties(case)) is not case:
        second = observed(steady)
        # A miscompile that needs the nodes which were taken out must not be lost with them.
        if not second.run.failure and (misfit or second.is_miscompiled or not observation.is_miscompiled):
            return second
    return observed(misfit) if misfit else observation


def _observe(sample: int, case: Case, workload: Workload, state: RunState) -> Observation:
    engine = state.engine

    def on_the_emulator() -> Observation:
        emulated = emulated_run(case)
        bound = workload.bound(case, workload.samples[sample])
        return Observation(sample, case, bound, emulated, Run(emulated.outputs))

    if not engine.can.miscompile:
        state.progress.count_probe()
        return on_the_emulator()
    unmarked = in_background(lambda: engine.run(case.build, thorough=True))
    marked = in_background(lambda: run_marked(case, state, unmarked))
    known = on_the_emulator()
    state.emit(Preview(known))
    engines: list[Future[Any]] = [unmarked, marked]
    wait(engines, return_when=FIRST_COMPLETED)
    if not unmarked.done() and marked.result().deviations:
        state.emit(Preview(replace(known, marked=marked.result())))
    if (run := unmarked.result()).failure:
        return replace(known, run=run)
    run, deviations = judge_run(case, run)
    if not deviations and not engine.can.repeat:
        run, deviations = _build_again(case, state, run)
    known = replace(known, run=run, deviations=deviations)
    if deviations and not (marked.done() and marked.result().deviations):
        state.emit(Preview(known))
    known = replace(known, marked=marked.result())
    if engine.can.inspect and known.is_miscompiled:
        return replace(known, inspection=in_background(lambda: engine.run(case.build, inspect=True)))
    return known


def _build_again(case: Case, state: RunState, right: Run) -> tuple[Run, list[Deviation]]:
    """Some faults come and go, so an engine that is quick to build gets further chances to show one."""
    for _ in VERDICT_BUILDS.turns() if right.seconds < VERDICT_BUILDS.seconds else ():
        run = state.engine.run(case.build)
        is_same = all(np.array_equal(array, right.outputs[name]) for name, array in run.outputs.items())
        run, deviations = (run, []) if is_same and not run.other_outputs else judge_run(case, run)
        if run.failure or deviations:
            return run, deviations
    return right, []


def _observe_saved(sample: int, case: Case, workload: Workload, state: RunState) -> Observation:
    """The same, for tensors that an engine gave elsewhere."""
    saved, bound = workload.observed[sample], workload.bound(case, workload.samples[sample])
    seen = [name for name in case.reference.types if name in saved]
    marking = case.marking(seen)
    returned = {}
    for name in seen:
        # Whatever saved them may have changed their width, but not floats into integers.
        array, binding = saved[name], marking.build.graph.types[name].numpy
        returned[name] = as_type(array, binding) if is_float(array.dtype) == is_float(binding) else array
    outputs = {name: returned[name] for name in case.graph.outputs if name in returned}
    marked = MarkedRun()
    if set(seen) - set(case.graph.outputs):
        judge_marked(marked, marking, returned, seen, state)
    run, deviations = Run(case.expected | outputs), judge(case, outputs).deviations
    observation = Observation(sample, case, bound, emulated_run(case), run, deviations, marked)
    if observation.is_misshapen and not bound.tolerance and (steady := with_fixed_ties(case)) is not case:
        # No engine can be fed the choices of saved tensors, so the emulator says whether all else is sound.
        damage = workload.bound(steady, case.feeds).damage(emulated_outputs(steady))
        return replace(observation, is_excused=not (damage > 1).any())
    return observation
