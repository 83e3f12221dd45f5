"""An immutable graph. Variants of it share nodes and weights, so a cut costs only the nodes it holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bisect_trt.tensors.spec import Array

FLOAT: int = onnx.TensorProto.FLOAT
FLOAT16: int = onnx.TensorProto.FLOAT16
BFLOAT16: int = onnx.TensorProto.BFLOAT16
DOUBLE: int = onnx.TensorProto.DOUBLE
LOW_TYPES = (FLOAT16, BFLOAT16)
FLOAT_TYPES = (FLOAT, FLOAT16, BFLOAT16, DOUBLE)


# Takes an fp32 graph of one node and the values of its inputs, and gives those of its outputs.
type Oracle = Callable[[Graph, Mapping[str, Array]], dict[str, Array]]


@dataclass(frozen=True)
class TensorType:
    # ONNX's element type, or 0 where it is unknown or the value is no tensor.
    dtype: int = 0
    shape: tuple[int | str | None, ...] | None = None
    # The type of a sequence, map or optional.
    container: onnx.TypeProto | None = None

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    @property
    def numpy(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    @property
    def size(self) -> int:
        """The number of elements, with each unknown axis taken as 1."""
        return math.prod(axis for axis in self.shape or () if isinstance(axis, int))


@dataclass(frozen=True, eq=False)
class Body:
    """A branch or loop body. Its names are unique in the model, whose types and constants it shares."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def captures(self) -> list[str]:
        local = {*self.inputs, *(name for node in self.nodes for name in node.writes)}
        return [name for node in self.nodes for name in node.reads if name not in local]


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    # An empty name stands for an optional operand that is left out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    domain: str = ""
    bodies: Mapping[str, Body] = field(default_factory=dict)
    # For an operator that onnxruntime lacks: what the reference asks in its place.
    oracle: Oracle | None = None
    # `inputs` and `outputs` without the gaps, and with what the bodies capture.
    reads: tuple[str, ...] = field(init=False)
    writes: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        reads = [name for name in self.inputs if name]
        for body in self.bodies.values():
            reads += body.captures
        object.__setattr__(self, "reads", tuple(dict.fromkeys(reads)))
        object.__setattr__(self, "writes", tuple(filter(None, self.outputs)))

    def attribute(self, name: str, default: Any = None) -> Any:
        return helper.get_attribute_value(self.attributes[name]) if name in self.attributes else default

    def with_attributes(self, **values: Any) -> Node:
        if not values:
            return self
        changed = {name: helper.make_attribute(name, value) for name, value in values.items()}
        return replace(self, attributes={**self.attributes, **changed})

    def reading(self, names: Mapping[str, str]) -> Node:
        """This node, reading other tensors in place of the given ones."""
        if not any(name in names for name in self.reads):
            return self
        bodies = {
            key: replace(body, nodes=tuple(node.reading(names) for node in body.nodes))
            for key, body in self.bodies.items()
        }
        return replace(self, inputs=tuple(names.get(name, name) for name in self.inputs), bodies=bodies)

    def writing(self, names: Mapping[str, str]) -> Node:
        if not any(name in names for name in self.writes):
            return self
        return replace(self, outputs=tuple(names.get(name, name) for name in self.outputs))

    def with_bodies(self, change: Callable[[Body], Body]) -> Node:
        if not self.bodies:
            return self
        return replace(self, bodies={key: change(body) for key, body in self.bodies.items()})


@dataclass(frozen=True, eq=False)
class Graph:
    # Each node comes after those it reads from.
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # A constant is converted to its type in `types` only on export, so casting copies no weights.
    constants: Mapping[str, Array]
    types: Mapping[str, TensorType]
    opsets: Mapping[str, int]
    # The fp32 values that 16-bit constants were cast from, where the user supplied them.
    originals: Mapping[str, Array] = field(default_factory=dict)
    # The model's own inputs and outputs as its author declared them. These keep their types.
    declared: Mapping[str, TensorType] = field(default_factory=dict)

    def type_of(self, name: str) -> TensorType:
        return self.types.get(name, _UNKNOWN)

    def dtype(self, name: str) -> int:
        return self.types.get(name, _UNKNOWN).dtype

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.reads:
                found.setdefault(name, []).append(node)
        return found

    @cached_property
    def position(self) -> dict[str, int]:
        return {node.name: index for index, node in enumerate(self.nodes)}

    @cached_property
    def tensors(self) -> list[str]:
        """What the nodes write, in order, leaving out sequences and the like."""
        return [name for name in self.producer if self.type_of(name).container is None]

    @cached_property
    def at_any_depth(self) -> dict[str, Node]:
        """The nodes by name and in order, with those in bodies."""
        return {node.name: node for node in all_nodes(self.nodes)}

    @cached_property
    def _order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.at_any_depth)}

    def node(self, name: str) -> Node:
        return self.at_any_depth[name]

    def in_order(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=self._order.__getitem__))


_UNKNOWN = TensorType()


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, with those inside their bodies."""
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from all_nodes(body.nodes)


def unused_name(wish: str, taken: Container[str]) -> str:
    name, count = wish, 1
    while name in taken:
        count += 1
        name = f"{wish}_{count}"
    return name
