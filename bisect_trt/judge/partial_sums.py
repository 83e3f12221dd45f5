"""The rounding of a product's partial sums, which can be far larger than its terms and its result.

That is so where terms of one sign lie together, as when an edge filter meets a flat part of an image.
Rounding a partial sum scales all the terms before it alike, so runs of the second operand are scaled.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bisect_trt.graph.additions import Additions
from bisect_trt.graph.model import Graph, Node
from bisect_trt.tensors.spec import Array

_ROUNDINGS = 32
# Where they fall, as shares of the sum. The golden ratio keeps them out of step with a filter's rows.
_PLACES = np.sort(np.arange(1, _ROUNDINGS + 1) * (math.sqrt(5) - 1) / 2 % 1)
# Column i adds up the roundings that come after the i-th run of terms.
_LATER = np.tri(_ROUNDINGS, _ROUNDINGS + 1, dtype=np.float32)


def with_partial_sums_rounded(
    emulation: Graph, products: Mapping[str, tuple[tuple[int, ...], float]]
) -> Graph:
    """`products` has the shape of each node's second operand, and the noise on its first term."""
    additions, nodes = Additions(emulation, "partial_sum"), list[Node]()
    add, constant = partial(additions.append, nodes), additions.constant
    for node in emulation.nodes:
        shape, noise = products.get(node.name, ((), 0))
        for runs in _runs(node, shape) if noise else ():
            each = noise / math.sqrt(_ROUNDINGS)
            errors = add("RandomUniform", shape=[_ROUNDINGS], low=-each, high=each)
            factors = add("Add", add("MatMul", errors, constant(_LATER)), constant(1))
            scaled = add("Mul", node.inputs[1], add("Gather", factors, constant(runs, np.int64)))
            node = replace(node, inputs=(node.inputs[0], scaled, *node.inputs[2:]))
        nodes.append(node)
    return additions.graph_of(nodes)


def _runs(product: Node, shape: tuple[int, ...]) -> list[Array]:
    """For each order in which an engine may add, the run that each element of the operand falls in."""
    found = []
    for axes in _orders(product, len(shape)):
        lengths = [shape[axis] for axis in axes]
        runs = np.searchsorted(_PLACES, np.linspace(0, 1, math.prod(lengths), endpoint=False))
        spread = [length if axis in axes else 1 for axis, length in enumerate(shape)]
        found.append(runs.reshape(lengths).transpose(np.argsort(axes).tolist()).reshape(spread))
    return found


def _orders(product: Node, rank: int) -> list[list[int]]:
    """The operand's axes that are summed over, the slowest first."""
    if product.op in ("Conv", "ConvTranspose", "DeformConv"):
        channel, taps = int(product.op != "ConvTranspose"), list(range(2, rank))
        return [[channel, *taps], [*taps, channel]]
    if product.op == "Gemm":
        return [[int(bool(product.attribute("transB")))]]
    if product.op == "Einsum" and len(product.inputs) == 2:
        operands, _, result = product.attribute("equation").decode().replace(" ", "").partition("->")
        first, second = (labels.partition("...") for labels in operands.split(","))
        labels = dict(enumerate(second[0])) | dict(enumerate(second[2], rank - len(second[2])))
        axes = [axis for axis, label in labels.items() if label in "".join(first) and label not in result]
        return [axes] if axes else []
    return [[max(rank - 2, 0)]] if product.op == "MatMul" else []
