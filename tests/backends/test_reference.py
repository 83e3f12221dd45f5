"""The fp32 reference, also where onnxruntime alone would not do."""

import numpy as np
import onnx
import pytest

from bisect_trt import InputError
from tests.graph.models import X, case_of, emulated, parse


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("Gather(a, far)", "out of data bounds"),
        ("GatherElements(a, far)", "range"),
        ("Reshape(a, far)", "cannot be reshaped"),
        ("Add(a, far)", "Type"),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_node_that_cannot_run_is_named(node, reason, precision):
    text = (
        f"(float[4] x) => (float[n] y) {{ b = Abs(x)  a = Neg(b)  bad = {node}  c = Abs(bad)  y = Neg(c) }}"
    )
    with pytest.raises(InputError, match=f"^onnxruntime cannot run node 'BAD' .*{reason}") as caught:
        emulated(parse(text, far=np.int64([9])), {"x": X}, precision)
    assert ".cc:" not in str(caught.value)


@pytest.mark.parametrize(
    ("opset", "text", "expected"),
    [
        (onnx.defs.onnx_opset_version(), "(float[1,1,4] y) { y = Neg(x) }", -X),
        (22, "(float[1,1,1] y) { y = GlobalLpPool<p=1>(x) }", abs(X).sum()),
        (17, "(int16[1,1,4] y) { a = Cast<to=5>(x)  b = Neg(a)  y = Max(a, b) }", [0, 1, 2, 4]),
        (
            19,
            '(float[1,1,4] y) { y = AveragePool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x) }',
            [X[1], (X[0] + X[2]) / 2, (X[1] + X[3]) / 2, X[2]],
        ),
    ],
)
def test_what_onnxruntime_lacks_or_gets_wrong_is_still_computed(opset, text, expected):
    subject = case_of(parse(f"(float[1,1,4] x) => {text}", opset), {"x": X[None, None]})
    np.testing.assert_allclose(subject.expected["y"].reshape(-1), expected, rtol=1e-6)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_chain_longer_than_the_stack_is_deep_runs_in_stretches(precision):
    nodes = " ".join(f"t{index + 1} = Reciprocal(t{index})" for index in range(1500))
    model = parse(f"(float[2] t0) => (float[2] y) {{ {nodes}  y = Add(t1500, t1) }}")
    feeds = {"t0": np.float32([2, 4])}
    assert case_of(model, feeds).expected["y"].tolist() == [2.5, 4.25]
    assert {row.emulator_error for row in emulated(model, feeds, precision).tensors} == {0}
