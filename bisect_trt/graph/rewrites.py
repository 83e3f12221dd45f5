"""Other ways to write an operator, which mean exactly the same and take another path through an engine."""

from collections.abc import Callable, Container
from dataclasses import replace

import ml_dtypes

from bisect_trt.graph.additions import Additions
from bisect_trt.graph.bodies import own_name
from bisect_trt.graph.model import FLOAT_TYPES, Graph, Node

# Before this, Clip's bounds are attributes.
_BOUNDS_AS_OPERANDS = 11


def can_rewrite(graph: Graph, node: Node) -> bool:
    if node.domain or graph.dtype(node.writes[0]) not in FLOAT_TYPES:
        return False
    if node.op == "Clip":
        return graph.opsets[""] >= _BOUNDS_AS_OPERANDS and not (len(node.inputs) == 3 and all(node.inputs))
    return node.op in _REWRITES


def rewritten(graph: Graph, names: Container[str]) -> Graph:
    """Each node keeps its name and its result's."""
    additions = Additions(graph, "rewritten")

    def changed(old: tuple[Node, ...]) -> tuple[Node, ...]:
        nodes: list[Node] = []
        for node in old:
            node = node.with_bodies(lambda body: replace(body, nodes=changed(body.nodes)))
            is_named = own_name(node.name) in names
            nodes.append(_REWRITES[node.op](graph, node, additions, nodes) if is_named else node)
        return tuple(nodes)

    return additions.graph_of(changed(graph.nodes))


def _with_both_bounds(graph: Graph, clip: Node, additions: Additions, _: list[Node]) -> Node:
    dtype = graph.types[clip.writes[0]].numpy
    data, *bounds = (*clip.inputs, "", "")[:3]
    largest = ml_dtypes.finfo(dtype).max  # type: ignore[no-untyped-call]
    pairs = zip(bounds, (-largest, largest), strict=True)
    return replace(clip, inputs=(data, *(name or additions.constant(end, dtype) for name, end in pairs)))


def _as_a_sum(graph: Graph, mean: Node, additions: Additions, nodes: list[Node]) -> Node:
    total = additions.append(nodes, "Sum", *mean.inputs, like=mean.writes[0])
    count = additions.constant(len(mean.inputs), graph.types[mean.writes[0]].numpy)
    return replace(mean, op="Div", inputs=(total, count))


# Each may append nodes that come first, and returns the one that takes the old node's place.
_REWRITES: dict[str, Callable[[Graph, Node, Additions, list[Node]], Node]] = {
    "Clip": _with_both_bounds,
    "Mean": _as_a_sum,
}
