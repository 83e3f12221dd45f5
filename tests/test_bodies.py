"""Faults in the bodies of If, Loop and Scan."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from bisect_trt import Emulator, Result, bisect
from bisect_trt.backends.emulator import run_emulated
from bisect_trt.case.flatten import flattened
from bisect_trt.case.prepare import prepare
from bisect_trt.graph.convert import all_graphs
from bisect_trt.graph.load import load_model
from bisect_trt.graph.model import FLOAT16, Node
from bisect_trt.options import Options
from bisect_trt.result import Enclosure
from tests.planted import GraphBuilder, deployed
from tests.reduce.in_process import in_process, reduced


def info(name, dtype=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


def body_of(build, inputs, fill):
    """`fill` adds the nodes and returns the outputs."""
    outer, build.nodes = build.nodes, []
    outputs = fill()
    nodes, build.nodes = build.nodes, outer
    return helper.make_graph(nodes, "body", inputs, outputs)


def nest(build, tensor, kinds, scope="m", innermost=None):
    """A layer before and after each holder. The branch that is taken is `else`."""
    tensor = build.dense(f"{scope}/before", tensor, 4, 4)
    if not kinds:
        return innermost(tensor) if innermost else tensor
    kind, state, name = kinds[0], f"{scope}/state", f"{scope}/{kinds[0]}"

    def inner(start):
        return info(nest(build, start, kinds[1:], f"{scope}/in", innermost), shape=[3, 4])

    if kind == "If":
        untaken = body_of(
            build, [], lambda: [info(build.add(f"{scope}/untaken", "Neg", tensor), shape=[3, 4])]
        )
        taken = body_of(build, [], lambda: [inner(tensor)])
        tensor = build.add(name, "If", "flag", then_branch=untaken, else_branch=taken)
    elif kind == "Loop":
        counters = [info(f"{scope}/i", TensorProto.INT64, []), info(f"{scope}/go", TensorProto.BOOL, [])]
        body = body_of(
            build,
            [*counters, info(state, shape=[3, 4])],
            lambda: [
                info(build.add(f"{scope}/on", "Identity", f"{scope}/go"), TensorProto.BOOL, []),
                inner(state),
            ],
        )
        tensor = build.add(
            name, "Loop", build.constant(2, np.int64), build.constant(True, bool), tensor, body=body
        )
    else:
        body = body_of(
            build,
            [info(state, shape=[3, 4]), info(f"{scope}/row", shape=[4])],
            lambda: [inner(build.add(f"{scope}/mix", "Add", state, f"{scope}/row"))],
        )
        tensor = build.add(name, "Scan", tensor, build.weight(2, 4), body=body, num_scan_inputs=1)
    return build.dense(f"{scope}/after", tensor, 4, 4)


def nested(kinds, innermost=None):
    build = GraphBuilder()
    tensor = build.input("x", build.random.standard_normal((3, 4)).astype(np.float32))
    build.input("flag", np.array(False))
    return build.model(nest(build, tensor, kinds, innermost=innermost and (lambda t: innermost(build, t))))


class NegatesAnywhere:
    """Spoils a node at any depth, while it is `inside` a node of that operator."""

    def __init__(self, node, inside=None, only_in=None):
        self.node, self.inside, self.only_in = node, inside, only_in

    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        types = dict(graph.types)

        def spoiled(nodes, around):
            for node in nodes:
                node = node.with_bodies(
                    lambda body, op=node.op: replace(body, nodes=tuple(spoiled(body.nodes, {*around, op})))
                )
                result = node.writes[0]
                is_hit = node.name == self.node and self.only_in in (None, graph.dtype(result))
                if is_hit and self.inside in (None, *around):
                    types[right := f"{result} right"] = types[result]
                    yield node.writing({result: right})
                    yield Node(right, "Neg", (right,), (result,))
                else:
                    yield node

        return run_emulated(
            replace(graph, nodes=tuple(spoiled(graph.nodes, set())), types=types), feeds, False
        )


def control_flow(model):
    return [node.op_type for g in all_graphs(model.graph) for node in g.node if node.op_type in KINDS]


KINDS = ("If", "Loop", "Scan")


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(KINDS), min_size=1, max_size=3), st.data())
def test_a_fault_at_any_depth_is_blamed_exactly_and_keeps_only_the_control_flow_that_it_needs(kinds, data):
    depth = data.draw(st.integers(1, len(kinds)))
    node = f"m{'/in' * depth}/before/{data.draw(st.sampled_from(['MatMul', 'BiasAdd', 'Tanh']))}"
    needed = data.draw(st.sampled_from([None, None, *kinds[:depth]]))
    [finding] = reduced(nested(kinds), NegatesAnywhere(node, needed), "fp16").findings
    assert (finding.verdict, finding.node, finding.verified) == ("miscompile", node, True)
    assert [each.op_type for each in finding.within] == kinds[:depth]
    assert node in finding.nodes and not finding.repeats
    if needed:
        # Two turns of a Scan undo the planted fault, unless one more node is left.
        assert control_flow(finding.model) == [needed] and len(finding.nodes) <= 2 + (needed == "Scan")
    else:
        assert not control_flow(finding.model) and finding.nodes == (node,)


def test_a_miscompile_in_a_body_is_cured_by_that_node_alone():
    node = "m/in/in/before/MatMul"
    result = reduced(nested(["Loop", "If"]), NegatesAnywhere(node, only_in=FLOAT16), "fp16")
    assert result.keep_fp32 == [node] and control_flow(result.cure.model) == ["Loop", "If"]
    assert "in the else branch of If m/in/If, in Loop m/Loop at iteration 0" in " ".join(str(result).split())


def test_an_overflow_in_a_loop_is_blamed_on_its_node_and_the_products_stay_in_fp16(tmp_path):
    model, inputs, _ = deployed("overflow_in_loop")
    result = bisect(model, inputs, "fp16", "emulator", jobs=2, progress=False)
    [finding] = result.findings
    assert (finding.cause, finding.node, finding.verified) == ("overflow", "n9", True)
    assert finding.within[0].node == "n14" and not control_flow(finding.model)
    assert "n9" in result.keep_fp32 and set(result.keep_fp32) <= {"n9", "n10", "n11", "n12"}
    assert bisect(result.cure.model, inputs, backend="emulator", progress=False).verdict == "healthy"
    assert Result.load(result.save(tmp_path)).findings[0].within == finding.within


def test_a_state_that_outgrows_the_type_names_its_iteration_and_is_carried_in_fp32():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        growing (float[4] x) => (float[4] y) <int64 turns = {6}, float ten = {10}> {
            [loop] grown = Loop (turns, "", x) <
                body = step (int64 i, bool go, float[4] old) => (bool on, float[4] new) {
                on = Identity(go)
                [grow] new = Mul(old, ten)
            }>
            [log] y = Log(grown)
        }""")
    feeds = {"x": np.float32([10, 20, 30, 40])}
    result = bisect(model, feeds, "fp16", "emulator", jobs=2, progress=False)
    assert result.findings[0].within == (Enclosure("loop", "Loop", iteration=3),)
    assert (result.findings[0].node, result.keep_fp32) == ("grow", ["grow", "log"])
    np.testing.assert_allclose(Emulator().run(result.cure.model, feeds)["y"], np.log(feeds["x"] * 1e6), 1e-2)


