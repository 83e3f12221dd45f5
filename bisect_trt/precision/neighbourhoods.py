"""Sets of nodes to keep in fp32 around those that amplify error."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from bisect_trt.case.case import Case
from bisect_trt.case.emulated import EmulatedRun
from bisect_trt.compare import MASK_SIZE, OUTPUT_BOUND
from bisect_trt.graph.cut import adjacent, children, parents, rings
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.ops import MEASURES, MOVES, PRODUCTS

# How far from an amplifier the value may have been lost. Any further, and it is error building up.
REACH = 4
# Other inputs may give values a few times as large, and so squares this many times as large.
_ROOM = 32
_AS_LARGE = MOVES | {
    "Add",
    "AveragePool",
    "Cast",
    "GlobalAveragePool",
    "ReduceMean",
    "ReduceSum",
    "Sub",
    "Sum",
}


@dataclass(frozen=True)
class Neighbourhood:
    radius: int
    nodes: set[str]


def neighbourhoods(case: Case, emulated: EmulatedRun, seeds: set[str]) -> Iterator[Neighbourhood]:
    """Ever wider sets of nodes to keep, each with their like, and at last all of them."""
    graph, low = case.graph, case.low_nodes
    too_large = {name for name, row in emulated.rows.items() if row.max_abs > case.target.format.largest}

    def across_overflow(graph: Graph, node: Node) -> list[Node]:
        """A value that does not fit has to stay in fp32 from where it is made to where it shrinks again."""
        names = [name for name in (*node.reads, *node.writes) if name in too_large]
        return [other for name in names for other in (graph.producer[name], *graph.consumers.get(name, ()))]

    def past_exact(graph: Graph, node: Node) -> list[Node]:
        """A node that rounds nothing is no step, however many of them a value passes through."""
        return parents(graph, node) if node.op in MOVES or node.name not in low else []

    near, rim = set(seeds), set(seeds)
    for radius in count():
        if radius <= REACH or radius.bit_count() == 1:
            yield Neighbourhood(
                radius, case.sites.with_their_like(_reached(graph, near, across_overflow) & low) & low
            )
        touching = {other.name for name in rim for other in adjacent(graph, graph.node(name))}
        rim = _reached(graph, touching - near, past_exact) - near
        if not rim:
            break
        near |= rim
    yield Neighbourhood(REACH + 1, low)


def able_to_harm(
    graph: Graph, emulated: EmulatedRun, outputs: Iterable[str], smooth: Container[str]
) -> set[str]:
    """The nodes that lead to `outputs`, other than through a near tie in a node that is not `smooth`.

    Any change of rounding may flip a tie back, so curing one proves nothing about the node that was changed.
    """

    def is_sound(name: str) -> bool:
        row = emulated.rows.get(name)
        return row is not None and "float" in row.dtype and row.emulator_error <= OUTPUT_BOUND

    def sources(graph: Graph, node: Node) -> list[Node]:
        names = (name for name in node.reads if node.name in smooth or not is_sound(name))
        return [graph.producer[name] for name in names if name in graph.producer]

    return _reached(graph, (graph.producer[name].name for name in outputs if name in graph.producer), sources)


def with_followers(case: Case, nodes: tuple[str, ...]) -> tuple[str, ...]:
    """An error can grow in a node that is in fp32 already."""
    low = case.low_nodes
    followers = _reached(
        case.graph, nodes, lambda graph, node: [n for n in children(graph, node) if n.name not in low]
    )
    return case.graph.in_order(followers)


def _reached(graph: Graph, start: Iterable[str], step: Callable[[Graph, Node], list[Node]]) -> set[str]:
    return {name for ring in rings(graph, start, step) for name in ring}


def with_room(case: Case, emulated: EmulatedRun, nodes: Collection[str]) -> tuple[str, ...]:
    """A large value stays in fp32 until a node has shrunk it, unless that node is a costly one.

    A sum or a mean does not count as shrinking it, since for other inputs all of its terms may be large.
    """
    graph, low, largest = case.graph, case.low_nodes, case.target.format.largest
    kept, cramped = set(nodes), set[str]()

    def is_cramped(node: Node, name: str) -> bool:
        size = emulated.rows[name].max_abs if name in emulated.rows else 0
        inherits = node.op in _AS_LARGE and not cramped.isdisjoint(node.reads)
        return size < MASK_SIZE and (inherits or size > largest / _ROOM)

    while True:
        for node in map(graph.node, graph.in_order(kept)):
            cramped.update([name for name in node.writes if is_cramped(node, name)])
        readers = (node for name in cramped for node in graph.consumers.get(name, ()))
        cheap = {node.name for node in readers if node.op not in PRODUCTS | MEASURES}
        if not (added := (case.sites.with_their_like(cheap & low) & low) - kept):
            return graph.in_order(kept)
        kept |= added


def connected(graph: Graph, nodes: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    left = set(nodes)

    def within(graph: Graph, node: Node) -> list[Node]:
        return [other for other in adjacent(graph, node) if other.name in left]

    for name in nodes:
        if name in left:
            cluster = _reached(graph, [name], within)
            left.difference_update(cluster)
            yield graph.in_order(cluster)
