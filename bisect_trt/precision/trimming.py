"""Takes out of a set of fp32 nodes those that the outputs can do without."""

from collections.abc import Callable, Collection, Iterable, Sequence

from bisect_trt.ddmin import drop_all_spare, sweep
from bisect_trt.graph.model import Graph
from bisect_trt.grouping import grouped
from bisect_trt.parallel import first
from bisect_trt.precision.neighbourhoods import adjacent, connected
from bisect_trt.progress import Tracker
from bisect_trt.tensors.spec import Array

# So many runs are tried in one round, each at the cost of a run of the model.
_RUNS = 32
Group = tuple[str, ...]


class Trimmer:
    """The damage has to stay within `limits`. Nodes whose loss takes it past `plain` are not tried again."""

    def __init__(
        self,
        graph: Graph,
        nodes: Iterable[str],
        damage_keeping: Callable[[Iterable[str]], Array],
        limits: Array,
        plain: Array,
        progress: Tracker,
        jobs: int,
    ) -> None:
        self._graph, self._damage_keeping = graph, damage_keeping
        self._progress, self._jobs = progress, jobs
        self._kept, self.limits, self._plain = set(nodes), limits, plain
        # By the nodes that could not go: those kept beside them. Once one of these goes, so may they.
        self._plainly_needed: dict[frozenset[str], set[str]] = {}

    @property
    def nodes(self) -> Group:
        return self._graph.in_order(self._kept)

    def one_by_one(self, nodes: Iterable[str]) -> None:
        """Until none of these can go. The first are taken for the likeliest to."""
        self._drop(drop_all_spare, [(name,) for name in nodes if name in self._kept])

    def in_runs(self, down_to: float) -> None:
        """Runs of nodes that lie together, and shorter ones for as long as that pays."""
        before = 2 * len(self._kept)
        while down_to < len(nodes := self.nodes) <= before / 2:
            before, length = len(nodes), -(-len(nodes) // _RUNS)
            self._drop(sweep, [nodes[start : start + length] for start in range(0, before, length)])

    def by_pattern(self) -> None:
        """Layers repeat, so all clusters of one pattern are tried together, and only the first in detail."""
        graph = self._graph
        patterns = grouped(connected(graph, self.nodes), lambda names: tuple(graph.node(n).op for n in names))
        self._drop(sweep, [sum(clusters, ()) for clusters in patterns.values()])
        for clusters in patterns.values():
            for cluster in clusters:
                self.one_by_one(cluster)
                if not self._kept.isdisjoint(cluster):
                    break

    def _drop(self, search: Callable[..., object], groups: Sequence[Group]) -> None:
        others = self._kept.difference(*groups)

        def accept_first(candidates: Iterable[list[Group]]) -> list[Group] | None:
            before = self._kept
            found = first(lambda rest: self._is_enough(others.union(*rest), before), candidates, self._jobs)
            if found:
                self._kept = others.union(*found[0])
                self._progress.nodes_left(len(self._kept))
            return found[0] if found else None

        search(groups, accept_first)

    def _is_enough(self, rest: Collection[str], before: set[str]) -> bool:
        graph, dropped = self._graph, frozenset(before.difference(rest))
        beside = before & {other.name for name in dropped for other in adjacent(graph, graph.node(name))}
        if self._plainly_needed.get(dropped) == beside:
            return False
        damage = self._damage_keeping(rest)
        if (damage > self._plain).any():
            self._plainly_needed[dropped] = beside
        return bool((damage <= self.limits).all())
