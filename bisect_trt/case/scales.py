"""A quantizer's scales as numbers: what they can hold, and which ones would fit some values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bisect_trt.backends.reference import Program
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.model import Graph, Node, TensorType
from bisect_trt.graph.quantizers import EXPONENT_BIAS, Code, Quantizer, code_of, zero_point
from bisect_trt.tensors.spec import Array, Tensors


@dataclass(frozen=True, eq=False)
class Scales:
    """One for the tensor, for each channel or for each block, as a DequantizeLinear has them."""

    node: Node
    dtype: int
    values: Array
    # Of the same shape.
    zeros: Array

    @staticmethod
    def of(graph: Graph, quantizer: Quantizer) -> "Scales | None":
        """None where they are worked out as the model runs."""
        node = quantizer.dequantizes[0]
        known = constant_values(graph, [name for name in node.inputs[1:] if name])
        if not known:
            return None
        values = known[node.inputs[1]]
        values = np.exp2(values - np.float32(EXPONENT_BIAS)) if values.dtype == np.uint8 else values
        zeros = known.get(zero_point(node), np.zeros(values.shape))
        return Scales(node, quantizer.dtype, values.astype("f"), zeros.astype("f").reshape(values.shape))

    @property
    def code(self) -> Code:
        return code_of(self.dtype)

    def spread(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Gives each element of a tensor of that shape its own of the scales or the zero points."""
        if array.size == 1:
            return array.reshape(())
        axis = self._axis % len(shape)
        if self._block:
            return array.take(np.arange(shape[axis]) // self._block, axis)
        return array.reshape(-1, *(1,) * (len(shape) - axis - 1))

    def in_steps(self, floats: Array) -> Array:
        """The codes that these would have, before rounding and clipping."""
        scales, zeros = (self.spread(each, floats.shape) for each in (self.values, self.zeros))
        return np.asarray(floats / scales + zeros)

    def steps_at(self, codes: Array) -> Array:
        """The gap between two values that can be held, near each of these codes."""
        scales = np.abs(self.spread(self.values, codes.shape))
        steps = self.code.step_at(codes.clip(self.code.low, self.code.high))
        return np.broadcast_to(scales * steps, codes.shape)

    @np.errstate(all="ignore")
    def fitting(self, floats: Array) -> "Scales":
        """The finest that clip nothing. The zero points stay, and so may leave no room on one side."""
        zeros = self.spread(self.zeros, floats.shape)
        needed = floats / np.where(floats > 0, self.code.high - zeros, self.code.low - zeros)
        needed = np.where(np.isfinite(needed), np.abs(needed), 0)
        axis = self._axis % max(floats.ndim, 1)
        if self.values.size == 1:
            largest = needed.max(initial=0)
        elif self._block:
            largest = np.maximum.reduceat(needed, np.arange(0, floats.shape[axis], self._block), axis)
        else:
            largest = np.moveaxis(needed, axis, 0).reshape(self.values.size, -1).max(axis=1)
        return replace(self, values=np.where(largest > 0, largest, self.values).astype("f"))

    def codes_of(self, floats: Array) -> Array:
        """As weights are stored."""
        steps = self.in_steps(floats).clip(self.code.low, self.code.high)
        return as_type(np.rint(steps) if self.code.mantissa is None else steps, TensorType(self.dtype).numpy)

    @property
    def _block(self) -> int:
        return int(self.node.attribute("block_size", 32 * ("MX" in self.node.op)))

    @property
    def _axis(self) -> int:
        return int(self.node.attribute("axis", -1 if "MX" in self.node.op else 1))


def constant_values(graph: Graph, names: list[str]) -> Tensors | None:
    """None unless constants alone decide all of them. An exporter may put Casts and the like in between."""
    computed = [name for name in names if name not in graph.constants]
    known: Mapping[str, Array] = graph.constants
    if computed:
        piece = part(graph, ancestors(graph, computed), computed)
        if piece.inputs or not graph.producer.keys() >= set(computed):
            return None
        known = {**known, **Program(widen(piece), computed).run({})}
    return {name: known[name] for name in names}
