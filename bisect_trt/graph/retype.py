"""Changes the float types that nodes compute in, as far as their schemas allow, and adds the Casts."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import onnx
from onnx import helper, numpy_helper

from bisect_trt.graph.arrays import stored
from bisect_trt.graph.model import (
    BFLOAT16,
    FLOAT,
    FLOAT16,
    Body,
    Graph,
    Node,
    TensorType,
    all_nodes,
    unused_name,
)
from bisect_trt.graph.ops import QUANTIZERS
from bisect_trt.tensors.spec import Array

TypeChange = Mapping[int, int]
SUFFIXES = {FLOAT: "fp32", FLOAT16: "fp16", BFLOAT16: "bf16"}

# Operators whose result type is an attribute rather than the type of an operand.
_TYPE_ATTRIBUTES = {
    "Cast": "to",
    "ConstantOfShape": "value",
    **dict.fromkeys(("Bernoulli", "EyeLike", "RandomNormal", "RandomNormalLike"), "dtype"),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), "dtype"),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), "output_datatype"),
}


@dataclass(frozen=True)
class _Slots:
    """Which operands and results of an operator can take a type. The last entry stands for any further."""

    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]


@cache
def _slots(op: str, domain: str, opset: int, dtype: int) -> _Slots:
    if domain or not onnx.defs.has(op, opset):
        return _Slots((dtype == FLOAT,), (dtype == FLOAT,))
    schema = onnx.defs.get_schema(op, opset)
    wanted = f"tensor({onnx.TensorProto.DataType.Name(dtype).lower()})"
    # A result with a type of its own, such as LayerNormalization's mean, does not follow the operands.
    free = dtype == FLOAT or op in _TYPE_ATTRIBUTES or op in ("If", "OptionalGetElement")
    followed = {formal.type_str for formal in schema.inputs}
    return _Slots(
        tuple(wanted in formal.types for formal in schema.inputs),
        tuple(wanted in formal.types and (free or formal.type_str in followed) for formal in schema.outputs),
    )


def new_types(graph: Graph, node: Node, change: TypeChange, opset: int) -> tuple[list[int], list[int]]:
    """The types of the node's operands and results once `change` is made wherever it can be."""
    if node.op == "BitCast" or any(graph.type_of(name).container for name in (*node.inputs, *node.outputs)):
        change = {}

    def changed(names: Iterable[str], side: Callable[[_Slots], tuple[bool, ...]]) -> list[int]:
        dtypes = [graph.dtype(name) for name in names]
        for slot, dtype in enumerate(dtypes):
            if dtype in change:
                # An operator that onnx does not define takes whatever float type it is given.
                allowed = (True,) if node.oracle else side(_slots(node.op, node.domain, opset, change[dtype]))
                if allowed and allowed[min(slot, len(allowed) - 1)]:
                    dtypes[slot] = change[dtype]
        return dtypes

    return changed(node.inputs, lambda slots: slots.inputs), changed(
        node.outputs, lambda slots: slots.outputs
    )


def refuses_its_types(graph: Graph, node: Node) -> bool:
    """Whether a standard operator reads a 16-bit type that its schema does not allow."""
    for slot, dtype in enumerate(map(graph.dtype, node.inputs)):
        if dtype in (FLOAT16, BFLOAT16) and not node.domain:
            allowed = _slots(node.op, "", graph.opsets[""], dtype).inputs
            if not allowed[min(slot, len(allowed) - 1)]:
                return True
    return False


def mixed_types(graph: Graph) -> str | None:
    """Says which node reads operands of two types where ONNX asks for one, if any does."""
    opset = graph.opsets[""]
    for node in all_nodes(graph.nodes):
        # TensorRT takes a scale of another type at any opset.
        if node.domain or node.op in QUANTIZERS or not onnx.defs.has(node.op, opset):
            continue
        formals, first = onnx.defs.get_schema(node.op, opset).inputs, dict[str, str]()
        for slot, name in enumerate(node.inputs if formals else ()):
            formal = formals[min(slot, len(formals) - 1)]
            if graph.dtype(name) and formal.is_homogeneous:
                other = first.setdefault(formal.type_str, name)
                if graph.dtype(other) != graph.dtype(name):
                    both = " and ".join(f"{n!r} in {graph.types[n].numpy.name}" for n in (other, name))
                    return f"Node {node.name!r} ({node.op}) reads {both}, which must be of one type."
    return None


def retype(
    graph: Graph, change_of: Callable[[Node], TypeChange], inputs: TypeChange, opset: int | None = None
) -> Graph:
    """Every tensor keeps its name, so outputs may change type. `inputs` is the change to the graph's inputs.

    `opset` picks the schemas to go by, where they are not the graph's own.
    """
    retyper = _Retyper(graph, change_of, opset or graph.opsets.get("", 1))
    retyper.set_types(graph.inputs, inputs)
    nodes = retyper.convert(graph.nodes, ChainMap())
    return replace(graph, nodes=tuple(nodes), constants=retyper.constants, types=retyper.types)


