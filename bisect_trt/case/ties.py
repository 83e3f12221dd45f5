"""Nodes at which the slightest rounding can tip a choice, such as a comparison or an ArgMax."""

import numpy as np
from onnx import TensorProto

from bisect_trt.case.case import Case
from bisect_trt.compare import as_numbers, magnitudes
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.model import FLOAT_TYPES, Node
from bisect_trt.graph.ops import QUANTIZERS, is_step
from bisect_trt.tensors.dtypes import is_float

# They compare values with one another, or with 0, so whole numbers mean nothing to them.
_RANKING = frozenset({"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "NonZero", "Sign", "TopK"})
# Once neighbouring values are this far apart, rounding can reach the next whole number.
_COARSE = 0.5


def choices(case: Case) -> set[str]:
    """The integers and bools that a near tie can change."""
    graph = case.graph
    ties = (name for node in graph.nodes if is_tie(case, node) for name in node.writes)
    return {name for name in downstream(graph, ties) if graph.dtype(name) not in FLOAT_TYPES}


def is_tie(case: Case, node: Node) -> bool:
    """Whether the slightest rounding of its operands can move the node's result by a whole step."""
    if node.bodies or node.op in QUANTIZERS or case.static.issuperset(node.writes):
        return False
    return is_step(case.graph, node) and not loses_whole_numbers(case, node)


def loses_whole_numbers(case: Case, node: Node) -> bool:
    """Otherwise, a step that lands on the other side is a near tie, which any rounding can flip."""
    if node.op in _RANKING:
        return False
    operands = case.reference.fetch([name for name in node.reads if name in case.reference.types])
    operands |= {name: case.feeds[name] for name in node.reads if name in case.feeds}
    held, is_comparison = case.target.format, case.graph.dtype(node.writes[0]) == TensorProto.BOOL
    coarse = (
        as_numbers(array)
        for array in operands.values()
        if is_float(array.dtype) and held.spacing(magnitudes(array)[1]) >= _COARSE
    )
    # A comparison has a step only at its threshold, so it loses only what was a count or an id.
    return any(not is_comparison or np.array_equal(values, np.rint(values)) for values in coarse)
