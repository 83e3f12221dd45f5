import numpy as np
import onnx.parser

from bisect_trt.case.prepare import prepare
from bisect_trt.judge.judge import judge
from bisect_trt.options import Options

MASKED = """<ir_version: 10, opset_import: ["": 20]> g (float[8,8] x, float[8,8] mask) => (float[8,8] y)
<float one = {1}, float far = {8192}>
{ gap = Sub(mask, one)  low = Mul(gap, far)  scores = Add(x, low)  y = Softmax(scores) }"""


def test_a_mask_stays_exact_after_the_reference_has_let_go_of_it():
    x = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    feeds = {"x": x, "mask": np.tril(np.ones((8, 8), np.float32))}
    case = prepare(onnx.parser.parse_model(MASKED), feeds, Options(backend="emulator")).case(feeds, "fp16")
    wrong = {"y": case.expected["y"] * np.float32(1.2)}
    before = judge(case, wrong).excess["y"]
    case.reference.release()
    assert judge(case, wrong).excess["y"] == before > 1
