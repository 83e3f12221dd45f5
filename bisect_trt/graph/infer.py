"""Works out the type of every tensor, and moves a graph to a newer opset."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.version_converter

from bisect_trt.graph.convert import all_graphs, tensor_type, to_graph
from bisect_trt.graph.cut import mark
from bisect_trt.graph.export import to_skeleton, value_info
from bisect_trt.graph.model import Graph, TensorType, all_nodes, unused_name
from bisect_trt.graph.weights import WeightReader

# GroupNormalization has a scale and bias for each group before this, and for each channel from here on.
_PER_CHANNEL_OPSET = 21


def infer_types(graph: Graph) -> Graph:
    # Recorded shapes are often those of the export's sample, so only the element types are trusted.
    types = dict(graph.types)
    for name in graph.producer.keys() & types.keys():
        types[name] = replace(types[name], shape=None)
    skeleton, _ = to_skeleton(replace(graph, types=types))
    custom = (name for node in graph.nodes if node.domain for name in node.writes if name in types)
    skeleton.graph.value_info.extend(value_info(name, types[name]) for name in custom)
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        # The reference run comes next. It names the node at fault, or else supplies the types.
        return replace(graph, types=types)
    bodies = all_graphs(inferred.graph)
    for info in (info for body in bodies for info in (*body.input, *body.value_info, *body.output)):
        kind = tensor_type(info.type)
        if kind.dtype or kind.container:
            shape = kind.shape and tuple(axis if isinstance(axis, int) else None for axis in kind.shape)
            types[info.name] = replace(kind, shape=shape)
    return replace(graph, types=types)


def raise_opset(graph: Graph, version: int) -> Graph:
    """The graph at `version` or later. Where onnx cannot convert it, it stays as it is."""
    if graph.opsets.get("", version) >= version:
        return graph
    if graph.opsets[""] < _PER_CHANNEL_OPSET <= version:
        if not (spread := _with_scales_per_channel(graph)):
            return raise_opset(graph, _PER_CHANNEL_OPSET - 1)
        graph = spread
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
    return infer_types(
        replace(graph, nodes=raised.nodes, constants=raised.constants, types=types, opsets=opsets)
    )


def _with_scales_per_channel(graph: Graph) -> Graph | None:
    """The step that onnx's converter leaves out. None where a scale or the number of channels is unknown."""
    nodes, constants, types = list(graph.nodes), dict(graph.constants), dict(graph.types)
    for node in all_nodes(graph.nodes):
        if node.op == "GroupNormalization":
            shape, scales = graph.type_of(node.inputs[0]).shape or (), node.inputs[1:]
            channels = shape[1] if len(shape) > 1 and node.name in graph.position else None
            if not isinstance(channels, int) or not constants.keys() >= set(scales):
                return None
            spread = {name: unused_name(f"{name}_per_channel", types) for name in scales}
            for name, copy in spread.items():
                constants[copy] = np.repeat(constants[name], channels // max(constants[name].size, 1))
                types[copy] = TensorType(graph.dtype(name), constants[copy].shape)
            nodes[graph.position[node.name]] = node.reading(spread)
    return replace(graph, nodes=tuple(nodes), constants=constants, types=types)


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
