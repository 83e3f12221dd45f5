"""Drops nodes and outputs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, compress

from bisect_trt.case.case import Case
from bisect_trt.graph.cut import children, neighbours, parents, rings, sinks
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.quantizers import with_whole_quantizers
from bisect_trt.judge.faults import Fault
from bisect_trt.parallel import in_parallel
from bisect_trt.reduce.search import Search

# Each of the first rings is a guess, and after that each doubling. Fusions seldom reach far downstream.
_CLOSE_RINGS, _RINGS_DOWNSTREAM = 4, 3
# Nodes in a probe that is still small. Half of it holds any one fused kernel.
WINDOW = 64
# The lengths of the runs that are dropped from a window, each about one probe for every worker or two.
_THINNING = (8, 2)


def with_nodes(case: Case, fault: Fault, names: Collection[str], frontier: bool = False) -> Case | None:
    """With `frontier`, what a dropped node read becomes an output, so it is still stored."""
    graph, kept = case.graph, with_whole_quantizers(case.graph, [*names, *fault.nodes])
    nodes = [graph.node(name) for name in graph.in_order(kept)]
    wanted = {*graph.outputs, *fault.marks}
    outputs = [name for node in nodes for name in node.writes if name in wanted]
    if frontier:
        outputs += (
            name
            for node in nodes
            for name in node.writes
            if any(reader.name not in kept for reader in graph.consumers.get(name, ()))
        )
    return case.cut(nodes, outputs + sinks(graph, nodes))


def guesses(graph: Graph, around: Iterable[str]) -> list[frozenset[str]]:
    """Ever larger sets of nodes near `around`, the smallest first. Most faults are in the first few."""
    start = list(around)
    found = [*_growing(graph, start, parents), *_growing(graph, start, neighbours)]
    found += list(_growing(graph, start, children))[:_RINGS_DOWNSTREAM]
    return sorted((nodes for nodes in dict.fromkeys(found) if len(nodes) < len(graph.nodes)), key=len)


def windows(case: Case) -> list[list[str]]:
    """Overlapping runs of nodes that cover the graph, from its outputs backwards."""
    names = [node.name for node in case.graph.nodes if not case.static.issuperset(node.writes)]
    return [names[max(end - WINDOW, 0) : end] for end in range(len(names), WINDOW // 2, -WINDOW // 2)]


def _growing(
    graph: Graph, start: list[str], step: Callable[[Graph, Node], list[Node]]
) -> Iterator[frozenset[str]]:
    reached: list[str] = []
    last = 0
    for depth, ring in enumerate(rings(graph, start, step)):
        reached += ring
        if depth < _CLOSE_RINGS or len(reached) >= 2 * last:
            last = len(reached)
            yield frozenset(reached)
    if reached:
        yield frozenset(reached)


def thin_out(search: Search) -> None:
    """Try each run of nodes at once, and drop all that could go alone. Delta debugging takes more rounds."""
    for length in _THINNING:
        names = _branch_by_branch(search.best.graph)
        runs = [set(run) for run in batched(names, length)]

        def without(dropped: set[str], case: Case = search.best) -> Case | None:
            return with_nodes(case, search.fault, set(case.node_names) - dropped)

        shown = in_parallel(partial(search.test, without), runs, search.state.jobs)
        if search.adopt_first("nodes", [set[str]().union(*compress(runs, shown))], without) is None:
            return


def drop_nodes(search: Search) -> None:
    names = [name for name in _branch_by_branch(search.best.graph) if name not in search.fault.nodes]
    search.drop("nodes", names, lambda kept: with_nodes(search.best, search.fault, kept))


def drop_readers(search: Search) -> None:
    """A node may matter only because it makes the engine store a tensor, which an output does as well."""
    case, fault = search.best, search.fault
    names = case.node_names
    without = (
        [other for other in names if other != name] for name in reversed(names) if name not in fault.nodes
    )
    search.adopt_first("nodes", without, lambda kept: with_nodes(case, fault, kept, frontier=True))


def drop_outputs(search: Search) -> None:
    case = search.best
    graph = case.graph
    unread = [node for node in graph.nodes if not any(name in graph.consumers for name in node.writes)]
    needed = {
        *search.fault.marks,
        *(name for node in unread if len(node.writes) == 1 for name in node.writes),
    }

    def keeping(kept: list[str]) -> Case | None:
        outputs = tuple(name for name in graph.outputs if name in needed or name in kept)
        is_whole = all(set(outputs).intersection(node.writes) for node in unread)
        return replace(case, graph=replace(graph, outputs=outputs)) if is_whole else None

    search.drop("outputs", [name for name in graph.outputs if name not in needed], keeping)


def _branch_by_branch(graph: Graph) -> list[str]:
    """Depth first, so that the nodes of a branch lie together and can go together."""
    order: dict[str, None] = {}
    pending = list(graph.nodes)
    while pending:
        node = pending.pop()
        if node.name not in order:
            order[node.name] = None
            pending += parents(graph, node)
    return list(reversed(order))
