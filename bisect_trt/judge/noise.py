"""Where, and by how much, a correct engine may differ from the emulator.

An engine may round at other places and add in another order. Both amount to computing exactly on operands
that are slightly off, so the judge perturbs the operands and sees how far the results move.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from bisect_trt.backends.emulator import emulate
from bisect_trt.case.case import Case
from bisect_trt.graph.additions import Additions
from bisect_trt.graph.arrays import derived, rounded
from bisect_trt.graph.cast import IS_QUANTIZED
from bisect_trt.graph.formats import FP16, FP32, TF32_UNIT, Format, format_of
from bisect_trt.graph.model import FLOAT_TYPES, Graph, Node
from bisect_trt.graph.ops import (
    DEQUANTIZES,
    EXACT,
    MEASURES,
    MOVES,
    PRODUCTS,
    QUANTIZES,
    SUMS,
    is_plugin,
    seeded,
    shape_slots,
)
from bisect_trt.judge.allowance import typical_size
from bisect_trt.judge.partial_sums import with_partial_sums_rounded
from bisect_trt.judge.undefined import with_open_results_varied
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array, Tensors

# Engines keep fp16 partial sums in fp16. In bf16 they round only where they split a sum.
_SUM_NOISE = {"fp16": 4, "bf16": 1.5, "fp32": 1}
# More would let a fault of a tenth pass in a long product.
_MOST_NOISE = 48
# Tensor cores round a partial sum only every 8 or 16 terms.
_PARTIAL_SUM_SHARE = 1 / 4
# Engines compute these in steps, one of which rounds a value near 1, as in Gelu's 1 + erf. However small the
# result is, its error is that of 1, and for the gated ones that times the operand.
_OFFSET = frozenset({"Celu", "Elu", "LogSoftmax", "Selu", "Sigmoid", "SoftmaxCrossEntropyLoss", "Softplus"})
_GATED = frozenset({"Gelu", "HardSwish", "Mish", "Swish"})


def exact_tensors(case: Case, given: Tensors) -> set[str]:
    """Tensors that any correct engine gets exactly, such as masks, ids and small whole numbers."""
    graph, held = case.typed, case.reference.held
    # TF32 keeps as many bits as fp16 does.
    narrowest = FP16 if case.target.format is FP32 else case.target.format

    def fits(array: Array) -> bool:
        return not is_float(array.dtype) or derived(
            array, ("fits", narrowest), partial(_fits, array, narrowest)
        )

    def is_exact(name: str) -> bool:
        if name in graph.constants:
            return fits(graph.constants[name])
        return name in exact or graph.dtype(name) not in FLOAT_TYPES

    exact = {name for name in graph.inputs if fits(case.feeds[name])}
    for node in graph.nodes:
        if node.op in EXACT and all(map(is_exact, node.reads)):
            for name in node.writes:
                if name not in case.graph.producer:
                    exact.add(name)  # A Cast of ours
                elif (
                    name in held
                    and fits(held[name])
                    and np.array_equal(given.get(name, held[name]), held[name])
                ):
                    exact.add(name)
    return exact


def _fits(array: Array, narrowest: Format) -> bool:
    flat = array.reshape(-1)
    # Most tensors fail on their first few elements.
    return all(np.array_equal(rounded(part, narrowest.numpy), part) for part in (flat[:64], flat))


def perturbed(case: Case, exact: set[str], gain: float, seed: int, replayed: Graph) -> Graph:
    """An emulation of part of the case's typed graph, which rounds in another way each time it is run."""
    graph = case.typed
    nodes = graph.at_any_depth
    # Some error is not that of an operand. It goes on the operand of an Identity that is added for it.
    identities: dict[str, float] = {}
    long_sums: dict[str, tuple[tuple[int, ...], float]] = {}
    additions, extended = Additions(replayed, "perturbed"), list[Node]()

    def add(op: str, *operands: str, result: str = "", noise: float = 0) -> str:
        result = additions.append(extended, op, *operands, result=result, like=operands[0])
        identities[extended[-1].name] = noise
        return result

    for node in replayed.nodes:
        name, held = node.writes[0], format_of(graph.dtype(node.writes[0]))
        is_product = node.op in PRODUCTS and held is FP16 and name not in exact
        units = _product_units(graph, nodes[node.name]) if is_product else 0
        if is_product and _has_subnormals(case, name):
            # Each partial sum is rounded to the same coarse steps, however small it is.
            extended.append(node.writing({name: (plain := additions.new_name(like=name))}))
            size = add("Mul", add("Sign", plain), additions.constant(held.smallest_normal, held.numpy))
            add("Add", plain, add("Sub", add("Identity", size, noise=units * held.unit), size), result=name)
        elif units > _SUM_NOISE["fp16"]:
            # Where terms have one sign their noise averages out, but that of partial sums does not.
            extended.append(node.writing({name: (plain := additions.new_name(like=name))}))
            add("Identity", plain, result=name, noise=units * _PARTIAL_SUM_SHARE * held.unit)
            if shape := _fixed_operand_shape(case, node.name):
                long_sums[node.name] = shape, gain * units * held.unit
        elif node.op in _GATED | _OFFSET:
            extended.append(node.writing({name: (plain := additions.new_name(like=name))}))
            size = (
                node.inputs[0] if node.op in _GATED else add("Pow", plain, additions.constant(0, held.numpy))
            )
            add("Add", plain, add("Sub", add("Identity", size, noise=held.unit / 2), size), result=name)
        else:
            extended.append(node)

    def noise(reader: Node, slot: int) -> float:
        if reader.name in nodes:
            return gain * _operand_noise(case, exact, nodes[reader.name], slot)
        return gain * identities.get(reader.name, 0)

    emulation = emulate(additions.graph_of(extended), tf32=case.target.may_use_tf32, noise=noise)
    varied = with_open_results_varied(with_partial_sums_rounded(emulation, long_sums))
    return replace(varied, nodes=tuple(seeded(node, seed) for node in varied.nodes))


