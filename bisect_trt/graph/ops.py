"""What the rest of the package needs to know about operators."""

import zlib
from collections.abc import Container, Iterator
from dataclasses import replace

from bisect_trt.graph.cut import downstream
from bisect_trt.graph.model import FLOAT_TYPES, Graph, Node, all_nodes

# These copy or pick elements, so they round nothing.
MOVES = frozenset(
    """Abs CenterCropPad Clip Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements
    GatherND GlobalMaxPool Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu Reshape ReverseSequence
    Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unique Unsqueeze Where""".split()  # noqa: SIM905
)
# These keep the elements of their data in order, and the next put them in other places.
RESHAPES = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
REARRANGING = RESHAPES | {"Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
# These press a wide range of values to nearly 0.
SQUASHING = frozenset(
    """Exp Gelu HardSigmoid HardSwish Mish Relu Sigmoid Softmax Softplus Swish""".split()  # noqa: SIM905
)
# TF32 rounds the operands of these.
PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
)
# These add up many terms, and an engine may round the partial sums.
SUMS = PRODUCTS | frozenset(
    """AveragePool CumSum GlobalAveragePool GroupNormalization InstanceNormalization LayerNormalization
    ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare""".split()  # noqa: SIM905
)
# Where operands and result fit the type, any way to compute these gives the same result.
EXACT = MOVES | frozenset(
    """Add Cast CastLike Ceil ConstantOfShape Conv ConvTranspose CumSum Einsum Floor Gemm MatMul Mul OneHot
    Range ReduceSum Round ScatterElements ScatterND Sign Sub Sum""".split()  # noqa: SIM905
)
# The smallest change of an operand can move their float result by a whole step.
STEPS = frozenset({"Ceil", "Floor", "Hardmax", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"})
MEASURES = frozenset({"Shape", "Size"})
# With those that ModelOpt writes in the domain "trt".
QUANTIZES = frozenset(
    """QuantizeLinear TRT_FP4DynamicQuantize TRT_FP8QuantizeLinear TRT_INT4QuantizeLinear
    TRT_MXFP8DynamicQuantize""".split()  # noqa: SIM905
)
DEQUANTIZES = frozenset(
    """DequantizeLinear TRT_FP4QDQ TRT_FP8DequantizeLinear TRT_INT4DequantizeLinear
    TRT_MXFP8DequantizeLinear""".split()  # noqa: SIM905
)
QUANTIZERS = QUANTIZES | DEQUANTIZES | {"DynamicQuantizeLinear"}
LOOKUPS = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"})
# These take any number of operands.
VARIADIC = frozenset({"Concat", "Max", "Mean", "Min", "Sum"})
# TensorRT's parser states that it takes these only in fp32, and those not in bf16.
FP32_ONLY = frozenset({"BlackmanWindow", "HammingWindow", "HannWindow", "Range"})
NO_BF16 = FP32_ONLY | frozenset(
    """GlobalLpPool HardSwish LpNormalization LpPool Mish RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike""".split()  # noqa: SIM905
)

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_COUNTING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
# Operands that set a shape, an axis or a count rather than hold data.
_SHAPE_SLOTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("CumProd", "CumSum", "LogCumSumExp"), (1,)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Trilu", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "Loop"), (0,)),
    **dict.fromkeys(("Col2Im", "DFT", "Dropout"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "MaxUnpool": (2,),
    "NonMaxSuppression": (2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


def shape_slots(node: Node) -> tuple[int, ...]:
    return (1,) if node.op.startswith("Reduce") else _SHAPE_SLOTS.get(node.op, ())


def shape_operands(node: Node) -> Iterator[str]:
    for inner in all_nodes([node]):
        slots = shape_slots(inner)
        yield from (name for slot, name in enumerate(inner.inputs) if name and slot in slots)


def is_plugin(node: Node) -> bool:
    """A torch call has an oracle too, but what it computes is known."""
    return node.oracle is not None and node.domain != "aten"


def is_step(graph: Graph, node: Node) -> bool:
    """Whether a small change of a float can move the node's result by a whole step."""
    from_floats = node.op not in MEASURES and any(graph.dtype(name) in FLOAT_TYPES for name in node.reads)
    if node.op in DEQUANTIZES:
        return False
    if is_plugin(node) and "nms" in node.op.lower():
        return True
    return node.op in STEPS or (
        from_floats and any(graph.dtype(name) not in FLOAT_TYPES for name in node.writes)
    )


def is_random(node: Node, graph: Graph) -> bool:
    if node.op == "Dropout" and len(node.inputs) > 2 and node.inputs[2]:
        training = graph.constants.get(node.inputs[2])
        return training is None or bool(training.any())
    return node.op in _RANDOM or any(
        is_random(inner, graph) for body in node.bodies.values() for inner in body.nodes
    )


def random_tensors(graph: Graph, given: Container[str] = ()) -> set[str]:
    """Tensors that differ from run to run, even if those in `given` do not."""
    drawn = [name for node in graph.nodes if is_random(node, graph) for name in node.writes]
    return downstream(graph, drawn, stop=given)


def seeded(node: Node, anew: int | None = None) -> Node:
    """A node that draws the same values in each new session. Each `anew` gives others, whatever its seed."""
    node = node.with_bodies(
        lambda body: replace(body, nodes=tuple(seeded(each, anew) for each in body.nodes))
    )
    is_dropout = node.op == "Dropout" and len(node.inputs) > 2
    if not (is_dropout or node.op in _RANDOM):
        return node
    number = zlib.crc32(node.name.encode(), anew or 0) % (1 << 24)
    seed = number if is_dropout else float(number)
    return node.with_attributes(seed=node.attribute("seed", seed) if anew is None else seed)


def shaped_by_values(graph: Graph, static: Container[str]) -> set[str]:
    """Tensors whose shapes may depend on what the inputs hold."""
    deciding = (
        node
        for node in graph.nodes
        if node.op in _COUNTING or node.bodies or any(name not in static for name in shape_operands(node))
    )
    return downstream(graph, [name for node in deciding for name in node.writes])


def static_tensors(graph: Graph) -> set[str]:
    """Tensors that constants and shapes decide, whatever values the inputs hold."""
    static = set(graph.constants)
    for node in all_nodes(graph.nodes):
        if node.op in MEASURES or (static.issuperset(node.reads) and not is_random(node, graph)):
            static.update(node.writes)
    return static
