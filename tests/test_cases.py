"""Graphs with a known answer, on the emulator."""

import numpy as np
import onnx
import pytest

from bisect_trt import bisect
from tests.planted import CASES, case

NAMES = sorted(folder.name for folder in CASES.iterdir() if folder.is_dir())
IMPRECISE = {
    "epsilon_underflow": "underflow",
    "layer_norm_pow": "overflow",
    "masked_row": "overflow",
    "rotary_angles": "rounding",
}


def emulated(model, inputs, precision=None, **options):
    return bisect(model, inputs, precision, "emulator", progress=False, **options)


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(IMPRECISE)))
def test_healthy_cases(name):
    model, inputs, facts = case(name)
    assert emulated(model, inputs, facts["precision"]).verdict == facts["emulator"]


@pytest.mark.parametrize(("name", "cause"), IMPRECISE.items())
def test_precision_cases_are_located_reduced_and_cured(name, cause):
    model, inputs, facts = case(name)
    result = emulated(model, inputs, facts["precision"])
    (finding,) = result.findings
    assert (result.verdict, finding.cause, finding.verified) == (facts["emulator"], cause, True)
    assert finding.node in facts["culprits"]
    assert {finding.node, finding.symptom} <= set(finding.nodes)
    assert len(finding.nodes) <= 3
    assert 1 <= len(result.keep_fp32) <= 4
    onnx.checker.check_model(result.cure.model, full_check=True)
    assert emulated(result.cure.model, inputs, reference=model).verdict == "healthy"


@pytest.mark.parametrize("name", IMPRECISE)
def test_no_node_of_a_cure_can_be_dropped(name):
    model, inputs, facts = case(name)
    cure = emulated(model, inputs, facts["precision"]).cure
    for spared in cure.keep_fp32:
        keep = [node for node in cure.keep_fp32 if node != spared]
        assert emulated(model, inputs, facts["precision"], keep_fp32=keep).verdict == "precision"


@pytest.mark.parametrize("name", IMPRECISE)
def test_typed_cases_need_no_flag(name):
    model, inputs, facts = case(name)
    typed = model.with_name("typed.onnx")
    result = emulated(typed, inputs, reference=model)
    assert (result.verdict, result.precision) == ("precision", facts["precision"])
    assert result.findings[0].node in facts["culprits"]
    assert emulated(result.cure.model, inputs, reference=model).verdict == "healthy"


@pytest.mark.parametrize("name", ["epsilon_underflow", "masked_row"])
def test_a_typed_model_that_lost_a_constant_asks_for_the_original(name):
    model, inputs, facts = case(name)
    result = emulated(model.with_name("typed.onnx"), inputs)
    assert result.verdict == "precision"
    assert result.findings[0].node in facts["culprits"]
    assert "--reference" in result.findings[0].explanation


def test_of_many_samples_the_one_that_fails_is_looked_into():
    model, inputs, _ = case("layer_norm_pow")
    harmless = {"x0": np.zeros((16, 16), np.float32)}
    unbiased = onnx.load(model)
    for weight in unbiased.graph.initializer:
        if weight.name in ("w1", "w3"):
            weight.CopyFrom(onnx.numpy_helper.from_array(np.zeros(16, np.float32), weight.name))
    result = emulated(unbiased, [harmless, harmless, inputs, harmless], "fp16")
    assert (result.samples, result.sample, result.findings[0].node) == (4, 2, "n11")
    assert result.findings[0].verified
    assert "n11" in result.keep_fp32
