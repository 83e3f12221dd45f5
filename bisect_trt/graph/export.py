"""From a Graph to an onnx.ModelProto."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.graph.arrays import stored
from bisect_trt.graph.model import Graph, Node, TensorType
from bisect_trt.tensors.spec import Array

# Shape inference reads operands such as axes and pads from the model itself, and these are never larger.
_SMALL = 256

# Takes a weight and its type, and returns the name of the file that holds it.
Store = Callable[[Array, np.dtype[Any]], str]


def is_weight(array: Array) -> bool:
    """Large, and of a type that can be passed around as plain bytes."""
    is_plain = array.dtype.kind in "biuf" or array.dtype.name.startswith(("bfloat16", "float8"))
    return array.size > _SMALL and is_plain


def to_model(graph: Graph, store: Store | None = None) -> onnx.ModelProto:
    """A model with its weights inside, or in the files that `store` puts them in."""
    model = _without_constants(graph, graph.inputs, graph.types)
    for name, array in graph.constants.items():
        if not is_weight(array):
            model.graph.initializer.append(_tensor(graph, name))
            continue
        # Made in place, since appending a tensor copies it.
        kind = graph.types[name]
        tensor = model.graph.initializer.add(name=name, data_type=kind.dtype, dims=array.shape)
        if store:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            length = array.size * kind.numpy.itemsize
            for key, value in {"location": store(array, kind.numpy), "offset": 0, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
        else:
            tensor.raw_data = stored(array, kind.numpy).tobytes()
    return model


def to_skeleton(graph: Graph) -> tuple[onnx.ModelProto, list[str]]:
    """A model whose weights are inputs, with their names. It is small whatever the graph holds."""
    weights = [name for name, array in graph.constants.items() if is_weight(array)]
    model = _without_constants(graph, (*graph.inputs, *weights), graph.types)
    model.graph.initializer.extend(
        _tensor(graph, name) for name, array in graph.constants.items() if not is_weight(array)
    )
    return model, weights


def value_info(name: str, kind: TensorType | None) -> onnx.ValueInfoProto:
    if kind and kind.container:
        return helper.make_value_info(name, kind.container)
    if kind and kind.dtype:
        return helper.make_tensor_value_info(name, kind.dtype, kind.shape)
    return onnx.ValueInfoProto(name=name)


def _tensor(graph: Graph, name: str) -> onnx.TensorProto:
    return numpy_helper.from_array(stored(graph.constants[name], graph.types[name].numpy), name)


def _without_constants(
    graph: Graph, inputs: Iterable[str], types: Mapping[str, TensorType]
) -> onnx.ModelProto:
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]
    ir_version = max(7, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets, producer_name="bisect-trt")
    _fill(model.graph, "main", graph.nodes, inputs, graph.outputs, types)
    return model


def _fill(
    proto: onnx.GraphProto,
    name: str,
    nodes: Iterable[Node],
    inputs: Iterable[str],
    outputs: Iterable[str],
    types: Mapping[str, TensorType],
) -> None:
    proto.name = name
    proto.input.extend(value_info(name, types.get(name)) for name in inputs)
    proto.output.extend(value_info(name, types.get(name)) for name in outputs)
    for node in nodes:
        added = proto.node.add(name=node.name, op_type=node.op, input=node.inputs, output=node.outputs)
        if node.domain:
            added.domain = node.domain
        if node.attributes:
            added.attribute.extend(node.attributes.values())
        for key, body in node.bodies.items():
            attribute = added.attribute.add(name=key, type=onnx.AttributeProto.GRAPH)
            _fill(attribute.g, key, body.nodes, body.inputs, body.outputs, types)