def test_a_node_of_a_body_can_be_kept_in_fp32_by_its_name():
    model, inputs, _ = deployed("overflow_in_loop")
    kept = ["n9", "n10", "n11"]
    result = bisect(model, inputs, "fp16", "emulator", keep_fp32=kept, progress=False)
    assert result.verdict == "healthy" and list(result.left_in_fp32) == kept


@pytest.mark.parametrize("opset", [11, 17])
def test_unrolling_gives_the_same_results_with_stacked_outputs_in_any_direction(opset):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": {opset}]>
        stacks (float[2, 3] x) => (float[2] last, float[2, 3] sums, float[N, 2] turns)
            <float limit = {{40}}> {{
            zero = ReduceMin <axes = [1], keepdims = 0> (x)
            last, sums = Scan (zero, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
                body = step (float[2] old, float[2] column) => (float[2] new, float[2] shown) {{
                    new = Add(old, column)
                    shown = Mul(new, column)
                }}>
            go = Less(limit, limit)
            start = Not(go)
            final, turns = Loop ("", start, last) <
                body = turn (int64 i, bool c, float[2] a) => (bool on, float[2] b, float[2] seen) {{
                b = Add(a, a)
                count = Cast <to = 1> (i)
                seen = Add(b, count)
                most = ReduceMax <keepdims = 0> (b)
                on = Less(most, limit)
            }}>
        }}""")
    feeds = {"x": np.float32([[1, 2, 3], [0, 1, 1]])}
    case = prepare(model, feeds, Options()).case(feeds, None)
    flat = flattened(case)
    assert not any(node.bodies for node in flat.graph.nodes) and len(case.expected["turns"]) == 3
    for name, expected in case.expected.items():
        np.testing.assert_array_equal(flat.expected[name], expected)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_right_engine_is_healthy_through_nested_bodies(precision):
    result = in_process(nested(["Scan", "If", "Loop"]), NegatesAnywhere(None), precision)
    assert result.verdict == "healthy"
    assert result.notes == (
        "No sample takes the then branch of m/in/If, so the verdict says nothing of that.",
    )


@pytest.mark.parametrize("holds", [True, False])
def test_branches_that_share_their_names_are_blamed_and_cured_by_those(holds):
    branch = "() => (float[4] root) { [square] square = Mul(x, x) [root] root = Sqrt(square) }"
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        merged (float[4] x, bool flag) => (float[4] y) {{
            [either] y = If (flag) <then_branch = yes {branch}, else_branch = no {branch}>
        }}""")
    feeds = {"x": np.float32([300, 400, 500, 600]), "flag": np.array(holds)}
    result = bisect(model, feeds, "fp16", "emulator", jobs=2, progress=False)
    [finding] = result.findings
    assert (finding.node, result.keep_fp32) == ("square", ["square", "root"]) and "#" not in str(result)
    assert finding.within == (Enclosure("either", "If", "then_branch" if holds else "else_branch"),)
    assert np.isfinite(Emulator().run(result.cure.model, feeds | {"flag": np.array(not holds)})["y"]).all()
