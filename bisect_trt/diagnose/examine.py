"""Runs one sample four ways at once, and judges what comes back."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Stopped
from bisect_trt.backends.protocol import Run
from bisect_trt.diagnose.bound import Bound
from bisect_trt.diagnose.compare import is_float
from bisect_trt.diagnose.judge import Deviation, judge, judge_run
from bisect_trt.diagnose.marked import Inside, look_inside
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import Survey, take_survey
from bisect_trt.graph.arrays import as_type
from bisect_trt.parallel import in_background
from bisect_trt.tensors.spec import Array, Tensors

# Some faults come and go, so an engine that is quick to build is built again until one of these runs out.
_REPEATS = 8
_REPEAT_SECONDS = 1.0
_QUICK_SECONDS = 2.0


@dataclass(frozen=True)
class Examination:
    subject: Subject
    bound: Bound
    survey: Survey
    # The engine as the user would build it, and those of its outputs that rounding does not explain.
    run: Run
    deviations: list[Deviation] = field(default_factory=list)
    inside: Inside = field(default_factory=Inside)
    # Where TensorRT went wrong, the same engine with its layers and debug tensors.
    inspection: Future[Run] | None = None

    def inspected(self) -> Run:
        """Waits for the inspection. Empty where there is none, or it was stopped."""
        try:
            return self.inspection.result() if self.inspection else Run()
        except Stopped:
            return Run()

    @cached_property
    def damage(self) -> Array:
        return self.bound.damage(self.run.outputs)

    @cached_property
    def emulated_damage(self) -> Array:
        return self.bound.damage(self.survey.outputs)

    @property
    def is_damaged(self) -> bool:
        return bool((self.damage > 1).any())

    @property
    def is_misshapen(self) -> bool:
        """Whether an output has another shape than in fp32, on the engine or the emulator."""
        return any(
            name not in outputs or outputs[name].shape != expected.shape
            for outputs in (self.run.outputs, self.survey.outputs)
            for name, expected in self.bound.expected.items()
        )

    @property
    def is_miscompiled(self) -> bool:
        return bool(self.run.failure or self.deviations or self.inside.deviations)


def examine(
    subject: Subject, bound: Bound, engine: Engine, meanwhile: Callable[[Examination], None]
) -> Examination:
    """`meanwhile` gets the emulator's examination while the engines are built, then any early deviations."""
    if engine.is_emulator:
        engine.tracker.count_probe()
        surveyed = take_survey(subject)
        return Examination(subject, bound, surveyed, Run(surveyed.outputs))
    unmarked = in_background(lambda: engine.run(subject.build, thorough=True))
    inside = in_background(lambda: look_inside(subject, engine, unmarked))
    surveyed = take_survey(subject)
    emulated = Examination(subject, bound, surveyed, Run(surveyed.outputs))
    meanwhile(emulated)
    engines: list[Future[Any]] = [unmarked, inside]
    wait(engines, return_when=FIRST_COMPLETED)
    if not unmarked.done() and inside.result().deviations:
        meanwhile(replace(emulated, inside=inside.result()))
    run = unmarked.result()
    if run.failure:
        return Examination(subject, bound, surveyed, run)
    run, deviations = judge_run(subject, run)
    # TensorRT's runner repeats each execution itself.
    if run.seconds < _QUICK_SECONDS and not deviations and not engine.runtime.is_tensorrt:
        run, deviations = _repeat(subject, engine, run)
    if deviations and not (inside.done() and inside.result().deviations):
        meanwhile(Examination(subject, bound, surveyed, run, deviations))
    inspection = None
    if engine.runtime.is_tensorrt and (deviations or inside.result().deviations):
        inspection = in_background(lambda: engine.run(subject.build, inspect=True))
    return Examination(subject, bound, surveyed, run, deviations, inside.result(), inspection)


def _repeat(subject: Subject, engine: Engine, right: Run) -> tuple[Run, list[Deviation]]:
    deadline = time.perf_counter() + _REPEAT_SECONDS
    for _ in range(_REPEATS):
        run = engine.run(subject.build)
        is_same = all(np.array_equal(array, right.outputs[name]) for name, array in run.outputs.items())
        run, deviations = (run, []) if is_same and not run.other_outputs else judge_run(subject, run)
        if run.failure or deviations:
            return run, deviations
        if time.perf_counter() > deadline:
            break
    return right, []


def examine_observed(subject: Subject, bound: Bound, observed: Tensors) -> Examination:
    """The same, for tensors that an engine gave elsewhere."""
    seen = [name for name in subject.reference.types if name in observed]
    marked = subject.marking(seen)
    returned = {}
    for name in seen:
        # Whatever saved them may have changed their width, but not floats into integers.
        array, binding = observed[name], marked.build.graph.types[name].numpy
        returned[name] = as_type(array, binding) if is_float(array) == (binding.kind in "fV") else array
    outputs = {name: returned[name] for name in subject.graph.outputs if name in returned}
    run = Run(subject.expected | outputs)
    inside = Inside()
    if set(seen) - set(subject.graph.outputs):
        inside.add(marked, returned, seen)
    return Examination(subject, bound, take_survey(subject), run, judge(subject, outputs).deviations, inside)