def cast_node(source: str, result: str, dtype: int, taken: set[str]) -> Node:
    name = unused_name(f"cast_{result}", taken)
    taken.add(name)
    return Node(name, "Cast", (source,), (result,), {"to": _to_attribute(dtype)})


@cache
def _to_attribute(dtype: int) -> onnx.AttributeProto:
    return helper.make_attribute("to", dtype)


_Copies = ChainMap[tuple[str, int], str]


class _Retyper:
    def __init__(self, graph: Graph, change_of: Callable[[Node], TypeChange], opset: int) -> None:
        self._graph, self._change_of, self._opset = graph, change_of, opset
        self._node_names = {node.name for node in all_nodes(graph.nodes)}
        self._constant_names: dict[tuple[str, int], str] = {}
        self.types = dict(graph.types)
        self.constants: dict[str, Array] = {}

    def set_types(self, names: Iterable[str], change: TypeChange) -> None:
        for name in names:
            if (dtype := self._graph.dtype(name)) in change:
                self.types[name] = TensorType(change[dtype], self.types[name].shape)

    def convert(self, nodes: Iterable[Node], copies: _Copies) -> list[Node]:
        done: list[Node] = []
        for node in nodes:
            change = self._change_of(node)
            operand_types, result_types = new_types(self._graph, node, change, self._opset)
            operands = tuple(
                self._as(name, dtype, copies, done)
                for name, dtype in zip(node.inputs, operand_types, strict=True)
            )
            for name, dtype in zip(node.outputs, result_types, strict=True):
                if dtype != self._graph.dtype(name):
                    self.set_types([name], change)
                    node = _with_result_type(node, dtype)
            if node.bodies:
                unchanged = [self._graph.dtype(name) for name in (*node.inputs, *node.outputs)]
                edge = {} if unchanged == operand_types + result_types else change
                node = self._with_converted_bodies(node, edge, copies)
            done.append(node if operands == node.inputs else replace(node, inputs=operands))
        return done

    def _with_converted_bodies(self, node: Node, edge: TypeChange, copies: _Copies) -> Node:
        """`edge` is the change to what enters and leaves the bodies."""

        def converted(body: Body) -> Body:
            self.set_types(body.inputs, edge)
            local = copies.new_child()
            nodes = self.convert(body.nodes, local)
            wanted = (edge.get(self._graph.dtype(name), self._graph.dtype(name)) for name in body.outputs)
            outputs = [
                self._as(name, dtype, local, nodes) for name, dtype in zip(body.outputs, wanted, strict=True)
            ]
            return Body(tuple(nodes), body.inputs, tuple(outputs))

        return node.with_bodies(converted)

    def _as(self, name: str, dtype: int, copies: _Copies, nodes: list[Node]) -> str:
        """The name of a tensor that holds `name` in `dtype`. A Cast that this takes is added to `nodes`."""
        if name in self._graph.constants:
            return self._constant_as(name, dtype)
        if not dtype or self.types[name].dtype == dtype:
            return name
        if (name, dtype) not in copies:
            copies[name, dtype] = self._copy_name(name, dtype)
            nodes.append(cast_node(name, copies[name, dtype], dtype, self._node_names))
        return copies[name, dtype]

    def _constant_as(self, name: str, dtype: int) -> str:
        if (name, dtype) not in self._constant_names:
            held = self._copy_name(name, dtype) if name in self.constants else name
            array = self._graph.constants[name]
            raised = dtype == FLOAT != self._graph.dtype(name)
            self.constants[held] = self._graph.originals.get(name, array) if raised else array
            self.types[held] = TensorType(dtype, array.shape)
            self._constant_names[name, dtype] = held
        return self._constant_names[name, dtype]

    def _copy_name(self, name: str, dtype: int) -> str:
        copy = unused_name(f"{name}_{SUFFIXES[dtype]}", self.types)
        self.types[copy] = TensorType(dtype, self.types[name].shape)
        return copy


def _with_result_type(node: Node, dtype: int) -> Node:
    attribute = "output_dtype" if node.attribute("output_dtype") else _TYPE_ATTRIBUTES.get(node.op)
    if attribute == "value":
        value = node.attribute("value") or helper.make_tensor("", FLOAT, [1], [0])
        array = stored(numpy_helper.to_array(value), helper.tensor_dtype_to_np_dtype(dtype))
        return node.with_attributes(value=numpy_helper.from_array(array))
    return node.with_attributes(**{attribute: dtype}) if attribute else node
