"""From the user's model and options to what is built and what it is compared with."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import bisect_trt
from bisect_trt import InputError
from bisect_trt.case.prepare import prepare
from bisect_trt.options import Options
from tests.graph.models import FLOAT, FLOAT16, X, case_of, cast_model, emulated, operand_types, parse
from tests.planted import GraphBuilder, Planted
from tests.reduce.in_process import in_process

LAYERS = parse(
    """(float[4] x) => (float[4] y) {
        norm1 = Mul(x, w)  norm2 = Add(norm1, b)  act = Tanh(norm2)  y = Mul(act, w) }""",
    w=X / 3,
    b=X / 7,
)
SCALE = "({0}[4] x) => ({0}[4] y) {{ a = Mul(x, w)  y = Tanh(a) }}"
TYPED = {
    "fp16": (parse(SCALE.format("float16"), w=X.astype(np.float16)), np.float16),
    "bf16": (parse(SCALE.format("bfloat16"), w=X.astype(ml_dtypes.bfloat16)), ml_dtypes.bfloat16),
    "mixed": (
        parse(
            """(float16[4] x) => (float[4] y) { a = Mul(x, w)  wide = Cast<to=1>(a)  y = Tanh(wide) }""",
            w=X.astype(np.float16),
        ),
        np.float16,
    ),
}


class Recorder:
    """Saves the first model that has the user's outputs alone."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, model, feeds):
        if len(model.graph.output) == 1:
            onnx.save(model, self.folder / f"{feeds['x'].dtype.name}.onnx")
        return bisect_trt.Emulator().run(model, feeds)


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    return Recorder(tmp_path_factory.mktemp("recorded"))


@pytest.mark.parametrize("kind", TYPED)
def test_a_16_bit_model_reaches_the_backend_untouched(kind, recorder):
    model, dtype = TYPED[kind]
    result = bisect_trt.bisect(model, {"x": X.astype(dtype)}, backend=recorder, jobs=1, progress=False)
    assert (result.verdict, result.precision) == ("healthy", kind.replace("mixed", "fp16"))
    received = onnx.load(recorder.folder / f"{np.dtype(dtype).name}.onnx")
    assert onnx.printer.to_text(received.graph) == onnx.printer.to_text(model.graph)
    assert result.left_in_fp32 == ({"Y": "the model has it so"} if kind == "mixed" else {})


def test_a_16_bit_model_can_be_raised_to_fp32_but_not_cast_to_the_other_type():
    model, _ = TYPED["fp16"]
    assert operand_types(cast_model(model, None, "fp32")) == {"A": [FLOAT, FLOAT], "Y": [FLOAT]}
    with pytest.raises(InputError, match="already fp16"):
        emulated(model, None, "bf16")


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("ACT", {"ACT"}),
        ("Mul", {"NORM1", "Y"}),
        ("NORM*", {"NORM1", "NORM2"}),
        (r"NORM\d|Y", {"NORM1", "NORM2", "Y"}),
        ("Tanh, NORM1", {"ACT", "NORM1"}),
    ],
)
def test_keep_fp32_takes_names_operators_globs_and_regular_expressions(pattern, kept):
    result = emulated(LAYERS, {"x": X}, "fp16", keep_fp32=[pattern])
    assert result.left_in_fp32 == dict.fromkeys(kept, "it was asked for")


def test_a_pattern_that_matches_nothing_gets_the_closest_name():
    with pytest.raises(InputError, match=r"matches 'NORM\('.*closest is 'NORM\d'"):
        emulated(LAYERS, {"x": X}, "fp16", keep_fp32=["NORM("])


def test_kept_nodes_read_their_inputs_weights_and_each_other_unrounded():
    model = cast_model(LAYERS, {"x": X}, "fp16", keep_fp32=["NORM*"])
    operands = {node.name: list(node.input) for node in model.graph.node}
    weights = {weight.name: onnx.numpy_helper.to_array(weight) for weight in model.graph.initializer}
    assert (operands["NORM1"], operands["NORM2"]) == (["x", "w"], ["norm1", "b"])
    np.testing.assert_array_equal([weights["w"], weights["b"]], [X / 3, X / 7])
    assert operand_types(model)["Y"] == [FLOAT16, FLOAT16]


def test_the_reference_supplies_a_constant_that_the_16_bit_model_lost():
    text = "({0}[4] x) => ({0}[4] y) {{ a = Add(x, tiny)  y = Div(x, a) }}"
    original = parse(text.format("float"), tiny=np.float32([1e-12]))
    typed = parse(text.format("float16"), tiny=np.float16([0]))
    feeds = {"x": np.float16([0, 1, 2, 3])}
    (finding,) = emulated(typed, feeds, reference=original).findings
    assert (finding.cause, finding.node) == ("underflow", "A")
    raised = case_of(typed, feeds, "fp32", reference=original)
    assert raised.expected["y"].tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[4] x) => (float[4] y) { y = Neg(x) }", "another model"),
        ("(float[4] x) => (float[4] z) { z = Neg(x) }", "'y' is an input or output of only one"),
        ("(float[4] u) => (float[4] y) { y = Neg(u) }", "'u' is an input or output of only one"),
    ],
)
def test_a_reference_that_is_another_model_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        emulated(TYPED["fp16"][0], {"x": X.astype(np.float16)}, reference=parse(text))


@pytest.mark.parametrize(
    ("precision", "strongly_typed", "flag"),
    [(None, False, None), ("fp16", False, "fp16"), ("fp16", True, None)],
)
def test_on_tensorrt_10_a_16_bit_model_is_weakly_typed_when_its_type_is_asked_for(
    precision, strongly_typed, flag
):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        mixed (float16[4] x) => (float[4] y) {
            [low] half = Add(x, x)
            [up] full = Cast <to = 1> (half)
            [square] y = Mul(full, full)
        }""")
    feeds = {"x": np.float16([1, 2, 3, 4])}
    case = prepare(model, feeds, Options(strongly_typed=strongly_typed)).case(feeds, precision, True)
    assert (case.build.settings.typing, case.build.settings.weak_precision) == (
        "weak" if flag else "strong",
        flag,
    )
    assert [node.name for node in case.build.graph.nodes] == ["low", "up", "square"]
    # The builder is free to lower what the model has in fp32, unless it is told to keep it.
    assert ("square" in case.low_nodes) == bool(flag)
    kept = case.keeping(["square"])
    assert "square" not in kept.low_nodes and kept.build.keep_fp32 == ("square",) * bool(flag)


@pytest.mark.parametrize(
    ("precision", "verdict"), [("fp32", "miscompile"), ("tf32", "healthy"), (None, "healthy")]
)
def test_tf32_is_allowed_for_unless_it_is_known_to_be_off(precision, verdict):
    build = GraphBuilder()
    tensor = build.input("x", build.random.standard_normal((8, 256)).astype(np.float32))
    case = build.model(build.add("product", "MatMul", tensor, build.weight(256, 8)))
    assert (
        in_process(case, Planted("product", change=lambda array: array * 1.0001), precision).verdict
        == verdict
    )
