"""Choices, such as a comparison or an ArgMax, which the slightest rounding can tip where it is a near tie."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from bisect_trt.case.case import Case
from bisect_trt.case.order import lists_rows
from bisect_trt.compare import as_numbers, magnitudes
from bisect_trt.graph.model import Node
from bisect_trt.graph.ops import QUANTIZES, is_plugin, is_step
from bisect_trt.graph.quantizers import quantizer_names
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array

# They compare values with one another, or with 0, so whole numbers mean nothing to them.
_RANKING = frozenset({"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "NonZero", "Sign", "TopK"})
# Their result is an amount, in which the next step is a near miss and not another answer.
_AMOUNTS = frozenset(
    {"Cast", "CastLike", "Ceil", "Floor", "Mod", "QuantizeLinear", "Round", "Shrink", "ThresholdedRelu"}
)
# Once neighbouring values are this far apart, rounding can reach the next whole number.
_COARSE = 0.5
# In bf16 a healthy classifier changes up to half this share of its answers.
LARGE_SHARE = 0.1
# Fewer flips than this can be any share by chance.
FEWEST_FLIPS = 4


@dataclass(frozen=True)
class Flips:
    changed: int
    of: int

    @property
    def share(self) -> float:
        return self.changed / max(self.of, 1)


def is_tie(case: Case, node: Node) -> bool:
    """Whether the slightest rounding of its operands can move the node's result by a whole step."""
    graph = case.graph
    if node.bodies or case.static.issuperset(node.writes) or node.op == "DynamicQuantizeLinear":
        return False
    # What a quantizer loses is held to the bound, and is not set aside as a choice.
    if node.op in QUANTIZES and node.name in quantizer_names(graph):
        return False
    if is_plugin(node):
        return is_step(graph, node)
    if lists_rows(node):
        return True
    # onnxruntime cannot be fed the types that numpy lacks.
    can_be_fed = all(graph.dtype(name) and graph.types[name].numpy.isbuiltin == 1 for name in node.writes)
    return (
        is_step(graph, node) and (can_be_fed or node.op in _RANKING) and not loses_whole_numbers(case, node)
    )


def is_amount(node: Node, result: Array) -> bool:
    return node.op in _AMOUNTS and result.dtype.kind != "b"


def loses_whole_numbers(case: Case, node: Node) -> bool:
    """Otherwise, a step that lands on the other side is a near tie, which any rounding can flip."""
    if node.op in _RANKING or node.op == "QuantizeLinear":
        return False
    operands = case.values(
        [name for name in node.reads if name in case.reference.types or name in case.feeds]
    )
    held, is_comparison = case.target.format, case.graph.dtype(node.writes[0]) == TensorProto.BOOL
    coarse = (
        as_numbers(array)
        for array in operands.values()
        if is_float(array.dtype) and held.spacing(magnitudes(array)[1]) >= _COARSE
    )
    # A comparison has a step only at its threshold, so it loses only what was a count or an id.
    return any(not is_comparison or np.array_equal(values, np.rint(values)) for values in coarse)


def flips(node: Node, actual: Array, expected: Array) -> Flips:
    """How many of the node's choices changed. The same rows in another order count as none."""
    if node.op in ("NonMaxSuppression", "NonZero") and actual.ndim == 2:
        got, wanted = (
            {*map(tuple, (a.T if node.op == "NonZero" else a).tolist())} for a in (actual, expected)
        )
        return Flips(max(len(got - wanted), len(wanted - got)), max(len(got), len(wanted)))
    if actual.shape != expected.shape:
        return Flips(expected.size, expected.size)
    if node.op == "TopK":
        return Flips(missing(actual, expected, node.attribute("axis", -1)), expected.size)
    changed = np.count_nonzero(actual != expected)
    # Of a mask, what is picked counts: a few pixels among millions may be all that there is to find.
    picked = np.count_nonzero(actual.astype(bool) | expected) if expected.dtype.kind == "b" else expected.size
    return Flips(int(changed), int(picked))


def missing(actual: Array, expected: Array, axis: int = -1) -> int:
    """How many entries of `expected` are nowhere in their list along the axis."""
    both = np.sort(np.concatenate([actual, expected], axis), axis)
    repeats = np.diff(np.sort(actual, axis), axis=axis) == 0
    return int(expected.size - np.count_nonzero(np.diff(both, axis=axis) == 0) + np.count_nonzero(repeats))
