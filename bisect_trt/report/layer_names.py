"""The names by which trtexec reaches the layers that TensorRT's parser makes of a node."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

# The parser makes one layer of each of these, with the node's name.
ONE_LAYER = frozenset(
    op
    for group in (
        "Add Sub Mul Div Pow MatMul Conv Sqrt Reciprocal Neg Abs Exp Log Erf Sin Cos Floor Ceil Round",
        "Relu LeakyRelu Elu Selu Sigmoid HardSigmoid Softplus Tanh Softmax LayerNormalization",
        "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd MaxPool GlobalAveragePool",
        "Reshape Transpose Flatten Squeeze Unsqueeze Concat Expand Gather Identity Cast Where",
        "Greater Less Equal ArgMax ArgMin TopK",
    )
    for op in group.split()
)
# Of these it makes layers that all give floats. The first has the node's name, and the rest add "_" and a
# number that depends on the whole model.
FLOAT_LAYERS = frozenset(
    op
    for group in (
        "Gemm LogSoftmax Sum Mean Max Min Clip Gelu HardSwish Mish",
        "ConvTranspose AveragePool BatchNormalization InstanceNormalization",
        "ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp",
    )
    for op in group.split()
)


class Pins(NamedTuple):
    precisions: list[str]
    # trtexec sets the type of every output of a layer that is named here, so it holds only those of floats.
    output_types: list[str]


def pins_for(model: onnx.ModelProto, keep_fp32: Sequence[str]) -> Pins | None:
    """None where no names reach all the layers of these nodes, and those alone."""
    pins = Pins([], [])
    if not keep_fp32:
        return pins
    nodes, types = {node.name: node for node in model.graph.node}, _types(model)
    for name in keep_fp32:
        node = nodes.get(name)
        if node is None or any(char in ",'*" or not char.isprintable() for char in name):
            return None
        if not all(tensor in types for tensor in (*node.input[:1], *node.output)):
            return None
        gives_floats = [types[tensor] == onnx.TensorProto.FLOAT for tensor in node.output]
        if not any(gives_floats) and onnx.TensorProto.FLOAT not in map(types.get, node.input[:1]):
            continue
        namesakes = (other for other in nodes.values() if other.name.startswith(f"{name}_"))
        if node.op_type in ONE_LAYER:
            layers = [name]
        elif node.op_type in FLOAT_LAYERS and all(
            other.name in keep_fp32 and other.op_type == node.op_type for other in namesakes
        ):
            layers = [name, f"{name}_*"]
        else:
            return None
        pins.precisions.extend(layers)
        pins.output_types.extend(layers if all(gives_floats) else ())
    return pins


def _types(model: onnx.ModelProto) -> dict[str, int]:
    """Inferred with the weights as inputs, since inference copies the whole model."""
    graph = model.graph
    weights = [onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in graph.initializer]
    outline = onnx.helper.make_graph(graph.node, "outline", [*graph.input, *weights], graph.output)
    inferred = onnx.shape_inference.infer_shapes(
        onnx.helper.make_model(outline, opset_imports=model.opset_import)
    ).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    return {value.name: kind for value in values if (kind := value.type.tensor_type.elem_type)}
