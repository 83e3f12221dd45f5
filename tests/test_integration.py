"""Mistakes in the code around an engine, and our own build beside saved outputs."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from bisect_trt import BuildError, Result, bisect
from bisect_trt.status import exit_status
from bisect_trt.tensors.feeds import load_observed
from tests import mistaken as m
from tests.planted import GraphBuilder, Planted, case, chain, deployed

GRAPH = """<ir_version: 8, opset_import: ["": 18]>
g (float[2,3,4,6] image, int64[2,6] ids, int64[2,6] kinds)
=> (float[2,3,4,6] map, float[2,6,5] a, float[2,6,5] b) {
    [conv] c = Conv<pads=[1,1,1,1]>(image, kernel, shift)
    [squash] t = Tanh(c)
    [last] map = Add(t, lift)
    [lookup] w = Gather(words, ids)
    [kind] k = Gather(kind_table, kinds)
    [both] s = Add(w, k)
    [mix] p = MatMul(s, weight)
    [bias] a = Add(p, offset)
    [other] b = Sigmoid(s)
}"""
MODEL, RANDOM = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
SIZES = {"kernel": (3, 3, 3, 3), "shift": 3, "lift": 6, "words": (50, 5), "kind_table": (50, 5)}
MODEL.graph.initializer.extend(
    numpy_helper.from_array(RANDOM.standard_normal(shape, np.float32) / 3, name)
    for name, shape in (SIZES | {"weight": (5, 5), "offset": 5}).items()
)
SAMPLES = [
    {
        "image": RANDOM.standard_normal((2, 3, 4, 6)).astype("f2").astype("f4"),
        "ids": RANDOM.integers(1, 50, (2, 6)),
        "kinds": RANDOM.integers(1, 50, (2, 6)),
    }
    for _ in range(3)
]
ENGINE = m.right_engine(MODEL, SAMPLES[0], "fp16")
MISTAKES = {
    "NHWC in": (m.going_in(m.in_order(0, 2, 3, 1), "image"), "layout", "image"),
    "NCHW in": (m.going_in(m.in_order(0, 3, 1, 2), "image"), "layout", "image"),
    "read as NHWC": (m.going_in(m.read_as(0, 2, 3, 1), "image"), "layout", "image"),
    "not contiguous": (m.going_in(m.fortran, "ids"), "layout", "ids"),
    "NHWC out": (m.coming_out(m.in_order(0, 2, 3, 1), "map"), "layout", "map"),
    "NHWC out, so shaped": (m.coming_out(lambda y: y.transpose(0, 2, 3, 1), "map"), "layout", "map"),
    "out read as NHWC": (m.coming_out(m.read_as(0, 2, 3, 1), "map"), "layout", "map"),
    "BGR in": (m.going_in(m.bgr, "image"), "swapped_channels", "image"),
    "BGR out": (m.coming_out(m.bgr, "map"), "swapped_channels", "map"),
    "int64 for int32": (m.going_in(m.mistyped("i8", "i4"), "ids", "kinds"), "data_type", "ids"),
    "fp16 for fp32": (m.going_in(m.mistyped("f2", "f4"), "image"), "data_type", "image"),
    "fp32 for fp16": (m.going_in(m.mistyped("f4", "f2"), "image"), "data_type", "image"),
    "fp16 read as fp32": (m.coming_out(m.misread("f2", "f4"), "a", "b"), "data_type", "a"),
    "fp32 read as fp16": (m.coming_out(m.misread("f4", "f2"), "b"), "data_type", "b"),
    "fp32 read as fp64": (m.coming_out(m.misread("f4", "f8"), "b"), "data_type", "b"),
    "inputs swapped": (m.swapped_inputs("ids", "kinds"), "swapped_buffers", "ids"),
    "outputs swapped": (m.swapped_outputs("a", "b"), "swapped_buffers", "a"),
    "outputs of two shapes swapped": (m.swapped_outputs("map", "b"), "swapped_buffers", "map"),
    "first item in": (m.going_in(m.first_item, *SAMPLES[0]), "first_item_only", "image"),
    "first item out": (m.coming_out(m.first_item, "b"), "first_item_only", "b"),
    "input never written": (m.going_in(np.zeros_like, "kinds"), "unwritten_buffer", "kinds"),
    "output never written": (m.coming_out(np.zeros_like, "a"), "unwritten_buffer", "a"),
    "input copied once": (m.copied_once("ids"), "stale_buffer", "ids"),
    "one output read early": (m.read_too_early("a"), "stale_buffer", "a"),
    "all read early": (m.read_too_early("map", "a", "b"), "stale_buffer", "map"),
}


def judged(observed, model=MODEL, inputs=SAMPLES, precision="fp16", backend="emulator"):
    return bisect(model, inputs, precision, backend, 2, observed=observed, progress=False)


def summary(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize(("code", "cause", "tensor"), MISTAKES.values(), ids=MISTAKES)
def test_each_mistake_is_named_with_its_tensor(code, cause, tensor):
    result = judged(code(ENGINE, SAMPLES))
    assert (result.verdict, *((each.cause, each.tensor) for each in result.findings)) == (
        "integration",
        (cause, tensor),
    )


def test_the_result_says_what_to_change_and_has_nothing_to_file(tmp_path):
    result = judged(MISTAKES["BGR in"][0](ENGINE, SAMPLES))
    text = summary(result)
    assert "The channels of the input 'image' were swapped along axis 1" in text
    assert "Fix Put the channels in the model's order." in text
    assert not any(words in text for words in ("Node", "Reproducer", "issue.md", "Rebuild"))
    assert exit_status(result) == 1
    assert {path.name for path in result.save(tmp_path).iterdir()} >= {"report.html", "result.json"}
    assert not list(tmp_path.rglob("issue.md"))
    assert Result.load(tmp_path).findings == result.findings


def test_ids_past_the_end_of_a_table_give_the_zeros_that_tensorrt_gives():
    feeds = SAMPLES[0]
    ids = m.mistyped("i4", "i8")(feeds["ids"])
    emptied = onnx.ModelProto.FromString(MODEL.SerializeToString())
    words = next(each for each in emptied.graph.initializer if each.name == "words")
    words.CopyFrom(numpy_helper.from_array(np.pad(numpy_helper.to_array(words), [(0, 1), (0, 0)]), "words"))
    saved = m.right_engine(emptied, feeds, "fp16")(feeds | {"ids": np.minimum(ids, 50)})
    explanation = judged(saved, inputs=feeds).findings[0].explanation
    assert explanation == "The input 'ids' was copied as int32, and the engine reads int64."


def test_what_lies_past_the_copied_bytes_may_be_anything():
    def copy(image):
        return m.memcpy(image.astype("f2"), "f4", image.shape, rest=0x3F)

    assert judged(m.going_in(copy, "image")(ENGINE, SAMPLES)).findings[0].cause == "data_type"


def test_a_16_bit_buffer_says_which_rounding_to_allow_for():
    saved = m.coming_out(m.misread("f2", "f4"), "map", "a", "b")(ENGINE, SAMPLES)
    assert judged(saved, precision="fp32").findings[0].cause == "data_type"


def test_a_mistake_that_leaves_something_else_wrong_is_not_named():
    saved = MISTAKES["BGR in"][0](ENGINE, SAMPLES)
    assert judged([each | {"a": each["a"] * 1.05} for each in saved]).verdict == "miscompile"
    assert judged([*saved[:2], saved[2] | {"map": -saved[2]["map"]}]).verdict == "miscompile"


@pytest.mark.parametrize("node", ["conv", "squash", "lookup", "mix"])
@pytest.mark.parametrize("value", [0, np.inf, np.nan, None])
def test_no_mistake_is_named_for_a_miscompile(node, value):
    fault = Planted(node) if value is None else Planted(node, change=lambda a: np.full_like(a, value))
    assert judged(fault.run(MODEL, SAMPLES[0]), inputs=SAMPLES[0]).verdict == "miscompile"


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_output_of_inf_or_nan_is_no_unwritten_buffer(value):
    saved = m.coming_out(lambda a: np.full_like(a, value), "a")(ENGINE, SAMPLES)
    assert judged(saved).verdict == "miscompile"


def test_zeros_in_an_output_with_no_bias_are_only_a_note():
    model, feeds = chain(2)
    result = judged({"n1:0": np.zeros((2, 8), "f4")}, model, feeds)
    assert result.verdict == "miscompile"
    assert "so could this mistake in your code. The buffer of 'n1:0' was never written" in summary(result)


def test_zeros_that_a_node_could_have_given_are_only_a_note():
    build = GraphBuilder()
    x = build.input("x", np.float32([[23, 34, 5, 9]]))
    model, feeds = build.model(build.dense("dense", build.add("scale", "Mul", x, build.constant(0.01)), 4, 8))
    result = judged(Planted("scale", change=np.zeros_like).run(model, feeds), model, feeds)
    assert result.verdict == "miscompile"
    assert "so could this mistake in your code. The engine's buffer for the input 'x'" in summary(result)


def test_zeros_from_a_few_nodes_or_from_our_own_build_too_are_a_miscompile():
    build = GraphBuilder()
    x = build.input("x", np.float32([[23, 34, 5, 9]]))
    model, feeds = build.model(build.add("dense", "Gemm", x, build.weight(4, 8), build.weight(8)))
    assert judged({"dense:0": np.zeros((1, 8), "f4")}, model, feeds).verdict == "miscompile"
    faulty = Planted("bias", change=np.zeros_like)
    result = judged(faulty.run(MODEL, SAMPLES[0]), MODEL, SAMPLES[0], None, faulty)
    assert (result.verdict, result.findings[0].node) == ("miscompile", "bias")


def test_a_mistake_is_named_around_an_fp16_engine_with_no_precision_given():
    assert judged(MISTAKES["BGR in"][0](ENGINE, SAMPLES), precision=None).verdict == "integration"


def test_a_mask_does_not_widen_what_counts_as_rounding():
    build = GraphBuilder()
    x = build.input("x", build.random.standard_normal((4, 8)).astype("f4"))
    hidden = build.add("hidden", "Sub", build.constant(1), build.input("mask", np.ones((4, 8), "f4")))
    bias = build.add("bias", "Mul", hidden, build.constant(-10000))
    model, feeds = build.model(build.add("weights", "Softmax", build.add("scores", "Add", x, bias)))
    saved = m.going_in(m.fortran, "x")(m.right_engine(model, feeds, "fp16"), [feeds])
    result = judged(saved, model, feeds)
    assert (result.verdict, result.findings[0].mismatch.wrong_elements > 20) == ("integration", True)


def test_nonsense_behind_a_near_tie_is_not_healthy():
    model, inputs, _ = deployed("class_offset_nms")
    feeds = dict(np.load(inputs))
    engine = m.right_engine(model, feeds, "fp32")
    ((name, boxes),) = engine(feeds).items()

    def verdict(saved):
        return judged(saved, model, feeds, "fp32").verdict

    assert verdict({name: boxes[::-1][3:]}) == "healthy"
    for nonsense in np.zeros_like(boxes), np.full_like(boxes, np.nan), boxes * 3 + 1:
        assert verdict({name: nonsense}) == "untested"
    assert verdict(m.coming_out(m.fortran, name)(engine, [feeds])) == "integration"


def test_an_overflow_stays_a_precision_fault():
    model, inputs, _ = case("layer_norm_pow")
    feeds = load_observed(inputs)[0]
    saved = m.right_engine(model, feeds, "fp16")(feeds)
    assert judged(saved, model, feeds).verdict == "precision"
    unsaid = judged(saved, model, feeds, None)
    assert unsaid.verdict == "miscompile"
    assert "rounding in fp16 explains this" in summary(unsaid)


def test_the_emulator_is_not_passed_off_as_a_build():
    model, feeds = chain(8)
    for backend in "emulator", None:
        result = judged(Planted("n3").run(model, feeds), model, feeds, None, backend)
        assert (result.verdict, result.backend, result.rebuild) == ("miscompile", "observed", None)


class Right(Planted):
    def __init__(self):
        super().__init__(None)


def test_where_our_build_is_right_the_difference_is_theirs():
    model, feeds = chain(8)
    result = judged(Planted("n3").run(model, feeds), model, feeds, None, Right())
    assert (result.verdict, result.rebuild.verdict) == ("miscompile", "healthy")
    assert "the model is right. So the difference lies in your build or your code." in summary(result)


@pytest.mark.parametrize(
    ("theirs", "is_same"), [(Planted("n3"), True), (Planted("n3", change=np.exp), False)]
)
def test_where_our_build_is_wrong_too_the_user_gets_its_reproducer(theirs, is_same, tmp_path):
    model, feeds = chain(8)
    result = judged(theirs.run(model, feeds), model, feeds, None, Planted("n3"))
    assert (result.backend, result.findings[0].nodes, result.findings[0].verified) == (
        "Planted",
        ("n3",),
        True,
    )
    assert result.rebuild.same_fault is is_same
    assert ("shows the same fault as the saved outputs" in summary(result)) is is_same
    assert Result.load(result.save(tmp_path)).rebuild == result.rebuild


def test_a_layout_that_our_own_engine_mixes_up_is_a_miscompile():
    faulty = Planted("last", change=lambda array: array[:, ::-1])
    saved = faulty.run(MODEL, SAMPLES[0])
    assert judged(saved, inputs=SAMPLES[0], precision=None, backend=Right()).verdict == "integration"
    result = judged(saved, inputs=SAMPLES[0], precision=None, backend=faulty)
    assert (result.verdict, result.findings[0].node, result.rebuild.same_fault) == (
        "miscompile",
        "last",
        True,
    )


def test_another_fault_of_our_build_does_not_replace_theirs():
    model, feeds = chain(2)
    result = judged(Planted("n1").run(model, feeds), model, feeds, None, Refuses())
    assert (result.verdict, result.backend, result.rebuild.verdict) == (
        "miscompile",
        "observed",
        "build_failure",
    )


class Refuses:
    def run(self, model, feeds):
        raise BuildError("no tactic")
