"""From an onnx.ModelProto to a Graph, with nodes sorted, names made unique and constants in one place."""

import heapq
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from bisect_trt.errors import InputError
from bisect_trt.graph.bodies import namesake
from bisect_trt.graph.model import Body, Graph, Node, TensorType, unused_name
from bisect_trt.graph.weights import WeightReader
from bisect_trt.tensors.spec import Array


def to_graph(
    model: onnx.ModelProto, weights: WeightReader, known: Mapping[str, Array] | None = None
) -> Graph:
    """`known` holds the values of inputs that are really constants, as in a skeleton."""
    converter = _Converter(model.graph, weights)
    body = converter.body(model.graph, ChainMap())
    constants = {**converter.constants, **(known or {})}
    types = converter.types | {name: TensorType.of(array) for name, array in constants.items()}
    # Casts need the default domain, even where the model has no use for it.
    opsets = {"": 17} | {_domain(entry.domain): entry.version for entry in model.opset_import}
    inputs = tuple(name for name in body.inputs if name not in constants)
    return Graph(body.nodes, inputs, body.outputs, constants, types, opsets)


def tensor_type(proto: onnx.TypeProto) -> TensorType:
    if not proto.HasField("tensor_type"):
        return TensorType(container=proto if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
        for axis in tensor.shape.dim
    )
    return TensorType(tensor.elem_type, shape if tensor.HasField("shape") else None)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, then the bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Converter:
    def __init__(self, top: onnx.GraphProto, weights: WeightReader) -> None:
        self.constants: dict[str, Array] = {}
        self.types: dict[str, TensorType] = {}
        self._weights = weights
        self._tensor_names: set[str] = set()
        self._node_names: set[str] = set()
        # A made-up name must not take one that a later node of the user's has.
        self._users_node_names = {node.name for node in top.node}

    def body(self, proto: onnx.GraphProto, outer: ChainMap[str, str]) -> Body:
        if proto.sparse_initializer:
            raise InputError("The model has sparse initializers, which TensorRT does not read.")
        scope = outer.new_child(self._claim_names(proto))
        for info in (*proto.value_info, *proto.output, *proto.input):
            if info.name in scope.maps[0]:
                self.types[scope[info.name]] = tensor_type(info.type)
        for tensor in proto.initializer:
            self.constants[scope[tensor.name]] = self._weights.read(tensor)
        nodes: list[Node] = []
        seen = set[str]()
        for index, node in enumerate(proto.node):
            if node.op_type == "Constant" and node.output and not _domain(node.domain):
                self.constants[scope[node.output[0]]] = self._constant(node)
            else:
                is_repeated = node.name in seen or not node.name
                seen.add(node.name)
                own = node.name if is_repeated else namesake(node.name, self._node_names)
                nodes.append(
                    self._node(node, self._node_name(own, f"{node.name or node.op_type}_{index}"), scope)
                )
        outputs = []
        for info in proto.output:
            if info.name not in scope:
                raise InputError(f"No node writes the output {info.name!r}.")
            name = scope[info.name]
            if outer.maps[0] and (name in self.constants or info.name not in scope.maps[0]):
                # A body has to write its own outputs.
                copy = self._claim(f"{name}_copy")
                nodes.append(Node(self._node_name("", f"Identity_{copy}"), "Identity", (name,), (copy,)))
                self.types[copy], name = tensor_type(info.type), copy
            outputs.append(name)
        inputs = tuple(scope[info.name] for info in proto.input)
        return Body(_sorted(nodes), inputs, tuple(outputs))

    def _claim_names(self, proto: onnx.GraphProto) -> dict[str, str]:
        given = dict.fromkeys(value.name for values in (proto.input, proto.initializer) for value in values)
        for name in (name for node in proto.node for name in node.output if name):
            if name in given:
                raise InputError(f"The model gives tensor {name!r} a value twice.")
            given[name] = None
        return {"": ""} | {name: self._claim(name) for name in given}

    def _claim(self, wish: str) -> str:
        name = namesake(wish, self._tensor_names)
        self._tensor_names.add(name)
        return name

    def _node_name(self, own: str, made_up: str) -> str:
        name = own
        while not name or name in self._node_names or (name != own and name in self._users_node_names):
            name, made_up = made_up, f"{made_up}_"
        self._node_names.add(name)
        return name

    def _node(self, proto: onnx.NodeProto, name: str, scope: ChainMap[str, str]) -> Node:
        try:
            inputs = tuple(scope[operand] for operand in proto.input)
        except KeyError as error:
            raise InputError(f"Node {name!r} reads {error}, which nothing in the model writes.") from None
        attributes, bodies = {}, {}
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                bodies[attribute.name] = self.body(attribute.g, scope)
            else:
                attributes[attribute.name] = self._attribute(attribute)
        outputs = tuple(scope[result] for result in proto.output)
        return Node(name, proto.op_type, inputs, outputs, attributes, _domain(proto.domain), bodies)

    def _attribute(self, source: onnx.AttributeProto) -> onnx.AttributeProto:
        """A copy without names or doc strings. The source would also keep the whole model in memory."""
        if source.HasField("t"):
            return helper.make_attribute(
                source.name, onnx.numpy_helper.from_array(self._weights.read(source.t))
            )
        copy = onnx.AttributeProto()
        copy.CopyFrom(source)
        copy.ClearField("doc_string")
        return copy

    def _constant(self, node: onnx.NodeProto) -> Array:
        types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
        for attribute in node.attribute:
            if attribute.name == "value":
                return self._weights.read(attribute.t)
            if dtype := types.get(attribute.name.removesuffix("s")):
                with suppress(TypeError, ValueError):
                    return np.array(helper.get_attribute_value(attribute), dtype)
        raise InputError(f"The Constant that writes {node.output[0]!r} holds no dense value.")


def _sorted(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Topological order, and the model's own order wherever that allows."""
    writer = {name: index for index, node in enumerate(nodes) for name in node.writes}
    waiting = [{writer[name] for name in node.reads if name in writer} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, needs in enumerate(waiting):
        for need in needs:
            readers[need].append(index)
    ready = [index for index, needs in enumerate(waiting) if not needs]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            waiting[reader].remove(index)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        raise InputError(f"The graph has a cycle through node {nodes[_on_cycle(waiting)].name!r}.")
    return tuple(order)


def _on_cycle(waiting: Sequence[Iterable[int]]) -> int:
    index = next(index for index, needs in enumerate(waiting) if needs)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(waiting[index])
    return index


def with_written_outputs(graph: Graph) -> Graph:
    """Pass each output that is a constant through an Identity, since engines bind only what nodes write."""
    nodes, constants, types = list(graph.nodes), dict(graph.constants), dict(graph.types)
    for name in graph.outputs:
        if name in constants:
            source = unused_name(f"{name}_value", types)
            constants[source], types[source] = constants.pop(name), types[name]
            nodes.insert(
                0, Node(unused_name(f"Identity_{name}", graph.position), "Identity", (source,), (name,))
            )
    return replace(graph, nodes=tuple(nodes), constants=constants, types=types)
