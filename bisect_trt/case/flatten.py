"""A copy of a case without control flow, in which every node of a body can be judged like any other."""

from collections.abc import Iterable
from dataclasses import replace

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.graph.bodies import glue_name, own_name, with_their_bodies
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import ancestors, part, pruned
from bisect_trt.graph.model import Node, all_nodes
from bisect_trt.graph.unroll import scanned, unrolled

# A loop that would make the graph larger than this is left whole.
MOST_NODES = 20_000


def flattened(case: Case, keeps_unread: bool = False) -> Case | None:
    """At every depth. None where there is nothing to unroll."""
    flat = case
    while deeper := with_unrolled(flat, flat.graph.nodes):
        flat = deeper
    if flat is case:
        return None
    # The branch that was taken, or the number of iterations, may hold for these shapes only.
    return (flat if keeps_unread else without_unread(flat)).with_profile(())


def without_unread(case: Case) -> Case:
    """Such as the nodes that work out whether a loop goes on."""
    return case.with_graph(pruned(case.graph))


def with_unrolled(case: Case, nodes: Iterable[Node]) -> Case | None:
    """One level of these nodes."""
    graph, target = case.graph, case.target
    try:
        if not (courses := _courses(case, nodes)):
            return None
        flat = unrolled(graph, courses)
        pinned = {
            inner.name: reason
            for node in all_nodes(graph.nodes)
            if (reason := target.pinned.get(node.name))
            for inner in all_nodes([node])
        }
        copies = (node.name for node in all_nodes(flat.nodes) if own_name(node.name) in pinned)
        target = replace(
            target,
            keep_fp32=frozenset(with_their_bodies(graph, case.kept)),
            pinned={name: pinned[own_name(name)] for name in copies},
        )
        return replace(case, target=target).with_graph(flat)
    except ReferenceFailure:
        return None


def _courses(case: Case, nodes: Iterable[Node]) -> dict[str, int]:
    courses, room = {}, MOST_NODES - len(case.graph.nodes)
    for node in nodes:
        if node.op not in ("If", "Loop", "Scan") or not node.bodies or node.oracle:
            continue
        course = _course(case, node)
        added = 0 if node.op == "If" else course * len(list(all_nodes([node])))
        # With no iteration there is no node to look at.
        if added <= room and (course or node.op == "If"):
            courses[node.name], room = course, room - added
    return courses


def _course(case: Case, node: Node) -> int:
    if node.op == "If":
        return int(case.values(node.inputs)[node.inputs[0]].item())
    if node.op == "Scan":
        name, axis, _ = scanned(node)[0]
        return int(case.values([name])[name].shape[axis])
    # The loop is made to return its own counter.
    graph, body = case.graph, node.bodies["body"]
    each, stacked = glue_name(node.name, -1), glue_name(node.name, -2)
    counting = replace(
        body,
        nodes=(*body.nodes, Node(each, "Identity", body.inputs[:1], (each,))),
        outputs=(*body.outputs, each),
    )
    outputs = (*node.outputs, *[""] * (len(body.outputs) - 1 - len(node.outputs)), stacked)
    loop = replace(node, outputs=outputs, bodies={"body": counting})
    nodes = tuple(loop if other is node else other for other in graph.nodes)
    types = {**graph.types, each: graph.type_of(body.inputs[0])}
    counted = widen(replace(graph, nodes=nodes, types=types))
    known = {name: case.reference.held[name] for name in node.reads if name in case.reference.held}
    alone = part(counted, ancestors(counted, [stacked], stop=known), [stacked])
    return len(Program(alone, [stacked]).run(case.feeds | known)[stacked])
