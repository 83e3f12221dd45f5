"""Works out the type of every tensor, and moves a graph to a newer opset."""

from collections.abc import Iterator
from dataclasses import replace

import onnx
import onnx.version_converter

from bisect_trt.graph.convert import tensor_type, to_graph
from bisect_trt.graph.export import to_skeleton, value_info
from bisect_trt.graph.model import Graph
from bisect_trt.graph.weights import WeightReader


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
    for info in _value_infos(inferred.graph):
        kind = tensor_type(info.type)
        if kind.dtype or kind.container:
            shape = kind.shape and tuple(axis if isinstance(axis, int) else None for axis in kind.shape)
            types[info.name] = replace(kind, shape=shape)
    return replace(graph, types=types)


def raise_opset(graph: Graph, version: int) -> Graph:
    """The graph at `version` or later. Where onnx cannot convert it, it stays as it is."""
    if graph.opsets.get("", version) >= version:
        return graph
    skeleton, weights = to_skeleton(graph)
    try:
        converted = onnx.version_converter.convert_version(skeleton, version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return graph
    raised = to_graph(converted, WeightReader(None), {name: graph.constants[name] for name in weights})
    types = {**graph.types, **raised.types}
    return infer_types(replace(raised, types=types, originals=graph.originals, declared=graph.declared))


def _value_infos(proto: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*proto.input, *proto.value_info, *proto.output)
    for node in proto.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _value_infos(attribute.g)
