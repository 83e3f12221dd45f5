"""Which suspects become findings, and what is verified."""

import numpy as np
import pytest

from bisect_trt.backends.engine import Engine
from bisect_trt.graph.model import FLOAT
from tests.planted import Planted
from tests.reduce.in_process import Builder, When, own_nodes, reduced


def three_nodes():
    builder = Builder()
    first = builder.add("first", "Neg", builder.x(4))
    return builder.model(builder.add("last", "Abs", builder.add("second", "Identity", first)))


def test_a_node_that_goes_after_the_values_is_not_in_what_was_verified(monkeypatch):
    fresh_runs, run = [], Engine.run

    def noting(engine, build, **how):
        if how.get("fresh"):
            fresh_runs.append(own_nodes(build.graph))
        return run(engine, build, **how)

    def holds(graph, arrays):
        return "first" in graph.position or all(np.array_equal(a, a.round()) for a in arrays.values())

    monkeypatch.setattr(Engine, "run", noting)
    (finding,) = reduced(three_nodes(), When("second", holds), "fp16", jobs=8).findings
    assert (finding.nodes, finding.verified) == (("second",), True)
    assert ("second",) in fresh_runs


def is_low(graph, node):
    return graph.dtype(graph.node(node).writes[0]) != FLOAT


class PassesOn(Planted):
    """While "first" is in 16 bits it is wrong, and so is "last", as if it had read another copy."""

    def victims(self, graph):
        is_hit = "first" in graph.position and is_low(graph, "first")
        return [node for node in graph.nodes if is_hit and node.name in ("first", "last")]


@pytest.mark.parametrize("jobs", [1, 8])
def test_a_node_that_is_wrong_only_after_another_is_no_second_fault(jobs):
    result = reduced(three_nodes(), PassesOn(None), "fp16", jobs)
    assert ([finding.node for finding in result.findings], result.keep_fp32) == (["first"], ["first"])
