"""The smallest change that makes the whole model right, checked on the backend under test."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import onnx

from bisect_trt.case.case import Case
from bisect_trt.case.emulated import on_engine
from bisect_trt.case.repairs import NO_REPAIRS, Repairs, all_removed
from bisect_trt.case.samples import SetCriterion
from bisect_trt.ddmin import drop_all_spare
from bisect_trt.graph.export import to_model
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.load import Model
from bisect_trt.graph.model import TensorType
from bisect_trt.judge.judge import judge_run
from bisect_trt.judge.observation import Observation, Observations
from bisect_trt.locate.lowered import leaving_to_torch
from bisect_trt.parallel import Stopped, first, in_background, in_parallel
from bisect_trt.precision.faults import precision_faults
from bisect_trt.precision.search import Fp32Search, search_after
from bisect_trt.quantization.search import QuantizerSearch, quantizer_search
from bisect_trt.races import RUNS_FOR_A_RATE
from bisect_trt.remedies import Remedy, remedies_for
from bisect_trt.result import Cure, Finding, Latencies, Score
from bisect_trt.state import RunState

# Builds of the whole model slow one another, and the first remedy is the likeliest.
_REMEDIES_AT_ONCE = 3
# The fp32 engine is built only to be timed, so it may add no more than this share to the run.
_WAIT_FOR_FP32 = 0.05
# A cure that seems to take this many times as long as the uncured engine is worth a second build.
_TIMED_AGAIN = 1.2


@dataclass(frozen=True)
class _Outcome:
    """Of one run of a changed model."""

    is_miscompiled: bool
    is_damaged: bool
    # Of the worst output.
    error: float = 0
    latency: float | None = None
    scores: dict[str, tuple[Score, ...]] = field(default_factory=dict)


def find_cure(observations: Observations, findings: Sequence[Finding], state: RunState) -> Cure | None:
    """None where no remedy holds, there is no engine to try one on, or the run was stopped."""
    faults = [finding for finding in findings if not finding.harmless]
    if not faults or not state.engine.can.build or state.is_stopped:
        return None
    state.progress.begin("cure")
    fp32_latency = time_in_fp32(observations.of(faults[0].sample), state)
    with suppress(Stopped):
        trial = _Trial(observations, faults, state)
        remedy = trial.remedy(asks_engine=False)
        if not remedy and trial.rounds_more:
            # This engine rounds more than the emulator does, so it has to be asked itself.
            remedy = trial.remedy(asks_engine=True)
        return trial.cure(remedy, fp32_latency) if remedy else None
    return None


def time_in_fp32(observation: Observation, state: RunState) -> Future[float | None]:
    """With TF32, as an fp32 engine is built unless told otherwise, and with no quantizers."""
    case = observation.case

    def latency() -> float | None:
        removals = all_removed(case.graph)
        if observation.run.latency is None or (case.target.format is FP32 and not removals):
            return None
        return state.engine.run(removals(case).in_fp32(tf32=True).build, timed=True).latency

    return in_background(partial(state.cache.answer, ("fp32 latency", case.key), latency))


class _Trial:
    def __init__(self, observations: Observations, faults: Sequence[Finding], state: RunState) -> None:
        self._observations, self._state = observations, state
        self._failing = observations.of(faults[0].sample)
        self._engine_faults = [fault for fault in faults if fault.verdict != "precision"]
        blamed = {fault.node for fault in self._engine_faults}
        # A tensor of a body can be looked at only in the unrolled copy.
        views = (view for view in self._failing.views if blamed <= view.case.graph.position.keys())
        self._watched = next(views, self._failing)
        # For a fault that comes and goes, one good run proves little.
        self._runs = RUNS_FOR_A_RATE if any(fault.intermittent for fault in faults) else 1
        self._outcomes: list[_Outcome] = []

    @property
    def rounds_more(self) -> bool:
        """Whether the emulator's cure was tried, and failed only by the damage that it left."""
        is_sound = not self._engine_faults and not any(each.is_miscompiled for each in self._outcomes)
        return bool(self._outcomes) and is_sound and self._state.engine.can.miscompile

    def remedy(self, asks_engine: bool) -> Remedy | None:
        if (repairs := self._repairs(asks_engine)) is None:
            return None
        keep = self._nodes_for_precision(repairs, asks_engine)
        if keep is None or not (keep or repairs or self._engine_faults):
            return None
        case, engine, watched = self._failing.case, self._state.engine, self._tensors_to_watch()

        def joined(remedies: list[Remedy]) -> Remedy:
            return Remedy.joined([Remedy(keep, repairs=repairs), *remedies])

        def accept_first(candidates: Iterable[list[Remedy]]) -> list[Remedy] | None:
            jobs = min(self._state.jobs, _REMEDIES_AT_ONCE)
            found = first(lambda remedies: self._holds(joined(remedies), watched), candidates, jobs)
            return found[0] if found else None

        faults = self._engine_faults
        in_torch = ([Remedy(settings=each)] for each in leaving_to_torch(case, faults, engine))
        others = remedies_for(case, faults, engine.runtime.is_tensorrt) if faults else [[]]
        remedies = accept_first(chain(in_torch, others))
        if remedies is None:
            return None
        return joined(drop_all_spare(remedies, lambda candidates: accept_first(filter(None, candidates))))

    def cure(self, remedy: Remedy, fp32_latency: Future[float | None]) -> Cure | None:
        failing, state = self._failing, self._state
        cured = remedy(failing.case.as_given)
        if failing.case.whole and state.engine.run(cured.build).failure:
            return None
        outcomes = [self._outcome(each, remedy, 0) for each in self._observations.in_depth]
        return Cure(
            keep_fp32=cured.kept,
            mark_outputs=remedy.mark_outputs,
            error=max(each.error for each in outcomes),
            model=fixed_model(cured, self._observations.samples.workload.model),
            scores={name: scores for each in outcomes for name, scores in each.scores.items()},
            rewritten=remedy.rewrite,
            settings=remedy.settings,
            profile=remedy.profile,
            rescaled=remedy.repairs.rescaled,
            unquantized=remedy.repairs.unquantized,
            latencies=self._latencies(remedy, fp32_latency),
        )

    def _latencies(self, remedy: Remedy, fp32_latency: Future[float | None]) -> Latencies | None:
        own, uncured = self._outcome(self._failing, remedy, 0).latency, self._failing.run.latency
        if not (own and uncured):
            return None
        # It ran beside other remedies, which can only have slowed it.
        if own > _TIMED_AGAIN * uncured and not Latencies.are_close(own, uncured):
            own = min(own, self._outcome(self._failing, remedy, 1).latency or own)
        is_timed = wait([fp32_latency], _WAIT_FOR_FP32 * self._state.progress.elapsed).done
        in_fp32 = fp32_latency.result() if is_timed and not fp32_latency.exception() else None
        return Latencies(own, uncured, in_fp32)

    def _repairs(self, asks_engine: bool) -> Repairs | None:
        """Each observation adds those that it needs besides. None if one has no cure."""
        repairs, pending = NO_REPAIRS, [(each, view) for each in self._observations for view in each.views]
        settled = pending[:0]
        while pending:
            observation, view = pending.pop(0)
            search = quantizer_search(view, self._state)
            # A new scale can spoil a sample that was sound, or one that was cured before it came.
            is_at_risk = repairs and not observation.is_damaged
            if is_at_risk or (search and (repairs or asks_engine)):
                search = QuantizerSearch(view, repairs, self._state, asks_engine)
            if search and not (repairs and search.is_within_bound):
                if not search.is_cured:
                    return None
                if search.repairs:
                    repairs, pending, settled = repairs | search.repairs, pending + settled, []
            settled.append((observation, view))
        return repairs

    def _nodes_for_precision(self, repairs: Repairs, asks_engine: bool) -> tuple[str, ...] | None:
        """The same for the nodes to keep in fp32."""
        keep: tuple[str, ...] = ()
        for each in self._observations.views:
            if search := self._search(each, keep, repairs, asks_engine):
                if not search.cure:
                    return None
                keep += search.cure
        return keep

    def _search(
        self, observation: Observation, keep: tuple[str, ...], repairs: Repairs, asks_engine: bool
    ) -> Fp32Search | None:
        if not (keep or asks_engine):
            precision = precision_faults(observation, self._state)
            if precision or repairs:
                return precision.search if precision else None
        if not (observation.is_damaged or asks_engine):
            return None
        return search_after(observation, Remedy(keep), repairs, self._state, asks_engine)

    def _tensors_to_watch(self) -> tuple[str, ...]:
        """What the outputs may never have shown has to be looked at directly, in a way that does show it."""
        case, marks, nodes = self._watched.case, self._watched.marked.marks, list[str]()
        for fault in self._engine_faults:
            # A site that showed the reproducer's fault gets the same remedy, and needs no look of its own.
            nodes += set(fault.repeats).difference(site[fault.node] for site in fault.sites)
            nodes += [fault.node] * (fault.seen == "marked")
        unseen = [
            name
            for node in case.graph.in_order(case.graph.position.keys() & nodes)
            for name in case.graph.node(node).writes
            if name in marks
        ]
        if not unseen:
            return ()
        marked = case.marking(unseen)
        shown = {each.tensor for each in judge_run(marked, self._state.engine.run(marked.build))[1]}
        needed = (other for name in unseen if name not in shown for other in marks[name])
        return tuple(dict.fromkeys((*unseen, *needed)))

    def _holds(self, remedy: Remedy, watched: tuple[str, ...]) -> bool:
        trials = [(each, remedy) for each in self._observations]
        if watched:
            trials.append((self._watched, Remedy.joined([remedy, Remedy(mark_outputs=watched)])))
        for observation, changes in trials:
            is_right = partial(self._is_right, observation, changes)
            # Once alone, since most remedies fail at once.
            if not (is_right(0) and all(in_parallel(is_right, range(1, self._runs), self._state.jobs))):
                return False
        return True

    def _is_right(self, observation: Observation, remedy: Remedy, attempt: int) -> bool:
        self._outcomes.append(outcome := self._outcome(observation, remedy, attempt))
        return not (outcome.is_miscompiled or outcome.is_damaged)

    def _outcome(self, observation: Observation, remedy: Remedy, attempt: int) -> _Outcome:
        engine, criterion = self._state.engine, observation.criterion

        def of_set(criterion: SetCriterion) -> _Outcome:
            totals = criterion.totals_with(remedy, on_engine(engine))
            scores = {name: totals.scores(name) for name in criterion.expected}
            return _Outcome(False, bool((criterion.damage_of(totals) > 1).any()), scores=scores)

        def of_sample() -> _Outcome:
            run = engine.run((cured := remedy(observation.case)).build, timed=True)
            is_miscompiled = bool(run.failure or (engine.can.miscompile and judge_run(cured, run)[1]))
            is_damaged = bool((criterion.damage(run.outputs) > 1).any())
            return _Outcome(is_miscompiled, is_damaged, criterion.worst_error(run.outputs), run.latency)

        work = partial(of_set, criterion) if isinstance(criterion, SetCriterion) else of_sample
        return self._state.cache.answer(("outcome", observation.case.key, criterion, remedy, attempt), work)


def fixed_model(case: Case, source: Model) -> onnx.ModelProto:
    """The graph that ran, with the dynamic axes that the user's model has."""
    graph = case.build.graph
    types = dict(graph.types)
    for name, kind in graph.types.items():
        if name not in graph.constants and not kind.container:
            declared = graph.declared.get(name, TensorType()).shape
            types[name] = TensorType(kind.dtype, declared or (kind.shape and (None,) * len(kind.shape)))
    model = to_model(replace(graph, types=types))
    model.MergeFrom(source.header)
    return model
