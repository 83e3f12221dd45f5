"""Finds the nodes at which a format loses what the outputs need, by keeping nodes in fp32."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.engine import Engine
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.diagnose.bound import OUTPUT_BOUND, Bound
from bisect_trt.diagnose.causes import Loss, name_loss
from bisect_trt.diagnose.compare import distance, is_float, magnitudes
from bisect_trt.diagnose.delta import drop_all_spare, first
from bisect_trt.diagnose.replay import Replay, groups, with_operands
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import Survey, emulated_outputs
from bisect_trt.graph.cut import children, parents, rings
from bisect_trt.graph.model import LOW_TYPES, Graph, Node
from bisect_trt.graph.ops import STEPS, is_random
from bisect_trt.tensors.spec import Array

# A node amplifies error if rounding just its operands and result moves the result by this many units.
AMPLIFICATION = 8
# How far from an amplifier the value may have been lost. Any further, and it is error building up.
_REACH = 2
# A cure is done when the error is down to this, or to AMPLIFICATION units.
_CURED = 0.01


@dataclass(frozen=True)
class PrecisionFaults:
    # Earliest first.
    losses: list[Loss]
    # With these in fp32 the outputs are back within `limits`, and none of them can be spared.
    keep_fp32: tuple[str, ...]
    # For each output, as a multiple of the bound.
    limits: Array
    # How far each node's result moves when only that node rounds.
    own_errors: dict[str, float]


def find_precision_faults(
    subject: Subject, survey: Survey, bound: Bound, damage: Array, engine: Engine, on_engine: bool = False
) -> PrecisionFaults | None:
    """`damage` is the subject's own, on the emulator or the engine. None means no one node is at fault."""
    graph = subject.graph
    own_errors = _own_errors(subject)
    amplifiers = {
        name for name, error in own_errors.items() if error > AMPLIFICATION * subject.target.format.unit
    }
    must_cure = bool(bound.tolerance) or bool(np.isinf(damage).any())
    seeds = amplifiers or (
        {max(own_errors, key=own_errors.__getitem__)} if must_cure and own_errors else set()
    )
    if not seeds:
        return None

    def damage_keeping(nodes: Iterable[str]) -> Array:
        engine.raise_if_stopped()
        kept = subject.keeping(nodes)
        return bound.damage(engine.run(kept.build).outputs if on_engine else emulated_outputs(kept))

    damaged = damage > 1
    good = 0.5 if bound.tolerance else max(_CURED, AMPLIFICATION * subject.target.format.unit) / OUTPUT_BOUND
    keep, best = set[str](), damage
    for wider in _neighbourhoods(subject, survey, seeds):
        is_near = wider.radius <= _REACH
        if not (is_near or (bound.tolerance and (best > 1).any()) or np.isinf(best).any()):
            break
        tried = damage_keeping(wider.nodes)
        if (tried[damaged] < best[damaged] / (1.5 if is_near else 1)).any():
            keep, best = wider.nodes, tried
        if (best[damaged] <= good).all():
            break
    cured = damaged & (best <= 1 if bound.tolerance else (best <= damage / 2) & (best < np.inf))
    if not cured.any():
        if not must_cure:
            return None
        return PrecisionFaults(
            [name_loss(subject, graph.in_order(seeds)[:1], own_errors)], (), damage, own_errors
        )
    near_best = np.minimum(np.maximum(1.5 * best, good), np.where(best <= 1, 1, np.inf))
    limits = np.where(
        cured, near_best, np.maximum(1.5 * np.maximum(damage, best) * damaged, np.maximum(best, 1))
    )

    def accept_first(candidates: Iterable[list[str]]) -> list[str] | None:
        found = first(lambda nodes: (damage_keeping(nodes) <= limits).all(), candidates, engine.jobs)
        return found[0] if found else None

    # Nodes that amplify least are the likeliest to be spared.
    needed = graph.in_order(
        drop_all_spare(sorted(graph.in_order(keep), key=lambda name: own_errors.get(name, 0)), accept_first)
    )
    clusters = list(_connected(graph, needed))
    losses = [name_loss(subject, nodes, own_errors) for nodes in clusters if not amplifiers.isdisjoint(nodes)]
    losses = losses or [name_loss(subject, needed, own_errors)]
    return PrecisionFaults(
        sorted(losses, key=lambda loss: graph.position[loss.source]), needed, limits, own_errors
    )


def _own_errors(subject: Subject) -> dict[str, float]:
    """Each node's error when it starts from the reference's values, so that no fault hides a later one."""
    graph, errors = subject.graph, dict[str, float]()
    convert = partial(emulate, tf32=subject.target.settings.tf32)
    tensors = [name for name in subject.reference.types if not is_random(graph.producer[name], graph)]
    for group in groups(graph, tensors):
        values = subject.reference.fetch(with_operands(graph, group, subject.reference.types))
        try:
            emulated = Replay(subject.typed, subject.feeds, values, group).runner(convert)()
        except ReferenceFailure:
            continue
        for name in group:
            node = graph.producer[name]
            is_step = node.op in STEPS or not is_float(values[name])
            if not is_step or _loses_whole_numbers(subject, node):
                errors[node.name] = max(errors.get(node.name, 0), distance(emulated[name], values[name]).size)
    return errors


def _loses_whole_numbers(subject: Subject, node: Node) -> bool:
    """Otherwise, a step that lands on the other side is a near tie, which any rounding can flip."""
    if node.op in ("ArgMax", "ArgMin", "Hardmax", "Sign", "TopK"):
        return False
    operands = subject.reference.fetch([name for name in node.reads if name in subject.reference.types])
    operands |= {name: subject.feeds[name] for name in node.reads if name in subject.feeds}
    held = subject.target.format
    return any(is_float(array) and held.spacing(magnitudes(array)[1]) >= 0.5 for array in operands.values())


@dataclass(frozen=True)
class _Neighbourhood:
    radius: int
    nodes: set[str]


def _neighbourhoods(subject: Subject, survey: Survey, seeds: set[str]) -> Iterator[_Neighbourhood]:
    """Ever wider sets of nodes to keep, and at last all of them."""
    graph, typed = subject.graph, subject.typed
    low = {
        node.name
        for node in typed.nodes
        if any(typed.dtype(name) in LOW_TYPES for name in (*node.reads, *node.writes))
    }
    too_large = {name for name, row in survey.rows.items() if row.max_abs > subject.target.format.largest}

    def across_overflow(graph: Graph, node: Node) -> list[Node]:
        """A value that does not fit has to stay in fp32 from where it is made to where it shrinks again."""
        names = [name for name in (*node.reads, *node.writes) if name in too_large]
        return [other for name in names for other in (graph.producer[name], *graph.consumers.get(name, ()))]

    for radius, near in enumerate(accumulate(rings(graph, graph.in_order(seeds), _adjacent))):
        if radius <= _REACH or radius.bit_count() == 1:
            nodes = {name for ring in rings(graph, near, across_overflow) for name in ring}
            yield _Neighbourhood(radius, nodes & low)
    yield _Neighbourhood(_REACH + 1, low & graph.position.keys())


def _adjacent(graph: Graph, node: Node) -> list[Node]:
    return parents(graph, node) + children(graph, node)


def _connected(graph: Graph, nodes: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    left = set(nodes)
    for name in nodes:
        if name in left:
            within = rings(
                graph, [name], lambda graph, node: [n for n in _adjacent(graph, node) if n.name in left]
            )
            cluster = [member for ring in within for member in ring]
            left.difference_update(cluster)
            yield graph.in_order(cluster)
