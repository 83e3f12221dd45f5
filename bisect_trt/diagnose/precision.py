"""Finds the nodes at which a format loses what the outputs need, by keeping nodes in fp32."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile, tee

import numpy as np

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Stopped
from bisect_trt.diagnose.amplifiers import AMPLIFICATION, choices, find_own_errors, leaps
from bisect_trt.diagnose.bound import OUTPUT_BOUND, TIES_ONLY, Bound
from bisect_trt.diagnose.causes import Loss, built_up, name_loss
from bisect_trt.diagnose.delta import drop_all_spare, first
from bisect_trt.diagnose.neighbourhoods import (
    REACH,
    Neighbourhood,
    able_to_harm,
    adjacent,
    connected,
    neighbourhoods,
    with_followers,
)
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import Survey, emulated_outputs, take_survey
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.model import Graph
from bisect_trt.tensors.spec import Array

# A cure is done when the error is down to this, or to AMPLIFICATION units.
_CURED = 0.01
# Rounding a few nodes more or fewer moves the damage by less than this factor.
_BEYOND_LUCK = 2
_MANY_NODES = 64


@dataclass(frozen=True)
class PrecisionFaults:
    # Earliest first.
    losses: list[Loss]
    # With these in fp32 the outputs are back within `limits`, and none of them can be spared.
    keep_fp32: tuple[str, ...]
    # False where a fault is left even so.
    is_cure: bool
    # For each output, as a multiple of the bound.
    limits: Array
    # How far each node's result moves when only that node rounds.
    own_errors: dict[str, float]


def find_precision_faults(
    subject: Subject, survey: Survey, bound: Bound, damage: Array, engine: Engine, on_engine: bool = False
) -> PrecisionFaults | None:
    """`damage` is the subject's own, on the emulator or the engine. None means no one node is at fault."""
    graph, amplified = subject.graph, AMPLIFICATION * subject.target.format.unit
    own_errors, is_low = find_own_errors(subject), subject.target.format is not FP32
    harmful = able_to_harm(graph, survey, bound.past(damage), own_errors)
    amplifiers = {name for name in harmful if own_errors.get(name, 0) > amplified and is_low}

    def leaps_keeping(nodes: set[str], left: Array) -> list[str]:
        seen = take_survey(subject.keeping(nodes)) if nodes else survey
        return leaps(graph, seen, bound.past(left), amplifiers if is_low else harmful & own_errors.keys())

    def is_fault(nodes: set[str], left: Array) -> bool:
        """Whether the damage that is left with `nodes` in fp32 is more than error building up."""
        left = np.where(damage > 1, left, 0)
        return bool(
            (left > 1).any() and (bound.tolerance or np.isinf(left).any() or leaps_keeping(nodes, left))
        )

    is_certain = bool(own_errors) and is_fault(set(), damage)
    if not (amplifiers or is_certain):
        return None
    leaping = leaps_keeping(set(), damage)
    seeds = amplifiers.union(leaping) or {
        max(own_errors, key=lambda name: (name in harmful, own_errors[name]))
    }

    def damage_keeping(nodes: Iterable[str]) -> Array:
        engine.raise_if_stopped()
        kept = subject.keeping(nodes)
        return bound.damage(engine.run(kept.build).outputs if on_engine else emulated_outputs(kept))

    # TensorRT rounds otherwise than the emulator and is slow to ask, so it gets room within the user's bound.
    within_own = 0.5 if engine.runtime.is_tensorrt and not on_engine else 1
    good = np.full(len(damage), within_own if bound.tolerance else max(_CURED, amplified) / OUTPUT_BOUND)
    if not bound.tolerance:
        chosen = choices(subject, own_errors)
        good[[name in chosen for name in bound.expected]] = TIES_ONLY
    keep, best, is_cure = _widen(
        neighbourhoods(subject, survey, seeds), damage_keeping, is_fault, damage, good
    )
    cured = (damage > 1) & (best <= 1 if bound.tolerance else (best <= damage / 2) & (best < np.inf))
    # What was cured has to stay about as good, and the rest must not get worse.
    near_best = np.minimum(1.5 * best, np.where(best <= 1, 1, np.inf))
    limits = np.where(cured, near_best, np.maximum(np.where(damage > 1, 1.5 * damage, 1), best))
    limits = np.maximum(limits, good)

    # Nodes that amplify least are the likeliest to be spared.
    likeliest_first = sorted(graph.in_order(keep), key=lambda name: own_errors.get(name, 0))
    # Where error is spread over very many nodes, one that could go only by luck is not worth another pass.
    plain = limits * (1 if bound.tolerance and len(keep) > _MANY_NODES else _BEYOND_LUCK)
    needed = _fewest(graph, likeliest_first, damage_keeping, limits, plain, engine) if cured.any() else ()
    if not (needed or is_certain):
        return None
    clusters = [(nodes, with_followers(subject, nodes)) for nodes in connected(graph, needed)]
    clusters = [(nodes, reach) for nodes, reach in clusters if not amplifiers.isdisjoint(reach)]
    if not (clusters or needed) and (earliest := graph.in_order(leaping or amplifiers)[:1]):
        clusters = [(earliest, earliest)]
    losses = [name_loss(subject, *cluster, own_errors) for cluster in clusters]
    losses.sort(key=lambda loss: graph.position[loss.source])
    losses = losses or [built_up(subject, needed or seeds, own_errors)]
    return PrecisionFaults(losses, needed, is_cure and bool(needed), limits, own_errors)


def _fewest(
    graph: Graph,
    nodes: list[str],
    damage_keeping: Callable[[list[str]], Array],
    limits: Array,
    plain: Array,
    engine: Engine,
) -> tuple[str, ...]:
    """Drops all that can go. A node whose loss does damage past `plain` stays until a neighbour goes."""
    kept = set(nodes)
    # By the nodes that could not go: those that were kept beside them.
    plainly_needed: dict[frozenset[str], set[str]] = {}

    def accept_first(candidates: Iterable[list[str]]) -> list[str] | None:
        nonlocal kept
        before = kept

        def is_enough(rest: list[str]) -> bool:
            dropped = frozenset(before.difference(rest))
            beside = before & {other.name for name in dropped for other in adjacent(graph, graph.node(name))}
            if plainly_needed.get(dropped) == beside:
                return False
            damage = damage_keeping(rest)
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


def _widen(
    sets: Iterable[Neighbourhood],
    damage_keeping: Callable[[set[str]], Array],
    is_fault: Callable[[set[str], Array], bool],
    damage: Array,
    good: Array,
) -> tuple[set[str], Array, bool]:
    """The first set that brings the damage down to `good`, or else the best.

    It comes with the damage that it leaves, and whether that is no fault any more.
    """
    keep, best, damaged = set[str](), damage, damage > 1
    near, far = tee(sets)
    for wider in takewhile(lambda nodes: nodes.radius <= REACH, near):
        tried = damage_keeping(wider.nodes)
        is_cured = (tried[damaged] <= 1).all() and (best[damaged] > 1).any()
        if is_cured or (tried[damaged] < best[damaged] / 1.5).any():
            keep, best = wider.nodes, tried
        if (best <= good)[damaged].all():
            break
    if not is_fault(keep, best):
        return keep, best, True
    for wider in (nodes for nodes in far if nodes.radius > REACH):
        tried = damage_keeping(wider.nodes)
        if not is_fault(wider.nodes, tried):
            return wider.nodes, tried, True
        # A set this large takes long to trim, so a lucky gain is not enough.
        if (np.isinf(best) & (tried < best))[damaged].any():
            keep, best = wider.nodes, tried
    return keep, best, False
