"""The shapes and arrays of a graph while its axes are given new lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.graph.cut import part
from bisect_trt.graph.model import Graph, Node, TensorType, unused_name
from bisect_trt.graph.ops import shape_operands
from bisect_trt.reduce.passes.axes import Axis, same_axes
from bisect_trt.tensors.spec import Array, Tensors

Shape = tuple[int, ...]

# An axis of 1 would be broadcast, which is another computation.
SHORTEST = 2


class Misfit(Exception):
    """A node cannot take its operands in their new shapes."""


class Fitting:
    """An axis gets its length from the first tensor that has it, and the others follow."""

    def __init__(self, case: Case, caps: Mapping[Axis, int]) -> None:
        self.old, self._caps = case.graph, caps
        self._leaders = same_axes(self.old)
        self._lengths: dict[Axis, int] = {}
        self.arrays = {**case.feeds, **self.old.constants}
        self._originals, self.types = dict(self.old.originals), dict(self.old.types)
        # Inputs and weights that have yet to get their shape.
        self.unfitted = self.arrays.keys() - {
            name for node in self.old.nodes for name in shape_operands(node)
        }

    def finished(self, nodes: Sequence[Node]) -> tuple[Graph, Tensors]:
        constants = {name: array for name, array in self.arrays.items() if name not in self.old.inputs}
        whole = replace(self.old, constants=constants, originals=self._originals, types=self.types)
        graph = part(whole, nodes, whole.outputs)
        return graph, {name: self.arrays[name] for name in graph.inputs}

    def old_shape(self, name: str) -> Shape:
        return _known(self.old.type_of(name))

    def shape(self, name: str) -> Shape:
        return _known(self.types.get(name, TensorType()))

    def length(self, name: str, axis: int, wish: int | None = None) -> int:
        """The length that this axis has been given. If none, `wish` or its old one, within its cap."""
        leader, wish = self._leader(name, axis), wish or self.old_shape(name)[axis]
        return self._lengths.get(leader, min(wish, self._caps.get(leader, wish)))

    def planned(self, name: str) -> Shape:
        return tuple(self.length(name, axis) for axis in range(len(self.old_shape(name))))

    def has_length(self, name: str, axis: int) -> bool:
        return self._leader(name, axis) in self._lengths

    def settle(self, name: str, shape: Shape) -> None:
        if min(shape, default=1) < min((1, *self.old_shape(name))):
            raise Misfit
        self.types[name] = replace(self.old.type_of(name), shape=shape)
        if len(shape) == len(self.old_shape(name)):
            self._lengths |= {self._leader(name, axis): length for axis, length in enumerate(shape)}

    def cut(self, name: str, shape: Shape | None = None) -> None:
        """Give an input or weight its shape, unless it has it already."""
        if name in self.unfitted:
            self.unfitted.remove(name)
            self.settle(name, self.planned(name) if shape is None else shape)
            for arrays in (self.arrays, self._originals):
                if name in arrays:
                    arrays[name] = _sampled(arrays[name], self.shape(name))

    def operand(self, node: Node, slot: int) -> list[int]:
        """Empty where it is left out."""
        has_slot = slot < len(node.inputs) and node.inputs[slot]
        return self.arrays[node.inputs[slot]].reshape(-1).tolist() if has_slot else []

    def with_operand(self, node: Node, slot: int, values: Sequence[int]) -> Node:
        """A constant of its own, since other nodes may share the old one."""
        if list(values) == self.operand(node, slot):
            return node
        name = unused_name(node.inputs[slot], self.types)
        self.arrays[name] = np.array(values, self.arrays[node.inputs[slot]].dtype)
        self.types[name] = TensorType.of(self.arrays[name])
        return replace(node, inputs=(*node.inputs[:slot], name, *node.inputs[slot + 1 :]))

    def _leader(self, name: str, axis: int) -> Axis:
        return self._leaders.get((name, axis), (name, axis))


def _known(kind: TensorType) -> Shape:
    return tuple(length for length in kind.shape or () if isinstance(length, int))


def _sampled(array: Array, shape: Shape) -> Array:
    """Evenly spaced elements, so that the values keep their range."""
    if array.shape == shape:
        return array
    if array.ndim != len(shape) or not array.size:
        return np.resize(array, shape)
    spots = (
        np.linspace(0, old - 1, new).round().astype(int) for old, new in zip(array.shape, shape, strict=True)
    )
    return np.asarray(array[np.ix_(*spots)])
