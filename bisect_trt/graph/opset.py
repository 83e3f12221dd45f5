"""Moves a graph to a newer opset, with the same meaning and names, in forms that every parser reads."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import onnx.version_converter

from bisect_trt.errors import InputError
from bisect_trt.graph.convert import all_graphs, to_graph
from bisect_trt.graph.cut import mark
from bisect_trt.graph.export import to_skeleton
from bisect_trt.graph.infer import infer_types
from bisect_trt.graph.model import Body, Graph, Node, all_nodes, unused_name
from bisect_trt.graph.weights import WeightReader

# Scan has a batch axis before this. onnx converts it by dropping that from the model's inputs.
_UNBATCHED_SCAN_OPSET = 9
# Resize samples at the centres of pixels from here on.
_HALF_PIXEL_OPSET = 11
# These work on all axes from the given one before this opset, and on that one alone from here on.
_ROW_OPS = ("Hardmax", "LogSoftmax", "Softmax")
_ONE_AXIS_OPSET = 13
# GridSample's modes have new names from here on. Parsers before TensorRT 11.2 take those for "nearest".
_NEW_MODES_OPSET = 20
# GroupNormalization has a scale and bias for each group before this, and for each channel from here on.
_PER_CHANNEL_OPSET = 21


def needs_shapes(graph: Graph) -> bool:
    """Whether raising the opset depends on a shape that only running the graph gives."""
    shapes = (graph.type_of(node.inputs[0]).shape for node in graph.nodes if node.op in _ROW_OPS)
    return graph.opsets[""] < _ONE_AXIS_OPSET and any(shape is None or None in shape for shape in shapes)


def raise_opset(graph: Graph, version: int) -> Graph:
    """The graph at `version` or later. Where onnx cannot convert it, it stays as it is."""
    if graph.opsets.get("", version) >= version:
        return graph
    if graph.opsets[""] < _UNBATCHED_SCAN_OPSET and any(node.op == "Scan" for node in all_nodes(graph.nodes)):
        raise InputError("TensorRT does not read the Scan of opset 8. Export the model at a later opset.")
    if graph.opsets[""] < _NEW_MODES_OPSET <= version:
        # No name for that mode is both valid and safe.
        if any(_sampling_mode(node) == b"bicubic" for node in all_nodes(graph.nodes)):
            return raise_opset(graph, _NEW_MODES_OPSET - 1)
        graph = replace(graph, nodes=_each(graph.nodes, _bilinear_by_default))
    if graph.opsets[""] < _PER_CHANNEL_OPSET <= version:
        graph = infer_types(replace(graph, nodes=_each(graph.nodes, partial(_on_groups, graph))))
    if graph.opsets[""] < _ONE_AXIS_OPSET <= version:
        graph = replace(graph, nodes=_each(graph.nodes, partial(_on_one_axis, graph)))
    # The converter replaces a retired operator, and keeps the name of its result only if that is an output.
    retired = (node for node in graph.nodes if node.op in ("Scatter", "Upsample"))
    skeleton, weights = to_skeleton(mark(graph, [name for node in retired for name in node.writes]))
    try:
        converted = onnx.version_converter.convert_version(skeleton, version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return graph
    _name_added_nodes(converted.graph, graph)
    raised = to_graph(converted, WeightReader(None), {name: graph.constants[name] for name in weights})
    types, opsets = {**graph.types, **raised.types}, raised.opsets
    nodes = (
        _each(raised.nodes, _asymmetric) if graph.opsets[""] < _HALF_PIXEL_OPSET <= version else raised.nodes
    )
    return infer_types(replace(graph, nodes=nodes, constants=raised.constants, types=types, opsets=opsets))


def _each(nodes: Iterable[Node], change: Callable[[Node], list[Node]]) -> tuple[Node, ...]:
    def in_body(body: Body) -> Body:
        return replace(body, nodes=_each(body.nodes, change))

    return tuple(new for node in nodes for new in change(node.with_bodies(in_body)))


def _asymmetric(node: Node) -> list[Node]:
    """Before onnx 1.24, its converter lets an old Resize take the new default, which shifts the image."""
    if node.op != "Resize" or "coordinate_transformation_mode" in node.attributes:
        return [node]
    return [node.with_attributes(coordinate_transformation_mode="asymmetric", nearest_mode="floor")]


def _on_one_axis(graph: Graph, node: Node) -> list[Node]:
    if node.op not in _ROW_OPS:
        return [node]
    # Told so, the converter adds no Flatten, which would keep an engine from fusing attention as it does.
    if node.attribute("axis", 1) in (-1, len(graph.type_of(node.inputs[0]).shape or ()) - 1):
        return [node.with_attributes(axis=-1)]
    if node.op != "Hardmax":
        return [node]
    # On a matrix, the old Hardmax and the new agree. Before onnx 1.24, its converter leaves this out.
    flat, picked, shape = (
        unused_name(f"{node.writes[0]}_{part}", graph.types) for part in ("2d", "hot", "shape")
    )
    flatten = Node(f"{node.name}/Flatten", "Flatten", node.inputs, (flat,))
    return [
        flatten.with_attributes(axis=node.attribute("axis", 1)),
        replace(node, inputs=(flat,), outputs=(picked,)).with_attributes(axis=1),
        Node(f"{node.name}/Shape", "Shape", node.inputs, (shape,)),
        Node(f"{node.name}/Reshape", "Reshape", (picked, shape), node.outputs),
    ]


def _sampling_mode(node: Node) -> bytes | None:
    return node.attribute("mode", b"bilinear") if node.op == "GridSample" else None


def _bilinear_by_default(node: Node) -> list[Node]:
    if _sampling_mode(node) != b"bilinear":
        return [node]
    return [replace(node, attributes={key: value for key, value in node.attributes.items() if key != "mode"})]


def _on_groups(graph: Graph, node: Node) -> list[Node]:
    """As torch exports it. onnx cannot convert it, and parsers before TensorRT 10.9 misread its new form."""
    if node.op != "GroupNormalization":
        return [node]
    sizes, groups, normal, shape = (
        unused_name(f"{node.writes[0]}_{part}", graph.types) for part in ("sizes", "3d", "normal", "shape")
    )
    by_group = onnx.numpy_helper.from_array(np.array([0, node.attribute("num_groups", 1), -1], np.int64))
    norm = Node(node.name, "InstanceNormalization", (groups, *node.inputs[1:]), (normal,))
    return [
        Node(f"{node.name}/Constant", "Constant", (), (sizes,)).with_attributes(value=by_group),
        Node(f"{node.name}/Group", "Reshape", (node.inputs[0], sizes), (groups,)),
        norm.with_attributes(epsilon=node.attribute("epsilon", 1e-5)),
        Node(f"{node.name}/Shape", "Shape", node.inputs[:1], (shape,)),
        Node(f"{node.name}/Reshape", "Reshape", (normal, shape), node.outputs),
    ]


def _name_added_nodes(converted: onnx.GraphProto, source: Graph) -> None:
    """Name each node that the converter added after the node of `source` whose work it does."""
    owners = {name: node.name for node in all_nodes(source.nodes) for name in node.writes}
    for body in all_graphs(converted):
        kept = {node.name for node in body.node}
        for node in reversed(body.node):
            owner = node.name or owners.get(node.output[0], node.op_type)
            node.name = node.name or (f"{owner}/{node.op_type}" if owner in kept else owner)
            kept.add(node.name)
            for name in node.input:
                owners.setdefault(name, owner)
