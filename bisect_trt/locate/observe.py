"""Runs a sample on the emulator, the engine, and the engine with its tensors marked, and judges them."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.case.determinism import with_fixed_choices
from bisect_trt.case.emulated import emulated_run
from bisect_trt.case.samples import SampleSet
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.model import TensorType
from bisect_trt.judge.judge import Deviation, judge, judge_run
from bisect_trt.judge.observation import MarkedRun, Observation
from bisect_trt.judge.undefined import without_open_results
from bisect_trt.locate.bodies import run_unrolled, with_views
from bisect_trt.locate.marked import judge_marked, run_marked
from bisect_trt.parallel import in_background
from bisect_trt.races import VERDICT_BUILDS
from bisect_trt.state import RunState
from bisect_trt.tensors.dtypes import is_float, is_text
from bisect_trt.tensors.spec import Array, Tensors


@dataclass(frozen=True)
class Preview:
    """What is known while an engine is still being built. The emulator's outputs may stand in for its."""

    observation: Observation


def observe(sample: int, case: Case, samples: SampleSet, state: RunState) -> list[Observation]:
    """Of the case itself. Where a choice may be what spoils an output, also of a copy with fixed choices."""
    unrolled = in_background(partial(run_unrolled, case, state, builds=True))
    return [
        with_views(
            each, unrolled.result() if each.case is case else run_unrolled(each.case, state, False), state
        )
        for each in _observe_from_outside(sample, case, samples, state)
    ]


def _observe_from_outside(sample: int, case: Case, samples: SampleSet, state: RunState) -> list[Observation]:
    engine, workload, feeds = state.engine, samples.workload, samples.feeds(sample)

    def on_the_emulator(variant: Case) -> Observation:
        criterion = workload.criterion(variant, feeds)
        found = Observation.on_the_emulator(sample, variant, criterion, emulated_run(variant))
        return replace(found, all_feeds=() if workload.inputs_made_up else workload.samples)

    def observed(variant: Case) -> Observation:
        if not engine.can.build:
            return _with_saved(on_the_emulator(variant), workload.observed[sample], state)
        if not engine.can.miscompile:
            state.progress.count_probe()
            return on_the_emulator(variant)
        return _on_the_engine(variant, partial(on_the_emulator, variant), state)

    if refusal := engine.refusal(case.as_given.build):
        return [on_the_emulator(case.as_given).with_run(refusal, [])]
    # An engine may fail on the random nodes themselves.
    if case.whole and engine.can.miscompile and engine.run(case.whole.build).failure:
        return [observed(case.whole)]
    own = observed(case)
    if own.is_damaged and engine.can.miscompile and not own.run.failure:
        own = own.under(without_open_results(case, own.criterion))
    # A draw that is fed no longer fits once a near tie changes a shape, and the outputs cannot be compared.
    misfit = case.whole if own.run.failure or not own.run.outputs else None
    spoiled = own.criterion.past(own.damage) if misfit or not (own.run.failure or workload.tolerance) else []
    if (steady := with_fixed_choices(case, spoiled)) is case:
        return [observed(misfit) if misfit and own.run.failure else own]
    if misfit:
        return [observed(misfit) if (second := observed(steady)).run.failure else second]
    second = on_the_emulator(steady)
    # Saved tensors cannot be fed the choices, so there the emulator alone says whether all else is sound.
    if engine.can.build and engine.can.miscompile and not (run := engine.run(steady.build)).failure:
        second = second.with_run(*judge_run(steady, run))
    return [own.under(own.criterion.deferring(steady.behind_ties)), second]


def _on_the_engine(case: Case, on_the_emulator: Callable[[], Observation], state: RunState) -> Observation:
    engine = state.engine
    unmarked = in_background(lambda: engine.run(case.build, thorough=True, timed=True))
    marked = in_background(lambda: run_marked(case, state, unmarked))
    known = on_the_emulator()
    state.emit(Preview(known))
    engines: list[Future[Any]] = [unmarked, marked]
    wait(engines, return_when=FIRST_COMPLETED)
    if not unmarked.done() and marked.result().deviations:
        state.emit(Preview(replace(known, marked=marked.result())))
    if (run := unmarked.result()).failure:
        return known.with_run(run, [])
    run, deviations = judge_run(case, run)
    if not deviations and not engine.can.repeat:
        run, deviations = _build_again(case, state, run)
    known = known.with_run(run, deviations)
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


def _with_saved(observation: Observation, saved: Tensors, state: RunState) -> Observation:
    """The same, for tensors that an engine gave elsewhere."""
    case = observation.case
    seen = [name for name in case.reference.types if name in saved]
    marking = case.marking(seen)
    returned = {name: as_bound(saved[name], marking.build.graph.types[name]) for name in seen}
    outputs = {name: returned[name] for name in case.graph.outputs if name in returned}
    marked = MarkedRun()
    if set(seen) - set(case.graph.outputs):
        judge_marked(marked, marking, returned, seen, state)
    run, deviations = Run(case.expected | outputs), judge(case, outputs).deviations
    return replace(observation.with_run(run, deviations), marked=marked)


def as_bound(array: Array, kind: TensorType) -> Array:
    """Whatever saved a tensor may have flattened it, or changed its type in a way that loses nothing."""
    if array.ndim == 1 and array.size == kind.size:
        array = array.reshape(np.array(kind.shape, int))
    if is_text(array.dtype):
        return array
    converted = as_type(array, kind.numpy)
    is_width = is_float(array.dtype) and is_float(kind.numpy)
    return converted if is_width or np.array_equal(converted, array) else array
