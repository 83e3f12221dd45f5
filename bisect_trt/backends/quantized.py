"""Spells out in fp32 arithmetic the quantizers that onnxruntime lacks, or whose types it cannot be fed.

Codes of such a type are held as fp32, which has all their values. NVFP4 and MXFP8 follow ModelOpt's recipes.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from bisect_trt.graph.additions import Additions
from bisect_trt.graph.model import FLOAT, Graph, Node, all_nodes
from bisect_trt.graph.ops import DEQUANTIZES, QUANTIZES
from bisect_trt.graph.quantizers import (
    EXPONENT_BIAS,
    FP4,
    FP8,
    code_of,
    is_exotic,
    placeholder_code,
    result_types,
    zero_point,
)

_END = np.iinfo(np.int64).max
_AXES_AS_OPERAND = 18


def in_plain_arithmetic(graph: Graph) -> Graph:
    """Every tensor keeps its name."""
    nodes = list(all_nodes(graph.nodes))
    names = {name for node in nodes for name in (*node.reads, *node.writes)}
    exotic = {name for name in names if is_exotic(graph.dtype(name))}
    quantizers = (node for node in nodes if node.op in QUANTIZES | DEQUANTIZES)
    lacking = {
        node.name for node in quantizers if node.domain or exotic.intersection((*node.reads, *node.writes))
    }
    # Any other operator that makes such a type rounds to it in a way of its own.
    others = (node for node in nodes if node.name not in lacking and exotic.intersection(node.writes))
    if not (lacking or exotic) or any("Cast" in n.op or exotic.isdisjoint(n.reads) for n in others):
        return graph
    types = {**graph.types, **{name: replace(graph.types[name], dtype=FLOAT) for name in exotic}}
    additions = Additions(replace(graph, types=types), "quantizer")

    def spelled(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        done: list[Node] = []
        for node in nodes:
            if node.name in lacking:
                _Speller(graph, additions, done, node).spell()
            else:
                done.append(node.with_bodies(lambda body: replace(body, nodes=spelled(body.nodes))))
        return tuple(done)

    return additions.graph_of(spelled(graph.nodes))


class _Speller:
    def __init__(self, graph: Graph, additions: Additions, done: list[Node], node: Node) -> None:
        self._graph, self._additions, self._done, self._node = graph, additions, done, node
        self._data = node.inputs[0]
        self._axis: int = node.attribute("axis", -1 if "FP4" in node.op or "MX" in node.op else 1)
        self._block: int = node.attribute("block_size", 32 if "MX" in node.op else 16 * ("FP4" in node.op))

    def spell(self) -> None:
        node, types = self._node, result_types(self._graph, self._node)
        placeholder = placeholder_code(self._graph, node)
        results: tuple[str, ...]
        if placeholder:
            results = (self._both_halves(placeholder),)
        elif node.op == "TRT_FP4DynamicQuantize":
            results = self._nvfp4(self._float(node.inputs[1]))
        elif node.op == "TRT_MXFP8DynamicQuantize":
            results = self._mxfp8()
        elif node.op == "TRT_MXFP8DequantizeLinear":
            results = (self._dequantized(self._float(self._data), self._mx_scale(node.inputs[1])),)
        elif node.op in QUANTIZES:
            results = (self._quantized(self._float(node.inputs[1]), types[0]),)
        else:
            results = (self._dequantized(self._float(self._data), self._float(node.inputs[1])),)
        for name, result, dtype in zip(node.outputs, results, types, strict=False):
            is_plain_code = node.op in QUANTIZES and not is_exotic(dtype)
            self._add("Cast", result, result=name, to=dtype if is_plain_code else FLOAT)

    def _both_halves(self, dtype: int) -> str:
        add = self._add
        if dtype == FP4:
            whole = add("Div", add("ReduceMax", add("Abs", self._data), keepdims=0), 6 * 448)
            codes, scales = self._nvfp4(whole)
            return self._dequantized(codes, add("Mul", scales, whole))
        if dtype == FP8:
            codes, exponents = self._mxfp8()
            return self._dequantized(codes, add("Pow", 2, add("Sub", exponents, EXPONENT_BIAS)))
        scale = self._node.inputs[1]
        return self._dequantized(self._quantized(scale, dtype), scale)

    def _nvfp4(self, whole: str) -> tuple[str, str]:
        add = self._add
        scales = self._rounded(self._one_for_zero(add("Div", self._largest(), add("Mul", whole, 6))), FP8)
        return self._quantized(self._one_for_zero(add("Mul", scales, whole)), FP4), scales

    def _mxfp8(self) -> tuple[str, str]:
        add = self._add
        least = add("Div", self._largest(), code_of(FP8).high)
        # The ceiling of a logarithm that is slightly off would be off by one at a power of two.
        nearest = add("Max", add("Round", self._log2(least)), -EXPONENT_BIAS)
        exponents = add("Add", nearest, self._float(add("Less", add("Pow", 2, nearest), least)))
        return self._quantized(add("Pow", 2, exponents), FP8), add("Add", exponents, EXPONENT_BIAS)

    def _mx_scale(self, stored: str) -> str:
        if self._graph.dtype(stored) != TensorProto.UINT8:
            return stored
        return self._add("Pow", 2, self._add("Sub", self._float(stored), EXPONENT_BIAS))

    def _quantized(self, scale: str, dtype: int) -> str:
        steps = self._add("Div", self._data, self._spread(scale))
        if code_of(dtype).mantissa is None:
            steps = self._add("Round", steps)
        return self._rounded(self._shifted("Add", steps), dtype)

    def _dequantized(self, codes: str, scale: str) -> str:
        return self._add("Mul", self._shifted("Sub", codes), self._spread(scale))

    def _shifted(self, op: str, values: str) -> str:
        name, constants = zero_point(self._node), self._graph.constants
        if not name or (name in constants and not constants[name].astype(np.float32).any()):
            return values
        return self._add(op, values, self._spread(self._float(name)))

    def _rounded(self, values: str, dtype: int) -> str:
        """To nearest, with ties to even. Integers are whole already."""
        add, code = self._add, code_of(dtype)
        values = add("Min", add("Max", values, code.low), code.high)
        if code.mantissa is None:
            return values
        # Next to a power of two the exponent may be off by one, and both give that power.
        exponent = add("Max", add("Floor", self._log2(add("Abs", values))), code.least_exponent)
        step = add("Pow", 2, add("Sub", exponent, code.mantissa))
        return add("Mul", add("Round", add("Div", values, step)), step)

    def _spread(self, scale: str) -> str:
        """A scale or a zero point, in a shape that broadcasts over the data."""
        add, axis, kind = self._add, self._axis, self._graph.type_of("".join(self._node.inputs[1:2]))
        if self._block:
            length = add("Gather", add("Shape", self._data), np.int64(axis))
            places = add("Range", np.int64(0), length, np.int64(1))
            return add("Gather", self._in_blocks(scale), add("Div", places, np.int64(self._block)), axis=axis)
        if kind.shape in ((), (1,)):
            return add("Reshape", scale, np.zeros(0, np.int64))
        ones = add("Add", add("Mul", self._lengths_after(), np.int64(0)), np.int64(1))
        return add("Reshape", scale, add("Concat", np.int64([-1]), ones, axis=0))

    def _in_blocks(self, scale: str) -> str:
        """This fails unless there is exactly one for each block."""
        add = self._add
        length = add("Gather", add("Shape", self._data), np.int64([self._axis]))
        blocks = add("Div", add("Add", length, np.int64(self._block - 1)), np.int64(self._block))
        return add(
            "Reshape", scale, add("Concat", self._lengths_before(), blocks, self._lengths_after(), axis=0)
        )

    def _largest(self) -> str:
        """The largest size in each block."""
        add, axis = self._add, self._axis
        shape = add(
            "Concat", self._lengths_before(), np.int64([-1, self._block]), self._lengths_after(), axis=0
        )
        blocks, within = add("Reshape", add("Abs", self._data), shape), [axis + (axis >= 0)]
        if self._graph.opsets[""] < _AXES_AS_OPERAND:
            return add("ReduceMax", blocks, axes=within, keepdims=0)
        return add("ReduceMax", blocks, np.int64(within), keepdims=0)

    def _lengths_before(self) -> str:
        return self._add("Slice", self._add("Shape", self._data), np.int64([0]), np.int64([self._axis]))

    def _lengths_after(self) -> str:
        start = np.int64([self._axis + 1 or _END])
        return self._add("Slice", self._add("Shape", self._data), start, np.int64([_END]))

    def _one_for_zero(self, values: str) -> str:
        return self._add("Where", self._add("Greater", values, 0), values, 1)

    def _log2(self, values: str) -> str:
        return self._add("Mul", self._add("Log", values), 1 / math.log(2))

    def _float(self, name: str) -> str:
        return self._add("Cast", name, to=FLOAT)

    def _add(self, op: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a tensor's name or a constant. A plain number is fp32."""
        constant = self._additions.constant
        names = (a if isinstance(a, str) else constant(a, getattr(a, "dtype", np.float32)) for a in operands)
        return self._additions.append(self._done, op, *names, **attributes)
