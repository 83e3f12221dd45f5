"""Takes out of a set of fp32 nodes those that the outputs can do without."""

from collections.abc import Callable, Collection, Iterable, Sequence

from bisect_trt.ddmin import drop_all_spare
from bisect_trt.graph.cut import adjacent
from bisect_trt.graph.model import Graph
from bisect_trt.parallel import first
from bisect_trt.progress import Tracker
from bisect_trt.tensors.spec import Array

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
        self._kept, self._limits, self._plain = set(nodes), limits, plain
        # By the nodes that could not go: those kept beside them. Once one of these goes, so may they.
        self._plainly_needed: dict[frozenset[str], set[str]] = {}

    @property
    def nodes(self) -> Group:
        return self._graph.in_order(self._kept)

    def drop_spare(self, groups: Sequence[Group]) -> None:
        """Until none of these can go. The first are taken for the likeliest to."""
        others = self._kept.difference(*groups)

        def accept_first(candidates: Iterable[list[Group]]) -> list[Group] | None:
            before = self._kept
            found = first(lambda rest: self._is_enough(others.union(*rest), before), candidates, self._jobs)
            if found:
                self._kept = others.union(*found[0])
                self._progress.nodes_left(len(self._kept))
            return found[0] if found else None

        drop_all_spare(groups, accept_first)

    def _is_enough(self, rest: Collection[str], before: set[str]) -> bool:
        graph, dropped = self._graph, frozenset(before.difference(rest))
        beside = before & {other.name for name in dropped for other in adjacent(graph, graph.node(name))}
        if self._plainly_needed.get(dropped) == beside:
            return False
        damage = self._damage_keeping(rest)
        if (damage > self._plain).any():
            self._plainly_needed[dropped] = beside
        return bool((damage <= self._limits).all())
