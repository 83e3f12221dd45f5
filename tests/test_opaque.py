"""Models with nodes that onnxruntime cannot run, and models cut at the user's own outputs."""

import sys
import threading
from dataclasses import replace

import numpy as np
import onnx
import pytest

from bisect_trt import BuildError, InputError, bisect
from bisect_trt.backends.emulator import run_emulated
from bisect_trt.backends.tensorrt import TensorRTRunner
from bisect_trt.graph.load import load_model
from bisect_trt.graph.model import FLOAT, FLOAT16
from tests.backends.fake_tensorrt import Driver, Machine, Tensor, make_tensorrt
from tests.planted import GraphBuilder, deployed
from tests.reduce.in_process import in_process

MODEL, INPUTS, _ = deployed("plugin_attention")
REFERENCE = MODEL.with_name("reference.onnx")


def deformable_attention(values, points, weights):
    """The part of the reference model that the plugin stands for."""
    operands = ["original_t7", "original_t10", "original_t12"]
    model = onnx.shape_inference.infer_shapes(onnx.load(REFERENCE))
    graph = load_model(onnx.utils.Extractor(model).extract_model(operands, ["original_t19"]))
    feeds = dict(zip(operands, (values, points, weights), strict=True))
    return run_emulated(graph.fitted(feeds), feeds, False)["original_t19"]


def best_boxes(boxes, scores):
    return np.take_along_axis(boxes, np.argsort(-scores.max(-1))[:, :10, None], 1)


class WithPlugin:
    """The emulator, with an implementation of the one operator that it lacks."""

    def __init__(self, operator=deformable_attention, wrong_in=(), takes=(FLOAT, FLOAT16)):
        self.operator, self.wrong_in, self.takes = operator, wrong_in, takes

    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        nodes, types = [], dict(graph.types)
        for node in graph.nodes:
            if node.domain:
                dtype = graph.dtype(node.inputs[0])
                if dtype not in self.takes:
                    raise BuildError("No format of the plugin fits.")
                types[node.writes[0]] = replace(graph.types[node.inputs[0]], shape=None)
                node = replace(node, oracle=lambda alone, known, d=dtype: self.compute(alone, known, d))
            nodes.append(node)
        loaded = load_model(model)
        graph = replace(loaded, graph=replace(loaded.graph, nodes=tuple(nodes), types=types)).fitted(feeds)
        return run_emulated(graph, feeds, False)

    def compute(self, alone, known, dtype):
        [node] = alone.nodes
        try:
            result = self.operator(*({**alone.constants, **known}[name] for name in node.inputs))
        except Exception as error:
            raise BuildError(f"The plugin does not take these shapes: {error}") from None
        return {node.writes[0]: result[..., ::-1] if dtype in self.wrong_in else result}


def attention(backend, precision="fp16", **options):
    return in_process((onnx.load(MODEL), dict(np.load(INPUTS))), backend, precision, **options)


def test_an_overflow_ahead_of_a_plugin_is_found_with_no_library_and_the_plugin_stays_in_the_fixed_model():
    model, inputs, _ = deployed("overflow_before_plugin")
    result = bisect(model, inputs, "fp16", "emulator", jobs=2, progress=False)
    assert (result.verdict, result.findings[0].cause, result.findings[0].node) == (
        "precision",
        "overflow",
        "n9",
    )
    assert result.unjudged == ("n16", "t16") and "n16 (EfficientNMS_TRT)" in " ".join(result.notes)
    fixed = result.cure.model
    assert [each.name for each in fixed.graph.output] == ["t16"] and fixed.graph.node[-1].name == "n16"
    feeds = dict(np.load(inputs))
    cured, true = (WithPlugin(best_boxes).run(each, feeds)["t16"] for each in (fixed, onnx.load(model)))
    np.testing.assert_allclose(np.sort(cured, 1), np.sort(true, 1), atol=0.05)


def test_a_run_that_left_an_output_unjudged_is_not_healthy():
    result = bisect(MODEL, INPUTS, "fp16", "emulator", progress=False)
    assert (result.verdict, result.unjudged, result.node_count) == ("untested", ("n13", "queries"), 23)


@pytest.mark.parametrize("options", [{}, {"reference": REFERENCE}], ids=["fp32 engine", "standard export"])
def test_a_plugin_is_judged_and_one_that_is_wrong_in_fp16_is_kept_in_fp32(options):
    assert attention(WithPlugin(), **options).verdict == "healthy"
    result = attention(WithPlugin(wrong_in=[FLOAT16]), **options)
    [finding] = result.findings
    assert (finding.verdict, finding.nodes, finding.verified) == ("miscompile", ("n13",), True)
    assert result.keep_fp32 == ["n13"] and finding.is_plugin


def test_a_plugin_that_is_wrong_in_every_type_is_found_against_the_standard_export():
    result = attention(WithPlugin(wrong_in=[FLOAT, FLOAT16]), "fp32", reference=REFERENCE)
    assert (result.verdict, result.findings[0].node) == ("miscompile", "n13")


def test_the_standard_export_stands_in_for_a_plugin_on_the_emulator():
    result = bisect(MODEL, INPUTS, "fp16", "emulator", reference=REFERENCE, progress=False)
    assert (result.verdict, result.unjudged, result.outputs[0].name) == ("healthy", (), "queries")


