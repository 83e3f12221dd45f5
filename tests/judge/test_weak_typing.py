"""A weakly typed engine may round wherever nothing constrains it, and is still held to that."""

import numpy as np
import pytest

from bisect_trt.case.prepare import prepare
from bisect_trt.judge.judge import judge
from bisect_trt.options import Options
from tests.graph.models import parse

RANDOM = np.random.default_rng(0)
FEEDS = {"x": RANDOM.uniform(1, 2, (8, 32)).astype(np.float32)}
WEIGHTS = {
    "scale": np.float32(0.0173),
    "zero": np.int8(0),
    "go": np.array(True),
    "turns": np.int64(2),
}
BRANCH = "g () => (float[8,32] {0}) {{ {0} = Exp(x) }}"
GRAPHS = {
    "reader": "q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)  y = Exp(d)",
    "if": f"y = If(go) <then_branch = {BRANCH.format('a')}, else_branch = {BRANCH.format('b')}>",
    "loop": """y = Loop(turns, go, x) <body = g (int64 i, bool c, float[8,32] v) =>
        (bool again, float[8,32] next) { again = Identity(c)  next = Sqrt(v) }>""",
    "plain": "y = Exp(x)",
}


def is_flagged(kind, factor, weak=True):
    model = parse(f"(float[8,32] x) => (float[8,32] y) {{ {GRAPHS[kind]} }}", 19, **WEIGHTS)
    options = Options("fp16", keep_fp32=[] if kind == "reader" else ["Y"])
    case = prepare(model, FEEDS, options).case(FEEDS, "fp16", can_type_weakly=weak)
    rounded = (case.expected["y"] * factor).astype(np.float16).astype(np.float32)
    return bool(judge(case, {"y": rounded}).deviations)


@pytest.mark.parametrize("kind", ["reader", "if", "loop"])
def test_a_right_answer_rounded_to_fp16_passes_and_a_wrong_one_does_not(kind):
    assert not is_flagged(kind, 1)
    assert is_flagged(kind, 1.1)


def test_what_is_constrained_is_still_held_to_fp32():
    assert is_flagged("plain", 1)
    assert is_flagged("if", 1, weak=False)
