"""Finds a graph's quantizers, and takes them out."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from bisect_trt.graph.arrays import derived
from bisect_trt.graph.cut import needed_nodes
from bisect_trt.graph.model import FLOAT, FLOAT_TYPES, Graph, Node, TensorType, all_nodes, unused_name
from bisect_trt.graph.ops import DEQUANTIZES, MEASURES, QUANTIZES, REARRANGING, RESHAPES, static_tensors
from bisect_trt.tensors.spec import Array

# MXFP8 stores a scale as its exponent plus this.
EXPONENT_BIAS = 127
FP4: int = TensorProto.FLOAT4E2M1
FP8: int = TensorProto.FLOAT8E4M3FN
LAYOUT = RESHAPES | {"Transpose"}
# Codes can go through these on their way to be dequantized, and floats can in their place.
_CARRIERS = REARRANGING - {"Cast", "Concat"} | {"MaxPool"}
# The type of the codes, for ModelOpt's operators.
_CODES: dict[str, int] = {
    **dict.fromkeys(("TRT_FP8QuantizeLinear", "TRT_MXFP8DynamicQuantize", "TRT_MXFP8DequantizeLinear"), FP8),
    **dict.fromkeys(("TRT_FP4DynamicQuantize", "TRT_FP4QDQ"), FP4),
    **dict.fromkeys(("TRT_INT4QuantizeLinear", "DequantizeLinear"), TensorProto.INT4),
}


@dataclass(frozen=True)
class Code:
    """A type that values are quantized to."""

    name: str
    low: float
    high: float
    # Of a float: its bits after the point, and the exponent under which its steps get no finer.
    mantissa: int | None = None
    least_exponent: int = 0

    def step_at(self, codes: Array) -> Array:
        """The gap from each to the next larger in size."""
        if self.mantissa is None:
            return np.ones((), np.float32)
        exponents = np.frexp(np.maximum(np.abs(codes), 2.0**self.least_exponent))[1] - 1
        return np.asarray(np.ldexp(np.float32(1), exponents - self.mantissa))


@cache
def code_of(dtype: int) -> Code:
    kind = helper.tensor_dtype_to_np_dtype(dtype)
    if "float" not in kind.name:
        span = ml_dtypes.iinfo(kind)  # type: ignore[no-untyped-call, unused-ignore]
        return Code(kind.name.upper(), span.min, span.max)
    info = ml_dtypes.finfo(kind)  # type: ignore[no-untyped-call, unused-ignore]
    return Code(f"FP{info.bits}", -float(info.max), float(info.max), info.nmant, info.minexp)


@dataclass(frozen=True)
class Quantizer:
    """A QuantizeLinear and the nodes that undo it, or the DequantizeLinear of weights stored as codes."""

    # None for stored weights. One of ModelOpt's placeholders is both this and the next.
    quantize: Node | None
    dequantizes: tuple[Node, ...]
    # Those that move the codes in between.
    carriers: tuple[Node, ...]
    # The floats that go in, or the stored codes.
    source: str
    dtype: int
    # No input's values have a say in what it quantizes.
    is_weight: bool

    @property
    def node(self) -> Node:
        """The one that it is known by."""
        return self.quantize or self.dequantizes[0]

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def result(self) -> str:
        return self.dequantizes[0].writes[0]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys((self.node, *self.carriers, *self.dequantizes)))

    @property
    def format(self) -> str:
        if "MXFP8" in self.dequantizes[0].op:
            return "MXFP8"
        return "NVFP4" if self.dtype == FP4 else code_of(self.dtype).name


def result_types(graph: Graph, node: Node) -> tuple[int, ...]:
    """Of any node that quantizes or dequantizes. 0 where that takes an operand's type, which is not known."""
    if node.op in DEQUANTIZES:
        return (node.attribute("output_dtype") or graph.dtype(node.inputs[:2][-1]),)
    if node.op in _CODES:
        return (_CODES[node.op], FP8 if _CODES[node.op] == FP4 else TensorProto.UINT8)[: len(node.outputs)]
    return (node.attribute("output_dtype") or graph.dtype(zero_point(node)) or TensorProto.UINT8,)


