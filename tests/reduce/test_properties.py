import numpy as np
import onnx
import pytest

from bisect_trt import Emulator
from bisect_trt.graph.cut import mark
from bisect_trt.graph.export import to_model
from bisect_trt.graph.load import load_model
from tests.planted import Planted
from tests.random_graphs import random_graph
from tests.reduce.in_process import breaks_tolerances, meets_tolerances, reduced


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_are_valid_and_exact_in_bf16(seed):
    model, feeds = random_graph(seed, 200)
    onnx.checker.check_model(model, full_check=True)
    assert (model, len(model.graph.node)) == (random_graph(seed, 200)[0], 200)
    graph = load_model(model).fitted(feeds)
    for array in Emulator().run(to_model(mark(graph, graph.tensors)), feeds).values():
        assert np.array_equal(array, array.astype("bfloat16")) and np.array_equal(array, array.round())


@pytest.mark.parametrize("many", [4, 8])
@pytest.mark.parametrize("seed", range(6))
def test_a_planted_fault_shrinks_to_its_nodes_whatever_the_jobs(seed, many):
    case = random_graph(seed, 25)
    nodes, random = case[0].graph.node, np.random.default_rng(seed)
    victim = str(random.choice([node.name for node in nodes]))
    needs = random.choice([node.name for node in nodes], 1 + seed % 3, replace=False).tolist()
    fault = Planted(victim, needs)
    precision = ("fp16", "bf16", "fp32")[seed // 2]
    results = [reduced(case, fault, precision, jobs) for jobs in (1, many)]
    alone, together = (result.findings for result in results)
    assert [(found.node, set(found.nodes), found.verified) for found in alone] == [
        (victim, {victim, *needs}, True)
    ]
    reproducer = alone[0].reproducer
    assert meets_tolerances(reproducer, Emulator()) and breaks_tolerances(reproducer, fault)
    assert reproducer.model == together[0].model
    np.testing.assert_equal(reproducer.inputs, together[0].reproducer.inputs)
    assert reproducer.vanishes_with == together[0].reproducer.vanishes_with
    assert results[0].keep_fp32 == results[1].keep_fp32
