"""The smallest change that makes the whole model right, checked on the backend under test."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Literal

import numpy as np
import onnx

from bisect_trt.case.case import Case
from bisect_trt.case.emulated import emulated_outputs, emulated_run
from bisect_trt.case.prepare import Workload
from bisect_trt.ddmin import drop_all_spare
from bisect_trt.graph.cut import children, parents
from bisect_trt.graph.export import to_model
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.model import TensorType
from bisect_trt.judge.judge import judge_run
from bisect_trt.judge.observation import Observation
from bisect_trt.parallel import Stopped, first, in_parallel
from bisect_trt.precision.faults import PrecisionFaults, find_precision_faults, precision_faults
from bisect_trt.precision.search import Fp32Search
from bisect_trt.races import RUNS_FOR_A_RATE
from bisect_trt.result import Cure, Finding
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array

type Change = tuple[Literal["keep", "mark"], str]

# Each tensor that is tried as an output costs a build of the whole model.
_MOST_MARKS = 3


@dataclass(frozen=True)
class _Outcome:
    """Of one run of a changed model."""

    is_miscompiled: bool
    damage: Array
    # Of the worst output.
    error: float


def find_cure(
    observations: Sequence[Observation], findings: Sequence[Finding], workload: Workload, state: RunState
) -> Cure | None:
    """None where no remedy holds, there is no engine to try one on, or the run was stopped."""
    failing = observations[findings[0].sample]
    samples = sorted(observations, key=lambda observation: observation is not failing)
    faults = [finding for finding in findings if finding.verdict != "precision"]
    if not state.engine.can.build or state.is_stopped:
        return None
    state.progress.begin("cure")
    with suppress(Stopped):
        precision = precision_faults(failing, state) if len(faults) < len(findings) else None
        trial = _Trial(state, samples, precision, faults)
        cure = trial.cure(workload.model.metadata)
        if not cure and precision and not faults and state.engine.can.miscompile and not trial.saw_miscompile:
            # This engine rounds more than the emulator does, so it has to be asked itself.
            search = Fp32Search(failing.case, failing.emulated, failing.bound, failing.damage, state, True)
            return _Trial(state, samples, find_precision_faults(search), faults).cure(workload.model.metadata)
        return cure
    return None


class _Trial:
    """The first of `samples` is the one that `precision` and `faults` were found on."""

    def __init__(
        self,
        state: RunState,
        samples: Sequence[Observation],
        precision: PrecisionFaults | None,
        faults: Sequence[Finding],
    ) -> None:
        self._state, self._samples, self._faults = state, samples, faults
        self.saw_miscompile = False
        self._keep: list[str] = []
        self._is_hopeless, self._is_minimal = False, True
        # For each sample, how far its outputs may still be off.
        self._limits = [
            self._settle(sample, precision if sample is samples[0] else None) for sample in samples
        ]

    def _settle(self, sample: Observation, precision: PrecisionFaults | None) -> Array:
        """Another sample may need further nodes in fp32."""
        if not precision:
            case = sample.case.keeping(self._keep)
            damage = sample.bound.damage(emulated_outputs(case))
            if (damage > 1).any() and sample.is_damaged:
                precision = find_precision_faults(
                    Fp32Search(case, emulated_run(case), sample.bound, damage, self._state)
                )
            if not precision:
                return np.ones_like(damage) if sample.bound.tolerance else np.maximum(2 * damage, 1)
        kept = precision.search.cure
        if not kept:
            self._is_hopeless = True
            return precision.search.damage
        self._keep += kept.nodes
        self._is_minimal &= kept.is_minimal
        return np.maximum(kept.limits, 1)

    def cure(self, metadata: Mapping[str, str]) -> Cure | None:
        failing = self._samples[0]
        if self._is_hopeless or not (self._keep or self._faults):
            return None
        holds = partial(self._holds, self._tensors_to_watch())

        def accept_first(candidates: Iterable[list[Change]]) -> list[Change] | None:
            found = first(holds, candidates, self._state.jobs)
            return found[0] if found else None

        changes = accept_first(_remedies(failing.case, self._faults) if self._faults else [[]])
        if changes is None:
            return None
        changes = drop_all_spare(changes, lambda candidates: accept_first(filter(None, candidates)))
        cured = self._changed(failing.case.as_given, changes)
        if failing.case.whole and self._state.engine.run(cured.build).failure:
            return None
        return Cure(
            keep_fp32=cured.graph.in_order(cured.target.keep_fp32),
            mark_outputs=tuple(name for kind, name in changes if kind == "mark"),
            error=self._outcome(failing, self._changed(failing.case, changes), 0).error,
            model=_fixed_model(cured, metadata),
            minimal=self._is_minimal,
        )

    def _tensors_to_watch(self) -> list[str]:
        """What the outputs may never have shown has to be looked at directly, in a way that does show it."""
        case, marks = self._samples[0].case, self._samples[0].marked.marks
        nodes = [name for f in self._faults for name in (*f.repeats, *[f.node] * (f.seen == "marked"))]
        unseen = [name for node in nodes for name in case.graph.node(node).writes if name in marks]
        if not unseen:
            return []
        marked = case.marking(unseen)
        shown = {each.tensor for each in judge_run(marked, self._state.engine.run(marked.build))[1]}
        needed = (other for name in unseen if name not in shown for other in marks[name])
        return list(dict.fromkeys((*unseen, *needed)))

    def _holds(self, watched: Sequence[str], changes: list[Change]) -> bool:
        # For a fault that comes and goes, one good run proves little.
        runs = RUNS_FOR_A_RATE if any(fault.intermittent for fault in self._faults) else 1
        for sample, limits in zip(self._samples, self._limits, strict=True):
            cured = self._changed(sample.case, changes)
            for variant in [cured, cured.marking(watched)] if watched else [cured]:
                is_right = partial(self._is_right, sample, limits, variant)
                # Once alone, since most remedies fail at once.
                if not (is_right(0) and all(in_parallel(is_right, range(1, runs), self._state.jobs))):
                    return False
        return True

    def _is_right(self, sample: Observation, limits: Array, cured: Case, attempt: int) -> bool:
        outcome = self._outcome(sample, cured, attempt)
        self.saw_miscompile |= outcome.is_miscompiled
        return not outcome.is_miscompiled and not (outcome.damage > limits).any()

    def _outcome(self, sample: Observation, cured: Case, attempt: int) -> _Outcome:
        engine, bound = self._state.engine, sample.bound

        def outcome() -> _Outcome:
            run = engine.run(cured.build)
            is_miscompiled = run.failure or (engine.can.miscompile and judge_run(cured, run)[1])
            return _Outcome(bool(is_miscompiled), bound.damage(run.outputs), bound.worst_error(run.outputs))

        return self._state.cache.answer(("outcome", cured.key, attempt), outcome)

    def _changed(self, case: Case, changes: Sequence[Change]) -> Case:
        kept = case.keeping([*self._keep, *(name for kind, name in changes if kind == "keep")])
        return kept.marking([name for kind, name in changes if kind == "mark"])


def _remedies(case: Case, faults: Sequence[Finding]) -> Iterator[list[Change]]:
    """For all faults at once, the least intrusive first."""
    options = [_options(case, fault) for fault in faults]
    if all(options):
        for level in zip_longest(*options):
            chosen = (option or fallback[-1] for option, fallback in zip(level, options, strict=True))
            yield list(dict.fromkeys(change for option in chosen for change in option))


def _options(case: Case, fault: Finding) -> list[list[Change]]:
    graph = case.graph
    marks: list[list[Change]] = [
        [("mark", name)] for name in fault.hidden_by[:_MOST_MARKS] if name not in graph.outputs
    ]
    if case.target.format is FP32:
        return marks
    blamed = {fault.node, *fault.repeats}
    around = {
        other.name
        for name in blamed
        for step in (parents, children)
        for other in step(graph, graph.node(name))
    }
    sets = (blamed, blamed.union(fault.nodes), blamed.union(fault.nodes, around))
    return marks + [[("keep", name) for name in nodes] for nodes in dict.fromkeys(map(graph.in_order, sets))]


def _fixed_model(case: Case, metadata: Mapping[str, str]) -> onnx.ModelProto:
    """The graph that ran, with the dynamic axes that the user's model has."""
    graph = case.build.graph
    types = dict(graph.types)
    for name, kind in graph.types.items():
        if name not in graph.constants and not kind.container:
            declared = graph.declared.get(name, TensorType()).shape
            types[name] = TensorType(kind.dtype, declared or (kind.shape and (None,) * len(kind.shape)))
    model = to_model(replace(graph, types=types))
    onnx.helper.set_model_props(model, dict(metadata))
    return model