def zero_point(node: Node) -> str:
    return "".join(node.inputs[2:3])


def placeholder_code(graph: Graph, node: Node) -> int | None:
    """Until ModelOpt compresses them, float weights go through one node that stands for both halves."""
    is_placeholder = node.domain and node.op in DEQUANTIZES and graph.dtype(node.inputs[0]) in FLOAT_TYPES
    return _CODES.get(node.op) if is_placeholder else None


def find_quantizers(graph: Graph) -> list[Quantizer]:
    """In the order of the graph, with those inside bodies. Codes that are used as they are make none."""
    nodes = list(all_nodes(graph.nodes))
    if not any(node.op in DEQUANTIZES for node in nodes):
        return []
    readers: dict[str, list[Node]] = {}
    for node in nodes:
        for name in dict.fromkeys(node.inputs):
            readers.setdefault(name, []).append(node)
    static = static_tensors(graph)
    leaving = {*graph.outputs, *(name for node in nodes for b in node.bodies.values() for name in b.outputs)}
    scales = {name for node in nodes if node.op in DEQUANTIZES for name in node.inputs[1:]}

    def starting_at(quantize: Node | None, source: str, codes: str) -> Iterator[Quantizer]:
        pending, carriers, ends = [codes], list[Node](), list[Node]()
        for name in pending:
            for node in readers.get(name, ()):
                if node.op in DEQUANTIZES and node.inputs[0] == name:
                    ends.append(node)
                elif node.op in _CARRIERS and node.inputs[0] == name:
                    carriers.append(node)
                    pending += node.writes[: None if node.op == "Split" else 1]
                elif node.op not in MEASURES:
                    return
        # NVFP4's block scales are codes too, but only a part of the quantizer that they serve.
        if ends and leaving.isdisjoint(pending) and ends[0].writes[0] not in scales:
            yield Quantizer(
                quantize, tuple(ends), tuple(carriers), source, graph.dtype(codes), source in static
            )

    found: list[Quantizer] = []
    stored = {name for name in graph.constants if graph.dtype(name) not in FLOAT_TYPES}
    for node in nodes:
        source = node.inputs[0] if node.inputs else ""
        if node.op in QUANTIZES:
            found += starting_at(node, source, node.writes[0])
        elif code := placeholder_code(graph, node):
            found.append(Quantizer(node, (node,), (), source, code, source in static))
        elif source in stored:
            stored.remove(source)
            found += starting_at(None, source, source)
    return found


def quantizer_names(graph: Graph) -> set[str]:
    return derived(graph, "quantizers", lambda: {each.name for each in find_quantizers(graph)})


def removable(graph: Graph, quantizers: Iterable[Quantizer]) -> list[Quantizer]:
    """Stored codes can go only if `Graph.originals` has the floats that they were made from."""
    return [each for each in quantizers if each.quantize or each.source in graph.originals]


def without_quantizers(graph: Graph, quantizers: Collection[Quantizer]) -> Graph:
    """Their nodes only pass floats on. Names stay, so each tensor can be compared with what it was."""
    constants, types, changed = dict(graph.constants), dict(graph.types), dict[str, Node]()
    for each in quantizers:
        held = graph.dtype(each.source if each.quantize else each.result) or FLOAT
        codes = [each.quantize.writes[0] if each.quantize else each.source]
        codes += (name for node in each.carriers for name in node.writes if graph.dtype(name) == each.dtype)
        if each.quantize not in each.dequantizes:
            types |= {name: TensorType(held, graph.type_of(name).shape) for name in codes}
        if each.quantize:
            changed[each.name] = _passing_on(each.quantize, held, held)
        else:
            constants[each.source] = graph.originals[each.source]
        for node in each.dequantizes:
            changed[node.name] = _passing_on(node, held, graph.dtype(node.writes[0]) or held)
        if each.quantize and (ends := _folded_activation(graph, each)):
            op, ends = ("Clip", ends) if len(ends) > 1 else ("Relu", ())
            bounds = {unused_name(f"{each.name}_{end}", types): np.array(end, np.float32) for end in ends}
            constants |= bounds
            types |= dict.fromkeys(bounds, TensorType(held, ()))
            changed[each.name] = replace(changed[each.name], op=op, inputs=(each.source, *bounds))
    return with_nodes_replaced(replace(graph, constants=constants, types=types), changed)


