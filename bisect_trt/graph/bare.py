"""A graph rebuilt from only what gives it its meaning. The rest of a model's fields can hold any text."""

from contextlib import suppress
from dataclasses import replace

import onnx
from onnx import helper

from bisect_trt.graph.model import Graph, Node, TensorType, all_nodes


def bare(graph: Graph) -> Graph:
    """It keeps the names of nodes and tensors, and the values of constants and defined attributes."""

    def bare_node(node: Node) -> Node:
        keys = defined_attributes(graph, node)
        attributes = {key: _bare_attribute(old) for key, old in node.attributes.items() if key in keys}
        bodies = {key: body for key, body in node.bodies.items() if key in keys}
        node = replace(node, attributes=attributes, bodies=bodies)
        return node.with_bodies(lambda body: replace(body, nodes=tuple(map(bare_node, body.nodes))))

    nodes = tuple(map(bare_node, graph.nodes))
    named = (axis for name in graph.inputs for axis in graph.types[name].shape or () if isinstance(axis, str))
    # Only which axes are the same one matters.
    axes = {axis: f"axis_{number}" for number, axis in enumerate(dict.fromkeys(named))}
    # Inlined functions leave their domains behind, and those are named after their authors.
    domains = {"", *(node.domain for node in all_nodes(nodes))}
    return replace(
        graph,
        nodes=nodes,
        types={name: _bare_type(kind, axes) for name, kind in graph.types.items()},
        opsets={domain: version for domain, version in graph.opsets.items() if domain in domains},
    )


def schema_of(graph: Graph, node: Node) -> onnx.defs.OpSchema | None:
    with suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(node.op, graph.opsets.get(node.domain, 1), node.domain)
    return None


def defined_attributes(graph: Graph, node: Node) -> set[str]:
    """Of an operator that onnx does not define, onnxruntime has refused any other name without "__"."""
    keys, schema = {*node.attributes, *node.bodies}, schema_of(graph, node)
    return keys & schema.attributes.keys() if schema else {key for key in keys if not key.startswith("__")}


def _bare_attribute(attribute: onnx.AttributeProto) -> onnx.AttributeProto:
    value = helper.get_attribute_value(attribute)
    value = _bare_container(value) if isinstance(value, onnx.TypeProto) else value
    return helper.make_attribute(attribute.name, value, attr_type=attribute.type)


def _bare_type(kind: TensorType, axes: dict[str, str]) -> TensorType:
    shape = kind.shape and tuple(axes.get(axis) if isinstance(axis, str) else axis for axis in kind.shape)
    return TensorType(kind.dtype, shape, kind.container and _bare_container(kind.container))


def _bare_container(kind: onnx.TypeProto) -> onnx.TypeProto:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return helper.make_sequence_type_proto(_bare_container(kind.sequence_type.elem_type))
        case "optional_type":
            return helper.make_optional_type_proto(_bare_container(kind.optional_type.elem_type))
        case "map_type":
            values = _bare_container(kind.map_type.value_type)
            return helper.make_map_type_proto(kind.map_type.key_type, values)
        case "tensor_type":
            tensor = kind.tensor_type
            shape = [axis.dim_value if axis.HasField("dim_value") else None for axis in tensor.shape.dim]
            return helper.make_tensor_type_proto(
                tensor.elem_type, shape if tensor.HasField("shape") else None
            )
    return onnx.TypeProto()
