"""Old opsets: raising one changes neither the meaning nor the names, even to the oldest parser."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from bisect_trt import InputError
from bisect_trt.graph.export import to_model
from tests.backends.fake_tensorrt import check_readable
from tests.graph.models import BFLOAT16, case_of, parse

WEIGHTS = {
    "scales": np.float32([1, 1, 1.5, 2]),
    "index": np.int64([[[[1, 0, 2]]]]),
    "update": np.float32([[[[7, 8, 9]]]]),
    "channel": np.float32([0.5, 2, 3, 4]),
    "group": np.float32([0.5, 2]),
    "grid": np.float32([[[[0.3, -0.4], [0.9, 0.1]]]]),
    "boxes": np.float32([[0, 0, 2, 1.5]]),
    "rows": np.int64([[0]]),
    "batch": np.int64([0]),
}
NODES = [
    (7, "Upsample<scales=[1.0,1.0,2.0,2.0]>(x)"),
    (7, "BatchNormalization(x, channel, channel, channel, channel)"),
    (9, 'Upsample<mode="linear">(x, scales)'),
    (9, "Upsample(x, scales)"),
    (9, "Scatter<axis=3>(x, index, update)"),
    (9, "Slice<starts=[1], ends=[3], axes=[1]>(x)"),
    (9, "Dropout(x)"),
    (10, "Resize(x, scales)"),
    (10, 'Resize<mode="linear">(x, scales)'),
    (10, "Clip<min=0.1>(x)"),
    (10, "Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)"),
    (10, "RoiAlign<output_height=2, output_width=2>(x, boxes, batch)"),
    (11, "Softmax(x)"),
    (11, "LogSoftmax<axis=2>(x)"),
    (11, "Hardmax(x)"),
    (11, "ReduceSum<axes=[1]>(x)"),
    (11, "MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
    (13, "ReduceMean<axes=[1,2]>(x)"),
    (13, "Split<axis=1>(x)"),
    (13, "ScatterND(x, rows, x)"),
    (11, "Split<axis=1, split=[4]>(x)"),
    (16, 'GridSample<mode="bilinear">(x, grid)'),
    (16, 'GridSample<mode="nearest">(x, grid)'),
    (17, "GlobalLpPool(x)"),
    (18, "GroupNormalization<num_groups=2>(x, group, group)"),
]


@pytest.mark.parametrize(("opset", "node"), NODES)
def test_raising_the_opset_keeps_values_and_names(opset, node):
    model = parse(f"(float[1,4,3,3] x) => (float[n,c,h,w] y) {{ a = {node}  y = Cos(a) }}", opset, **WEIGHTS)
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 4, 3, 3), np.float32)}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    subject = case_of(model, feeds, "bf16")
    np.testing.assert_allclose(subject.expected["y"], expected, atol=1e-5)
    assert {name.partition("/")[0] for name in subject.node_names} == {"A", "Y"}
    assert (subject.graph.node("Y").inputs, subject.graph.outputs) == (("a",), ("y",))
    assert subject.typed.dtype(subject.typed.node("Y").inputs[0]) == BFLOAT16
    check_readable(to_model(subject.build.graph).SerializeToString(), (10, 0))


def test_bicubic_sampling_holds_the_opset_back():
    text = (
        """(float[1,4,3,3] x) => (float[1,4,1,2] y) { a = GridSample<mode="bicubic">(x, grid)  y = Neg(a) }"""
    )
    typed = case_of(parse(text, 16, **WEIGHTS), None, "bf16").typed
    assert (typed.opsets[""], typed.node("A").attribute("mode"), typed.dtype("y")) == (
        19,
        b"bicubic",
        BFLOAT16,
    )


@pytest.mark.parametrize(
    ("opset", "node", "fixed_in"),
    [
        (20, 'GridSample<mode="linear">(x, grid)', (11, 2)),
        (21, "GroupNormalization<num_groups=2>(x, c, c)", (10, 9)),
    ],
)
def test_the_fake_knows_what_old_parsers_misread(opset, node, fixed_in):
    model = parse(f"(float[1,4,3,3] x) => (float[n,c,h,w] y) {{ y = {node} }}", opset).SerializeToString()
    check_readable(model, fixed_in)
    with pytest.raises(AssertionError, match="it would"):
        check_readable(model, (fixed_in[0], fixed_in[1] - 1))


def test_a_group_norm_in_a_body_with_scales_that_are_fed_is_raised_too():
    text = """(float[2,4,3] x, float[2] group, bool flag) => (float[2,4,3] y) {
        b = If(flag) <then_branch = g () => (float[2,4,3] a) {
                          a = GroupNormalization<num_groups=2>(x, group, group) },
                      else_branch = h () => (float[2,4,3] n) { n = Neg(x) }>
        y = Cos(b) }"""
    x = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
    feeds, model = {"x": x, "group": WEIGHTS["group"], "flag": np.array(True)}, parse(text, 18)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    subject = case_of(model, feeds, "bf16")
    np.testing.assert_allclose(subject.expected["y"], expected, atol=1e-5)
    assert (subject.typed.opsets[""], subject.typed.dtype("y")) == (22, BFLOAT16)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_a_last_axis_stays_one_node_even_where_only_a_run_gives_the_rank(op):
    body = (
        f"s = Shape(x)  t = Concat<axis=0>(s, one)  u = Identity(t)  r = Reshape(x, u)  y = {op}<axis=2>(r)"
    )
    model = parse(f"(float[2,3] x) => (float[a,b,c] y) {{ {body} }}", 11, one=np.int64([1]))
    subject = case_of(model, None, "bf16")
    assert subject.node_names == ("S", "T", "U", "R", "Y")
    assert subject.graph.opsets[""] >= 13


def test_the_scan_that_has_a_batch_axis_is_refused():
    model = onnx.parser.parse_model("""<ir_version: 3, opset_import: ["": 8]>
        sums (float[1, 2] start, float[1, 3, 2] x) => (float[1, 2] y) {
            y = Scan ("", start, x) <num_scan_inputs = 1,
                body = step (float[2] old, float[2] row) => (float[2] new) { new = Add(old, row) }>
        }""")
    with pytest.raises(InputError, match="Scan of opset 8"):
        case_of(model, {"start": np.ones((1, 2), "f"), "x": np.ones((1, 3, 2), "f")}, "fp32")
