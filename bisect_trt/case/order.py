"""Matches up rows that an engine returned in another order."""

import math
from collections.abc import Callable, Container

import numpy as np

from bisect_trt.graph.cut import downstream
from bisect_trt.graph.model import Graph, Node
from bisect_trt.tensors.spec import Array, Tensors

# Matching compares every row with every other.
_MOST_ROWS = 20_000


def lists_rows(node: Node) -> bool:
    return node.op in ("NonMaxSuppression", "NonZero", "TopK")


def has_any_order(node: Node) -> bool:
    return lists_rows(node) and not (node.op == "TopK" and node.attribute("sorted", 1))


def reordered(
    graph: Graph,
    actual: Tensors,
    expected: Tensors,
    may_reorder: Callable[[Node], bool],
    stop: Container[str] = (),
) -> Tensors:
    """`actual`, with the rows that come from each such node put in the order of `expected`.

    All tensors that come from one node get the same order, so that rows which were torn apart stay wrong.
    Nothing follows from the tensors in `stop`.
    """
    actual = dict(actual)
    for node in filter(may_reorder, graph.nodes):
        shape = np.array(graph.type_of(node.writes[0]).shape or (0,), float)
        axis = node.attribute("axis", -1) % len(shape) if node.op == "TopK" else int(node.op == "NonZero")
        if np.isnan(shape).any() or not 1 < shape[axis] <= _MOST_ROWS:
            continue
        count, lists = int(shape[axis]), int(shape[:axis].prod()) if node.op == "TopK" else 1
        axes = {
            name: found
            for name in downstream(graph, node.writes, stop) & expected.keys() & actual.keys()
            if actual[name].shape == expected[name].shape
            and (found := _row_axis(expected[name].shape, count, lists)) is not None
        }
        if any(not np.array_equal(actual[name], expected[name]) for name in axes):
            actual |= _matched(actual, expected, dict(sorted(axes.items())), lists)
    return actual


def _row_axis(shape: tuple[int, ...], count: int, lists: int) -> int | None:
    fitting = (at for at, length in enumerate(shape) if length == count)
    return next((at for at in fitting if lists == 1 or math.prod(shape[:at]) == lists), None)


@np.errstate(all="ignore")
def _matched(actual: Tensors, expected: Tensors, axes: dict[str, int], lists: int) -> Tensors:
    def rows(array: Array, axis: int) -> Array:
        """As [list, row, column]."""
        return (np.moveaxis(array, axis, 0) if lists == 1 else array).reshape(lists, array.shape[axis], -1)

    def table(tensors: Tensors) -> Array:
        columns = [rows(tensors[name], axis).astype(np.float32) for name, axis in axes.items()]
        return np.asarray(np.nan_to_num(np.concatenate(columns, axis=2), posinf=0, neginf=0))

    got, wanted = table(actual), table(expected)
    spread = np.maximum(wanted.std(axis=1, keepdims=True), np.abs(wanted).max(axis=1, keepdims=True) / 100)
    spread[spread == 0] = 1
    order = np.stack([_nearest(*pair) for pair in zip(got / spread, wanted / spread, strict=True)])
    return {
        name: actual[name].take(order[0], axis)
        if lists == 1
        else np.take_along_axis(rows(actual[name], axis), order[..., None], 1).reshape(actual[name].shape)
        for name, axis in axes.items()
    }


def _nearest(got: Array, wanted: Array) -> Array:
    """For each wanted row, one of those that came. None is used twice."""
    taken, order = np.zeros(len(got), np.float32), np.empty(len(got), int)
    for at, row in enumerate(wanted):
        order[at] = np.argmin(np.square(got - row).sum(axis=1) + taken)
        taken[order[at]] = np.inf
    return order
