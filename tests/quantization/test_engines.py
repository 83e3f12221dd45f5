"""Whether an engine is faithful to the quantized graph, and whether we compute that graph rightly."""

from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from bisect_trt.backends.emulator import run_emulated
from bisect_trt.backends.reference import Program
from bisect_trt.graph.additions import Additions
from bisect_trt.graph.load import load_model
from bisect_trt.graph.ops import QUANTIZES
from bisect_trt.graph.quantizers import find_quantizers
from tests.planted import Planted, deployed
from tests.quantized_graphs import FORMS, FP4, FP8, Builder, inputs, mlp, random_quantized_graph
from tests.reduce.in_process import in_process


def computed(model, feeds):
    with mock.patch("bisect_trt.backends.reference._in_evaluator", side_effect=AssertionError):
        return Program(load_model(model).fitted(feeds), ["y"]).run(feeds)["y"]


@pytest.mark.parametrize("form", ["int8", "uint8", "fp8", "int4"])
def test_standard_forms_give_what_onnx_defines_without_its_evaluator(form):
    model, (feeds,) = mlp(form, {"a0": 0.3}, layers=1), inputs()
    assert np.allclose(computed(model, feeds), ReferenceEvaluator(model).run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("form", ["trt fp8", "nvfp4", "mxfp8"])
def test_modelopts_operators_follow_their_recipes(form):
    build, x = Builder(), inputs()[0]["x"] * np.float32(2.0) ** np.arange(-12, 4, dtype="f")[:, None]
    x[0] = 0
    model = build.model({"x": x}, {"y": build.activation(form, "q", "x", 20)})
    block = {"trt fp8": 64, "nvfp4": 16, "mxfp8": 32}[form]
    blocks = x.reshape(16, -1, block)
    largest, whole = np.abs(blocks).max(axis=2, keepdims=True), np.float32(20 / 6 / 448)
    if form == "nvfp4":
        own = np.where(largest > 0, largest / (6 * whole), 1).clip(max=448).astype(FP8).astype("f")
        scales, kind = own * whole, FP4
    elif form == "mxfp8":
        scales, kind = np.exp2(np.ceil(np.log2(largest.clip(1e-30) / 448))), FP8
    else:
        scales, kind = np.float32(20 / 448), FP8
    high = float(ml_dtypes.finfo(kind).max)
    codes = (blocks / np.where(scales > 0, scales, 1)).clip(-high, high).astype(kind)
    assert np.allclose(computed(model, {"x": x}), (codes.astype("f") * scales).reshape(x.shape), 1e-6, 0)


class Nudged:
    """Each quantizer's operand is off by a factor, as it is when the division is rounded."""

    def __init__(self, factor):
        self.factor = factor

    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        additions, nodes = Additions(graph, "nudge"), []
        for node in graph.nodes:
            if node.op in QUANTIZES:
                data = node.inputs[0]
                factor = additions.constant(self.factor, graph.types[data].numpy)
                node = node.reading({data: additions.append(nodes, "Mul", data, factor, like=data)})
            nodes.append(node)
        return run_emulated(additions.graph_of(nodes), feeds, False)


def test_a_division_in_fp16_is_no_miscompile():
    result = in_process(deployed("ok_int8_chain")[:2], Nudged(1 - 2**-11), None)
    assert (result.verdict, result.findings) == ("healthy", ())
    assert any(row.engine_error for row in result.tensors if row.dtype == "int8")


@pytest.mark.parametrize("seed", range(6))
def test_no_right_engine_is_flagged(seed):
    assert not in_process(random_quantized_graph(seed), Nudged(1 + 2**-18)).findings


@pytest.mark.parametrize("form", ["int8", "fp8", "nvfp4"])
def test_steps_that_flip_in_a_deep_model_are_no_miscompile(form):
    case = mlp(form, layers=8, gain=0.1, output="embedding"), inputs(2)
    assert not in_process(case, Nudged(1 + 2**-17), "fp16").findings


@pytest.mark.parametrize(
    "change", [lambda codes: codes - (codes > 20), lambda codes: codes + 2 * (codes == 7)]
)
def test_a_step_away_from_a_boundary_is_a_miscompile(change):
    result = in_process((mlp("int8"), inputs()), Planted("a1", change=change))
    assert (result.verdict, result.findings[0].node) == ("miscompile", "a1")
    assert result.findings[0].nodes == ("a1", "a1 back")


@pytest.mark.parametrize("form", FORMS)
def test_a_wrong_product_gets_a_valid_reproducer_with_whole_quantizers(form):
    model = mlp(form, gain=0.3)
    needs = ["w1", *["a1 back"] * (form != "int4")]
    result = in_process((model, inputs()), Planted("product1", needs, lambda array: array * 1.3))
    (finding,) = result.findings
    assert (finding.verdict, finding.node, finding.verified) == ("miscompile", "product1", True)
    reproducer = finding.reproducer
    assert reproducer.synthetic
    onnx.checker.check_model(reproducer.model, full_check=True)
    graph = load_model(reproducer.model).fitted(reproducer.inputs)
    assert {each.name for each in find_quantizers(graph)} == {name[:2] for name in needs}
    assert all(
        array.dtype == np.float32 for array in (*reproducer.inputs.values(), *reproducer.expected.values())
    )
