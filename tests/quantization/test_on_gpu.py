"""Quantized models on TensorRT for RTX 1.6.1."""

import os

import pytest

from tests.planted import deployed
from tests.quantized_graphs import random_quantized_graph
from tests.test_gpu import on_gpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["int8_scores", "int8_clipped", "ok_int8_chain", "ok_fp8_mlp"])
def test_deployed(name):
    model, inputs, facts = deployed(name)
    options = {"reference": model.with_name("reference.onnx")} if facts.get("flags") else {}
    result = on_gpu(model, inputs, facts["precision"], **options)
    print(result)
    if not facts["culprits"]:
        assert result.verdict == "healthy"
        return
    (finding,) = result.faults
    assert (finding.cause, finding.verified) == ("quantization", True) and finding.node in facts["culprits"]
    assert len(result.cure.rescaled + result.cure.unquantized) == 1 and result.cure.latencies
    assert on_gpu(result.cure.model, inputs, **options).verdict == "healthy"


@pytest.mark.parametrize("seed", range(int(os.environ.get("BISECT_TRT_QUANTIZED_GRAPHS", 6))))
def test_an_engine_with_exact_results_is_not_flagged(seed):
    result = on_gpu(*random_quantized_graph(seed), ("fp32", "fp16")[seed % 2])
    assert (result.verdict, result.outputs[0].error) == ("healthy", 0)
