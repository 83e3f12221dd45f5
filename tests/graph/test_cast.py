"""What the engine is given: which nodes are cast, and that the result is a valid model."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from bisect_trt.backends.tensorrt import installed
from bisect_trt.backends.tensorrt.build import build_error
from bisect_trt.graph.cast import raise_nodes, with_boundary_casts
from bisect_trt.graph.export import to_model
from bisect_trt.graph.load import load_model
from tests.graph.models import (
    FLOAT,
    LOW,
    PRECISIONS,
    X,
    case_of,
    cast_model,
    emulated,
    operand_types,
    parse,
)

CASES = sorted(path.parent for path in (Path(__file__).parents[2] / "fixtures/cases").glob("*/case.json"))
needs_rtx = pytest.mark.skipif("tensorrt-rtx" not in installed(), reason="tensorrt-rtx is not installed")
IMAGE = "(float[1,1,2,2] x) => (float[n,c,h,w] y)"
BODIES = {
    "if": """(float[4] x) => (float[4] y) {
        a = Tanh(x)  total = ReduceSum<keepdims=0>(a)  zero = Constant<value_float=0.0>()
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = yes () => (float[4] inner) { inner = Mul(a, x) },
            else_branch = no () => (float[4] other) { other = Identity(a) }> }""",
    "loop": """(float[4] x) => (float[4] y, float[3,4] all) {
        a = Tanh(x)  count = Constant<value_int=3>()
        y, all = Loop(count, "", x) <body = step (int64 i, bool go, float[4] sum)
            => (bool on, float[4] inner, float[4] each)
            { on = Identity(go)  inner = Add(sum, a)  each = Sin(inner) }> }""",
    "scan": """(float[4] x) => (float y, float[4] all) {
        a = ReduceMax<keepdims=0>(x)
        y, all = Scan(a, x) <num_scan_inputs=1, body = step (float sum, float item)
            => (float inner, float each) { inner = Add(sum, item)  each = Mul(inner, a) }> }""",
    "nested": """(float[4] x) => (float[4] y) {
        a = Tanh(x)  count = Constant<value_int=3>()
        y = Loop(count, "", x) <body = step (int64 i, bool go, float[4] sum) => (bool on, float[4] next) {
            on = Identity(go)  later = Cast<to=9>(i)
            next = If(later) <
                then_branch = yes () => (float[4] inner) { inner = Mul(sum, a) },
                else_branch = no () => (float[4] ones) { ones = Constant<value=float[4]{1,1,1,1}>() }>
        }> }""",
}


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_a_fixture_casts_to_a_valid_graph_that_builds_unless_its_case_says_otherwise(folder):
    case = json.loads((folder / "case.json").read_text())
    arguments = folder / "graph.onnx", folder / "inputs.json", case["precision"]
    model = cast_model(*arguments)
    if "tensorrt-rtx" not in installed():
        pytest.skip("tensorrt-rtx is not installed")
    build = case_of(*arguments).build
    error = build_error(model.SerializeToString(), feeds=build.feeds, settings=build.settings)
    assert (error is not None) == (case["tensorrt"] == "build_failure"), error


@pytest.mark.parametrize("precision", LOW)
def test_nodes_are_cast_and_the_boundary_stays_fp32(precision):
    model = cast_model(
        parse("(float[4] x) => (float[4] y) { a = Cos(x) y = Add(a, w) }", w=X), None, precision
    )
    types, low = operand_types(model), LOW[precision]
    assert (types["A"], types["Y"]) == ([low], [low, low])
    ends = (*model.graph.input, *model.graph.output)
    assert [(end.name, end.type.tensor_type.elem_type) for end in ends] == [("x", FLOAT), ("y", FLOAT)]
    assert model.opset_import[0].version == (22 if precision == "bf16" else 17)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_constants_are_clamped_to_the_finite_range(precision, dtype):
    most = np.finfo(np.float32).max
    text = """(float[4] x) => (float[4] y) {
        shape = Shape(x)  floor = ConstantOfShape<value=float[1]{-3.4028234e38}>(shape)
        a = Max(x, floor)  y = Min(a, w) }"""
    model = cast_model(parse(text, w=np.float32([most, -most, -np.inf, 1])), {"x": X}, precision)
    (fill,) = (node.attribute[0].t for node in model.graph.node if node.name == "FLOOR")
    largest = float(ml_dtypes.finfo(dtype).max)
    assert onnx.numpy_helper.to_array(model.graph.initializer[0]).tolist() == [largest, -largest, -np.inf, 1]
    assert onnx.numpy_helper.to_array(fill).tolist() == [-largest]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", BODIES)
def test_bodies_are_cast_with_what_they_capture(kind, precision):
    model = parse(BODIES[kind])
    assert set(operand_types(cast_model(model, {"x": X}, precision))["INNER"]) == {LOW.get(precision, FLOAT)}
    result = emulated(model, {"x": X}, precision)
    assert result.verdict == "healthy"
    assert (0 < max(row.error for row in result.outputs) < 0.02) == (precision != "fp32")


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("kind", BODIES)
def test_a_body_and_what_it_captures_can_each_be_kept_in_fp32(kind, precision):
    model = parse(BODIES[kind])
    for kept, inner in ("Y", FLOAT), ("A", LOW[precision]):
        types = operand_types(cast_model(model, {"x": X}, precision, keep_fp32=[kept]))
        assert set(types["INNER"]) == {inner}
        assert (types["A"] == [FLOAT]) == (kept == "A")
        assert emulated(model, {"x": X}, precision, keep_fp32=[kept]).verdict == "healthy"


@pytest.mark.parametrize("precision", LOW)
def test_nodes_that_compute_a_shape_stay_in_fp32(precision):
    text = """(float[n] x) => (float[m] y) {
        size = Shape(x)  real = Cast<to=1>(size)  half = Div(real, two)  end = Cast<to=7>(half)
        start = Constant<value_ints=[0]>()  y = Slice(x, start, end) }"""
    result = emulated(parse(text, two=np.float32([2])), {"x": np.ones(4099, np.float32)}, precision)
    assert result.left_in_fp32 == dict.fromkeys(("REAL", "HALF", "END"), "it computes a shape")
    assert (result.verdict, result.tensors[-1].shape) == ("healthy", (2049,))


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_quantized_nodes_are_left_as_they_are(dtype, precision):
    text = """(float[1,20] x) => (float[1,20] y) {
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        dw = DequantizeLinear(w, scale, zero)  m = MatMul(d, dw)  y = Relu(m) }"""
    weights = {"scale": np.array(0.5, np.float32), "zero": np.zeros((), dtype), "w": np.eye(20).astype(dtype)}
    model, feeds = parse(text, 21, **weights), {"x": np.full((1, 20), 1.5, np.float32)}
    cast = cast_model(model, feeds, precision)
    assert {weight.name: weight.data_type for weight in cast.graph.initializer} == {
        weight.name: weight.data_type for weight in model.graph.initializer
    }
    assert case_of(model, feeds, precision).expected["y"].tolist() == [[0.75] * 20]
    result = emulated(model, feeds, precision)
    assert result.verdict == "healthy"
    assert result.left_in_fp32 == dict.fromkeys(("Q", "D", "DW", "M"), "it is quantized")


@needs_rtx
@pytest.mark.parametrize(
    "node",
    ["HardSwish(a)", "Mish(a)", "LpNormalization(a)", "LpPool<kernel_shape=[2,2]>(a)", "RandomNormalLike(a)"],
)
def test_operators_that_tensorrt_refuses_in_bf16_stay_in_fp32(node):
    model = parse(f"{IMAGE} {{ a = Cos(x)  y = {node} }}", 18)
    assert build_error(cast_model(model, None, "bf16").SerializeToString()) is None
    assert emulated(model, None, "bf16").left_in_fp32 == {
        "Y": f"TensorRT does not take {model.graph.node[1].op_type} in bf16"
    }
    assert not emulated(model, None, "fp16").left_in_fp32


@pytest.mark.skipif(not onnx.defs.has("BitCast"), reason="this onnx has no BitCast")
@pytest.mark.parametrize("precision", LOW)
def test_a_bit_cast_keeps_its_width(precision):
    model = parse("(float[4] x) => (int32[4] y) { y = BitCast<to=6>(x) }", 26)
    assert operand_types(cast_model(model, None, precision))["Y"] == [FLOAT]


def test_a_model_with_no_default_domain_gets_one_for_its_casts():
    model = parse("(float[4] x) => (float[4] y) { y = ai.onnx.ml.Binarizer(x) }")
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    assert emulated(model, {"x": X}, "fp16").verdict == "healthy"


@pytest.mark.parametrize("kind", BODIES)
def test_a_node_inside_a_body_is_raised_alone(kind):
    typed = load_model(low := cast_model(parse(BODIES[kind]), {"x": X}, "fp16")).fitted({"x": X})
    raised = to_model(with_boundary_casts(raise_nodes(typed, {"INNER"})))
    before, after = operand_types(low), operand_types(raised)
    # A holder passes in fp32 the state that the node writes.
    holders = {name for name, node in typed.at_any_depth.items() if node.bodies}
    assert {name for name in before if after[name] != before[name]} - holders == {"INNER"}
    assert set(after["INNER"]) == {FLOAT}