def test_a_plugin_that_has_no_fp16_form_stays_in_fp32_and_is_named():
    result = attention(WithPlugin(takes=[FLOAT]))
    assert result.verdict == "healthy" and "does not take" in result.left_in_fp32["n13"]
    assert "stayed in fp32: n13 (DeformableAttention)" in " ".join(result.notes)


def test_near_ties_in_a_plugin_that_picks_boxes_are_no_fault():
    build = GraphBuilder()
    boxes = build.input("boxes", build.random.standard_normal((1, 40, 4)).astype(np.float32))
    logits = build.input("logits", 1 + 1e-4 * build.random.standard_normal((1, 40, 2)).astype(np.float32))
    scores = build.add("scores", "Sigmoid", logits)
    picked = build.add("nms", "EfficientNMS_TRT", build.add("scale", "Tanh", boxes), scores, domain="TRT")
    model, feeds = build.model(picked)
    model.opset_import.add(domain="TRT", version=1)
    assert in_process((model, feeds), WithPlugin(best_boxes), "fp16").verdict == "healthy"


@pytest.mark.parametrize("factor", [1, -1])
def test_what_follows_a_plugin_is_judged_from_its_saved_results(factor):
    model = onnx.load(MODEL)
    model.graph.output.append(onnx.helper.make_tensor_value_info("t13", FLOAT, None))
    saved = WithPlugin().run(model, dict(np.load(INPUTS)))
    saved["queries"] = factor * saved["queries"]
    result = bisect(MODEL, INPUTS, "fp16", observed=saved, progress=False)
    assert result.verdict == ("untested" if factor == 1 else "miscompile")
    assert "n13" in result.unjudged and "queries" not in result.unjudged


# onnxruntime knows the second one's attributes, and has no code for it.
@pytest.mark.parametrize("operator", ["DeformableAttention", "EfficientNMS_TRT"])
def test_a_plugin_with_no_domain_is_opaque_too(operator):
    model = onnx.load(MODEL)
    model.graph.node[13].domain, model.graph.node[13].op_type = "", operator
    assert bisect(model, INPUTS, "bf16", "emulator", progress=False).unjudged == ("n13", "queries")


def test_outputs_cut_the_model():
    result = bisect(MODEL, INPUTS, "fp16", "emulator", outputs=["t7", "t12"], progress=False)
    assert (result.verdict, result.node_count) == ("healthy", 10)
    assert [row.name for row in result.outputs] == ["t7", "t12"]


@pytest.mark.parametrize(
    ("case", "name", "message"),
    [
        ("plugin_attention", "querys", "'queries'"),
        ("plugin_attention", "n7", "the node of that name writes 't7'"),
        ("overflow_in_loop", "t9", "lies in a body"),
    ],
)
def test_an_output_that_cannot_be_had_is_refused(case, name, message):
    with pytest.raises(InputError, match=message):
        bisect(*deployed(case)[:2], "fp16", "emulator", outputs=[name], progress=False)


@pytest.mark.parametrize(("wrong_in", "verdict"), [((), "healthy"), ([FLOAT16], "miscompile")])
def test_a_plugin_is_judged_through_tensorrts_api(wrong_in, verdict, monkeypatch):
    machine, backend, one_at_a_time = Machine(), WithPlugin(wrong_in=wrong_in), threading.Lock()
    monkeypatch.setitem(sys.modules, "tensorrt", make_tensorrt(machine, "tensorrt", "11.1.0.1"))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", Driver(machine))
    run = TensorRTRunner.run

    def described(arrays):
        return [
            Tensor(n, a.shape, {"float32": "FLOAT", "float16": "HALF"}[a.dtype.name])
            for n, a in arrays.items()
        ]

    def run_on_the_fake(runner, job):
        model = onnx.load_from_string(job.model)
        onnx.load_external_data_for_model(model, job.folder)

        def compute(data):
            feeds = {n: np.frombuffer(data[n], a.dtype).reshape(a.shape) for n, a in job.feeds.items()}
            return backend.run(model, feeds)

        with one_at_a_time:
            try:
                machine.inputs, machine.outputs = (
                    described(job.feeds),
                    described(backend.run(model, job.feeds)),
                )
                machine.compute, machine.failures = compute, {}
            except BuildError as error:
                machine.failures = {"build": str(error)}
            return run(runner, job)

    monkeypatch.setattr(TensorRTRunner, "run", run_on_the_fake)
    monkeypatch.setattr("bisect_trt.races.Effort.turns", lambda _: iter([0]))
    result = attention("tensorrt")
    assert (result.backend, result.verdict, result.keep_fp32) == (
        "tensorrt",
        verdict,
        ["n13"] * len(wrong_in),
    )


def test_a_saved_output_behind_a_random_node_is_not_judged_and_so_not_healthy():
    build = GraphBuilder()
    tensor = build.input("x", np.ones((2, 3), np.float32))
    noisy = build.add("noisy", "Add", tensor, build.add("noise", "RandomNormalLike", tensor))
    model, feeds = build.model(build.add("plain", "Neg", tensor), noisy)
    result = bisect(
        model, feeds, observed={"plain:0": -feeds["x"], noisy: feeds["x"] * np.nan}, progress=False
    )
    assert (result.verdict, result.unjudged) == ("untested", (noisy,))
