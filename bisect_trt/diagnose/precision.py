"""Finds the nodes at which a format loses what the outputs need, by keeping nodes in fp32."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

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
from bisect_trt.graph.arrays import rounded
from bisect_trt.graph.cut import children, parents, rings
from bisect_trt.graph.model import FLOAT, LOW_TYPES, Graph, Node
from bisect_trt.graph.ops import MOVES, STEPS, is_random
from bisect_trt.tensors.spec import Array

# A node amplifies error if rounding just its operands and result moves the result by this many units.
AMPLIFICATION = 8
# How far from an amplifier the value may have been lost. Any further, and it is error building up.
_REACH = 4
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
        earliest = graph.in_order(seeds)[:1]
        return PrecisionFaults([name_loss(subject, earliest, earliest, own_errors)], (), damage, own_errors)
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
    clusters = [(nodes, _with_followers(subject, nodes)) for nodes in _connected(graph, needed)]
    clusters = [(nodes, reach) for nodes, reach in clusters if not amplifiers.isdisjoint(reach)]
    losses = [name_loss(subject, *cluster, own_errors) for cluster in clusters or [(needed, needed)]]
    losses.sort(key=lambda loss: graph.position[loss.source])
    return PrecisionFaults(losses, needed, limits, own_errors)


def _own_errors(subject: Subject) -> dict[str, float]:
    """Each node's error when it starts from the reference's values, so that no fault hides a later one."""
    graph, errors = subject.graph, dict[str, float]()
    convert = partial(emulate, tf32=subject.target.settings.tf32)
    tensors = [name for name in subject.reference.types if not is_random(graph.producer[name], graph)]
    held = subject.target.format
    roundable = {
        name
        for name in tensors
        if graph.dtype(name) == FLOAT and graph.producer[name].name not in subject.target.pinned
    }
    for group in groups(graph, tensors):
        values = subject.reference.fetch(with_operands(graph, group, subject.reference.types))
        # A node in fp32 rounds nothing itself, but it amplifies what was rounded before it.
        given = {
            name: rounded(array, held.numpy) if name in roundable else array for name, array in values.items()
        }
        try:
            emulated = Replay(subject.typed, subject.feeds, given, group).runner(convert)()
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
    graph, low = subject.graph, _low_nodes(subject)
    too_large = {name for name, row in survey.rows.items() if row.max_abs > subject.target.format.largest}

    def across_overflow(graph: Graph, node: Node) -> list[Node]:
        """A value that does not fit has to stay in fp32 from where it is made to where it shrinks again."""
        names = [name for name in (*node.reads, *node.writes) if name in too_large]
        return [other for name in names for other in (graph.producer[name], *graph.consumers.get(name, ()))]

    def past_exact(graph: Graph, node: Node) -> list[Node]:
        """A node that rounds nothing is no step, however many of them a value passes through."""
        return parents(graph, node) if node.op in MOVES or node.name not in low else []

    near, rim = set(seeds), set(seeds)
    for radius in count():
        if radius <= _REACH or radius.bit_count() == 1:
            yield _Neighbourhood(radius, _reached(graph, near, across_overflow) & low)
        adjacent = {other.name for name in rim for other in _adjacent(graph, graph.node(name))}
        rim = _reached(graph, adjacent - near, past_exact) - near
        if not rim:
            break
        near |= rim
    yield _Neighbourhood(_REACH + 1, low)


def _low_nodes(subject: Subject) -> set[str]:
    typed = subject.typed
    nodes = (node for node in typed.nodes if node.name in subject.graph.position)
    return {
        node.name
        for node in nodes
        if any(typed.dtype(name) in LOW_TYPES for name in (*node.reads, *node.writes))
    }


def _with_followers(subject: Subject, nodes: tuple[str, ...]) -> tuple[str, ...]:
    """An error can grow in a node that is in fp32 already."""
    low = _low_nodes(subject)
    followers = _reached(
        subject.graph, nodes, lambda graph, node: [n for n in children(graph, node) if n.name not in low]
    )
    return subject.graph.in_order(followers)


def _reached(graph: Graph, start: Iterable[str], step: Callable[[Graph, Node], list[Node]]) -> set[str]:
    return {name for ring in rings(graph, start, step) for name in ring}


def _adjacent(graph: Graph, node: Node) -> list[Node]:
    return parents(graph, node) + children(graph, node)


def _connected(graph: Graph, nodes: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    left = set(nodes)

    def within(graph: Graph, node: Node) -> list[Node]:
        return [other for other in _adjacent(graph, node) if other.name in left]

    for name in nodes:
        if name in left:
            cluster = _reached(graph, [name], within)
            left.difference_update(cluster)
            yield graph.in_order(cluster)
