"""Finds the nodes at which a format loses what the outputs need, from those that have to stay in fp32."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bisect_trt.grouping import grouped
from bisect_trt.judge.observation import Observation
from bisect_trt.parallel import Stopped
from bisect_trt.precision.causes import Loss, built_up, name_loss
from bisect_trt.precision.neighbourhoods import connected, with_followers
from bisect_trt.precision.search import Fp32Search
from bisect_trt.state import RunState


@dataclass(frozen=True)
class PrecisionFaults:
    # Earliest first.
    losses: list[Loss]
    search: Fp32Search


def precision_faults(observation: Observation, state: RunState) -> PrecisionFaults | None:
    """The engine's outputs decide whether there is a fault, and the emulator which kind it is."""

    def found() -> PrecisionFaults | None:
        actual, emulated = observation.damage, observation.emulated_damage
        if ((actual > 1) & (emulated > 1)).any():
            search = Fp32Search(observation, np.where(actual > 1, emulated, 0), state)
        # Only the engine shows this damage, so it is asked which nodes cure it, where there is one to ask.
        elif (actual > 1).any() and not observation.is_miscompiled:
            search = Fp32Search(observation, actual, state, asks_engine=state.engine.can.build)
        else:
            return None
        return PrecisionFaults(_losses(search), search)

    return state.cache.answer(("precision faults", observation), found)


def _losses(search: Fp32Search) -> list[Loss]:
    """Damage is never without a cause. Where no node amplifies the error, it has built up."""
    case, own_errors, amplifiers = search.case, search.own_errors, search.amplifiers
    # Before `nearby`, which may be stopped and still has an answer.
    graph, leaps_left, needed = case.graph, search.leaps_left, search.nearby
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
            if cure := search.cure:
                needed, losses = cure, [loss for loss in losses if loss.source in cure]
    losses.sort(key=lambda loss: graph.position[loss.source])
    if losses:
        return losses
    return [
        built_up(case, search.most_needed(needed) if needed else search.seeds or case.node_names, own_errors)
    ]


def _harmful(losses: list[Loss], search: Fp32Search) -> list[Loss]:
    """A cure also takes in nodes that only add to the error a little, and those are no fault."""
    kinds = grouped(losses, lambda loss: (loss.cause, search.case.graph.node(loss.source).op))

    def is_harmful(alike: list[Loss]) -> bool:
        nodes = {name for loss in alike for name in loss.nodes}
        return not nodes.isdisjoint(search.leaps_left) or search.does_harm(nodes)

    harmful = filter(is_harmful, kinds.values()) if len(kinds) > 1 else ()
    return [loss for alike in harmful for loss in alike] or losses
