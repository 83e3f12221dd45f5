"""The search for nodes to keep in fp32: first near those that amplify error, then as far as it takes.

It asks one question, `_damage_keeping`, whose answers are cached. Nodes come and go by their kind of site, so
what one block needs all get, and the number of questions does not grow with the number of blocks. A set is
widened until it helps. It is then only trimmed, while the damage stays within limits that are fixed
beforehand, so the search can be stopped at any moment. To try other sets, add them to `neighbourhoods`.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.emulated import Vary, emulated_run, on_emulator, on_engine
from bisect_trt.case.repairs import NO_REPAIRS, Repairs
from bisect_trt.case.samples import SetCriterion
from bisect_trt.compare import OUTPUT_BOUND
from bisect_trt.graph.cut import parents
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.ops import MOVES, PRODUCTS
from bisect_trt.judge.observation import Observation
from bisect_trt.parallel import Stopped, checkpoint
from bisect_trt.precision.amplifiers import AMPLIFICATION, find_own_errors, leaps
from bisect_trt.precision.neighbourhoods import REACH, Neighbourhood, able_to_harm, neighbourhoods, with_room
from bisect_trt.precision.trimming import Trimmer
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array

# A cure is done when the error is down to this, or to AMPLIFICATION units.
_CURED = 0.01
# Rounding a few nodes more or fewer moves the damage by less than this factor.
_BEYOND_LUCK = 2
# A set that cuts the damage by less than this factor is no better than the last, and one may lose this much.
_NOTICEABLY = 1.5
# Where each further node buys only a little, a cure stops at this share of the bound. That leaves room for
# other inputs, and for TensorRT, which rounds otherwise than the emulator.
_WITH_ROOM = 0.5
# Half of an emulation holds Python's lock, and onnxruntime spreads the other half over the cores itself.
_EMULATIONS_AT_ONCE = 2


def search_after(
    observation: Observation, remedy: Vary, repairs: Repairs, state: RunState, asks_engine: bool = False
) -> "Fp32Search | None":
    """For the damage that is left, if any, after the quantizers' repairs and then `remedy`."""
    runner = on_engine(state.engine) if asks_engine else on_emulator
    damage = observation.criterion.measure(observation.case, lambda case: remedy(repairs(case)), runner)
    if not (damage > 1).any():
        return None
    case = remedy(repairs.with_reference(observation.case))
    changed = replace(observation, case=case, emulated=emulated_run(case))
    return Fp32Search(changed, damage, state, asks_engine, repairs)