def with_nodes_replaced(graph: Graph, changed: Mapping[str, Node]) -> Graph:
    """By name, also inside bodies. Scales and all else that nothing reads any more are dropped."""

    def replaced(node: Node) -> Node:
        return changed.get(node.name, node).with_bodies(lambda b: replace(b, nodes=live(b.nodes, b.outputs)))

    def live(nodes: tuple[Node, ...], outputs: tuple[str, ...]) -> tuple[Node, ...]:
        return needed_nodes(list(map(replaced, nodes)), outputs)

    nodes = live(graph.nodes, graph.outputs)
    read = {name for node in nodes for name in node.reads}
    return replace(graph, nodes=nodes, constants={n: a for n, a in graph.constants.items() if n in read})


def with_whole_quantizers(graph: Graph, names: Iterable[str]) -> set[str]:
    """These nodes, and as few more as it takes for no codes or block scales to be cut off halfway."""
    found = set(pending := list(names))
    for name in pending:
        node = graph.node(name)
        others = [graph.producer[read] for read in node.reads if _is_halfway(graph, read)]
        for made in filter(partial(_is_halfway, graph), node.writes):
            readers = [each for each in graph.consumers[made] if each.op not in MEASURES]
            others += readers[:1] if found.isdisjoint(each.name for each in readers) else []
        pending += (other.name for other in others if other.name not in found)
        found.update(other.name for other in others)
    return found


def _is_halfway(graph: Graph, name: str) -> bool:
    """Whether the tensor holds computed codes, or dequantized scales, and is read."""
    if name not in graph.producer or name not in graph.consumers:
        return False
    maker = graph.producer[name]
    if maker.op in _CARRIERS and graph.dtype(name) not in FLOAT_TYPES:
        return is_exotic(graph.dtype(name)) or _is_halfway(graph, maker.inputs[0])
    is_scale = any(each.op in DEQUANTIZES and name in each.inputs[1:] for each in graph.consumers[name])
    return maker.op in QUANTIZES or (maker.op in DEQUANTIZES and is_scale)


def readers_of(graph: Graph, quantizer: Quantizer) -> list[Node]:
    """The first nodes that compute with its values, and any that only rearrange them on the way."""
    found, pending = list[Node](), [node.writes[0] for node in quantizer.dequantizes]
    for name in pending:
        for node in graph.consumers.get(name, ()):
            if node not in found and node.op not in MEASURES:
                found.append(node)
                pending += node.writes if node.op in LAYOUT else ()
    return found


@cache
def is_exotic(dtype: int) -> bool:
    """FP8 and all that is narrower than a byte, which few runtimes take or return."""
    return bool(dtype) and (kind := TensorType(dtype).numpy).isbuiltin == 2 and kind.itemsize == 1


def can_be_returned(graph: Graph, name: str) -> bool:
    """Engines keep exotic codes and the scales that they compute to themselves."""
    is_dynamic = graph.producer[name].op.endswith("DynamicQuantize")
    return not (is_dynamic or is_exotic(graph.dtype(name)))


def _folded_activation(graph: Graph, quantizer: Quantizer) -> tuple[int, ...]:
    """onnxruntime drops a Relu or Relu6 where the quantizer's range does its work. These are its bounds."""
    scale, zero = (graph.constants.get(name) for name in (*quantizer.node.inputs, "", "")[1:3])
    code = code_of(quantizer.dtype)
    if quantizer.is_weight or quantizer.source in graph.inputs or scale is None or zero is None:
        return ()
    if code.mantissa is not None or zero.size != 1 or zero.item() != code.low:
        return ()
    return (0, 6) if np.allclose(scale * (code.high - code.low), 6, 1e-3) else (0,)


def _passing_on(node: Node, held: int, wanted: int) -> Node:
    passing = Node(node.name, "Identity" if held == wanted else "Cast", node.inputs[:1], node.outputs[:1])
    return passing if held == wanted else passing.with_attributes(to=wanted)
