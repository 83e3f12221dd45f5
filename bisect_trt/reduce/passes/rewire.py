"""Changes what nodes read: skips nodes in a chain, and drops operands of nodes such as Concat."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bisect_trt.case.case import Case
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.ops import VARIADIC
from bisect_trt.reduce.passes.axes import data_operands
from bisect_trt.reduce.passes.refit import refit
from bisect_trt.reduce.passes.variant import variant
from bisect_trt.reduce.search import Search


def bypass_nodes(search: Search) -> None:
    """A fault may need two nodes to be connected, but none of the nodes that connect them."""
    case = search.best
    graph = case.graph
    detours = {
        node.name: source
        for node in graph.nodes
        if node.name not in search.fault.nodes and (source := _main_operand(graph, node))
    }

    def keeping(kept: list[str]) -> Case | None:
        stays, sources = set(kept), dict[str, str]()
        for name, source in detours.items():
            if name not in stays:
                sources |= dict.fromkeys(graph.node(name).writes, sources.get(source, source))
        return _with(search, case, graph.nodes, sources)

    search.drop("bypass", list(detours), keeping)


def _main_operand(graph: Graph, node: Node) -> str | None:
    """The computed tensor that can best stand in for the node's result."""
    used = [name for name in node.writes if name in graph.consumers or name in graph.outputs]
    if not used or any(name in graph.outputs for name in used):
        return None
    result = graph.types[used[0]]
    data = node.reads if node.bodies else data_operands(node)
    alike = [name for name in data if name in graph.producer and graph.dtype(name) == result.dtype]
    return min(alike, key=lambda name: graph.types[name].shape != result.shape, default=None)


def drop_operands(search: Search) -> None:
    case = search.best
    graph = case.graph
    long = {node.name: node for node in graph.nodes if node.op in VARIADIC and len(node.inputs) > 2}
    # What another node wrote is likelier to matter than an input, so it is tried last.
    slots = [(name, slot) for name, node in long.items() for slot in range(len(node.inputs))]
    slots.sort(key=lambda place: long[place[0]].inputs[place[1]] in graph.producer)

    def keeping(kept: list[tuple[str, int]]) -> Case | None:
        stays, nodes = set(kept), []
        for node in graph.nodes:
            if node.name in long:
                inputs = tuple(name for slot, name in enumerate(node.inputs) if (node.name, slot) in stays)
                # With one operand the node does nothing, and engines drop it.
                if len(inputs) < 2:
                    return None
                node = replace(node, inputs=inputs)
            nodes.append(node)
        return _with(search, case, nodes, {})

    search.drop("operands", slots, keeping)


def _with(search: Search, case: Case, nodes: Sequence[Node], sources: Mapping[str, str]) -> Case | None:
    """What the outputs still need of `nodes`, with weights and shapes fitted to what those now read."""
    changed = replace(case.graph, nodes=tuple(node.reading(sources) for node in nodes))
    needed = {node.name for node in ancestors(changed, changed.outputs)}
    if not needed.issuperset(search.fault.nodes):
        return None
    refitted = refit(case, [node for node in nodes if node.name in needed], {}, sources)
    return refitted and variant(case, *refitted)
