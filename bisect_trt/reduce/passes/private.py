"""Tells the user's data, which may not leave their machine, from the constants that define an operation.

A value is private unless a rule here lets it in. docs/filing-upstream.md lists the rules.
"""

import math
import re
from collections.abc import Container, Iterable, Iterator
from functools import cache

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from bisect_trt.case.case import Case
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.bare import defined_attributes, schema_of
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.formats import BF16, FP16, FP32
from bisect_trt.graph.model import Graph, Node, all_nodes
from bisect_trt.graph.ops import LOOKUPS, MEASURES, shape_operands
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array

# An input or constant by its name, or an attribute by its node's name and its own.
Holder = str | tuple[str, str]

# So many integers can be axes, or say which elements an operation picks. More are data.
_FEW = 16
# Engines know GELU and its kin by these.
_FAMOUS = (
    *(math.pi, math.tau, math.pi / 2, math.pi / 180, math.e, math.log(2), math.log(10), math.log(1e4)),
    *(math.sqrt(2 / math.pi), math.sqrt(math.tau), math.sqrt(math.pi), 0.044715, 1.702, 255, 127, 448),
)
# An integer attribute with one of these in its name gives an axis, a size or a type.
_STRUCTURE_WORDS = frozenset(
    """axes axis bits datatype dilation dilations dim directions dtype end ends group groups heads height k n
    outputs padding pads perm precision shape size sizes split start starts strides to type
    width""".split()  # noqa: SIM905
)
_EQUATION = re.compile(rb"[a-zA-Z., ]*(->[a-zA-Z. ]*)?")


def private_values(case: Case, from_model: Container[str]) -> dict[Holder, Array]:
    """`from_model` names the tensors that no input has a say in. A cut makes constants of others too."""
    graph = case.graph
    nodes = list(all_nodes(graph.nodes))
    shapes = shape_values(case)
    # A Range's bounds become its elements, and a region to resize may be a box that the model found.
    bounds = {name for node in nodes if node.op == "Range" for name in node.inputs}
    bounds |= {node.inputs[1] for node in nodes if node.op == "Resize" and len(node.inputs) > 2}
    indices = {node.inputs[1] for node in nodes if node.op in LOOKUPS}
    lengths = _lengths(graph)

    def is_defining(name: str, array: Array) -> bool:
        is_constant = name in graph.constants and name in from_model
        if not array.size or array.size > _FEW:
            return not array.size
        if name in shapes and not is_constant:
            return _are_plain(array, lengths)
        if name in shapes:
            return name not in bounds or all(
                _is_plain(value, lengths) or (not is_float(array.dtype) and abs(value) <= max(lengths))
                for value in array.flat
            )
        return is_constant and (array.size == 1 or name in indices) and _are_plain(array, lengths)

    arrays = {**case.feeds, **{name: graph.originals.get(name, a) for name, a in graph.constants.items()}}
    private: dict[Holder, Array] = {name: a for name, a in arrays.items() if not is_defining(name, a)}
    for node in nodes:
        private |= {(node.name, key): array for key, array in _private_attributes(graph, node, lengths)}
    return private


def shape_values(case: Case) -> set[str]:
    """Operands that set shapes, and the constants that those are computed from."""
    graph = case.graph
    shapes = {name for node in graph.nodes for name in shape_operands(node)}
    measured = {name for node in all_nodes(graph.nodes) if node.op in MEASURES for name in node.reads}
    shaping = ancestors(graph, shapes & case.static, measured)
    return shapes.union(*(node.reads for node in shaping if node.op not in MEASURES))


def is_limit(size: float) -> bool:
    """Infinity or a format's largest value, as masks use them."""
    return size == math.inf or any(math.isclose(size, f.largest, rel_tol=1e-4) for f in (FP16, BF16, FP32))


def _lengths(graph: Graph) -> set[int]:
    """The reproducer shows these anyway."""
    names = (name for node in all_nodes(graph.nodes) for name in (*node.reads, *node.writes))
    shapes = (graph.type_of(name).shape or () for name in names)
    return {1, *(length for shape in shapes for length in shape if isinstance(length, int) and length)}


def _are_plain(array: Array, lengths: Iterable[int]) -> bool:
    return array.size <= _FEW and all(_is_plain(value, lengths) for value in array.flat)


def _is_plain(value: np.generic, lengths: Iterable[int]) -> bool:
    """Typed by a person, as an epsilon, an exponent or a mask is, rather than learned or looked up."""
    if not is_float(value.dtype):
        count = abs(int(value))
        is_round = min(count.bit_count(), (count + 1).bit_count()) == 1 or count == float(f"{count:.1g}")
        return count <= _FEW or is_round or not {count, count + 1}.isdisjoint(lengths)
    size = abs(float(value))
    if not size > 0 or is_limit(size):
        return True
    # Half of all 16-bit values can be written in two digits.
    digits = 2 if value.itemsize > 2 else 1
    scales = (base**power for base in (*lengths, *_FAMOUS) for power in (1, -1))
    roots = (length**power for length in (2, *lengths) for power in (0.5, -0.5, -0.25))
    typed = [float(f"{size:.{digits}g}"), 2.0 ** round(math.log2(size)), 1 / 3, 1 / 6, *scales, *roots]
    held = as_type(np.array(typed), value.dtype).astype(np.float64)
    return bool(np.isclose(held, size, rtol=2e-7, atol=0).any())


def _private_attributes(graph: Graph, node: Node, lengths: set[int]) -> Iterator[tuple[str, Array]]:
    """Older operators and those of classical models keep their weights and labels in attributes."""
    schema, defined = schema_of(graph, node), defined_attributes(graph, node)
    for key in filter(defined.__contains__, node.attributes):
        value, kind = node.attribute(key), node.attributes[key].type
        array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)
        if not array.size or (schema and array.tolist() == _default(schema.attributes[key])):
            continue
        if kind in (AttributeProto.STRING, AttributeProto.STRINGS):
            # A torch call's text holds only its operator and its structure.
            is_defining = node.domain == "aten" or all(_is_mode(key, bytes(text)) for text in array.flat)
        elif kind in (AttributeProto.INT, AttributeProto.INTS):
            is_structure = not _STRUCTURE_WORDS.isdisjoint(key.lower().split("_"))
            is_defining = is_structure or (array.size == 1 and _are_plain(array, lengths))
        elif array.dtype.kind == "O":
            is_defining = False
        else:
            array = array if kind == AttributeProto.TENSOR else array.astype(np.float32)
            is_defining = (array.size == 1 or not node.domain) and _are_plain(array, lengths)
        if not is_defining:
            yield key, array


def _is_mode(key: str, text: bytes) -> bool:
    return bool(_EQUATION.fullmatch(text)) if key == "equation" else text.lower() in _vocabulary(key)


@cache
def _vocabulary(key: str) -> set[bytes]:
    """The words in which ONNX describes attributes of this name, and its operators, for activations."""
    schemas = onnx.defs.get_all_schemas_with_history()
    texts = [schema.attributes[key].description for schema in schemas if key in schema.attributes]
    if "activation" in key:
        texts += (*(schema.name for schema in schemas), "Affine ScaledTanh SiLU")
    return {b"", *re.findall(rb"\w+(?::\w+)?", " ".join(texts).lower().encode())}


def _default(attribute: onnx.defs.OpSchema.Attribute) -> object:
    return onnx.helper.get_attribute_value(attribute.default_value) if attribute.default_value.type else None
