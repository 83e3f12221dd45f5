import numpy as np
import onnx.parser
import pytest

from bisect_trt import Emulator
from tests.planted import Planted
from tests.reduce.in_process import breaks_tolerances, meets_tolerances, reduced

FLOW = {
    "If": """If (flag) <
        then_branch = yes () => (float[6, 20] sum) { [inner] sum = Add(state, outer) },
        else_branch = no () => (float[6, 20] product) { [other] product = Mul(state, weight) }>""",
    "Loop": """Loop (three, flag, state) <
        body = step (int64 i, bool go, float[6, 20] old) => (bool on, float[6, 20] new) {
            on = Identity(go)
            [other] scaled = Mul(old, weight)
            [inner] new = Add(scaled, outer)
        }>""",
    # Values that do not grow would keep this one going for ever.
    "While": """Loop ("", flag, state) <
        body = step (int64 i, bool go, float[6, 20] old) => (bool on, float[6, 20] new) {
            [other] scaled = Mul(outer, weight)
            [inner] new = Add(old, scaled)
            least = ReduceMin <keepdims = 0> (new)
            on = Less(least, two)
        }>""",
    "Scan": """Scan (state) <num_scan_inputs = 1, body = step (float[20] row) => (float[20] new) {
            [other] peak = ReduceMax <keepdims = 0, axes = [0]> (outer)
            [inner] new = Sum(row, peak, weight)
        }>""",
}


def flow_case(kind):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        flow (float[6, 20] x, bool flag) => (float[6, 20] y) <int64 three = {{3}}, float two = {{2}}> {{
            [before] state = Tanh(x)
            [captured] outer = Sigmoid(x)
            [flow] result = {FLOW[kind]}
            [after] y = Neg(result)
        }}""")
    random = np.random.default_rng(0)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(random.uniform(1, 2, 20).astype("f"), "weight")
    )
    return model, {"x": random.standard_normal((6, 20)).astype("f"), "flag": np.array(True)}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", FLOW)
def test_a_node_that_is_itself_wrong_is_blamed_and_its_bodies_are_emptied(kind, precision):
    fault = Planted("flow")
    [finding] = reduced(flow_case(kind), fault, precision).findings
    assert (finding.node, finding.nodes, finding.verified) == ("flow", ("flow",), True)
    [node] = (node for node in finding.model.graph.node if node.name == "flow")
    assert {inner.op_type for each in node.attribute for inner in each.g.node} <= {"Identity", "Cast"}
    reproducer = finding.reproducer
    assert reproducer.synthetic
    assert meets_tolerances(reproducer, Emulator()) and breaks_tolerances(reproducer, fault)
