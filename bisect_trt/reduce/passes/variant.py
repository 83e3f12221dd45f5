"""Candidates whose values are new, and so may be ones that ONNX gives no single result for."""

from dataclasses import replace

import numpy as np

from bisect_trt.backends.reference import Program
from bisect_trt.case.case import Case
from bisect_trt.graph.cast import widen
from bisect_trt.graph.model import FLOAT_TYPES, Body, Graph, Node, TensorType, unused_name
from bisect_trt.reduce.search import rebuilt
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array, Tensors

_MOST_ITERATIONS = 10_000


def variant(case: Case, graph: Graph, feeds: Tensors) -> Case | None:
    """None if it is invalid, or raises a question that `case` did not, which would be another fault."""
    candidate = rebuilt(case, graph, feeds) if _can_run(graph, feeds) else None
    return candidate if candidate and _corner_cases(candidate) <= _corner_cases(case) else None


def within_table(lookup: Node, table: tuple[int, ...], indices: Array) -> Array:
    """The indices, wrapped so that each picks something."""
    if lookup.op.endswith("ND"):
        rows = table[lookup.attribute("batch_dims", 0) :][: indices.shape[-1]]
    else:
        rows = (table[lookup.attribute("axis", 0)],)
    limits = np.maximum(rows, 1) if len(rows) > 1 else max(*rows, 1)
    return np.asarray(np.where(indices == -limits, indices, np.fmod(indices, limits)), indices.dtype)


def _can_run(graph: Graph, feeds: Tensors) -> bool:
    """The reference runs in this process, where an endless Loop or a division by 0 would end the search."""
    bounded = widen(_with_bounded_loops(graph))
    for node in bounded.nodes:
        if node.op in ("Div", "Mod") and bounded.dtype(divisor := node.inputs[1]) not in FLOAT_TYPES:
            known = {**bounded.constants, **feeds, **Program(bounded, [divisor]).run(feeds)}
            if not known[divisor].all():
                return False
        elif node.bodies:
            Program(bounded, node.writes).run(feeds)
    return True


def _with_bounded_loops(graph: Graph) -> Graph:
    """Each Loop looks its iteration up in a table, and so fails at the end of that."""
    table = unused_name("iterations", graph.types)
    rows = np.zeros(_MOST_ITERATIONS, np.int8)

    def bounded(node: Node) -> Node:
        def with_lookup(body: Body) -> Body:
            name = unused_name(f"{node.name}_{table}", graph.types)
            lookup = [Node(name, "Gather", (table, body.inputs[0]), (name,))] if node.op == "Loop" else []
            return replace(body, nodes=(*lookup, *map(bounded, body.nodes)))

        return node.with_bodies(with_lookup)

    return replace(
        graph,
        nodes=tuple(map(bounded, graph.nodes)),
        constants={**graph.constants, table: rows},
        types={**graph.types, table: TensorType.of(rows)},
    )


def _corner_cases(case: Case) -> set[tuple[str, str]]:
    graph = case.graph
    found = {("empty", name) for name in graph.tensors if not graph.type_of(name).size}
    for name, array in case.expected.items():
        if is_float(array.dtype) and not np.isfinite(array).all():
            found.add(("not finite", name))
    return found | {("tie", node.name) for node in graph.nodes if _has_tie(case, node)}


def _has_tie(case: Case, node: Node) -> bool:
    """Two writes to one place, or two equal values to rank. Engines settle these in their own ways."""
    is_scatter = node.op.startswith("Scatter") and node.attribute("reduction", b"none") == b"none"
    if not is_scatter and node.op != "TopK":
        return False
    name, constants = node.inputs[is_scatter], case.graph.constants
    array = constants[name] if name in constants else case.reference.fetch([name])[name]
    if node.op == "ScatterND":
        places = array.reshape(-1, array.shape[-1])
        return len(np.unique(places, axis=0)) < len(places)
    axis = node.attribute("axis", 0 if is_scatter else -1)
    ordered = np.sort(np.moveaxis(array, axis, 0), axis=0)
    if not is_scatter:
        count = (case.graph.types[node.writes[0]].shape or ())[axis]
        ordered = (ordered[::-1] if node.attribute("largest", 1) else ordered)[: int(count or 0) + 1]
    return bool((ordered[1:] == ordered[:-1]).any())
