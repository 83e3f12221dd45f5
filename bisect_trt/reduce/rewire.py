"""Changes what nodes read: skips nodes in a chain, and drops operands of nodes such as Concat."""

from collections.abc import Iterable
from dataclasses import replace

from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.ops import VARIADIC, shape_slots
from bisect_trt.reduce.search import Search, rebuilt


def bypass_nodes(search: Search) -> None:
    """A fault may need two nodes to be connected, but none of the nodes that connect them."""
    subject = search.best
    graph = subject.graph
    detours = {
        node.name: source
        for node in graph.nodes
        if node.name not in search.fault.nodes and (source := _main_operand(graph, node))
    }

    def keeping(kept: list[str]) -> Subject | None:
        stays, sources, nodes = set(kept), dict[str, str](), []
        for node in graph.nodes:
            if node.name in detours and node.name not in stays:
                sources[node.writes[0]] = sources.get(detours[node.name], detours[node.name])
            else:
                nodes.append(node.reading(sources))
        return _with(search, subject, nodes)

    search.drop("bypass", list(detours), keeping)


def _main_operand(graph: Graph, node: Node) -> str | None:
    """The computed tensor that can best stand in for the node's result."""
    if len(node.writes) != 1 or node.writes[0] in graph.outputs:
        return None
    result = graph.types[node.writes[0]]
    data = (name for slot, name in enumerate(node.inputs) if slot not in shape_slots(node))
    alike = [name for name in data if name in graph.producer and graph.dtype(name) == result.dtype]
    return min(alike, key=lambda name: graph.types[name].shape != result.shape, default=None)


def drop_operands(search: Search) -> None:
    subject = search.best
    graph = subject.graph
    long = {node.name: node for node in graph.nodes if node.op in VARIADIC and len(node.inputs) > 2}
    # What another node wrote is likelier to matter than an input, so it is tried last.
    slots = [(name, slot) for name, node in long.items() for slot in range(len(node.inputs))]
    slots.sort(key=lambda place: long[place[0]].inputs[place[1]] in graph.producer)

    def keeping(kept: list[tuple[str, int]]) -> Subject | None:
        stays, nodes = set(kept), []
        for node in graph.nodes:
            if node.name in long:
                inputs = tuple(name for slot, name in enumerate(node.inputs) if (node.name, slot) in stays)
                # With one operand the node does nothing, and engines drop it.
                if len(inputs) < 2:
                    return None
                node = replace(node, inputs=inputs)
            nodes.append(node)
        return _with(search, subject, nodes)

    search.drop("operands", slots, keeping)


def _with(search: Search, subject: Subject, nodes: Iterable[Node]) -> Subject | None:
    changed = replace(subject.graph, nodes=tuple(nodes))
    graph = part(changed, ancestors(changed, changed.outputs), changed.outputs)
    return (
        rebuilt(subject, graph, subject.feeds) if graph.position.keys() >= set(search.fault.nodes) else None
    )
