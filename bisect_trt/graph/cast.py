"""Casts a graph to a 16-bit type, raises one to fp32, and gives either fp32 inputs and outputs."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace

import onnx

from bisect_trt.graph.bodies import held_together
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import (
    BFLOAT16,
    FLOAT,
    FLOAT16,
    LOW_TYPES,
    Graph,
    Node,
    TensorType,
    all_nodes,
    unused_name,
)
from bisect_trt.graph.ops import (
    DEQUANTIZES,
    FP32_ONLY,
    MEASURES,
    MOVES,
    NO_BF16,
    QUANTIZERS,
    shape_operands,
    static_tensors,
)
from bisect_trt.graph.opset import raise_opset
from bisect_trt.graph.retype import SUFFIXES, TypeChange, cast_node, new_types, refuses_its_types, retype

# Every convolution, pool and trigonometric operator takes bf16 here, and older parsers read nothing later.
_HIGHEST_OPSET = 22
# Cast takes bf16 from here on.
BF16_OPSET = 13
IS_QUANTIZED = "it is quantized"
_RAISE = dict.fromkeys(LOW_TYPES, FLOAT)
_REFUSED = {FLOAT16: FP32_ONLY, BFLOAT16: NO_BF16}


def own_low_type(graph: Graph) -> int | None:
    """The 16-bit type that the graph computes in. Merely storing weights in one does not count."""
    counts = Counter(
        graph.dtype(name)
        for node in all_nodes(graph.nodes)
        if node.op != "Cast"
        for name in node.writes
        if graph.dtype(name) in LOW_TYPES and not (node.op in MOVES and node.inputs[0] in graph.constants)
    )
    return counts.most_common(1)[0][0] if counts else None


def with_opset_for(graph: Graph, low: int) -> Graph:
    """The graph at the lowest opset that lets as many operands as possible take `low`."""
    current = graph.opsets.get("", _HIGHEST_OPSET)
    nodes = (node for node in all_nodes(graph.nodes) if node.op not in _REFUSED[low])
    kinds = {(node.op, len(node.inputs)): node for node in nodes if _has_floats(graph, node)}

    def lowered(opset: int) -> int:
        changed = (new_types(graph, node, {FLOAT: low}, opset) for node in kinds.values())
        return sum((low in operands) + (low in results) for operands, results in changed)

    opsets = range(current, max(current, _HIGHEST_OPSET) + 1)
    return raise_opset(graph, max(opsets, key=lowered))


def pinned_to_fp32(graph: Graph, low: int | None = None) -> dict[str, str]:
    """The nodes that no engine would run in a 16-bit type, each with the reason.

    `low` is the type that the parser will find in the graph, if it is cast.
    """
    static = static_tensors(graph)
    measured = {name for node in graph.nodes if node.op in MEASURES for name in node.reads}
    shapes = [name for node in graph.nodes for name in shape_operands(node) if name in static]
    pinned = {
        node.name: "it computes a shape"
        for node in ancestors(graph, shapes, measured)
        if node.op not in MEASURES
    }
    for node in all_nodes(graph.nodes):
        sources = (graph.producer[name].op for name in node.reads if name in graph.producer)
        if node.op in QUANTIZERS or not DEQUANTIZES.isdisjoint(sources):
            pinned[node.name] = IS_QUANTIZED
        elif low in _REFUSED and node.op == "TensorScatter":
            pinned[node.name] = "its cache has to be an input of the engine, with no Cast between"
        elif low in _REFUSED and node.op in _REFUSED[low]:
            pinned[node.name] = f"TensorRT does not take {node.op} in {SUFFIXES[low]}"
    return pinned


def lower(graph: Graph, low: int, keep: Container[str], weak: bool = False) -> Graph:
    """Compute in `low`, except for the nodes in `keep`. Inputs stay fp32, and outputs keep their names.

    A weakly typed engine never sees this graph, so with `weak` the opset does not hold it back.
    """
    change, kept = {FLOAT: low}, held_together(graph, keep)
    opset = onnx.defs.onnx_opset_version() if weak else None
    return retype(graph, lambda node: {} if node.name in kept else change, {}, opset)


def raise_nodes(graph: Graph, names: Container[str]) -> Graph:
    """A node that has bodies is raised with them. One inside a body is raised alone."""
    raised = held_together(graph, names)
    return retype(graph, lambda node: _RAISE if node.name in raised else _NO_CHANGE, {})


def with_valid_types(graph: Graph) -> Graph:
    """torch's exporter puts no Casts around operators that have no bf16 form, such as TopK."""
    refusing = {
        outer.name
        for outer in graph.nodes
        if any(refuses_its_types(graph, node) for node in all_nodes([outer]))
    }
    return raise_nodes(graph, refusing) if refusing else graph


def widen(graph: Graph) -> Graph:
    """The same graph with every 16-bit tensor in fp32, inputs and outputs too."""
    return retype(graph, lambda _: _RAISE, _RAISE)


def left_in_fp32(source: Graph, typed: Graph, low: int, reasons: dict[str, str]) -> dict[str, str]:
    """Each node of `source` that computes in fp32 in `typed`, with its reason."""
    opset = source.opsets.get("")
    return {
        node.name: reasons.get(node.name, f"{node.op} does not take {SUFFIXES[low]} at opset {opset}")
        for node in all_nodes(typed.nodes)
        if node.name in source.at_any_depth
        and not node.bodies
        and _has_floats(typed, node)
        and not any(typed.dtype(name) == low for name in (*node.inputs, *node.outputs))
    }


def with_boundary_casts(graph: Graph, outputs: Iterable[str] | None = None) -> Graph:
    """Give inputs and outputs the types they were declared with. Other 16-bit ones become fp32."""
    types, inner = dict(graph.types), {}
    for name in dict.fromkeys((*graph.inputs, *(graph.outputs if outputs is None else outputs))):
        held = graph.dtype(name)
        declared = graph.declared[name].dtype if name in graph.declared else FLOAT
        if held != declared and held in SUFFIXES and declared in SUFFIXES:
            inner[name] = unused_name(f"{name}_{SUFFIXES[held]}", types)
            types[inner[name]], types[name] = types[name], TensorType(declared, types[name].shape)
    if not inner:
        return graph
    taken = set(graph.position)
    nodes = [cast_node(name, inner[name], graph.dtype(name), taken) for name in graph.inputs if name in inner]
    for node in graph.nodes:
        nodes.append(node.reading(inner).writing(inner))
        nodes += (
            cast_node(inner[name], name, types[name].dtype, taken) for name in node.writes if name in inner
        )
    return replace(graph, nodes=tuple(nodes), types=types)


_NO_CHANGE: TypeChange = {}


def _has_floats(graph: Graph, node: Node) -> bool:
    return any(graph.dtype(name) == FLOAT for name in (*node.inputs, *node.outputs))
