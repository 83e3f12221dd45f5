"""Finds the nodes at which a format loses what the outputs need, from those that have to stay in fp32."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.emulated import on_emulator
from bisect_trt.case.repairs import all_removed
from bisect_trt.case.samples import SetCriterion
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.quantizers import find_quantizers
from bisect_trt.grouping import grouped
from bisect_trt.judge.observation import Observation
from bisect_trt.parallel import Stopped
from bisect_trt.precision.causes import Loss, built_up, name_loss
from bisect_trt.precision.neighbourhoods import connected, with_followers
from bisect_trt.precision.search import Fp32Search, search_after
from bisect_trt.state import RunState

# Of the bound, or of the damage. Rounding and quantizing may together do what neither does alone.
_MUCH = 0.5


@dataclass(frozen=True)
class PrecisionFaults:
    # Earliest first.
    losses: list[Loss]
    search: Fp32Search


def precision_faults(observation: Observation, state: RunState) -> PrecisionFaults | None:
    """The engine's outputs decide whether there is a fault, and the emulator which kind it is."""

    def found() -> PrecisionFaults | None:
        actual, emulated = observation.damage, observation.emulated_damage
        # Without its quantizers, a model shows what the format alone does to it.
        if (search := _in_the_float_model(observation, state)) or quantizers_do_harm(observation, state):
            return PrecisionFaults(_losses(search), search) if search else None
        if ((actual > 1) & (emulated > 1)).any():
            search = Fp32Search(observation, np.where(actual > 1, emulated, 0), state)
        # Only the engine shows this damage, so it is asked which nodes cure it, where there is one to ask.
        elif (actual > 1).any() and not observation.is_miscompiled:
            search = Fp32Search(observation, actual, state, asks_engine=state.engine.can.build)
        else:
            return None
        return PrecisionFaults(_losses(search), search)

    return state.cache.answer(("precision faults", observation), found)


def quantizers_do_harm(observation: Observation, state: RunState) -> bool:
    """Whether they use up much of the bound in an output that is past it, with all else in fp32."""
    case, criterion = observation.case, observation.criterion

    def does_harm() -> bool:
        if isinstance(criterion, SetCriterion):
            own = criterion.measure(case, Case.in_fp32, on_emulator)
        else:
            own = criterion.damage(case.expected)
        return bool(((observation.damage > 1) & (own > _MUCH)).any())

    is_possible = observation.is_damaged and bool(find_quantizers(case.graph))
    return is_possible and state.cache.answer(("quantizers do harm", observation), does_harm)


def _in_the_float_model(observation: Observation, state: RunState) -> Fp32Search | None:
    case, criterion = observation.case, observation.criterion
    is_rounded = case.target.format is not FP32 or case.target.settings.tf32
    if not (is_rounded and observation.is_damaged and find_quantizers(case.graph)):
        return None
    repairs = all_removed(case.graph)
    search = search_after(observation, lambda case: case, repairs, state)
    if not search or not (damaged := (search.damage > 1) & (observation.damage > 1)).any():
        return None
    # Weights that are stored quantized may be what is left.
    in_fp32 = criterion.measure(case, lambda case: repairs(case).in_fp32(), on_emulator)
    return search if (search.damage > in_fp32 / _MUCH)[damaged].any() else None


def _losses(search: Fp32Search) -> list[Loss]:
    """Damage is never without a cause. Where no node amplifies the error, it has built up."""
    case, own_errors, amplifiers = search.case, search.own_errors, search.amplifiers
    # Before `nearby`, which may be stopped and still has an answer.
    graph, leaps_left, needed = case.graph, search.leaps_left, _with_all_copies(case, search.nearby)
    clusters = [(nodes, with_followers(case, nodes)) for nodes in connected(graph, needed)]
    clusters = [(nodes, reach) for nodes, reach in clusters if not amplifiers.isdisjoint(reach)]
    named = {name for _, reach in clusters for name in reach}
    clusters += [((name,), (name,)) for name in leaps_left if name not in named]
    if not (clusters or needed) and np.isinf(search.damage).any():
        clusters = [((name,), (name,)) for name in graph.in_order(amplifiers)[:1]]
    losses = _harmful([name_loss(case, *cluster, own_errors) for cluster in clusters], search)
    if not (search.is_cured_nearby or leaps_left):
        # Only the cure can tell which of these nodes matter.
        with suppress(Stopped):
            if cure := _with_all_copies(case, search.cure):
                needed, losses = cure, [loss for loss in losses if loss.source in cure]
    losses.sort(key=lambda loss: graph.position[loss.source])
    if losses:
        return losses
    return [
        built_up(case, search.most_needed(needed) if needed else search.seeds or case.node_names, own_errors)
    ]


def _with_all_copies(case: Case, nodes: tuple[str, ...]) -> tuple[str, ...]:
    """A node of a loop is needed from its first iteration on."""
    already = set(case.kept)
    return tuple(name for name in case.keeping(nodes).kept if name not in already)


def _harmful(losses: list[Loss], search: Fp32Search) -> list[Loss]:
    """A cure also takes in nodes that only add to the error a little, and those are no fault."""
    kinds = grouped(losses, lambda loss: (loss.cause, search.case.graph.node(loss.source).op))

    def is_harmful(alike: list[Loss]) -> bool:
        nodes = {name for loss in alike for name in loss.nodes}
        return not nodes.isdisjoint(search.leaps_left) or search.does_harm(nodes)

    harmful = filter(is_harmful, kinds.values()) if len(kinds) > 1 else ()
    return [loss for alike in harmful for loss in alike] or losses