def _has_subnormals(case: Case, name: str) -> bool:
    array = case.reference.held.get(name)
    return array is not None and 0 < typical_size(np.abs(array.reshape(-1))) < FP16.smallest_normal


def _fixed_operand_shape(case: Case, product: str) -> tuple[int, ...] | None:
    operand = case.graph.node(product).inputs[:2][-1]
    shape = case.graph.type_of(operand).shape or ()
    lengths = tuple(length for length in shape if isinstance(length, int))
    return lengths if lengths == shape and operand not in case.shaped_by_values else None


def _operand_noise(case: Case, exact: set[str], node: Node, slot: int) -> float:
    graph = case.typed
    if node.op in QUANTIZES:
        # The division is in the scale's type, and may be a product with a rounded reciprocal.
        units = (format_of(graph.dtype(name)).unit for name in node.inputs[:2])
        return 0 if slot or graph.dtype(node.inputs[0]) not in FLOAT_TYPES else 2 * max(units)
    is_pinned = case.target.pinned.get(node.name, IS_QUANTIZED) != IS_QUANTIZED
    if node.op in MOVES | MEASURES | DEQUANTIZES or node.bodies or is_pinned:
        return 0
    name = node.inputs[slot]
    if graph.dtype(name) not in FLOAT_TYPES or name in graph.constants or slot in shape_slots(node):
        return 0
    results = [result for result in node.writes if graph.dtype(result) in FLOAT_TYPES]
    # A negative base has a power only if the exponent stays whole.
    if name in exact and (exact.issuperset(results) or (node.op, slot) == ("Pow", 1)):
        return 0
    held = format_of(graph.dtype(name))
    if held is FP32 and node.op in PRODUCTS and case.target.may_use_tf32:
        return TF32_UNIT
    if held is FP16 and node.op in PRODUCTS:
        return held.unit * _product_units(graph, node)
    return held.unit * (_SUM_NOISE[held.name] if node.op in SUMS or is_plugin(node) else 1)


def _product_units(graph: Graph, product: Node) -> float:
    """Each partial sum is rounded, so the error grows with the root of their number."""
    return min(max(math.sqrt(_terms(graph, product)) / 2, _SUM_NOISE["fp16"]), _MOST_NOISE)


def _terms(graph: Graph, product: Node) -> float:
    """About how many terms each element of the result adds up."""
    left, right = (graph.type_of(name) for name in (product.inputs[0], product.inputs[:2][-1]))
    axes = (graph.type_of(product.writes[0]).shape or (1,))[1:2] if "Conv" in product.op else ()
    if axes and isinstance(axes[0], int):
        return right.size / max(axes[0], 1)
    shape = left.shape or (1,)
    inner = shape[0] if product.attribute("transA") else shape[-1]
    return inner if isinstance(inner, int) else 1
