"""Replaces every name in a graph."""

from dataclasses import replace

import onnx

from bisect_trt.graph.model import Body, Graph, Node, TensorType, all_nodes


def anonymous_names(graph: Graph) -> tuple[dict[str, str], dict[str, str]]:
    """New names for the nodes, and for the tensors."""
    nodes = list(all_nodes(graph.nodes))
    body_inputs = (name for node in nodes for body in node.bodies.values() for name in body.inputs)
    groups = {
        "input": graph.inputs,
        "constant": graph.constants,
        "tensor": [*body_inputs, *(name for node in nodes for name in node.writes)],
    }
    tensors = {name: f"{kind}_{index}" for kind, names in groups.items() for index, name in enumerate(names)}
    return {node.name: f"{node.op}_{index}" for index, node in enumerate(nodes)}, tensors


def renamed(graph: Graph, nodes: dict[str, str], tensors: dict[str, str]) -> Graph:
    def names(old: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name and tensors[name] for name in old)

    def body(old: Body) -> Body:
        return Body(tuple(map(node, old.nodes)), names(old.inputs), names(old.outputs))

    def node(old: Node) -> Node:
        new = replace(old, name=nodes[old.name], inputs=names(old.inputs), outputs=names(old.outputs))
        if old.op == "Optional" and "type" in old.attributes:
            new = new.with_attributes(type=_without_dim_params(old.attribute("type")))
        return new.with_bodies(body)

    types = {new: _without_axis_names(kind) for old, new in tensors.items() if (kind := graph.types.get(old))}
    top = body(Body(graph.nodes, graph.inputs, graph.outputs))
    constants = {tensors[name]: array for name, array in graph.constants.items()}
    originals = {tensors[name]: array for name, array in graph.originals.items() if name in tensors}
    declared = {tensors[name]: types[tensors[name]] for name in graph.declared if name in tensors}
    return Graph(top.nodes, top.inputs, top.outputs, constants, types, graph.opsets, originals, declared)


def _without_axis_names(kind: TensorType) -> TensorType:
    shape = kind.shape and tuple(None if isinstance(axis, str) else axis for axis in kind.shape)
    return TensorType(kind.dtype, shape, kind.container and _without_dim_params(kind.container))


def _without_dim_params(kind: onnx.TypeProto) -> onnx.TypeProto:
    inner = copy = onnx.TypeProto()
    copy.CopyFrom(kind)
    while (holder := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, holder).elem_type
    for axis in inner.tensor_type.shape.dim:
        axis.ClearField("dim_param")
    return copy
