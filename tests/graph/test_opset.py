"""Old opsets: raising one changes neither the meaning nor the names."""

import numpy as np
import onnxruntime
import pytest

from tests.graph.models import BFLOAT16, FLOAT, case_of, parse

WEIGHTS = {
    "scales": np.float32([1, 1, 1.5, 2]),
    "index": np.int64([[[[1, 0, 2]]]]),
    "update": np.float32([[[[7, 8, 9]]]]),
    "channel": np.float32([0.5, 2, 3, 4]),
    "group": np.float32([0.5, 2]),
    "grid": np.float32([[[[0.3, -0.4], [0.9, 0.1]]]]),
    "boxes": np.float32([[0, 0, 2, 1.5]]),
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
    (16, 'GridSample<mode="bicubic">(x, grid)'),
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


def test_a_group_norm_that_cannot_be_converted_holds_the_opset_back():
    text = """(float[1,4,3] x, float[2] group) => (float[1,4,3] y) {
        a = GroupNormalization<num_groups=2>(x, group, group)  y = Cos(a) }"""
    typed = case_of(parse(text, 18), None, "bf16").typed
    assert (typed.opsets[""], typed.dtype("a"), typed.dtype("y")) == (20, BFLOAT16, FLOAT)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_a_last_axis_stays_one_node_even_where_only_a_run_gives_the_rank(op):
    body = (
        f"s = Shape(x)  t = Concat<axis=0>(s, one)  u = Identity(t)  r = Reshape(x, u)  y = {op}<axis=2>(r)"
    )
    model = parse(f"(float[2,3] x) => (float[a,b,c] y) {{ {body} }}", 11, one=np.int64([1]))
    subject = case_of(model, None, "bf16")
    assert subject.node_names == ("S", "T", "U", "R", "Y")
    assert subject.graph.opsets[""] >= 13
