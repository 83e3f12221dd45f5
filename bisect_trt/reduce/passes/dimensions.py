"""Shrinks axes, together with the weights, shapes and attributes that depend on them."""

from collections.abc import Mapping

from bisect_trt.case.case import Case
from bisect_trt.graph.model import Graph
from bisect_trt.reduce.passes.axes import Axis, same_axes
from bisect_trt.reduce.passes.fitting import SHORTEST
from bisect_trt.reduce.passes.refit import refit
from bisect_trt.reduce.passes.variant import variant
from bisect_trt.reduce.search import Search

# Below this, a reader takes in all the values at a glance anyway.
_SMALL_ENOUGH = 16
# Kernels change at powers of two. 12 is for an axis that is split in three, and then into heads.
_CAPS = sorted((12, *(SHORTEST << shift for shift in range(30))))

Caps = Mapping[Axis, int]


def shrink_dimensions(search: Search) -> None:
    case = search.best
    lengths = _lengths(case.graph)

    def adopt(choices: list[Caps]) -> Caps | None:
        best = search.best
        if max(_sizes(best.graph), default=0) <= _SMALL_ENOUGH:
            return None
        return search.adopt_first("dimensions", choices, lambda caps: _capped(case, caps, best))

    # Most faults need no long axis, or just one, and then this round is all it takes.
    choices: list[Caps] = [dict.fromkeys(lengths, cap) for cap in _under(max(lengths.values(), default=0))]
    choices[2:2] = ({axis: SHORTEST for axis in lengths if axis != spared} for spared in lengths)
    caps, axes = adopt(choices) or {}, list(lengths)
    while axes:
        tries = [
            (axis, cap) for axis in axes for cap in _under(min(lengths[axis], caps.get(axis, lengths[axis])))
        ]
        choices = [{**caps, axis: cap} for axis, cap in tries]
        if not (found := adopt(choices)):
            return
        caps, axes = found, axes[axes.index(tries[choices.index(found)][0]) + 1 :]


def _lengths(graph: Graph) -> dict[Axis, int]:
    """The axes that could be shorter, the longest first."""
    lengths = {(name, at): (graph.types[name].shape or ())[at] for name, at in same_axes(graph).values()}
    long = [(axis, n) for axis, n in lengths.items() if isinstance(n, int) and n > SHORTEST]
    return dict(sorted(long, key=lambda pair: -pair[1]))


def _under(length: int) -> list[int]:
    return [cap for cap in _CAPS if cap < length]


def _sizes(graph: Graph) -> list[int]:
    return [graph.type_of(name).size for name in (*graph.inputs, *graph.constants, *graph.producer)]


def _capped(case: Case, caps: Caps, best: Case) -> Case | None:
    refitted = refit(case, case.graph.nodes, caps, {})
    if not refitted or _data_size(refitted[0]) >= (to_beat := _data_size(best.graph)):
        return None
    candidate = variant(case, *refitted)
    # Only the reference knows every shape.
    if not candidate or _data_size(candidate.graph) >= to_beat:
        return None
    return candidate if _broadcast_axes(candidate.graph) <= _broadcast_axes(case.graph) else None


def _data_size(graph: Graph) -> int:
    return sum(graph.type_of(name).size for name in {name for name, _ in same_axes(graph)})


def _broadcast_axes(graph: Graph) -> set[Axis]:
    return {
        (name, at)
        for name in graph.producer
        for at, n in enumerate(graph.type_of(name).shape or ())
        if n == 1
    }
