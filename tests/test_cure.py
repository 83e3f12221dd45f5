"""A cure is small, covers every sample, and ran on the backend."""

from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from bisect_trt import BuildError
from bisect_trt.backends.emulator import Emulator
from bisect_trt.graph.load import load_model
from bisect_trt.precision import search, trimming
from tests import planted
from tests.precision.test_faults import (
    Layers,
    angles_round_far_from_the_cosine,
    checked,
    in_fp32,
    result_overflows,
    variance_cancels,
)
from tests.reduce.in_process import stopping_at


@pytest.mark.parametrize(
    ("layer", "low"),
    [(result_overflows, "fp16"), (variance_cancels, "bf16"), (angles_round_far_from_the_cosine, "bf16")],
)
def test_no_node_of_a_cure_can_be_dropped(layer, low):
    build = Layers()
    case = build.finish(layer(build))
    cure = checked(case, low).cure
    for spared in cure.keep_fp32:
        # So wide a bound measures the error without looking into it.
        result = checked(case, low, keep_fp32=set(cure.keep_fp32) - {spared}, atol=1e9)
        assert result.outputs[0].error > 1.5 * cure.error


def test_a_node_that_is_plainly_needed_costs_one_probe():
    build = Layers()
    norms = [build.rms_norm(f"norm_{index}", build.between(300, 1000)) for index in range(10)]
    # Spare, and tried last.
    harmless = build.op("Tanh", build.op("Exp", build.between(-1, 20)))
    with mock.patch.object(search, "on_emulator", wraps=search.on_emulator) as probe:
        result = checked(build.model(build.op("Concat", *norms, harmless, axis=0)), "fp16")
    assert len(result.keep_fp32) == 30
    assert probe.call_count < 45


def test_stopping_the_search_for_a_cure_keeps_the_finding():
    build = Layers()
    with stopping_at(trimming, "drop_all_spare"):
        result = checked(build.finish(result_overflows(build)), "fp16")
    assert (result.findings[0].node, result.stopped, result.cure) == ("culprit/square", True, None)


def test_kept_nodes_have_fp32_edges_and_weights_and_the_rest_do_not():
    build = Layers()
    product = build.add("product", "MatMul", build.between(1e3, 1e4), build.constant(np.eye(16) * 2e5))
    model, feeds = build.model(build.dense("rest", build.op("Log", product), 16, 16))
    cure = checked((model, feeds), "fp16").cure
    fixed = load_model(cure.model).fitted(feeds)
    product, log = map(fixed.node, cure.keep_fp32)
    assert log.inputs == product.outputs
    assert {fixed.dtype(name) for name in (*product.reads, *log.reads, *log.writes)} == {TensorProto.FLOAT}
    assert fixed.constants[product.inputs[1]].max() == 2e5
    assert {fixed.dtype(name) for name in fixed.node("rest/MatMul").reads} == {TensorProto.FLOAT16}


def test_the_fixed_model_keeps_its_dynamic_axes():
    build = Layers()
    model, feeds = build.finish(result_overflows(build))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    fixed = checked((model, feeds), "fp16").cure.model
    onnx.checker.check_model(fixed, full_check=True)
    assert (fixed.graph.input, fixed.graph.output) == (model.graph.input, model.graph.output)
    longer = {name: np.tile(array, (3, 1)) for name, array in feeds.items()}
    np.testing.assert_allclose(in_fp32(fixed, longer)[0], in_fp32(model, longer)[0], rtol=0.01)


def test_a_cure_covers_every_sample():
    build = Layers()
    model, feeds = build.finish(*(build.rms_norm(scope, build.between(1, 10)) for scope in "ab"))
    samples = [feeds, *(feeds | {name: array * 100} for name, array in feeds.items())]
    result = checked((model, samples), "fp16")
    assert {"a/square", "b/square"} <= set(result.keep_fp32)
    assert checked((result.cure.model, samples), None, reference=model).verdict == "healthy"


def test_no_node_can_be_dropped_from_a_cure_of_several_samples():
    build = Layers()
    x = build.between(1, 2)
    model, feeds = build.finish(build.rms_norm("norm", x))
    spike = feeds[x].copy()
    spike[:, 0] = 300
    samples = [{x: spike}, {x: feeds[x] * 1000}]
    assert checked((model, samples), "fp16").keep_fp32 == checked((model, samples[1]), "fp16").keep_fp32


class RefusesFp32(Emulator):
    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        if any(node.op == "Mul" and graph.dtype(node.writes[0]) == TensorProto.FLOAT for node in graph.nodes):
            raise BuildError("no fp32 Mul")
        return super().run(model, feeds)


class IgnoresFp32(Emulator):
    def run(self, model, feeds):
        graph = load_model(model).fitted(feeds)
        outputs = super().run(model, feeds)
        is_kept = any(
            node.op == "Mul" and graph.dtype(node.writes[0]) == TensorProto.FLOAT for node in graph.nodes
        )
        return {name: array * (not is_kept) for name, array in outputs.items()}


@pytest.mark.parametrize("backend", [RefusesFp32(), IgnoresFp32()], ids=["no build", "wrong values"])
def test_a_cure_that_fails_on_the_backend_is_not_reported(backend):
    build = Layers()
    result = checked(build.finish(result_overflows(build)), "fp16", backend)
    assert "overflow" in [finding.cause for finding in result.findings]
    assert (result.cure, result.keep_fp32) == (None, [])
    assert any("failed the check" in note for note in result.notes)


def test_no_node_of_a_cure_for_the_users_own_bound_can_be_dropped():
    case = planted.case("ok_absorbed_mask")[:2]
    cure = checked(case, "bf16", atol=0.02).cure
    assert checked(case, "bf16", atol=0.02, keep_fp32=cure.keep_fp32).verdict == "healthy"
    for spared in cure.keep_fp32:
        result = checked(case, "bf16", atol=1e9, keep_fp32=set(cure.keep_fp32) - {spared})
        assert result.outputs[0].max_abs_error > 0.02


def test_hundreds_of_nodes_of_one_kind_are_tried_together():
    build = Layers()
    tensor = build.between(1, 1.2)
    for _ in range(400):
        tensor = build.op("Add", tensor, build.constant(0.0003))
    case = build.model(tensor, build.op("Tanh", build.x(4, 16)))
    with mock.patch.object(search, "on_emulator", wraps=search.on_emulator) as probe:
        result = checked(case, "bf16", atol=0.01)
    assert result.cure.minimal
    assert probe.call_count < 30
    assert checked(case, "bf16", atol=0.01, keep_fp32=result.keep_fp32).verdict == "healthy"
