"""Replaces the name of every node and tensor in a graph."""

from dataclasses import replace

from bisect_trt.graph.model import Body, Graph, Node, all_nodes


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
        return new.with_bodies(body)

    types = {new: kind for old, new in tensors.items() if (kind := graph.types.get(old))}
    top = body(Body(graph.nodes, graph.inputs, graph.outputs))
    constants = {tensors[name]: array for name, array in graph.constants.items()}
    originals = {tensors[name]: array for name, array in graph.originals.items() if name in tensors}
    declared = {tensors[name]: types[tensors[name]] for name in graph.declared if name in tensors}
    return Graph(top.nodes, top.inputs, top.outputs, constants, types, graph.opsets, originals, declared)
