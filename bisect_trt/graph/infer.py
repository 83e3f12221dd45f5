"""Works out the type of every tensor."""

from dataclasses import replace

import onnx

from bisect_trt.graph.convert import all_graphs, tensor_type
from bisect_trt.graph.export import to_skeleton, value_info
from bisect_trt.graph.model import Graph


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
