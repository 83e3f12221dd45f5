"""The search for the least change to the quantizers: new scales where they are enough, and else fewer.

Quantizers are taken in the order of their own errors, a few more each time, until the outputs are within the
bound. The fp32 search's `Trimmer` then drops those that are not needed. So the number of runs grows with the
number of quantizers at fault, and hardly with the number in the model.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.emulated import on_emulator, on_engine
from bisect_trt.case.repairs import Repairs, all_removed
from bisect_trt.case.samples import SetCriterion
from bisect_trt.judge.observation import Observation
from bisect_trt.parallel import checkpoint
from bisect_trt.precision.faults import precision_faults, quantizers_do_harm
from bisect_trt.precision.trimming import Trimmer
from bisect_trt.quantization.losses import own_losses, rescaled_losses
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array

# A cure aims at this share of the bound, since other inputs and engines take other steps.
_WITH_ROOM = 0.8
# Where that is out of reach, it may leave this many times the least damage that was seen.
_NEAR_BEST = 1.5
# More quantizers than this come and go by their kind of site.
_MOST_SINGLY = 32


def quantizer_search(observation: Observation, state: RunState) -> "QuantizerSearch | None":
    """None unless the quantizers are what spoils the outputs, or one of the things that do."""

    def found() -> QuantizerSearch | None:
        if not quantizers_do_harm(observation, state):
            return None
        search = QuantizerSearch(observation, Repairs(), state)
        is_explained = observation.is_miscompiled or precision_faults(observation, state)
        return None if is_explained and search.is_within_bound else search

    return state.cache.answer(("quantizer search", observation), found)


class QuantizerSearch:
    """It finds what is needed besides the `earlier` repairs, on the emulator unless it `asks_engine`."""

    def __init__(
        self, observation: Observation, earlier: Repairs, state: RunState, asks_engine: bool = False
    ) -> None:
        self._observation, self._earlier, self._state = observation, earlier, state
        # A fault of the 16-bit type has a cure of its own, and would hide what this one does.
        self._in_fp32 = precision_faults(observation, state) is not None
        self._asks_engine = asks_engine and not self._in_fp32
        is_exact = observation.criterion.is_users and not state.engine.runtime.is_tensorrt
        self._good = 1 if is_exact else _WITH_ROOM

    @property
    def is_within_bound(self) -> bool:
        return bool((self._damage(Repairs()) <= 1).all())

    @property
    def is_cured(self) -> bool:
        return bool((self._damage(self.repairs) <= 1).all())

    @cached_property
    def repairs(self) -> Repairs:
        """None of them can be left out. If they are no cure, they do about as much as can be done."""
        case, state, done = self._observation.case, self._state, set(self._earlier.names)
        after = rescaled_losses(self._observation, state)
        rescales = Repairs(tuple(each for each in after if each.node not in done))
        found, limits = self._enough(Repairs(), rescales)
        if found and (limits <= 1).all():
            return self._trimmed(Repairs(), found, limits)
        sizes = {each.name: each.size or 0 for each in (*own_losses(case, state), *after.values())}
        names = set(all_removed(case.graph).names).difference(self._earlier.unquantized)
        ranked = sorted((name for name in sizes if name in names), key=lambda name: -sizes[name])
        found, limits = self._enough(rescales, Repairs(unquantized=tuple(ranked)))
        removals = self._trimmed(rescales, found, limits)
        return removals | self._trimmed(removals, rescales.only(names - set(removals.names)), limits)

    @cached_property
    def culprits(self) -> tuple[str, ...]:
        """Of the repairs, those without which an output is past the bound. The rest only make room."""
        names = self.repairs.names
        if len(names) > _MOST_SINGLY:
            return names
        limits = np.maximum(self._damage(self.repairs), 1)

        def is_harmful(name: str) -> bool:
            return bool((self._damage(self.repairs.only(set(names) - {name})) > limits).any())

        return tuple(filter(is_harmful, names)) or names

    def _enough(self, base: Repairs, ranked: Repairs) -> tuple[Repairs, Array]:
        """The first few that are enough with `base`, or do as much as all, and the damage they may leave."""
        damage = self._damage(Repairs())
        is_damaged = (self._observation.damage > 1) | (damage > 1)
        # Where only the engine is past the bound, the emulator has to get further within it.
        good = np.where(is_damaged, self._good * np.minimum(damage, 1), 1)
        tried = [(Repairs(), self._damage(base))]
        for count in _growing(len(ranked.names)):
            first = ranked.only(set(ranked.names[:count]))
            tried.append((first, self._damage(base | first)))
            if (tried[-1][1] <= good).all():
                return first, good
        best = min((left for _, left in tried), key=np.max)
        limits = np.maximum(np.minimum(_NEAR_BEST * best, np.where(best <= 1, 1, np.inf)), good)
        return next(first for first, left in tried if (left <= limits).all()), limits

    def _trimmed(self, base: Repairs, repairs: Repairs, limits: Array) -> Repairs:
        case = self._observation.case

        def damage(names: Iterable[str]) -> Array:
            return self._damage(base | repairs.only(set(names)))

        jobs = self._state.jobs if self._asks_engine else 1
        trimmer = Trimmer(case.graph, repairs.names, damage, limits, limits, self._state.progress, jobs)
        # Those with the least error are the likeliest to go.
        groups: Sequence[tuple[str, ...]] = [(name,) for name in reversed(repairs.names)]
        trimmer.drop_spare(groups if len(groups) <= _MOST_SINGLY else case.sites.by_kind(repairs.names))
        return repairs.only(set(trimmer.nodes))

    def _damage(self, repairs: Repairs) -> Array:
        observation, state, repairs = self._observation, self._state, self._earlier | repairs
        case, criterion = observation.case, observation.criterion
        if not (repairs or self._in_fp32 or self._asks_engine or isinstance(criterion, SetCriterion)):
            return observation.emulated_damage

        def vary(case: Case) -> Case:
            return repairs(case).in_fp32() if self._in_fp32 else repairs(case)

        def damage() -> Array:
            checkpoint()
            return criterion.measure(
                case, vary, on_engine(state.engine) if self._asks_engine else on_emulator
            )

        changes = frozenset((*repairs.rescaled, *repairs.unquantized))
        return state.cache.answer(("repaired", case.key, criterion, changes, self._asks_engine), damage)


def _growing(length: int) -> Iterator[int]:
    """1, 2, 3, 4, 8 and so on, and at last all."""
    count = 1
    while count < length:
        yield count
        count += 1 if count < 4 else count
    yield from [length] if length else []
