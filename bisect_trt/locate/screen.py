"""Goes through all samples quickly, and picks those to observe in depth."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.determinism import with_fixed_choices
from bisect_trt.case.emulated import Runner, Vary, emulated_outputs, on_emulator, on_engine
from bisect_trt.case.prepare import Workload
from bisect_trt.case.samples import SampleRun, SampleSet, Series, SetCriterion, Totals
from bisect_trt.compare import OUTPUT_BOUND
from bisect_trt.judge.judge import judge
from bisect_trt.judge.observation import MarkedRun, Observation, Observations
from bisect_trt.judge.tally import Tally
from bisect_trt.judge.undefined import without_open_results
from bisect_trt.locate.observe import observe
from bisect_trt.parallel import in_background
from bisect_trt.quantization.bounds import with_noise_bounds
from bisect_trt.state import RunState

# A sample is judged in full once its error is this many times the largest that the judge has accepted. That
# is well within the judge's own margin, and happens a few times in a thousand samples.
_PAST_ACCEPTED = 1.5
# Another shape is another engine, so the first few get a look inside too.
_SHAPES_IN_DEPTH = 3
# Each holds its outputs, and takes several builds.
_MOST_IN_DEPTH = 16


@dataclass(frozen=True)
class Observed:
    observations: Observations


def observe_samples(workload: Workload, state: RunState) -> Observations:
    samples = SampleSet(workload, state.engine.can_type_weakly)
    case = samples.case(0, feeds := samples.feeds(0))
    state.progress.begin("run")
    samples.workload = workload = with_noise_bounds(workload, case, feeds, state)
    over_range = in_background(partial(_run_over_range, samples, case, state))
    first = observe(0, case, samples, state)
    observations = Observations(samples, Tally(workload, first[0].case, first[0].criterion))
    _add(observations, first)
    others = range(1, len(workload.samples))
    if not state.engine.can.build:
        for index in others:
            _observe_in_depth(observations, [index], state, only_if_wrong=True)
    elif others and not first[0].run.failure:
        samples.series(0, feeds, case)
        runs = samples.runs(others, lambda case: case, on_engine(state.engine))
        _observe_in_depth(observations, _Screen(observations, state).picks(runs), state)
    runs_over_range = over_range.result()
    # A fault that is already known is the likeliest to show there too. Its cure is tried over the range.
    if runs_over_range and not any(each.is_miscompiled or each.is_damaged for each in observations):
        _observe_in_depth(observations, _Screen(observations, state).picks(runs_over_range), state)
    _observe_the_set(observations, state)
    state.emit(Observed(observations))
    return observations


def _run_over_range(samples: SampleSet, first: Case, state: RunState) -> list[SampleRun]:
    engine = state.engine
    if not engine.can.build:
        return []
    indices = samples.add_range(first, may_choose=engine.can.refuse)
    return list(samples.runs(indices, lambda case: case, on_engine(engine)))


def observe_uncured(observations: Observations, cure: Vary, state: RunState) -> list[Observation] | None:
    """Those of the samples that the cure was not made for and leaves wrong. None if it holds for all."""
    seen = {each.sample for each in observations}
    others = [index for index in range(len(observations.samples)) if index not in seen]
    runs = observations.samples.runs(others, cure, on_engine(state.engine))
    if not (picked := _Screen(observations, state, cure).picks(runs)):
        return None
    before = len(observations.in_depth)
    _observe_in_depth(observations, picked, state)
    return observations.in_depth[before:]


def is_healthy_throughout(samples: SampleSet, state: RunState) -> bool:
    """A quick answer for another way to build the model, with no look inside. In doubt it is False."""
    workload = samples.workload

    def passes(runner: Runner, is_judged: bool) -> bool:
        totals = Totals(workload.metrics)
        for each in samples.runs(range(len(workload.samples)), lambda case: case, runner):
            if each.run.failure or not each.criterion or (each.criterion.damage(each.run.outputs) > 1).any():
                return False
            if is_judged and not each.index and judge(each.series.case, each.run.outputs).deviations:
                return False
            totals.add(each.run.outputs, each.criterion.expected)
        return all(totals.damage(name) <= 1 for name in totals.metrics)

    # The emulator first, since it needs no build.
    engine = state.engine
    return passes(on_emulator, False) and (not engine.can.miscompile or passes(on_engine(engine), True))


@dataclass
class _Trouble:
    """Samples that go wrong in the same outputs."""

    first: int
    worst: int
    size: float


class _Screen:
    def __init__(self, observations: Observations, state: RunState, cure: Vary | None = None) -> None:
        self._observations, self._state, self._cure = observations, state, cure
        self._troubles: dict[frozenset[str], _Trouble] = {}
        # For each output, the largest error that the judge has accepted.
        self._accepted: dict[str, float] = {}
        first = observations.in_depth[0]
        if not cure:
            sizes = {
                name: first.criterion.size(name, first.run.outputs.get(name))
                for name in first.criterion.expected
            }
            wrong = {*first.criterion.past(first.damage), *(each.tensor for each in first.deviations)}
            self._note(0, wrong, sizes)

    def picks(self, runs: Iterable[SampleRun]) -> list[int]:
        observations, engine, shapes = self._observations, self._state.engine, dict[Series, int]()
        looks_inside = engine.can.miscompile and not self._cure
        for each in runs:
            is_users = observations.samples.is_users(each.index)
            if (
                looks_inside
                and is_users
                and len(shapes) < _SHAPES_IN_DEPTH
                and each.series.case is not observations.in_depth[0].case
            ):
                shapes.setdefault(each.series, each.index)
            if each.run.failure or not each.criterion:
                self._troubles.setdefault(frozenset(), _Trouble(each.index, each.index, np.inf))
                continue
            if is_users and not self._cure:
                observations.tally.add(
                    each.index,
                    each.criterion,
                    each.run.outputs,
                    None if engine.can.miscompile else each.run.outputs,
                )
            for execution in each.run.executions:
                self._look_at(replace(each, run=execution), each.criterion)
        troubled = (index for each in self._troubles.values() for index in (each.worst, each.first))
        return list(dict.fromkeys((*troubled, *shapes.values())))

    def _look_at(self, sample: SampleRun, criterion: Criterion) -> None:
        outputs = sample.run.outputs
        sizes = {name: criterion.size(name, outputs.get(name)) for name in criterion.expected}
        damaged = set(criterion.past(criterion.damage(outputs, sizes)))
        unusual = {
            name for name, size in sizes.items() if size > _PAST_ACCEPTED * self._accepted.get(name, 0)
        }
        odd = damaged | unusual if self._state.engine.can.miscompile else damaged
        if known := next((wrong for wrong in self._troubles if odd and odd <= wrong), None):
            self._note(sample.index, set(known), {name: sizes[name] for name in known if name in sizes})
        elif odd:
            self._note(sample.index, self._wrong_outputs(sample, criterion, damaged), sizes)

    def _wrong_outputs(self, sample: SampleRun, criterion: Criterion, damaged: set[str]) -> set[str]:
        """Without another build."""
        workload, case = self._observations.samples.workload, sample.series.case.with_feeds(sample.feeds)
        case = self._cure(case) if self._cure else case
        if damaged:
            damaged = set(criterion.past(without_open_results(case, criterion).damage(sample.run.outputs)))
        if damaged and not workload.tolerance and (steady := with_fixed_choices(case, damaged)) is not case:
            criterion = workload.criterion(steady, sample.feeds)
            damaged = damaged - steady.behind_ties | set(
                criterion.past(criterion.damage(emulated_outputs(steady)))
            )
        deviations = judge(case, sample.run.outputs).deviations if self._state.engine.can.miscompile else []
        return damaged.union(each.tensor for each in deviations)

    def _note(self, index: int, wrong: set[str], sizes: dict[str, float]) -> None:
        for name in sizes.keys() - wrong:
            # What a flipped choice did to one sample says nothing of the next.
            if sizes[name] <= OUTPUT_BOUND:
                self._accepted[name] = max(self._accepted.get(name, 0), sizes[name])
        if wrong:
            size = max(sizes.get(name, 0) for name in wrong)
            trouble = self._troubles.setdefault(frozenset(wrong), _Trouble(index, index, size))
            # Of the resized ones, the first has the user's own shapes.
            if size > trouble.size and self._observations.samples.is_users(index):
                trouble.worst, trouble.size = index, size


def _observe_in_depth(
    observations: Observations, indices: Iterable[int], state: RunState, only_if_wrong: bool = False
) -> None:
    samples = observations.samples
    for index in indices:
        is_full = len(observations.in_depth) >= _MOST_IN_DEPTH
        if all(each.sample != index for each in observations.in_depth) and (only_if_wrong or not is_full):
            found = observe(index, samples.case(index), samples, state)
            is_wrong = any(each.is_damaged or each.is_miscompiled for each in found)
            _add(observations, found, keep=not only_if_wrong or (is_wrong and not is_full))


def _add(observations: Observations, found: list[Observation], keep: bool = True) -> None:
    own = found[0]
    if not own.run.failure and observations.samples.is_users(own.sample):
        observations.tally.add(own.sample, own.criterion, own.run.outputs, own.emulated.outputs)
    observations.in_depth += found if keep else []
    # The tensors of many samples would not fit in memory. Those that a later step needs are computed again.
    gravest = next(iter(observations))
    for each in observations.in_depth:
        for view in (each, *each.parts) if each.sample != gravest.sample else ():
            view.case.reference.release()


def _observe_the_set(observations: Observations, state: RunState) -> None:
    """Metrics hold for all samples together, and the worst one stands for them."""
    tally, totals = observations.tally, observations.tally.bounded()
    if not totals.metrics or not tally.ranks:
        return
    order = sorted(tally.ranks, key=tally.ranks.__getitem__, reverse=True)
    is_damaged = any(totals.damage(name) > 1 for name in totals.metrics)
    _observe_in_depth(observations, order[:1] if is_damaged else [], state)
    worst = observations.of(
        next(index for index in order if any(e.sample == index for e in observations.in_depth))
    )
    expected = {name: worst.criterion.expected[name] for name in totals.metrics}
    criterion = SetCriterion(
        expected, pieces=worst.criterion.pieces, samples=observations.samples, totals=totals, order=order
    )
    damage = emulated = criterion.damage_of(totals)
    if is_damaged and state.engine.can.miscompile:
        emulated = criterion.measure(worst.case, lambda case: case, on_emulator)
    # Damage that only the engine shows is not put down to rounding while a miscompile could explain it.
    is_explained = any(each.is_miscompiled for each in observations)
    damage = np.where(is_explained & (emulated <= 1), 0, damage)

    def for_the_set(view: Observation) -> Observation:
        changes = replace(view, criterion=criterion, damage=damage, emulated_damage=emulated)
        return replace(changes, deviations=[], marked=MarkedRun())

    observations.in_depth.append(replace(for_the_set(worst), parts=tuple(map(for_the_set, worst.parts[:1]))))
