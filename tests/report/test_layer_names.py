"""The names that trtexec is given, against the layers that a real parser makes."""

from fnmatch import fnmatchcase

import onnx.parser
import pytest

from bisect_trt.report.layer_names import FLOAT_LAYERS, ONE_LAYER, pins_for
from tests.report.saved_results import needs_rtx

HEAD = """<ir_version: 10, opset_import: ["": 20]>
g (float[2,2,2,2] x, float[2,2] m, bool b) => (float[] y)
<float k = {2}, int64[1] i = {1}, int64[1] n = {16},
 float[2] w = {1, 2}, float[2,2,1,1] kernel = {1, 2, 3, 4}>
"""
CALLS = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Pow", "Greater", "Less", "Equal"], "(x, w)"),
    "LayerNormalization": "(x, w)",
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), "(x, x, k)"),
    **dict.fromkeys(("Conv", "ConvTranspose"), "(x, kernel)"),
    **dict.fromkeys(("MaxPool", "AveragePool"), "<kernel_shape = [2, 2]>(x)"),
    **dict.fromkeys(("Gather", "Unsqueeze", "Expand", "TopK"), "(x, i)"),
    "MatMul": "(x, m)",
    "Gemm": "<alpha = 2.0, beta = 3.0>(m, m, w)",
    "Clip": "(x, k)",
    "Reshape": "(x, n)",
    "Concat": "<axis = 0>(x, x)",
    "Cast": "<to = 7>(x)",
    "Where": "(b, x, k)",
    "BatchNormalization": "(x, w, w, w, w)",
    "InstanceNormalization": "(x, w, w)",
}


def model_of(nodes):
    return onnx.parser.parse_model(f"{HEAD} {{ {nodes} }}")


@needs_rtx
@pytest.mark.parametrize("op", sorted(ONE_LAYER | FLOAT_LAYERS))
def test_the_names_reach_every_layer_of_the_node_and_no_other(op):
    import tensorrt_rtx as trt

    written = "v, at" if op == "TopK" else "v"
    model = model_of(f"[node] {written} = {op}{CALLS.get(op, '(x)')}  [node2] y = Cast<to = 1>(v)")
    pins = pins_for(model, ["node"])
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString())
    layers = map(network.get_layer, range(network.num_layers))
    for layer in (each for each in layers if each.type != trt.LayerType.CONSTANT):
        is_pinned = any(fnmatchcase(layer.name, name) for name in pins.precisions)
        assert is_pinned == ("[ONNX Layer: node]" in layer.metadata), layer.name
        gives_floats = all(layer.get_output(i).dtype == trt.float32 for i in range(layer.num_outputs))
        assert any(fnmatchcase(layer.name, name) for name in pins.output_types) == (
            is_pinned and gives_floats
        )


@pytest.mark.parametrize(
    ("nodes", "kept"),
    [
        ("[a] v = ReduceL2(x)  [a_1] y = Relu(v)", "a"),
        ("[a] y = LpNormalization(x)", "a"),
        ('["a,b"] y = Relu(x)', "a,b"),
        (
            """y = If<then_branch = t () => (p) { [a] p = Relu(x) },
                      else_branch = e () => (q) { q = Neg(x) }>(b)""",
            "a",
        ),
    ],
)
def test_there_are_no_names_where_trtexec_would_pin_other_layers(nodes, kept):
    assert pins_for(model_of(nodes), [kept]) is None
