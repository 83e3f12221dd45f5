"""Does away with control flow that a fault does not need, and empties the bodies of that which it does."""

from dataclasses import replace

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.flatten import flattened, with_unrolled, without_unread
from bisect_trt.graph.additions import Additions
from bisect_trt.graph.bodies import glue_name, is_glue, own_name
from bisect_trt.graph.cut import needed_nodes, pruned
from bisect_trt.graph.model import Body, Graph, Node, TensorType
from bisect_trt.graph.unroll import unrolled
from bisect_trt.reduce.passes.variant import variant
from bisect_trt.reduce.search import Search
from bisect_trt.tensors.spec import Array, Tensors

# Unrolling must not make a candidate that is slow to build.
_MOST_NODES = 512


def unroll_nodes(search: Search) -> None:
    """The taken branch or the iterations on their own. The next pass then drops all but those it needs."""
    case = search.best

    def unrolling(node: Node) -> Case | None:
        flat = with_unrolled(case, [node])
        is_small = flat and len(flat.graph.nodes) <= max(_MOST_NODES, len(case.graph.at_any_depth))
        return without_unread(flat) if flat and is_small else None

    holders = (node for node in case.graph.nodes if node.bodies and node.name not in search.fault.nodes)
    search.adopt_first("bodies", holders, unrolling)


def unroll_inner_nodes(search: Search) -> None:
    """Inside control flow that has to stay, a node's course may vary. So it gets one branch, or one turn."""
    case = search.best
    graph = case.graph
    holders = (
        node for name, node in graph.at_any_depth.items() if name not in graph.position and node.bodies
    )
    courses = [
        {node.name: course}
        for node in holders
        if node.op in ("If", "Loop", "Scan") and node.name not in search.fault.nodes
        for course in ((1, 0) if node.op == "If" else (1,))
    ]
    search.adopt_first("bodies", courses, lambda course: _pruned_variant(case, unrolled(graph, course)))


def shorten_loops(search: Search) -> None:
    def is_long(loop: Node) -> bool:
        count = search.best.graph.constants.get(loop.inputs[0])
        return count is None or count.item() > 1

    def once(name: str) -> Case | None:
        case = search.best
        additions = Additions(case.graph, glue_name(name, 0))
        one = additions.constant(1, np.int64)

        def changed(node: Node) -> Node:
            node = node.with_bodies(lambda body: replace(body, nodes=tuple(map(changed, body.nodes))))
            return replace(node, inputs=(one, *node.inputs[1:])) if node.name == name else node

        return _pruned_variant(case, additions.graph_of(map(changed, case.graph.nodes)))

    nodes = search.best.graph.at_any_depth.values()
    for name in [node.name for node in nodes if node.op == "Loop" and is_long(node)]:
        search.adopt_first("bodies", [name], once)


def empty_bodies(search: Search) -> None:
    """A result that is computed is likelier to keep the fault than a constant, so that is tried first."""
    for by_operands in True, False:
        _empty_bodies(search, by_operands)


def _pruned_variant(case: Case, graph: Graph) -> Case | None:
    graph = pruned(graph)
    feeds = {name: case.feeds[name] for name in graph.inputs if name in graph.consumers}
    return variant(case, replace(graph, inputs=tuple(feeds)), feeds)


def _empty_bodies(search: Search, by_operands: bool) -> None:
    case = search.best
    graph = case.graph
    inner = [node for node in graph.at_any_depth.values() if node.name not in graph.position]
    if all(is_glue(node.name) for node in inner) or not (flat := flattened(case, keeps_unread=True)):
        return
    # Those of the last iteration, so that a loop whose condition is replaced still ends.
    values = {own_name(name): array for name, array in flat.reference.stream()}
    values |= {own_name(name): array for name, array in case.feeds.items()}
    names = [node.name for node in inner if not is_glue(node.name)]

    def keeping(kept: list[str]) -> Case | None:
        return _pruned_variant(
            case, _Emptier(graph, values, set(names).difference(kept), by_operands).graph()
        )

    search.drop("bodies", names, keeping)


class _Emptier:
    """A node that goes is replaced by an operand that is like its result, or else by that result."""

    def __init__(self, graph: Graph, values: Tensors, dropped: set[str], by_operands: bool) -> None:
        self._graph, self._values, self._dropped, self._by_operands = graph, values, dropped, by_operands
        self._constants, self._types = dict(graph.constants), dict(graph.types)

    def graph(self) -> Graph:
        nodes = tuple(map(self._emptied, self._graph.nodes))
        return replace(self._graph, nodes=nodes, constants=self._constants, types=self._types)

    def _emptied(self, holder: Node) -> Node:
        return holder.with_bodies(lambda body: self._emptied_body(holder, body))

    def _emptied_body(self, holder: Node, body: Body) -> Body:
        sources: dict[str, str] = {}
        nodes = []
        for node in body.nodes:
            node = node.reading(sources)
            if node.name in self._dropped and all(self._value(name) is not None for name in node.writes):
                sources |= {name: self._stand_in(holder, node, name) for name in node.writes}
            else:
                nodes.append(self._emptied(node))
        is_untaken = holder.op == "If" and all(self._value(name) is None for name in body.outputs)
        if is_untaken and self._dropped.issuperset(n.name for n in body.nodes if not is_glue(n.name)):
            results = zip(body.outputs, map(self._value, holder.outputs), strict=True)
            sources = {name: self._constant(holder, name, like) for name, like in results if like is not None}
            nodes = [node for node in nodes if sources.keys().isdisjoint(node.writes)]
        for name in dict.fromkeys(name for name in body.outputs if name in sources):
            nodes.append(Node(self._name(holder), "Identity", (sources[name],), (name,)))
        return replace(body, nodes=needed_nodes(nodes, body.outputs))

    def _stand_in(self, holder: Node, node: Node, name: str) -> str:
        value, graph = self._values[own_name(name)], self._graph

        def is_alike(operand: str) -> bool:
            other = self._value(operand)
            shape = graph.type_of(operand).shape if other is None else other.shape
            return graph.dtype(operand) == graph.dtype(name) and shape == value.shape

        # A condition that is passed through would never end its loop.
        operands = node.reads if self._by_operands and value.dtype != bool else ()
        computed = (operand for operand in operands if operand not in self._constants)
        return next(filter(is_alike, computed), None) or self._constant(holder, name, value)

    def _value(self, name: str) -> Array | None:
        return self._values.get(own_name(name))

    def _constant(self, holder: Node, like: str, value: Array) -> str:
        name = self._name(holder)
        self._constants[name] = np.array(value)
        self._types[name] = TensorType(self._graph.dtype(like) or TensorType.of(value).dtype, value.shape)
        return name

    def _name(self, holder: Node) -> str:
        name = glue_name(holder.name, len(self._types))
        self._types[name] = TensorType()
        return name
