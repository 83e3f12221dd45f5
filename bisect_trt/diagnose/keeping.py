"""The search for nodes to keep in fp32: first near those that amplify error, then as far as it takes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Stopped
from bisect_trt.diagnose.amplifiers import AMPLIFICATION, choices, find_own_errors, leaps
from bisect_trt.diagnose.bound import OUTPUT_BOUND, TIES_ONLY, Bound
from bisect_trt.diagnose.delta import drop_all_spare, first, sweep
from bisect_trt.diagnose.neighbourhoods import REACH, able_to_harm, adjacent, neighbourhoods
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import Survey, emulated_outputs, take_survey
from bisect_trt.graph.formats import FP32
from bisect_trt.tensors.spec import Array

# A cure is done when the error is down to this, or to AMPLIFICATION units.
_CURED = 0.01
# Rounding a few nodes more or fewer moves the damage by less than this factor.
_BEYOND_LUCK = 2
_MANY_NODES = 64
# Each node that has to stay costs a run of the model. Past this much work, about two minutes of it, the nodes
# of a wide cure are tried only in runs. Running a node takes as long as this many elements do.
_MOST_WORK = 1_000_000
_ELEMENTS_A_NODE = 100_000
_RUNS = 32


@dataclass(frozen=True)
class Kept:
    nodes: tuple[str, ...]
    # With those in fp32, the damage to each output stays within this.
    limits: Array
    # None of the nodes can be spared.
    is_minimal: bool = True


class Keeping:
    """`damage` is the subject's own, on the emulator or, with `on_engine`, on the engine."""

    def __init__(
        self,
        subject: Subject,
        survey: Survey,
        bound: Bound,
        damage: Array,
        engine: Engine,
        on_engine: bool = False,
    ) -> None:
        self.subject, self.damage = subject, damage
        self._survey, self._bound, self._engine, self._on_engine = survey, bound, engine, on_engine
        # How far each node's result moves when only that node rounds.
        self.own_errors = own = find_own_errors(subject)
        harmful = able_to_harm(subject.graph, survey, bound.past(damage), own)
        amplified, is_low = AMPLIFICATION * subject.target.format.unit, subject.target.format is not FP32
        self.amplifiers = {name for name in harmful if own.get(name, 0) > amplified and is_low}
        # In fp32 no one node rounds enough to be measured alone.
        self._may_leap = self.amplifiers if is_low else harmful & own.keys()
        self.seeds = self.amplifiers.union(self._leaps_keeping((), damage)) or set(
            sorted(own, key=lambda name: (name not in harmful, -own[name]))[:1]
        )
        # TensorRT rounds otherwise than the emulator and is slow to ask, so it gets half the user's bound.
        within_own = 0.5 if engine.runtime.is_tensorrt and not on_engine else 1
        self._good = np.full(
            len(damage), within_own if bound.tolerance else max(_CURED, amplified) / OUTPUT_BOUND
        )
        if not bound.tolerance:
            chosen = choices(subject, own)
            self._good[[name in chosen for name in bound.expected]] = TIES_ONLY

    def is_fault(self, nodes: Collection[str], left: Array) -> bool:
        """Whether the damage that is `left` with `nodes` in fp32 is more than error building up."""
        return self._is_past_doubt(left) or bool(self._leaps_keeping(nodes, left))

    @cached_property
    def nearby(self) -> Kept:
        """The fewest nodes near the seeds that cut the damage as far as those can. There may be none."""
        nodes, left = self._best_nearby
        if len(nodes) > _MANY_NODES and (leaping := self._leaps_keeping((), self.damage)):
            self._engine.tracker.news(f"the error first leaps at {leaping[0]}")
        return self._trimmed(nodes, left)

    @cached_property
    def leaps_left(self) -> list[str]:
        """Where the outputs are ruined even so."""
        return self._leaps_keeping(*self._best_nearby)

    @cached_property
    def cure(self) -> Kept | None:
        """The nodes that leave no fault, if any do."""
        if not (self._is_past_doubt(self._best_nearby[1]) or self.leaps_left):
            return self.nearby if self.nearby.nodes else None
        *wider, everything = (
            each.nodes
            for each in neighbourhoods(self.subject, self._survey, self.seeds)
            if each.radius > REACH
        )
        if self.is_fault(everything, least := self._damage_keeping(everything)):
            return None
        tried = ((nodes, self._damage_keeping(nodes)) for nodes in wider)
        # What is left must be about as little as can be had, or luck would pick the set.
        enough = 1 if self._bound.tolerance else np.maximum(1.5 * least, 1)
        found = next(
            (pair for pair in tried if (pair[1] <= enough)[self.damage > 1].all()), (everything, least)
        )
        kept = self._trimmed(*found, in_runs=True)
        return kept if kept.nodes else None

    @cached_property
    def _best_nearby(self) -> tuple[set[str], Array]:
        """The first set that leaves little enough damage, or else the best, with the damage it leaves."""
        keep, best, damaged = set[str](), self.damage, self.damage > 1
        for wider in neighbourhoods(self.subject, self._survey, self.seeds):
            if wider.radius > REACH or (keep and (best <= self._good)[damaged].all()):
                break
            tried = self._damage_keeping(wider.nodes)
            is_cured = (tried[damaged] <= 1).all() and (best[damaged] > 1).any()
            if is_cured or (tried[damaged] < best[damaged] / 1.5).any():
                keep, best = wider.nodes, tried
        return keep, best

    def _is_past_doubt(self, left: Array) -> bool:
        """A new inf or NaN, or an output past the user's own bound, is a fault even with no amplifier."""
        left = left[self.damage > 1]
        return bool((left > 1).any() if self._bound.tolerance else np.isinf(left).any())

    def _leaps_keeping(self, nodes: Collection[str], left: Array) -> list[str]:
        if not (ruined := self._bound.past(np.minimum(left, self.damage))):
            return []
        survey = take_survey(self.subject.keeping(nodes)) if nodes else self._survey
        return leaps(self.subject.graph, survey, ruined, self._may_leap)

    def _damage_keeping(self, nodes: Iterable[str]) -> Array:
        self._engine.raise_if_stopped()
        kept = self.subject.keeping(nodes)
        outputs = self._engine.run(kept.build).outputs if self._on_engine else emulated_outputs(kept)
        return self._bound.damage(outputs)

    def _trimmed(self, keep: set[str], best: Array, in_runs: bool = False) -> Kept:
        graph, damage, has_own_bound = self.subject.graph, self.damage, bool(self._bound.tolerance)
        is_halved, is_within = (best <= damage / 2) & (best < np.inf), best <= 1
        cured = (damage > 1) & (is_halved | (is_within & self.is_fault((), damage)))
        # What was cured has to stay about as good, and the rest must not get worse.
        near_best = np.minimum(1.5 * best, np.where(best <= 1, 1, np.inf))
        limits = np.where(cured, near_best, np.maximum(np.where(damage > 1, 1.5 * damage, 1), best))
        limits = np.maximum(limits, self._good)
        if not cured.any():
            return Kept((), limits)
        nodes: Sequence[str] = graph.in_order(keep)
        if in_runs and len(nodes := self._in_runs(nodes, limits)) > self._most_trimmed:
            return Kept(tuple(nodes), limits, is_minimal=False)
        # Nodes that amplify least are the likeliest to be spared.
        likeliest_first = sorted(nodes, key=lambda name: self.own_errors.get(name, 0))
        # Where error is spread over many nodes, one that could go only by luck is not worth another pass.
        plain = limits * (1 if has_own_bound and len(nodes) > _MANY_NODES else _BEYOND_LUCK)
        return Kept(self._one_by_one(likeliest_first, limits, plain), limits)

    @cached_property
    def _most_trimmed(self) -> float:
        graph = self.subject.graph
        elements = sum(graph.type_of(name).size for name in (*graph.constants, *graph.tensors))
        return max(_MOST_WORK / (len(graph.nodes) + elements / _ELEMENTS_A_NODE), _MANY_NODES)

    def _in_runs(self, nodes: Sequence[str], limits: Array) -> Sequence[str]:
        """Drops runs of nodes that lie together, and shorter ones for as long as that pays."""

        def accept_first(candidates: Iterable[list[Sequence[str]]]) -> list[Sequence[str]] | None:
            def is_enough(runs: list[Sequence[str]]) -> bool:
                return bool((self._damage_keeping(name for run in runs for name in run) <= limits).all())

            if found := first(is_enough, candidates, self._engine.jobs):
                self._engine.tracker.nodes_left(sum(map(len, found[0])))
            return found[0] if found else None

        before = 2 * len(nodes)
        while self._most_trimmed < len(nodes) <= before / 2:
            before, length = len(nodes), -(-len(nodes) // _RUNS)
            runs = [nodes[start : start + length] for start in range(0, before, length)]
            nodes = [name for run in sweep(runs, accept_first) for name in run]
        return nodes

    def _one_by_one(self, nodes: list[str], limits: Array, plain: Array) -> tuple[str, ...]:
        """Drops all that can go. A node whose loss does damage past `plain` stays until a neighbour goes."""
        graph, engine, kept = self.subject.graph, self._engine, set(nodes)
        # By the nodes that could not go: those that were kept beside them.
        plainly_needed: dict[frozenset[str], set[str]] = {}

        def accept_first(candidates: Iterable[list[str]]) -> list[str] | None:
            nonlocal kept
            before = kept

            def is_enough(rest: list[str]) -> bool:
                dropped = frozenset(before.difference(rest))
                beside = before & {
                    other.name for name in dropped for other in adjacent(graph, graph.node(name))
                }
                if plainly_needed.get(dropped) == beside:
                    return False
                damage = self._damage_keeping(rest)
                if (damage > plain).any():
                    plainly_needed[dropped] = beside
                return bool((damage <= limits).all())

            if found := first(is_enough, candidates, engine.jobs):
                kept = set(found[0])
                engine.tracker.nodes_left(len(kept))
            return found[0] if found else None

        try:
            drop_all_spare(nodes, accept_first)
        except (Stopped, KeyboardInterrupt):
            # The fault is certain by now, so stopping costs only the cure.
            engine.stop()
        return graph.in_order(kept)
