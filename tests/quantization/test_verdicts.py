import json
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

from bisect_trt import InputError, Result, bisect
from bisect_trt.graph.load import load_model
from bisect_trt.graph.quantizers import find_quantizers
from bisect_trt.quantization import search
from tests.planted import deployed
from tests.quantized_graphs import FORMS, WIDTH, Builder, inputs, mlp
from tests.reduce.in_process import _Here, stopping_at


def check(model, samples=None, precision=None, **options):
    with mock.patch("bisect_trt.backends.engine.pool_for", lambda runner, *_: _Here(runner, 1)):
        return bisect(model, samples or inputs(), precision, "emulator", progress=False, **options)


def blamed(result):
    return {name for each in result.findings for name in (each.node, *each.repeats)}


def error(model, reference, feeds):
    """By onnxruntime alone."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = (onnxruntime.InferenceSession(m.SerializeToString(), options) for m in (model, reference))
    actual, expected = (session.run(None, feeds)[0] for session in sessions)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def check_reproducer(finding, source):
    reproducer = finding.reproducer
    assert finding.verified and reproducer.synthetic and len(finding.nodes) <= 6
    onnx.checker.check_model(reproducer.model, full_check=True)
    quantizers = find_quantizers(load_model(reproducer.model).fitted(reproducer.inputs))
    assert finding.node in [each.name for each in quantizers]
    own = {numpy_helper.to_array(each).tobytes() for each in source.graph.initializer}
    arrays = map(numpy_helper.to_array, reproducer.model.graph.initializer)
    assert not [each for each in arrays if each.tobytes() in own and len(np.unique(each)) > 1]


def test_scores_that_share_a_scale_with_boxes_are_left_unquantized(tmp_path):
    model, samples, facts = deployed("int8_scores")
    reference = model.with_name("reference.onnx")
    result = check(model, samples, "fp16", reference=reference)
    (finding,) = result.findings
    assert (result.verdict, finding.cause) == ("precision", "quantization")
    assert finding.node in facts["culprits"]
    assert "columns 4 to 6 span less than one step of 5" in finding.explanation
    assert (result.cure.unquantized, result.cure.rescaled, result.keep_fp32) == ((finding.node,), (), [])
    assert check(result.cure.model, samples, reference=reference).verdict == "healthy"
    check_reproducer(finding, onnx.load(model))

    folder = result.save(tmp_path / "result")
    rows = json.loads((folder / "result.json").read_text())["quantizers"]
    assert [row["node"] for row in rows] == ["n20", "n8", "n10"]
    loaded = Result.load(folder)
    assert (loaded.quantizers, loaded.cure.unquantized) == (result.quantizers, ("n20",))
    assert "n20: 1, 43% turned to 0" in str(result)
    assert (folder / "report.html").read_text().partition('id="quantizers"')[2].count("<td>removed") == 1


def test_one_clipping_scale_is_found_and_rescaled_without_a_reference():
    model, samples, facts = deployed("int8_clipped")
    result = check(model, samples)
    (finding,) = result.findings
    assert finding.node in facts["culprits"] and "82% of the values lie beyond 0.2" in finding.explanation
    assert ([each.node for each in result.cure.rescaled], result.cure.unquantized) == ([finding.node], ())
    assert [n.op_type for n in result.cure.model.graph.node] == [
        n.op_type for n in onnx.load(model).graph.node
    ]
    errors = {row.node: row.emulator_error for row in result.tensors}
    assert errors["n23"] < 0.03 < 0.8 < errors["n24"] == errors["n25"]
    assert len(result.quantizers) == 16 and not any("TF32" in note for note in result.notes)
    check_reproducer(finding, onnx.load(model))


@pytest.mark.parametrize(
    ("name", "has_reference"), [("ok_int8_chain", 0), ("ok_int8_chain", 1), ("ok_fp8_mlp", 0)]
)
def test_ordinary_noise_is_healthy(name, has_reference):
    model, samples, _ = deployed(name)
    result = check(model, samples, reference=model.with_name("reference.onnx") if has_reference else None)
    assert result.verdict == "healthy" and 0.02 < result.outputs[0].error < 0.06
    assert any("not judged" in note for note in result.notes) != has_reference
    assert all(row.error for row in result.quantizers) == (has_reference or name == "ok_fp8_mlp")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_ranked_and_a_wrong_weight_scale_is_cured(form):
    reference, gain = mlp(None, gain=0.3), 0.3
    sound = check(mlp(form, gain=gain), reference=reference)
    assert sound.verdict == "healthy" and len(sound.quantizers) == (3 if form == "int4" else 6)
    assert all(0.003 < row.error < 0.15 for row in sound.quantizers)
    result = check(model := mlp(form, {"w1": 1 / 40}, gain=gain), reference=reference)
    assert blamed(result) == {"w1"} == {result.quantizers[0].node}
    assert "clipped" in result.findings[0].explanation
    assert bool(result.cure.rescaled) == (form not in ("nvfp4", "mxfp8"))
    assert check(result.cure.model, reference=reference).verdict == "healthy"
    check_reproducer(result.findings[0], model)


@pytest.mark.parametrize("form", ["int8", "int8 stored", "uint8"])
def test_several_wrong_scales_are_all_blamed_and_the_cure_holds_on_other_inputs(form):
    model, reference = mlp(form, {"a0": 1 / 30, "a2": 100, "w1": 400}, layers=5), mlp(None, layers=5)
    *samples, unseen = inputs(5)
    result = check(model, samples, reference=reference)
    assert blamed(result) == {"a0", "a2", "w1"} == {each.node for each in result.cure.rescaled}
    assert sum("too coarse" in each.explanation for each in result.findings) == 2
    assert error(result.cure.model, reference, unseen) < 0.03 < 0.2 < error(model, reference, unseen)


def test_a_scale_that_was_changed_after_the_weights_were_stored():
    model, reference = mlp("int8 stored"), mlp(None)
    scale = next(node for node in model.graph.node if node.name == "w1").input[1]
    stored = next(each for each in model.graph.initializer if each.name == scale)
    stored.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored) * 8, scale))
    result = check(model, reference=reference)
    assert blamed(result) == {"w1"} and "come back 8 times as large" in result.findings[0].explanation
    assert error(result.cure.model, reference, inputs()[0]) < 0.02
    check_reproducer(result.findings[0], model)


@pytest.mark.parametrize("first", [1, 2])
def test_a_scale_for_late_samples_may_not_spoil_the_others(first):
    samples = [*inputs(size=first * 0.9), *inputs(8), *inputs(size=12), *inputs(3, size=6)]
    model, reference = mlp("int8", layers=1, gain=4), mlp(None, layers=1, gain=4)
    result = check(model, samples)
    assert blamed(result) == {"a0"} and result.sample >= 9
    assert max(error(result.cure.model, reference, feeds) for feeds in samples) < 0.1


def test_one_channels_outliers_are_named_and_no_scale_helps():
    build, spike = Builder(), np.where(np.arange(WIDTH) == 7, 300, 1)
    wide = build.add("spike", "Mul", "x", build.constant(spike))
    narrow = build.add("undo", "Div", build.pair("q", wide, 1000 / 127), build.constant(spike))
    result = check(build.model(inputs()[0], {"y": narrow}))
    assert "Channel 7 of axis 1 holds outliers" in result.findings[0].explanation
    assert result.cure.unquantized == ("q",)


def test_noise_that_builds_up_is_one_finding_and_no_removal_is_spare():
    model, reference = (mlp(form, layers=6, gain=1) for form in ("int4", None))
    assert check(model).verdict == "healthy"
    result = check(model, reference=reference)
    (finding,) = result.findings
    assert "noise of INT4 builds up" in finding.explanation and finding.repeats
    assert 1 < len(result.cure.unquantized) < 6
    assert error(result.cure.model, reference, inputs()[0]) < 0.1


def test_an_embedding_may_have_more_noise_but_no_wrong_scale():
    def verdict(form, output, spoiled=None, gain=1):
        reference = mlp(None, layers=6, gain=gain, output=output)
        model = mlp(form, spoiled, layers=6, gain=gain, output=output)
        result = check(model, reference=reference)
        assert 0.1 < result.outputs[0].error < 0.3
        return result.verdict

    assert (verdict("int4", "embedding"), verdict("int4", "y")) == ("healthy", "precision")
    assert verdict("int8", "embedding", {"a3": 1 / 20}, gain=0.5) == "precision"


def test_a_metric_takes_the_place_of_the_bound():
    model, samples = mlp("int8", {"a1": 1 / 30}), inputs(6)
    assert check(model, samples, metric="cosine:0.9").verdict == "healthy"
    result = check(model, samples, metric="cosine:0.999")
    assert blamed(result) == {"a1"} and result.cure.scores["y"][0].met


def norm(build, tensor):
    large = build.add("large", "Mul", tensor, build.constant(300))
    squares = build.add("square", "Mul", large, large)
    mean = build.add("mean", "ReduceMean", squares, build.constant([-1], np.int64))
    return build.add("norm", "Div", large, build.add("root", "Sqrt", mean))


@pytest.mark.parametrize("metric", [(), "cosine:0.999"])
@pytest.mark.parametrize("spoiled", [{}, {"a1": 1 / 30}])
def test_an_overflow_is_still_found_beside_quantizers(spoiled, metric):
    result = check(mlp("int8", spoiled, after=norm), inputs(2), "fp16", metric=metric)
    found = {(each.cause, each.node) for each in result.findings}
    assert found == {("overflow", "square"), *(("quantization", name) for name in spoiled)}
    assert "square" in result.keep_fp32 and [each.node for each in result.cure.rescaled] == list(spoiled)
    assert error(result.cure.model, mlp(None, after=norm), inputs()[0]) < 0.03


def test_a_wrong_scale_before_a_choice_is_no_near_tie():
    def choice(build, tensor):
        return build.add("picked", "Cast", build.add("pick", "ArgMax", tensor, axis=1), to=1)

    assert check(mlp("int8", after=choice)).verdict == "healthy"
    result = check(mlp("int8", {"a1": 1 / 30}, gain=2, after=choice))
    assert blamed(result) == {"a1"} and result.cure


def test_a_quantizer_in_a_loop():
    body = Builder()
    step = body.add("step", "Add", "v", body.add("bent", "Tanh", body.pair("q", "v", 0.1 / 127)))
    info, kinds = helper.make_tensor_value_info, onnx.TensorProto
    graph = helper.make_graph(
        [*body.nodes, helper.make_node("Identity", ["go"], ["again"])],
        "body",
        [info("i", kinds.INT64, []), info("go", kinds.BOOL, []), info("v", kinds.FLOAT, [16, WIDTH])],
        [info("again", kinds.BOOL, []), info(step, kinds.FLOAT, [16, WIDTH])],
    )
    body.nodes = []
    last = body.add("loop", "Loop", body.constant(3, np.int64), body.constant(True, bool), "x", body=graph)
    result = check(body.model(inputs()[0], {"y": last}))
    assert blamed(result) == {"q"} and result.findings[0].within[0].node == "loop"
    assert [each.node for each in result.cure.rescaled] == ["q"]
    assert check(result.cure.model).verdict == "healthy"


def test_a_reference_with_other_weights_is_still_refused():
    for form in "int8", "int8 stored":
        other = mlp(None, gain=4)
        for each in other.graph.initializer:
            each.CopyFrom(numpy_helper.from_array(np.flip(numpy_helper.to_array(each)), each.name))
        with pytest.raises(InputError, match="another model"):
            check(mlp(form, gain=4), reference=other)


def test_made_up_inputs_give_no_new_scale():
    result = bisect(mlp("int8", {"a1": 1 / 200}, gain=2), backend="emulator")
    assert (result.cure.unquantized, result.cure.rescaled) == (("a1",), ())
    assert any("confirm this verdict with real inputs" in note for note in result.notes)


def test_a_run_that_is_stopped_still_has_its_verdict():
    with stopping_at(search, "rescaled_losses"):
        result = check(mlp("int8", {"a1": 1 / 30}))
    assert (result.verdict, blamed(result), result.stopped, result.cure) == ("precision", {"a1"}, True, None)


def test_weights_that_the_reference_lacks_are_blamed_with_no_cure():
    reference = mlp(None, layers=6, gain=1)
    for each in reference.graph.initializer[::2]:
        floats = numpy_helper.to_array(each)
        each.CopyFrom(
            numpy_helper.from_array(floats * np.linspace(0.7, 1.3, WIDTH, dtype="f")[:, None], each.name)
        )
    result = check(mlp("int4", layers=6, gain=1), reference=reference)
    assert (result.verdict, result.cure) == ("precision", None)
    assert "does not hold the floats" in result.findings[0].explanation


@pytest.mark.parametrize("top", [None, 6])
def test_a_relu_that_onnxruntime_folded_into_a_quantizer_is_no_clipping(top, tmp_path):
    def relu(build, tensor):
        large = build.add("large", "MatMul", tensor, build.constant(5 * np.eye(WIDTH)))
        bent = build.add(
            "relu", *(("Clip", large, build.constant(0), build.constant(top)) if top else ("Relu", large))
        )
        return build.add("last", "MatMul", bent, build.constant(np.eye(WIDTH)))

    class Reader(quantization.CalibrationDataReader):
        samples = iter(inputs(2))

        def get_next(self):
            return next(self.samples, None)

    reference, model = tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    floats = mlp(None, layers=1, after=relu)
    floats.opset_import[0].version = 21
    onnx.save(floats, reference)
    quantization.quantize_static(reference, model, Reader())
    assert "relu" not in [node.name for node in onnx.load(model).graph.node]
    assert check(model).verdict == check(model, reference=reference).verdict == "healthy"
