"""Works out the type of every tensor."""

from dataclasses import replace

import onnx

from bisect_trt.graph.convert import all_graphs, tensor_type
from bisect_trt.graph.export import to_skeleton, value_info
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.ops import DEQUANTIZES, QUANTIZES
from bisect_trt.graph.quantizers import result_types


def infer_types(graph: Graph) -> Graph:
    # Recorded shapes are often those of the export's sample, so only the element types are trusted.
    types = dict(graph.types)
    for name in graph.producer.keys() & types.keys():
        types[name] = replace(types[name], shape=None)
    nodes = _with_stand_ins(graph, graph.nodes)
    skeleton, _ = to_skeleton(replace(graph, nodes=nodes, types=types))
    # Plugins often have no domain.
    unknown = (node for node in nodes if node.domain or not onnx.defs.has(node.op))
    custom = (name for node in unknown for name in node.writes if name in types)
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


def _with_stand_ins(graph: Graph, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """onnx does not know ModelOpt's quantizers, so Casts give their types. Block scales get a wrong shape."""
    done: list[Node] = []
    for node in nodes:
        if not (node.domain and node.op in QUANTIZES | DEQUANTIZES):
            done.append(node.with_bodies(lambda b: replace(b, nodes=_with_stand_ins(graph, b.nodes))))
        elif node.op in DEQUANTIZES and not node.attribute("output_dtype"):
            done.append(Node(node.name, "CastLike", (node.inputs[0], node.inputs[:2][-1]), node.outputs))
        else:
            results = zip(node.outputs, result_types(graph, node), strict=False)
            done += (
                Node(name, "Cast", node.inputs[:1], (name,)).with_attributes(to=to) for name, to in results
            )
    return tuple(done)
