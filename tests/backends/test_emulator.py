"""The emulator rounds after every node, which onnxruntime's own 16-bit mode does not."""

import ml_dtypes
import numpy as np
import pytest

from bisect_trt import BuildError, Emulator, InputError
from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.reference import Program
from tests.graph.models import X, case_of, cast_model, emulated, parse

SQUARE = parse("(float[n] x) => (float[n] y) { a = Mul(x, x)  y = Div(a, x) }")
TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def test_an_overflow_between_two_nodes_is_not_skipped():
    feeds = {"x": np.float32([300])}
    assert Emulator().run(cast_model(SQUARE, feeds, "fp16"), feeds)["y"].tolist() == [np.inf]
    (finding,) = emulated(SQUARE, feeds, "fp16").findings
    assert (finding.verdict, finding.cause, finding.node) == ("precision", "overflow", "A")


@pytest.mark.parametrize("precision", TYPES)
def test_it_gives_the_bits_of_arithmetic_in_the_type(precision):
    feeds = {"x": np.linspace(0.1, 9, 200, dtype=np.float32)}
    low = feeds["x"].astype(TYPES[precision])
    actual = Emulator().run(cast_model(SQUARE, feeds, precision), feeds)["y"]
    np.testing.assert_array_equal(actual, (low * low / low).astype(np.float32), strict=True)


def test_tf32_keeps_eleven_bits_of_a_products_operands_and_their_range():
    model = parse("(float[2,1] x) => (float[2,1] y) { y = MatMul(x, w) }", w=np.float32([[1]]))
    feeds = {"x": np.float32([[1 + 2**-10 + 2**-13], [2**100]])}
    assert Emulator(tf32=True).run(model, feeds)["y"].tolist() == [[1 + 2**-10], [2**100]]
    np.testing.assert_array_equal(Emulator().run(model, feeds)["y"], feeds["x"])


@pytest.mark.parametrize(
    "text",
    [
        "(float[2] y, int64[2] z) { y, z = TopK(x, k) }",
        "(float[4] y, float[1] z) { y, z = LayerNormalization(x, x) }",
    ],
)
def test_a_nodes_rounded_and_unrounded_results_are_not_mixed_up(text):
    result = emulated(parse(f"(float[4] x) => {text}", k=np.int64([2])), {"x": X}, "fp16")
    assert [(row.name, row.emulator_error < 0.01) for row in result.tensors] == [("y", True), ("z", True)]


@pytest.mark.parametrize("opset", [17, 22, 23])
def test_noise_is_of_the_given_size_and_new_in_each_run(opset):
    model = parse("(float[4] x) => (float[4] y) { y = Identity(x) }", opset)
    perturbed = emulate(case_of(model, {"x": X}).typed, tf32=False, noise=lambda node, slot: 0.01)
    program = Program(perturbed, ["y"])
    first, second = (program.run({"x": X})["y"] for _ in range(2))
    np.testing.assert_allclose([first, second], [X, X], rtol=0.01)
    assert (first != second).all()


def test_a_graph_it_cannot_run_is_a_build_error():
    with pytest.raises(BuildError, match="node 'Y'"):
        Emulator().run(parse("(float[4] x) => (float[4] y) { y = local.Plugin(x) }"), {"x": X})


@pytest.mark.parametrize("node", ["Add(x, low)", "Concat<axis=0>(x, x, low)", "Where(flags, low, x)"])
def test_operands_of_two_types_are_refused_as_tensorrt_refuses_them(node):
    text = f"(float[4] x) => (float[n] y) {{ low = Cast<to=10>(x)  y = {node} }}"
    model = parse(text, flags=np.ones(4, bool))
    with pytest.raises(InputError, match=r"Node 'Y' .* 'low' in float16"):
        emulated(model, {"x": X})
    with pytest.raises(BuildError, match="'x' in float32"):
        Emulator().run(model, {"x": X})


def test_operands_that_may_differ_in_type_are_not_refused():
    model = parse("(float[4] x) => (float[4] y) { y = Pow(x, two) }", two=np.float16(2))
    assert emulated(model, {"x": X}).verdict == "healthy"
