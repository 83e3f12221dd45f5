"""The search for nodes to keep in fp32: first near those that amplify error, then as far as it takes.

It asks one question, `_damage_keeping`, whose answers are cached. A set is widened until it helps. A
`Trimmer` then only drops nodes, while the damage stays within limits that are fixed beforehand. So the set is
a cure at every moment, and the search can be stopped. To try other sets, add them to `neighbourhoods`.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bisect_trt.case.bound import OUTPUT_BOUND, TIES_ONLY, Bound
from bisect_trt.case.case import Case
from bisect_trt.case.emulated import EmulatedRun, emulated_outputs, emulated_run
from bisect_trt.case.ties import choices
from bisect_trt.graph.formats import FP32
from bisect_trt.parallel import Stopped, checkpoint
from bisect_trt.precision.amplifiers import AMPLIFICATION, find_own_errors, leaps
from bisect_trt.precision.neighbourhoods import REACH, able_to_harm, neighbourhoods
from bisect_trt.precision.trimming import Trimmer
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array

# A cure is done when the error is down to this, or to AMPLIFICATION units.
_CURED = 0.01
# Rounding a few nodes more or fewer moves the damage by less than this factor.
_BEYOND_LUCK = 2
# A set that cuts the damage by less than this factor is no better than the last, and one may lose this much.
_NOTICEABLY = 1.5
# TensorRT rounds otherwise than the emulator and is slow to ask, so it is left room under the user's bound.
_SHARE_OF_OWN_BOUND = 0.5
# Trying more nodes than this one by one takes longer than a user waits for a first answer.
_MANY_NODES = 64
# Half of an emulation holds Python's lock, and onnxruntime spreads the other half over the cores itself.
_EMULATIONS_AT_ONCE = 2
# Each node that has to stay costs a run of the model. Past this much work, about two minutes of it, the nodes
# of a wide cure are tried only in runs. Running a node takes as long as this many elements do.
_MOST_WORK = 1_000_000
_ELEMENTS_A_NODE = 100_000


@dataclass(frozen=True)
class Fp32Set:
    nodes: tuple[str, ...]
    # With those in fp32, the damage to each output stays within this.
    limits: Array
    # None of the nodes can be spared.
    is_minimal: bool = True


class Fp32Search:
    """`damage` is the case's own, on the emulator or, with `on_engine`, on the engine."""

    def __init__(
        self,
        case: Case,
        emulated: EmulatedRun,
        bound: Bound,
        damage: Array,
        state: RunState,
        on_engine: bool = False,
    ) -> None:
        self.case, self.damage = case, damage
        self._emulated, self._bound, self._state, self._on_engine = emulated, bound, state, on_engine
        self._is_trimmed = False
        # How far each node's result moves when only that node rounds.
        self.own_errors = own = state.cache.answer(("own errors", case.key), lambda: find_own_errors(case))
        harmful = able_to_harm(case.graph, emulated, bound.past(damage), own)
        amplified, is_low = AMPLIFICATION * case.target.format.unit, case.target.format is not FP32
        self.amplifiers = {name for name in harmful if own.get(name, 0) > amplified and is_low}
        # In fp32 no one node rounds enough to be measured alone.
        self._may_leap = self.amplifiers if is_low else harmful & own.keys()
        self._leaping = self._leaps_keeping((), damage)
        # The damage is more than error building up, whatever keeping nodes does to it.
        self.is_certain = self._is_fault_by_itself(damage) or bool(self._leaping)
        self.seeds = self.amplifiers.union(self._leaping) or set(
            sorted(own, key=lambda name: (name not in harmful, -own[name]))[:1]
        )
        within_own = _SHARE_OF_OWN_BOUND if state.engine.runtime.is_tensorrt and not on_engine else 1
        self._good = np.full(
            len(damage), within_own if bound.tolerance else max(_CURED, amplified) / OUTPUT_BOUND
        )
        if not bound.tolerance:
            chosen = choices(case)
            self._good[[name in chosen for name in bound.expected]] = TIES_ONLY

    @cached_property
    def nearby(self) -> tuple[str, ...]:
        """Few nodes near the seeds that cut the damage as far as those can. There may be none."""
        trimmer = self._near_trimmer
        nodes = self._likeliest_spare_first(trimmer.nodes)
        if len(nodes) > _MANY_NODES and self._leaping:
            self._state.progress.news(f"on the emulator, the error first leaps at {self._leaping[0]}")
        # The fault is certain by now, so stopping costs only the cure.
        with suppress(Stopped):
            # Trying each of many amplifiers takes long, and only the cure has to wait for that.
            if len(self.amplifiers.intersection(nodes)) > _MANY_NODES:
                trimmer.one_by_one(name for name in nodes if name not in self.amplifiers)
                trimmer.by_pattern()
            else:
                trimmer.one_by_one(nodes)
                self._is_trimmed = True
        return trimmer.nodes

    def does_harm(self, nodes: Collection[str]) -> bool:
        """Whether rounding in these of the `nearby` nodes alone takes an output past the bound."""
        if self._state.is_stopped:
            return True
        left = self._damage_keeping(set(self.nearby).difference(nodes))
        return bool((left > np.maximum(self._near_trimmer.limits, 1)).any())

    @cached_property
    def leaps_left(self) -> list[str]:
        """Where the outputs are ruined even so."""
        return self._leaps_keeping(*self._best_nearby)

    @cached_property
    def cure(self) -> Fp32Set | None:
        """The nodes that leave no fault, if any do."""
        if self._is_fault_by_itself(self._best_nearby[1]) or self.leaps_left:
            return self._wide_cure()
        nodes, trimmer = self._likeliest_spare_first(self.nearby), self._near_trimmer
        if not self._is_trimmed:
            trimmer.one_by_one(nodes)
        return Fp32Set(trimmer.nodes, trimmer.limits) if trimmer.nodes else None

    def _wide_cure(self) -> Fp32Set | None:
        *wider, everything = (
            each.nodes
            for each in neighbourhoods(self.case, self._emulated, self.seeds)
            if each.radius > REACH
        )
        least = self._damage_keeping(everything)
        if self._is_fault_by_itself(least) or self._leaps_keeping(everything, least):
            return None
        tried = ((nodes, self._damage_keeping(nodes)) for nodes in wider)
        # What is left must be about as little as can be had, or luck would pick the set.
        enough = 1 if self._bound.tolerance else np.maximum(_NOTICEABLY * least, 1)
        found = next(
            (pair for pair in tried if (pair[1] <= enough)[self.damage > 1].all()), (everything, least)
        )
        trimmer = self._trimmer(*found)
        trimmer.in_runs(down_to=self._most_trimmed)
        if is_minimal := len(trimmer.nodes) <= self._most_trimmed:
            trimmer.one_by_one(self._likeliest_spare_first(trimmer.nodes))
        return Fp32Set(trimmer.nodes, trimmer.limits, is_minimal) if trimmer.nodes else None

    @cached_property
    def _near_trimmer(self) -> Trimmer:
        return self._trimmer(*self._best_nearby)

    @cached_property
    def _best_nearby(self) -> tuple[set[str], Array]:
        """The first set that leaves little enough damage, or else the best, with the damage it leaves."""
        keep, best, damaged = set[str](), self.damage, self.damage > 1
        for wider in neighbourhoods(self.case, self._emulated, self.seeds):
            if wider.radius > REACH or (keep and (best <= self._good)[damaged].all()):
                break
            tried = self._damage_keeping(wider.nodes)
            is_cured = (tried[damaged] <= 1).all() and (best[damaged] > 1).any()
            if is_cured or (tried[damaged] < best[damaged] / _NOTICEABLY).any():
                keep, best = wider.nodes, tried
        return keep, best

    def _is_fault_by_itself(self, left: Array) -> bool:
        """A new inf or NaN, or an output past the user's own bound, is a fault even with no amplifier."""
        left = left[self.damage > 1]
        return bool((left > 1).any() if self._bound.tolerance else np.isinf(left).any())

    def _leaps_keeping(self, nodes: Collection[str], left: Array) -> list[str]:
        if not (ruined := self._bound.past(np.minimum(left, self.damage))):
            return []
        emulated = emulated_run(self.case.keeping(nodes)) if nodes else self._emulated
        return leaps(self.case.graph, emulated, ruined, self._may_leap)

    def _damage_keeping(self, nodes: Iterable[str]) -> Array:
        kept, engine = self.case.keeping(nodes), self._state.engine

        def damage() -> Array:
            checkpoint()
            outputs = engine.run(kept.build).outputs if self._on_engine else emulated_outputs(kept)
            return self._bound.damage(outputs)

        return self._state.cache.answer(("damage", kept.key, self._on_engine), damage)

    def _trimmer(self, keep: set[str], best: Array) -> Trimmer:
        """It holds no nodes if `keep`, which leaves the damage `best`, does not help enough."""
        damage = self.damage
        is_helped, is_within = (best <= damage / _BEYOND_LUCK) & (best < np.inf), best <= 1
        cured = (damage > 1) & (is_helped | (is_within & self.is_certain))
        # What was cured has to stay about as good, and the rest must not get worse.
        near_best = np.minimum(_NOTICEABLY * best, np.where(is_within, 1, np.inf))
        limits = np.where(cured, near_best, np.maximum(np.where(damage > 1, _NOTICEABLY * damage, 1), best))
        limits = np.maximum(limits, self._good)
        # Where error is spread over many nodes, one that could go only by luck is not worth another pass.
        plain = limits * (1 if self._bound.tolerance and len(keep) > _MANY_NODES else _BEYOND_LUCK)
        nodes = keep if cured.any() else ()
        state = self._state
        jobs = state.jobs if self._on_engine else min(state.jobs, _EMULATIONS_AT_ONCE)
        return Trimmer(self.case.graph, nodes, self._damage_keeping, limits, plain, state.progress, jobs)

    def _likeliest_spare_first(self, nodes: Iterable[str]) -> list[str]:
        return sorted(nodes, key=lambda name: self.own_errors.get(name, 0))

    @cached_property
    def _most_trimmed(self) -> float:
        graph = self.case.graph
        elements = sum(graph.type_of(name).size for name in (*graph.constants, *graph.tensors))
        return max(_MOST_WORK / (len(graph.nodes) + elements / _ELEMENTS_A_NODE), _MANY_NODES)