class Fp32Search:
    """`damage` is the observation's own, on the emulator or, with `asks_engine`, on the engine.

    Its case already has the `repairs`, which other samples have yet to get.
    """

    def __init__(
        self,
        observation: Observation,
        damage: Array,
        state: RunState,
        asks_engine: bool = False,
        repairs: Repairs = NO_REPAIRS,
    ) -> None:
        case, emulated, criterion = observation.case, observation.emulated, observation.criterion
        self.case, self.damage, self._emulated, self._criterion = case, damage, emulated, criterion
        self._state, self._asks_engine, self._repairs = state, asks_engine, repairs
        own = state.cache.answer(("own errors", case.key), lambda: find_own_errors(case))
        damaged = criterion.past(damage)
        # How far each node's result moves when only that node rounds. A damaged choice has moved wholly.
        self.own_errors = own = own | {
            criterion.choices[name].name: 1 for name in damaged if name in criterion.choices
        }
        harmful = able_to_harm(case.graph, emulated, damaged, own)
        amplified, is_low = AMPLIFICATION * case.target.format.unit, case.target.format is not FP32
        self.amplifiers = {name for name in harmful if own.get(name, 0) > amplified and is_low}
        # In fp32 no one node rounds enough to be measured alone.
        self._may_leap = self.amplifiers if is_low else harmful & own.keys()
        self._leaping = self._leaps_keeping((), damage)
        likeliest = sorted(own, key=lambda name: (name not in harmful, -own[name]))[:1]
        self.seeds = self.amplifiers.union(self._leaping) or set(likeliest)
        if criterion.is_users:
            self._good = _WITH_ROOM if state.engine.runtime.is_tensorrt and not asks_engine else 1
        else:
            self._good = _WITH_ROOM if criterion.choices else max(_CURED, amplified) / OUTPUT_BOUND

    @cached_property
    def nearby(self) -> tuple[str, ...]:
        """Few nodes near the seeds that cut the damage as far as those can. There may be none."""
        nodes, left = self._best_nearby
        if not self._is_helped(left):
            return ()
        trimmer = self._trimmer(nodes, self._limits(left, self._good))
        # The fault is certain by now, so stopping costs only the cure.
        with suppress(Stopped):
            self._trim(trimmer)
        return self._with_choices(trimmer.nodes)

    def does_harm(self, nodes: Collection[str]) -> bool:
        """Whether rounding in these of the `nearby` nodes alone takes an output past the bound."""
        with suppress(Stopped):
            left = self._damage_keeping(set(self.nearby).difference(nodes))
            return bool((left > np.maximum(self._limits(self._best_nearby[1], self._good), 1)).any())
        return True

    def most_needed(self, nodes: Collection[str]) -> tuple[str, ...]:
        """The kind of site whose rounding alone does the most damage, while the other nodes are in fp32."""

        def damage_without(kind: tuple[str, ...]) -> float:
            return float(self._damage_keeping(set(nodes).difference(kind), _BEYOND_LUCK).max())

        kinds = self.case.sites.by_kind(nodes)
        rounding = [kind for kind in kinds if self.case.graph.node(kind[0]).op not in MOVES] or kinds
        with suppress(Stopped):
            return max(rounding, key=damage_without) if len(rounding) > 1 else rounding[0]
        return tuple(nodes)

    @cached_property
    def leaps_left(self) -> list[str]:
        """Where the outputs are ruined even so."""
        return self._leaps_keeping(*self._best_nearby)

    @property
    def is_cured_nearby(self) -> bool:
        return self._is_within(self._best_nearby[1])

    @cached_property
    def cure(self) -> tuple[str, ...]:
        """The nodes that bring every output within the bound. Empty if none do.

        No kind of site can be dropped from them, except those that make room for larger values.
        """
        nodes = self.nearby if self.is_cured_nearby else self._wide_cure()
        # Trimming may have been stopped.
        checkpoint()
        return with_room(self.case, self._emulated, nodes) if nodes else ()

    def _wide_cure(self) -> tuple[str, ...]:
        *wider, everything = (each.nodes for each in self._neighbourhoods() if each.radius > REACH)
        if not self._is_within(least := self._damage_keeping(everything)):
            return ()
        is_spread = not self._leaping and not self._criterion.is_users
        limits = self._limits(least, max(self._good, _WITH_ROOM) if is_spread else self._good)
        enough = (nodes for nodes in wider if (self._damage_keeping(nodes, limits.max()) <= limits).all())
        self._trim(trimmer := self._trimmer(next(enough, everything), limits))
        return self._with_choices(trimmer.nodes)

    @cached_property
    def _best_nearby(self) -> tuple[set[str], Array]:
        """The first set that leaves little enough damage, or else the best, with the damage it leaves."""
        keep, best, damaged = set[str](), self.damage, self.damage > 1
        for wider in self._neighbourhoods():
            if wider.radius > REACH or (keep and (best <= self._good)[damaged].all()):
                break
            tried = self._damage_keeping(wider.nodes)
            is_cured = self._is_within(tried) and not self._is_within(best)
            if is_cured or (tried[damaged] < best[damaged] / _NOTICEABLY).any():
                keep, best = wider.nodes, tried
        return keep, best

    def _with_choices(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """A choice goes with its candidates, or it would round them again where no output shows that."""
        case, kept = self.case, set(nodes)
        choosing = (node for node in self._criterion.choices.values() if node.name in case.low_nodes)
        added = {
            node.name for node in choosing if any(each.name in kept for each in parents(case.graph, node))
        }
        return case.graph.in_order(kept | added)

    def _neighbourhoods(self) -> Iterable[Neighbourhood]:
        return neighbourhoods(self.case, self._emulated, self.seeds)

    def _is_within(self, left: Array) -> bool:
        return bool((left[self.damage > 1] <= 1).all())

    def _is_helped(self, left: Array) -> bool:
        is_halved = (left <= self.damage / _BEYOND_LUCK) & (left < np.inf)
        return bool(((self.damage > 1) & (is_halved | (left <= 1))).any())

    def _limits(self, best: Array, good: float) -> Array:
        """What `best` cured has to stay about as good, and the rest must not get worse."""
        near_best = np.minimum(_NOTICEABLY * best, np.where(best <= 1, 1, np.inf))
        return np.asarray(np.maximum(np.where(self.damage > 1, near_best, np.maximum(best, 1)), good))

    def _leaps_keeping(self, nodes: Collection[str], left: Array) -> list[str]:
        if not (ruined := self._criterion.past(np.minimum(left, self.damage))):
            return []
        kept = self.case.keeping(nodes)
        emulated = (
            self._state.cache.answer(("emulated", kept.key), lambda: emulated_run(kept))
            if nodes
            else self._emulated
        )
        return leaps(self.case.graph, emulated, ruined, self._may_leap)

    def _damage_keeping(self, nodes: Iterable[str], enough: float = np.inf) -> Array:
        """A damage past `enough` need not be exact."""
        kept, criterion = frozenset(self._with_choices(nodes)), self._criterion
        runner = on_engine(self._state.engine) if self._asks_engine else on_emulator
        enough = enough if isinstance(criterion, SetCriterion) else np.inf

        def vary(case: Case) -> Case:
            return (case if case is self.case else self._repairs(case)).keeping(kept)

        def damage() -> Array:
            checkpoint()
            return criterion.measure(self.case, vary, runner, enough)

        return self._state.cache.answer(
            ("damage", self.case.key, criterion, kept, self._asks_engine, enough), damage
        )

    def _trimmer(self, nodes: set[str], limits: Array) -> Trimmer:
        state = self._state
        jobs = state.jobs if self._asks_engine else min(state.jobs, _EMULATIONS_AT_ONCE)
        measure = partial(self._damage_keeping, enough=limits.max() * _BEYOND_LUCK)
        return Trimmer(self.case.graph, nodes, measure, limits, limits * _BEYOND_LUCK, state.progress, jobs)

    def _trim(self, trimmer: Trimmer) -> None:
        """Products cost most in fp32, so they are tried first. Then come those that round least."""
        graph = self.case.graph

        def worth(kind: tuple[str, ...]) -> tuple[bool, float]:
            return graph.node(kind[0]).op not in PRODUCTS, max(self.own_errors.get(name, 0) for name in kind)

        trimmer.drop_spare(sorted(self.case.sites.by_kind(trimmer.nodes), key=worth))
