"""Which inputs can take other values without sending a right engine out of bounds, or into an endless loop.

Other values are the same ones moved on by one place, and doubled if they are floats.
"""

from collections.abc import Container, Iterable

import onnx

from bisect_trt.graph.model import FLOAT_TYPES, Graph, Node
from bisect_trt.graph.ops import MEASURES, RESHAPES, VARIADIC, shape_operands

# These only compute with integers. To any other operator, one past its first operand may be a place.
_ARITHMETIC = VARIADIC | frozenset(
    "Add Clip Equal Greater GreaterOrEqual Less LessOrEqual MatMul Mul Sub Where".split()  # noqa: SIM905
)
# These read along one axis, so the same indices are as good in any order.
_ALONG_ONE_AXIS = ("Gather", "GatherElements")
# These give places in their operand, whatever it holds.
_FINDING = frozenset({"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"})


def inputs_to_vary(graph: Graph) -> tuple[str, ...]:
    read_at: list[str] = []
    deciding: list[str] = []
    for node in graph.nodes:
        deciding += node.reads if node.bodies or not _is_standard(node) else shape_operands(node)
        places = [] if node.op in _ARITHMETIC else [name for name in node.inputs[1:] if _counts(graph, name)]
        if node.op in _ALONG_ONE_AXIS:
            places = [name for name in places if not _is_fed_as_it_is(graph, name)]
        (read_at if node.op.startswith("Gather") else deciding).extend(places)
    fixed = _sources(graph, deciding, MEASURES) | _sources(graph, read_at, MEASURES | _FINDING)
    return tuple(name for name in graph.inputs if name not in fixed)


def _is_standard(node: Node) -> bool:
    return not node.domain and onnx.defs.has(node.op)


def _counts(graph: Graph, name: str) -> bool:
    return bool(name) and graph.dtype(name) not in (*FLOAT_TYPES, onnx.TensorProto.BOOL)


def _is_fed_as_it_is(graph: Graph, name: str) -> bool:
    while (node := graph.producer.get(name)) and node.op in RESHAPES:
        name = node.inputs[0]
    return name in graph.inputs and _counts(graph, name)


def _sources(graph: Graph, tensors: Iterable[str], stop: Container[str]) -> set[str]:
    """`tensors` and all that they are computed from, but not through the operators in `stop`."""
    reached = set(tensors)
    pending = list(reached)
    while pending:
        if (node := graph.producer.get(pending.pop())) and node.op not in stop:
            pending += (name for name in node.reads if name not in reached)
            reached.update(node.reads)
    return reached
