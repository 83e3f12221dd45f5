"""The same place in another block, told from the graph's structure and not from its names."""

from collections.abc import Collection, Hashable, Iterator
from functools import cached_property

from bisect_trt.graph.cut import adjacent, rings
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.ops import MEASURES, static_tensors
from bisect_trt.grouping import grouped

# These count channels, which differ between the stages of one network.
_WIDTHS = ("group", "num_groups")


class Sites:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._static = graph, static_tensors(graph)
        self._labels = {name: self._label(node) for name, node in graph.at_any_depth.items()}

    @cached_property
    def kind(self) -> dict[str, Hashable]:
        """Nodes of one kind have the same label, and so have the nodes that they alone read or feed.

        A tensor with several readers, such as a residual stream, is a block's edge. What lies beyond it is
        left out, so that the first and the last block are like the others.
        """
        graph = self._graph

        def only_reader(name: str) -> Node | None:
            readers = [node for node in graph.consumers.get(name, ()) if node.op not in MEASURES]
            return readers[0] if len(readers) == 1 and name not in self._static else None

        def kind(node: Node) -> Hashable:
            before = (only_reader(name) and graph.producer.get(name) for name in node.reads)
            after = map(only_reader, node.writes)
            return self._labels[node.name], *(each and each.op for each in (*before, *after))

        return {node.name: kind(node) for node in graph.nodes}

    def by_kind(self, nodes: Collection[str]) -> list[tuple[str, ...]]:
        return list(map(tuple, grouped(self._graph.in_order(nodes), self.kind.__getitem__).values()))

    def with_their_like(self, nodes: Collection[str]) -> set[str]:
        kinds = {self.kind[name] for name in nodes}
        return {name for name, kind in self.kind.items() if kind in kinds}

    def labels(self, nodes: Collection[str]) -> list[Hashable]:
        return [self._labels[name] for name in nodes]

    def matches(self, pattern: Collection[str], anchor: str) -> Iterator[dict[str, str]]:
        """For each other node like `anchor`, the twin of each node of `pattern`, wired in the same way.

        Nodes of the pattern that are not connected to the anchor stand for themselves.
        """
        graph = self._graph

        def within(graph: Graph, node: Node) -> list[Node]:
            return [other for other in adjacent(graph, node) if other.name in pattern]

        order = [graph.node(name) for ring in rings(graph, [anchor], within) for name in ring]
        for node in graph.nodes:
            is_like = node.name != anchor and self._labels[node.name] == self._labels[anchor]
            if is_like and (found := self._extended({anchor: node}, order)):
                yield {name: found[name].name if name in found else name for name in pattern}

    def _extended(self, found: dict[str, Node], order: list[Node]) -> dict[str, Node] | None:
        """Depth first. Each node of `order` is next to an earlier one, so it has few candidates."""
        graph, pending = self._graph, [found]
        while pending:
            if len(found := pending.pop()) == len(order):
                return found
            node = order[len(found)]
            placed = [other for other in adjacent(graph, node) if other.name in found]
            for twin in reversed(dict.fromkeys(adjacent(graph, found[placed[0].name]))):
                is_free = twin not in found.values() and self._labels[twin.name] == self._labels[node.name]
                if is_free and all(_wiring(node, each) == _wiring(twin, found[each.name]) for each in placed):
                    pending.append(found | {node.name: twin})
        return None

    def _label(self, node: Node) -> Hashable:
        """The operator, its attributes, and which operands are given, constant or computed."""
        attributes = (
            (key, node.attribute(key) > 1 if key in _WIDTHS else value.SerializeToString())
            for key, value in sorted(node.attributes.items())
        )
        operands = tuple((slot, name in self._static) for slot, name in enumerate(node.inputs) if name)
        return node.op, node.domain, operands, *attributes


def _wiring(one: Node, other: Node) -> tuple[list[int], list[int]]:
    """The slots in which each reads the other."""
    return (
        [slot for slot, name in enumerate(one.inputs) if name in other.writes],
        [slot for slot, name in enumerate(other.inputs) if name in one.writes],
    )
