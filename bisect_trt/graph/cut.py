"""Walks over a graph, and the parts that can be cut from it."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import replace

from bisect_trt.graph.model import Graph, Node

# A mask may be read by every block, which does not make those neighbours.
_MOST_SIBLINGS = 8


def ancestors(graph: Graph, tensors: Iterable[str], stop: Container[str] = ()) -> list[Node]:
    """The nodes that compute `tensors`, in order, taking the operands in `stop` as given."""
    found: dict[str, Node] = {}
    pending = list(tensors)
    while pending:
        node = graph.producer.get(pending.pop())
        if node and node.name not in found:
            found[node.name] = node
            pending += (name for name in node.reads if name not in stop)
    return [found[name] for name in graph.in_order(found)]


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> tuple[Node, ...]:
    """Those that lead to `outputs`, for nodes that are in order but are no Graph, such as a body's."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if needed.intersection(node.writes):
            kept.append(node)
            needed.update(node.reads)
    return tuple(reversed(kept))


def downstream(graph: Graph, tensors: Iterable[str], stop: Container[str] = ()) -> set[str]:
    """`tensors` and all that is computed from them, without passing through those in `stop`."""
    reached = set(tensors)
    pending = list(reached)
    while pending:
        name = pending.pop()
        for node in () if name in stop else graph.consumers.get(name, ()):
            pending += (written for written in node.writes if written not in reached)
            reached.update(node.writes)
    return reached


def strictly_downstream(graph: Graph, tensors: Iterable[str]) -> set[str]:
    """All that is computed from `tensors`."""
    readers = (node for name in tensors for node in graph.consumers.get(name, ()))
    return downstream(graph, [name for node in readers for name in node.writes])


def parents(graph: Graph, node: Node) -> list[Node]:
    return [graph.producer[name] for name in node.reads if name in graph.producer]


def children(graph: Graph, node: Node) -> list[Node]:
    return [child for name in node.writes for child in graph.consumers.get(name, ())]


def adjacent(graph: Graph, node: Node) -> list[Node]:
    return parents(graph, node) + children(graph, node)


def neighbours(graph: Graph, node: Node) -> list[Node]:
    """Parents, children, and the nodes that share a graph input with this one."""
    shared = (name for name in node.reads if name not in graph.producer and name not in graph.constants)
    siblings = [other for name in shared for other in graph.consumers[name][:_MOST_SIBLINGS]]
    return adjacent(graph, node) + siblings


def rings(
    graph: Graph, start: Iterable[str], step: Callable[[Graph, Node], list[Node]]
) -> Iterator[list[str]]:
    """The nodes in `start`, then those one step away, then two, and so on."""
    ring = list(dict.fromkeys(start))
    seen = set(ring)
    while ring:
        yield ring
        reached = (other.name for name in ring for other in step(graph, graph.node(name)))
        ring = [name for name in dict.fromkeys(reached) if name not in seen]
        seen.update(ring)


def between(graph: Graph, first: str, last: str) -> set[str]:
    """The nodes on any path from one node to another, with both."""
    after = downstream(graph, graph.node(first).writes)
    before = ancestors(graph, graph.node(last).writes)
    return {first, last} | {node.name for node in before if after.intersection(node.writes)}


def sinks(graph: Graph, nodes: Sequence[Node]) -> list[str]:
    """What has to be an output for every one of `nodes` to be computed."""
    read = {name for node in nodes for name in node.reads}
    found: list[str] = []
    for node in nodes:
        if read.isdisjoint(node.writes):
            used = [name for name in node.writes if name in graph.consumers or name in graph.outputs]
            found += used or node.writes[:1]
    return found


def part(graph: Graph, nodes: Sequence[Node], outputs: Iterable[str]) -> Graph:
    """A graph of `nodes` alone. What they read from other nodes becomes an input."""
    written = {name for node in nodes for name in node.writes}
    read = dict.fromkeys(name for node in nodes for name in node.reads if name not in written)
    return replace(
        graph,
        nodes=tuple(nodes),
        inputs=tuple(name for name in read if name not in graph.constants),
        outputs=tuple(dict.fromkeys(outputs)),
        constants={name: graph.constants[name] for name in read if name in graph.constants},
        declared={},
    )


def pruned(graph: Graph) -> Graph:
    """Without the nodes and constants that no output needs. All inputs stay."""
    live = part(graph, ancestors(graph, graph.outputs), graph.outputs)
    return replace(live, inputs=graph.inputs, declared=graph.declared)


def mark(graph: Graph, tensors: Collection[str]) -> Graph:
    return replace(graph, outputs=tuple(dict.fromkeys((*graph.outputs, *tensors))))
